"""The operations that run alone, as `fuselane.exp` and so on. Each is a fused function with torch's parameters."""

import sys
from collections.abc import Callable
from typing import Any

from . import _forms, _native
from ._dtypes import CODES, code_of
from ._errors import DTypeError
from ._forms import ADAPTERS, FORMS
from ._fuse import FusedFunction
from ._indexing import INDEXING
from ._libraries import loaded_adapters
from ._native import Spelling
from ._purity import PURE_IDS
from ._rearranging import REARRANGEMENTS
from ._reductions import REDUCTIONS
from ._vocabulary import OPERATIONS, method, parameters_of, torch_style


def _arange(start: Any, end: Any = None, step: Any = 1, *, dtype: Any = None, device: Any = None) -> Any:
    """Its library is that of `dtype` or `device`; else of the fused call's first array; else torch, if loaded."""
    location = _native.location()
    is_numpy_type = dtype is not None and not str(dtype).startswith("torch.") and not isinstance(dtype, str)
    names_torch = device is not None or str(dtype).startswith("torch.")
    if names_torch or (not is_numpy_type and (location[0] == "torch" if location else "torch" in sys.modules)):
        from ._libraries import torch_factories

        gpu = location[1] if location and device is None else None
        return torch_factories.arange(start, end, step, dtype=dtype, device=device if gpu is None else gpu)
    is_whole = all(type(number) is not float for number in (start, end, step))
    code = CODES["int64" if is_whole else "float64"] if dtype is None else code_of(dtype)
    return _forms.arange(location if location and location[0] != "torch" else ("numpy", None), start, end, step, code)


def _view(name: str) -> Spelling:
    """Outside torch's and NumPy's own spellings, these give fresh arrays."""
    return Spelling(name, parameters=["input"])


def _in_library(name: str) -> Callable[..., Any]:
    """What does the operation when kernels cannot: under `torch.func`, or on a subclass."""

    def unfused(*arguments: Any, **keywords: Any) -> Any:
        values = [
            part
            for value in (*arguments, *keywords.values())
            for part in (value if type(value) in (tuple, list) else [value])
        ]
        for adapter in loaded_adapters():
            is_own = any(isinstance(value, adapter.ARRAY_TYPES) for value in values)
            if (is_own or name == "arange") and (function := adapter.counterpart(name)):
                return function(*arguments, **keywords)
        kinds = ", ".join(
            f"{type(value).__name__}{f' of {value.dtype}' if hasattr(value, 'dtype') else ''}" for value in values
        )
        raise DTypeError(f"fuselane.{name} cannot take these arguments: {kinds}")

    unfused.__name__ = name
    return unfused


def _operation(name: str, spelling: Spelling, parameters: str) -> FusedFunction[Any]:
    unfused = _in_library(name)

    def operation(*arguments: Any, **keywords: Any) -> Any:
        return _native.call(spelling, unfused, *arguments, **keywords)

    operation.__name__ = operation.__qualname__ = name
    operation.__module__, operation.__doc__ = "fuselane", f"{name}({parameters}), as one kernel or as a part of one."
    fused = FusedFunction(operation)

    def inlined(*arguments: Any, **keywords: Any) -> Any:
        from ._libraries.dynamo import compiled_call

        return compiled_call(name, fused, arguments, keywords)

    fused._inlined = inlined
    PURE_IDS.update((id(operation), id(fused)))
    return fused


def operation(form: Callable[..., Any]) -> FusedFunction[Any]:
    """A function on proxies as one that takes any arrays, alone or as a part of a fused function."""
    fused = _operation(form.__name__.lstrip("_"), method(form), "...")
    vars(fused)["form"] = form
    return fused


def _all_operations() -> dict[str, FusedFunction[Any]]:
    listed = {
        name: _operation(name, torch_style(name, ADAPTERS.get(name)), ", ".join(parameters_of(name)))
        for name, entry in OPERATIONS.items()
        if entry.torch is not None
    }
    for name, operation in {"real": "real", "imag": "imag", "conj": "conj_physical", "detach": "detach"}.items():
        listed[name] = _operation(name, _view(operation), "input")
    for name, form in {**FORMS, **REARRANGEMENTS, **REDUCTIONS, **INDEXING, "arange": _arange}.items():
        code = form.__code__
        listed[name] = _operation(
            name, method(form), ", ".join(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
        )
    return listed


ALL = _all_operations()
