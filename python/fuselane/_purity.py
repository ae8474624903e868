"""Values that cannot change, and functions whose result depends on their arguments alone."""

import builtins
import functools
import math
import operator
import sys
from types import (
    BuiltinFunctionType,
    EllipsisType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    NoneType,
)
from typing import Any

from ._libraries import NAMES, loaded_adapters

CONSTANT_TYPES = (NoneType, bool, int, float, complex, str, bytes, range, EllipsisType)
BUILTINS = """abs all any bool complex dict divmod enumerate float int isinstance len list map max min pow range
reversed round slice sorted sum tuple zip"""
OPERATORS = "add sub mul truediv floordiv mod pow neg and_ or_ xor invert eq ne lt le gt ge"
INTROSPECTION = ("globals", "locals", "vars", "eval", "exec", "__import__", "_getframe", "sys", "gc", "inspect")
SELF_CONTAINED = ("random.", "_random.", "logging.", "numpy.random.", "numpy.ufunc", "numpy._Array", "torch._C.")
PURE_IDS = {
    id(function)
    for function in (
        *(getattr(builtins, name) for name in BUILTINS.split()),
        *(getattr(operator, name) for name in OPERATORS.split()),
        *(value for value in vars(math).values() if isinstance(value, BuiltinFunctionType)),
        *(value for value in vars(builtins).values() if isinstance(value, type) and issubclass(value, Exception)),
        functools.reduce,
    )
}


def is_constant(value: Any) -> bool:
    if type(value) is slice:
        return all(type(part) in CONSTANT_TYPES for part in (value.start, value.stop, value.step))
    return type(value) in CONSTANT_TYPES or any(
        issubclass(type(value), adapter.CONSTANT_TYPES) for adapter in loaded_adapters()
    )


def is_array(value: Any) -> bool:
    return any(type(value) in adapter.ARRAY_TYPES for adapter in loaded_adapters())


class Pure:
    """The base of callable objects that never change, and whose result depends on their arguments alone."""


def is_pure(value: Any) -> bool:
    """Whether it is vocabulary, or a function or type that is known to be pure."""
    is_listed = id(value) in PURE_IDS or issubclass(type(value), Pure)
    return is_listed or any(id(value) in adapter.PURE_IDS for adapter in loaded_adapters())


def is_vocabulary(value: Any) -> bool:
    """For a method's name, and for a bound method, which is a new object each time."""
    return isinstance(value, str | BuiltinFunctionType) and any(
        value in adapter.VOCABULARY for adapter in loaded_adapters()
    )


def traceable_form(function: Any) -> Any:
    """For a pure function that refuses proxies, one that means the same and takes them; otherwise None."""
    if isinstance(function, MethodDescriptorType):
        return lambda array, /, *arguments, **keywords: getattr(array, function.__name__)(*arguments, **keywords)
    return next(filter(None, (adapter.REDIRECTED.get(id(function)) for adapter in loaded_adapters())), None)


def traced_factory(function: Any) -> Any:
    """For a function that makes an array from numbers, and so would meet no proxy, one that makes a proxy."""
    return next(filter(None, (adapter.TRACED_FACTORIES.get(id(function)) for adapter in loaded_adapters())), None)


def replaced_members(module: ModuleType) -> dict[str, Any]:
    """Those of a library's functions that have one of the two forms above."""
    tables = [table for adapter in loaded_adapters() for table in (adapter.REDIRECTED, adapter.TRACED_FACTORIES)]
    forms = {key: form for table in tables for key, form in table.items()}
    return {name: forms[id(member)] for name, member in vars(module).items() if id(member) in forms}


def may_hold_arrays(value: Any) -> bool:
    """Whether code could get at a user's arrays through it. The libraries' functions and generators lead to none."""
    if isinstance(value, BuiltinFunctionType | MethodType) and not isinstance(value.__self__, ModuleType | NoneType):
        return may_hold_arrays(value.__self__)
    if isinstance(value, BuiltinFunctionType | ModuleType | type):
        module = value.__name__ if isinstance(value, ModuleType) else value.__module__ or "torch"
        return value.__name__ in INTROSPECTION or not _is_known_package(module)
    if isinstance(value, FunctionType):
        return bool(value.__closure__) or not is_library_code(value)
    return not f"{type(value).__module__}.{type(value).__name__}".startswith(SELF_CONTAINED)


def is_autograd_function(value: Any) -> bool:
    torch, owner = (
        sys.modules.get("torch"),
        getattr(value, "__self__", value) if isinstance(value, MethodType | BuiltinFunctionType) else value,
    )
    return torch is not None and isinstance(owner, type) and issubclass(owner, torch.autograd.Function)


def _is_known_package(module: Any) -> bool:
    package = str(module).partition(".")[0]
    return package in (*NAMES, "scipy", "fuselane") or package in sys.stdlib_module_names


def is_library_code(function: FunctionType) -> bool:
    """Whether looking inside would find only impure code, which takes proxies all the same."""
    module = function.__globals__.get("__name__", "")
    return _is_known_package(module) and not module.startswith("torch.nn.modules")


def refuses_proxies(value: Any) -> bool:
    """Whether it is native code that follows none of the libraries' dispatch protocols."""
    if value is memoryview or is_autograd_function(value) or isinstance(value, MethodDescriptorType):
        return True
    is_native = not isinstance(getattr(type(value), "__call__", None), FunctionType)  # noqa: B004
    if not callable(value) or not is_native or isinstance(value, type | FunctionType | MethodType | functools.partial):
        return False
    if isinstance(value, BuiltinFunctionType):
        # A bound method has no module of its own.
        return value.__name__ == "from_numpy" or not _is_known_package(
            value.__module__ or type(value.__self__).__module__
        )
    return not _is_known_package(type(value).__module__)


def is_module(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)
