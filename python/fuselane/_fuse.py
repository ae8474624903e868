"""`fuse`, and the objects that it returns."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

from . import _analysis, _native, _tracing
from ._explain import Explanation, explain
from ._libraries import loaded_adapters
from ._purity import is_module

Result = TypeVar("Result")

_tracing.install_in_place_operators()
_native.warm_up()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_native.forked)


class FusedFunction(_native.Fused, Generic[Result]):
    """A function whose array operations run as fused kernels. `fuse` makes it."""

    __module__ = "fuselane"
    # What `torch.compile` traces in its place.
    _inlined: Callable[..., Result]
    _takes_out: bool

    def __new__(cls, function: Callable[..., Result], strict: bool = False) -> FusedFunction[Result]:
        is_operation = getattr(function, "__module__", None) == "fuselane" and isinstance(function, FunctionType)
        takes_out = not _analysis.has_parameter(function, "out")
        fused = super().__new__(cls, function, strict, takes_out, is_operation)
        functools.update_wrapper(fused, function, updated=())
        fused._inlined = function
        fused._takes_out = takes_out
        return fused

    if TYPE_CHECKING:

        def __call__(self, *arguments: Any, **keywords: Any) -> Result: ...

    def explain(self, /, *arguments: Any, **keywords: Any) -> Explanation:
        """Runs a call and describes its graph, kernels and breaks. What the kernels overwrite is put back."""
        return explain(self, arguments, keywords)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        is_method = instance is not None and hasattr(type(self.function), "__get__")
        if not is_method or isinstance(self.function, MethodType):
            return self
        return (functools.partial if _tracing.is_compiling() else _BoundFunction)(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        # A decorated function has taken its original's name, and is found by that.
        name: str = getattr(self, "__qualname__", "")
        found = functools.reduce(
            lambda at, part: getattr(at, part, None), name.split("."), sys.modules.get(self.__module__)
        )
        return name if found is self else (FusedFunction, (self.function, self.strict))  # type: ignore[comparison-overlap]

    def __repr__(self) -> str:
        return f"<fused {self.function!r}>"


def _call(self: FusedFunction[Any], /, *arguments: Any, **keywords: Any) -> Any:
    """`torch.compile` can follow only a `__call__` that is written in Python."""
    if not _tracing.is_compiling():
        return _native.Fused.__call__(self, *arguments, **keywords)
    out = keywords.pop("out", None) if self._takes_out else None
    result = self._inlined(*arguments, **keywords)
    return result if out is None else _tracing.copy_results(result, out)


_native.show_method(FusedFunction, "__call__", _call)


class _BoundFunction(functools.partial[Any]):
    """A fused method, with its instance."""

    func: FusedFunction[Any]

    def explain(self, /, *arguments: Any, **keywords: Any) -> Explanation:
        return explain(self.func, (*self.args, *arguments), keywords)


@functools.cache
def _fused_class(original: Any, strict: bool) -> Any:
    def reduce(module: Any, _protocol: int) -> tuple[Any, ...]:
        return _blank_module, (original, strict), module.__getstate__()

    members = {
        "forward": FusedFunction(original.forward, strict),
        "explain": lambda module, /, *arguments, **keywords: module.forward.explain(*arguments, **keywords),
        "__reduce_ex__": reduce,
    }
    return type(original)(f"Fused{original.__name__}", (original,), members)


def _blank_module(original: type, strict: bool) -> Any:
    return object.__new__(_fused_class(original, strict))


@overload
def fuse(function: Callable[..., Result], /, *, strict: bool = False) -> FusedFunction[Result]: ...
@overload
def fuse(*, strict: bool = False) -> Callable[[Callable[..., Result]], FusedFunction[Result]]: ...
def fuse(function: Any = None, /, *, strict: bool = False) -> Any:
    """Makes a function, a method or an `nn.Module` run its array operations as fused kernels.

    The result takes the same arguments, and `out=` unless the function has an `out` of its own. What cannot be
    fused runs in the caller's library; with `strict=True` it raises `TraceError` instead.

    A module gives a module that shares the original's parameters, buffers, hooks and attributes.
    """
    if function is None:
        return functools.partial(fuse, strict=strict)
    if not callable(function):
        raise TypeError(f"fuse needs a function or a module, not {type(function).__name__}")
    # Reading the vocabulary now keeps it out of the first call.
    loaded_adapters()
    if is_module(function) and "forward" not in vars(function):
        module = _blank_module(type(function), strict)
        module.__dict__ = vars(function)
        return module
    return FusedFunction(function, strict)
