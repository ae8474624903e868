"""Turns torch and NumPy code into single fused kernels, at run time, for CPU vector units and NVIDIA GPUs."""

from typing import TYPE_CHECKING, Any

from . import _native, _operations
from ._errors import (
    DeviceError,
    DimensionError,
    DTypeError,
    FuselaneError,
    GradientError,
    OutputError,
    ShapeError,
    TraceError,
)
from ._explain import Break, Explanation, Kernel
from ._fuse import FusedFunction, fuse
from ._info import Backend, Info, Stats, info, stats
from ._native import set_num_threads, synchronize

__version__ = _native.VERSION
__all__ = [
    "Backend",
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
    "OutputError",
    "ShapeError",
    "Stats",
    "TraceError",
    "fuse",
    "info",
    "set_num_threads",
    "stats",
    "synchronize",
]
__all__ += _operations.ALL
globals().update(_operations.ALL)

if TYPE_CHECKING:

    def __getattr__(name: str) -> FusedFunction[Any]: ...
