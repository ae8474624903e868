"""Turns torch and NumPy code into single fused kernels, at run time, for CPU vector units and NVIDIA GPUs."""

import importlib
from typing import Any

from . import _native, _operations
from ._errors import (
    BoundsError,
    DeviceError,
    DimensionError,
    DTypeError,
    FuselaneError,
    GradientError,
    OrderError,
    OutputError,
    ShapeError,
    TraceError,
)
from ._explain import Break, Explanation, Kernel, ModelExplanation
from ._explain import explain_model as explain
from ._foreach import foreach
from ._fuse import FusedFunction, fuse
from ._info import Backend, Info, Stats, info, stats
from ._native import set_num_threads, synchronize
from ._segments import Segments

__version__ = _native.VERSION
__all__ = [
    "Backend",
    "BoundsError",
    "Break",
    "DTypeError",
    "DeviceError",
    "DimensionError",
    "Explanation",
    "FusedFunction",
    "FuselaneError",
    "GradientError",
    "Info",
    "Kernel",
    "ModelExplanation",
    "OrderError",
    "OutputError",
    "Segments",
    "ShapeError",
    "Stats",
    "TraceError",
    "explain",
    "foreach",
    "fuse",
    "info",
    "set_num_threads",
    "stats",
    "synchronize",
]
__all__ += _operations.ALL
globals().update(_operations.ALL)


def __getattr__(name: str) -> Any:
    """These modules are imported on first use, since two of them need torch."""
    if name in ("optim", "pyg", "torch_scatter"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module 'fuselane' has no attribute {name!r}")
