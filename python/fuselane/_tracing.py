"""The rare paths of tracing, which the native tracer leaves to Python."""

import functools
import gc
import operator
import os
import sys
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from . import _bytecode, _native
from ._dtypes import DTYPE_NAMES
from ._errors import FuselaneError, ShapeError, TraceError, Unfusable
from ._explain import Break
from ._libraries import NAMES, loaded_adapters

# Looking for stored proxies stops after this many objects; one that is missed still forwards to its array.
MOST_SEARCHED = 5000


def install_in_place_operators() -> None:
    for name in dir(_native.Traced):
        if name.startswith("_i"):
            setattr(_native.Traced, f"_{name}__", getattr(_native.Traced, name))


def name_of(callee: Any) -> str:
    if isinstance(callee, str):
        return f"`.{callee}`"
    module, name = getattr(callee, "__module__", None) or "", getattr(callee, "__name__", repr(callee))
    package = module.partition(".")[0].lstrip("_")
    return f"`{name}`" if package in ("", "builtins") else f"`{package}.{name}`"


def locate_break(operation: str, reason: str | None) -> Break:
    """The break, at the innermost line that is not in an array library."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in (*NAMES, "fuselane"):
        frame = frame.f_back
    return Break(operation, reason, os.path.basename(frame.f_code.co_filename), frame.f_lineno)


def describe_unusable(value: Any) -> str | None:
    """Words for an array that kernels cannot use as it is; None for anything else."""
    for adapter in loaded_adapters():
        if type(value) in adapter.ARRAY_TYPES:
            is_known = str(value.dtype).removeprefix("torch.") in DTYPE_NAMES
            return "an array without plain memory" if is_known else f"an array of {value.dtype}"
        if issubclass(type(value), adapter.ARRAY_TYPES):
            return f"an array of the subclass {type(value).__name__}"
    return None


def as_number(value: Any, keeps_type: bool) -> tuple[Any, int | None]:
    """An operand that is no array and no plain number, as a plain number and the code of its own type."""
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.generic):
        if value.dtype.name in DTYPE_NAMES:
            return value.item(), DTYPE_NAMES.index(value.dtype.name) if keeps_type else None
    elif type(value) is int:
        return value, None
    raise Unfusable(f"an operand is {describe_unusable(value) or f'a {type(value).__name__}'}")


def python_asks_for_class() -> bool:
    """Whether the caller's current instruction is `isinstance` or `.__class__`, and not a call into native code."""
    frame = sys._getframe(1)
    # torch's transforms hand whatever passes for a tensor to native code.
    if frame.f_globals.get("__name__", "").startswith("torch._functorch"):
        return False
    return frame.f_lasti in _bytecode.class_queries(frame.f_code)


def is_compiling() -> bool:
    """Whether `torch.compile` is tracing the caller."""
    if "torch" not in sys.modules:
        return False
    import torch

    return torch.compiler.is_dynamo_compiling()


def peek(array: Any) -> Any:
    """The number in an array of one element, for a result whose shape depends on it."""
    return _native.peek(array) if type(array) is _native.Traced else array.item()


def copy_results(result: Any, out: Any) -> Any:
    """`out=` for a call that torch runs unfused."""
    results, targets = (side if isinstance(side, tuple | list) else (side,) for side in (result, out))
    if [part.shape for part in results] != [target.shape for target in targets]:
        raise ShapeError("the shapes of `out` are not those of the results")
    for target, part in zip(targets, [part.clone() for part in results], strict=True):
        target.copy_(part)
    return out


def rows(array: Any) -> Iterator[Any]:
    return (operator.getitem(array, row) for row in range(len(array)))


def with_hint(error: BaseException) -> BaseException | None:
    """A clearer error, for one that names the proxy's type."""
    if isinstance(error, FuselaneError) or not isinstance(error, TypeError) or "Traced" not in str(error):
        return None
    hinted = TraceError(
        f"{error}\nThis call needs a real array, and got the stand-in that a fused function computes with. "
        "Make it outside the fused function, or pass np.asarray(x)."
    )
    hinted.__cause__ = error
    return hinted


def _places(holder: Any) -> Iterator[tuple[Any, Callable[[Any], object] | None]]:
    """What an object holds, each with a way to replace it. The newest items of a list come first."""
    if isinstance(holder, list):
        for place in range(len(holder))[: -MOST_SEARCHED - 1 : -1]:
            yield holder[place], functools.partial(holder.__setitem__, place)
    elif isinstance(holder, dict):
        yield from ((item, functools.partial(holder.__setitem__, key)) for key, item in list(holder.items()))
    elif isinstance(holder, tuple):
        yield from ((item, None) for item in holder)
    elif isinstance(holder, CellType):
        for item in gc.get_referents(holder):
            yield item, functools.partial(setattr, holder, "cell_contents")
    elif isinstance(holder, MethodType):
        yield from ((part, None) for part in (holder.__self__, holder.__func__))
    elif isinstance(holder, FunctionType):
        yield holder.__closure__, None
        for name in holder.__globals__.keys() & holder.__code__.co_names:
            yield holder.__globals__[name], functools.partial(holder.__globals__.__setitem__, name)
    if not isinstance(holder, type | ModuleType | FunctionType | MethodType):
        yield getattr(holder, "__dict__", None), None
        for name in getattr(type(holder), "__slots__", ()):
            yield getattr(holder, name, None), functools.partial(object.__setattr__, holder, name)


def settle(result: Any, *roots: Any) -> Any:
    """Puts real arrays where a function has stored proxies: in its result, arguments, closure or globals."""
    pending = [result, *roots]
    seen: set[int] = set()
    for holder in pending:
        for item, replace in _places(holder):
            if replace and (type(item) is _native.Traced or isinstance(item, tuple)):
                real = _native.real(item)
                if real is not item:
                    replace(real)
                    continue
            is_holder = type(item) is not _native.Traced and (gc.is_tracked(item) or type(item) is dict)
            if is_holder and id(item) not in seen and len(seen) < MOST_SEARCHED:
                seen.add(id(item))
                pending.append(item)
    return result
