"""The forms of operations that take more than operands, with torch's names and meaning, for arrays of any library.

A form that is not here raises `Unfusable` or `TypeError`, and is a break.
"""

import math
import operator
from collections.abc import Iterator
from typing import Any

from . import _native
from ._dtypes import CODES, FIRST_COMPLEX, FIRST_FLOAT, code_of
from ._errors import Unfusable
from ._native import Spelling, assign, describe, index
from ._vocabulary import OPERATIONS, Adapter

Location = tuple[str, int | None]
CLAMP, CLONE, LOGIT, ROUND, WHERE = map(Spelling, ("clamp", "clone", "logit", "round", "where"))
MANTISSA, EXPONENT = Spelling("mantissa"), Spelling("exponent")
DIVISIONS = {None: Spelling("div"), "floor": Spelling("floor_divide"), "trunc": Spelling("trunc_divide")}
GELUS = {"none": Spelling("gelu"), "tanh": Spelling("gelu_tanh")}


def is_complex(array: Any) -> bool:
    return describe(array)[0] >= FIRST_COMPLEX


def chosen(options: dict[Any, Spelling], choice: Any) -> Spelling:
    if choice not in options:
        raise Unfusable(f"{choice!r} is not one of {list(options)}")
    return options[choice]


def _scaled(name: str) -> Adapter:
    plain, scaled = Spelling(name), Spelling(f"{name}_scaled")
    return lambda input, other, *, alpha=1: plain(input, other) if alpha == 1 else scaled(input, other, alpha)


def rounded(input: Any, decimals: int = 0) -> Any:
    if decimals == 0:
        return ROUND(input)
    if describe(input)[0] < FIRST_FLOAT or abs(decimals) > 22:
        raise Unfusable("it rounds integers to tens, or to very many places")
    scale = 10.0 ** abs(decimals)
    return ROUND(input * scale) / scale if decimals > 0 else ROUND(input / scale) * scale


def _within(input: Any, low: float, high: float) -> Any:
    """Unlike `clamp`, it tries the lower bound first."""
    return WHERE(input < low, low, WHERE(input > high, high, input))


# For the operations of the table that have more parameters than operands.
ADAPTERS: dict[str, Adapter] = {
    "add": _scaled("add"),
    "sub": _scaled("sub"),
    "div": lambda input, other, *, rounding_mode=None: chosen(DIVISIONS, rounding_mode)(input, other),
    "round": lambda input, *, decimals=0: rounded(input, decimals),
    "logit": lambda input, eps=None: LOGIT(input if eps is None else _within(input, eps, 1 - eps)),
    "gelu": lambda input, approximate="none": chosen(GELUS, approximate)(input),
}


def _own_code(array: Any, dtype: Any) -> int:
    return describe(array)[0] if dtype is None else code_of(dtype)


def full_like(input: Any, fill_value: Any, *, dtype: Any = None) -> Any:
    return _native.full_like(input, fill_value, _own_code(input, dtype))


def random_like(input: Any, is_normal: bool, dtype: Any) -> Any:
    code, (_, shape, location, _) = _own_code(input, dtype), describe(input)
    return _native.full_like(input, _native.random(location, shape, code, is_normal), code)


def dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if not 0 <= p <= 1:
        raise ValueError(f"a dropout probability must be from 0 to 1, not {p}")
    if not training or p == 0:
        return input
    _, shape, location, _ = describe(input)
    result = _native.dropout(input, p, _native.random(location, shape, CODES["float32"], False))
    return assigned(input, result) if inplace else result


def arange(location: Location, start: Any, end: Any, step: Any, code: int) -> Any:
    if end is None:
        start, end = 0, start
    if not all(type(number) in (int, float) and math.isfinite(number) for number in (start, end, step)) or step == 0:
        raise Unfusable("its bounds and step are not finite plain numbers, or the step is 0")
    span = end - start
    count = -(-span // step) if type(span) is type(step) is int else math.ceil(span / step)
    if not 0 <= count < 2**62:
        raise Unfusable("the step leads away from the end")
    return _native.arange(location, count, start, step, code)


def polyval(p: Any, x: Any) -> Any:
    """Coefficients run from the highest degree down."""
    is_array = type(p) is _native.Traced
    result = full_like(x, 0)
    for coefficient in (index(p, (row, ...)) for row in range(len(p))) if is_array else p:
        result = result * x + coefficient
    return result


def debug_print(name: str, x: Any) -> Any:
    if not isinstance(name, str):
        raise Unfusable("its name is no string")
    return _native.effect(x, name)


def assigned(array: Any, source: Any) -> Any:
    assign(array, source)
    return array


def masked_fill(input: Any, mask: Any, value: Any) -> Any:
    if not str(mask.dtype).endswith("bool"):
        raise Unfusable("its mask is not of bools")
    return WHERE(mask, full_like(input, value), input)


FORMS: dict[str, Adapter] = {
    "frexp": lambda input: (MANTISSA(input), EXPONENT(input)),
    "masked_fill": masked_fill,
    "polyval": polyval,
    "bitcast": lambda input, dtype: _native.bitcast(input, code_of(dtype)),
    "debug_print": debug_print,
    "clock": lambda x: _native.effect(x, None),
    "full_like": full_like,
    "zeros_like": lambda input, *, dtype=None: full_like(input, 0, dtype=dtype),
    "ones_like": lambda input, *, dtype=None: full_like(input, 1, dtype=dtype),
    "rand_like": lambda input, *, dtype=None: random_like(input, False, dtype),
    "randn_like": lambda input, *, dtype=None: random_like(input, True, dtype),
    "dropout": dropout,
}


def _set_item(array: Any, key: Any, value: Any) -> None:
    if isinstance(key, bool) or getattr(getattr(key, "dtype", None), "itemsize", None) is None:
        # With `...` at the end, NumPy gives a view also of a single element.
        items = key if type(key) is tuple else (key,)
        assign(index(array, items if any(item is ... for item in items) else (*items, ...)), value)
    elif key.shape == array.shape and type(value) in (bool, int, float):
        assign(array, masked_fill(array, key, value))
    else:
        raise Unfusable("an array as an index is fused only as a mask, with a number as the value")


def operators(get_item: Adapter) -> Iterator[tuple[str, Spelling]]:
    """The spellings of Python's operators, by their names in `operator`."""
    yield "getitem", Spelling(adapter=get_item)
    yield "setitem", Spelling(adapter=_set_item)
    for name, entry in OPERATIONS.items():
        if entry.symbol:
            yield entry.symbol, Spelling(name)
            if hasattr(operator, in_place := "i" + entry.symbol.rstrip("_")):
                yield in_place, Spelling(name, in_place=True)
