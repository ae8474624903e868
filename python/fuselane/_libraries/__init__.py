"""One adapter module for each array library. None is imported before the user has imported its library."""

import importlib
import sys
from typing import Any

NAMES = ("numpy", "torch", "cupy")
_loaded: dict[str, Any] = {}


def loaded_adapters() -> Any:
    for name in NAMES:
        if name not in _loaded and sys.modules.get(name):
            _loaded[name] = importlib.import_module(f"{__name__}.{name}")
    if "numpy" in _loaded:
        _loaded["numpy"].refresh()
    return tuple(_loaded.values())


def adapter_of(array: Any) -> Any:
    return next(adapter for adapter in loaded_adapters() if type(array) in adapter.ARRAY_TYPES)
