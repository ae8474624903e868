"""The one table of operations, keyed by ATen's names, with their torch and NumPy spellings.

A call with just an operation's operands goes straight to the engine. An adapter takes the other forms, under the
library's own parameter names; a form that it does not take is a break.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ._errors import Unfusable
from ._native import Spelling, assign, index

Adapter = Callable[..., Any]
# In the engine's order.
DTYPE_NAMES = ("bool", "int32", "int64", "float16", "bfloat16", "float32", "float64")


class Entry(NamedTuple):
    """`torch` and `numpy` list names; torch also knows the operation by its key. `symbol` is in `operator`."""

    numpy: str = ""
    torch: str = ""
    symbol: str = ""
    torch_adapter: Adapter | None = None
    numpy_adapter: Adapter | None = None


def _scaled(name: str) -> Adapter:
    combine = Spelling(name)
    return lambda input, other, *, alpha=1: combine(input, other if alpha == 1 else other * alpha)


def _with_inplace_flag(name: str) -> Adapter:
    fresh, in_place = Spelling(name), Spelling(name, in_place=True)
    return lambda input, inplace=False: in_place(input) if inplace else fresh(input)


def _named(name: str, *parameters: str) -> Adapter:
    """Takes the operands after the first by keyword too. One that is left out is None."""
    spelling = Spelling(name)

    def adapter(*given: Any, **keywords: Any) -> Any:
        rest = [keywords.pop(parameter, None) for parameter in parameters[len(given) - 1 :]]
        if keywords:
            raise Unfusable(f"`{next(iter(keywords))}=` is not fused")
        return spelling(*given, *rest)

    return adapter


def _numpy_clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    return CLAMP(a, min if a_min is None else a_min, max if a_max is None else a_max)


def _numpy_nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    return (NAN_TO_NUM if copy else NAN_TO_NUM_)(x, nan, posinf, neginf)


def _torch_div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is not None:
        raise Unfusable("it rounds")
    return DIV(input, other)


CLAMP, DIV, WHERE = Spelling("clamp"), Spelling("div"), Spelling("where")
NAN_TO_NUM, NAN_TO_NUM_ = Spelling("nan_to_num"), Spelling("nan_to_num", in_place=True)

OPERATIONS = {
    "add": Entry("add", "", "add", _scaled("add")),
    "sub": Entry("subtract", "subtract", "sub", _scaled("sub")),
    "mul": Entry("multiply", "multiply", "mul"),
    "div": Entry("divide", "divide true_divide", "truediv", _torch_div),
    "neg": Entry("negative", "negative", "neg"),
    "abs": Entry("absolute", "absolute", "abs"),
    "pow": Entry("power", "", "pow", _named("pow", "exponent")),
    "square": Entry("square"),
    "reciprocal": Entry("reciprocal"),
    "clone": Entry("positive"),
    "eq": Entry("equal", "", "eq"),
    "ne": Entry("not_equal", "not_equal", "ne"),
    "lt": Entry("less", "less", "lt"),
    "le": Entry("less_equal", "less_equal", "le"),
    "gt": Entry("greater", "greater", "gt"),
    "ge": Entry("greater_equal", "greater_equal", "ge"),
    "isnan": Entry("isnan"),
    "isinf": Entry("isinf"),
    "isfinite": Entry("isfinite"),
    "logical_and": Entry("logical_and"),
    "logical_or": Entry("logical_or"),
    "logical_xor": Entry("logical_xor"),
    "logical_not": Entry("logical_not"),
    "bitwise_and": Entry("bitwise_and", "", "and_"),
    "bitwise_or": Entry("bitwise_or", "", "or_"),
    "bitwise_xor": Entry("bitwise_xor", "", "xor"),
    "bitwise_not": Entry("invert", "", "invert"),
    "where": Entry("where", torch_adapter=_named("where", "input", "other")),
    "maximum": Entry("maximum", torch_adapter=_named("maximum", "other")),
    "minimum": Entry("minimum", torch_adapter=_named("minimum", "other")),
    "clamp": Entry("clip", "clip", "", _named("clamp", "min", "max"), _numpy_clip),
    "lerp": Entry(torch_adapter=_named("lerp", "end", "weight")),
    "nan_to_num": Entry("nan_to_num", "", "", _named("nan_to_num", "nan", "posinf", "neginf"), _numpy_nan_to_num),
    "exp": Entry("exp"),
    "expm1": Entry("expm1"),
    "sqrt": Entry("sqrt"),
    "rsqrt": Entry(),
    "tanh": Entry("tanh"),
    "sigmoid": Entry(torch="expit"),
    "silu": Entry(torch_adapter=_with_inplace_flag("silu")),
    "relu": Entry(torch_adapter=_with_inplace_flag("relu")),
}


def operators() -> Iterator[tuple[str, Spelling]]:
    """The spellings of Python's operators, by their names in `operator`."""
    yield "getitem", Spelling(adapter=index)
    yield "setitem", Spelling(adapter=_set_item)
    for name, entry in OPERATIONS.items():
        if entry.symbol:
            yield entry.symbol, Spelling(name)
            if hasattr(operator, in_place := "i" + entry.symbol.rstrip("_")):
                yield in_place, Spelling(name, in_place=True)


def _set_item(array: Any, key: Any, value: Any) -> None:
    if isinstance(key, bool) or getattr(getattr(key, "dtype", None), "itemsize", None) is None:
        # With `...` at the end, NumPy gives a view also of a single element.
        items = key if type(key) is tuple else (key,)
        assign(index(array, items if any(item is ... for item in items) else (*items, ...)), value)
    elif str(key.dtype).endswith("bool") and key.shape == array.shape and type(value) in (bool, int, float):
        if type(value) is not bool and (
            "bool" in str(array.dtype) or ("int" in str(array.dtype) and type(value) is float)
        ):
            raise Unfusable("the value has another kind than the array")
        assign(array, WHERE(key, value, array))
    else:
        raise Unfusable("an array as an index is fused only as a mask, with a number as the value")


def method(adapter: Adapter) -> Spelling:
    return Spelling(adapter=adapter)


def attribute(adapter: Adapter) -> Spelling:
    return Spelling(adapter=adapter, is_property=True)
