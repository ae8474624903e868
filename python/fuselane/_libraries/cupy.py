"""CuPy: NumPy's spellings on its own functions, and what the engine needs from it."""

from typing import Any

import cupy
import numpy

from .. import _native
from .._vocabulary import DTYPE_NAMES, attribute
from .numpy import copy, dtype_of, restore, vocabulary_of

__all__ = ["copy", "dtype_of", "restore"]

ARRAY_TYPES = (cupy.ndarray,)
CONSTANT_TYPES = ()
VOCABULARY = {
    **vocabulary_of(cupy),
    "device": attribute(lambda array: cupy.cuda.Device(_native.describe(array)[2])),
    # `cupy.where` is Python around this kernel.
    cupy._sorting.search._where_ufunc: _native.Spelling("where"),
}
PURE_IDS = set(map(id, [*VOCABULARY, cupy.ndarray]))
# These insist on real arrays. NumPy's namesakes take proxies and CuPy arrays alike.
REDIRECTED = {
    id(getattr(cupy, name)): getattr(numpy, name)
    for name in ("broadcast_to", "copy", "expand_dims", "nan_to_num", "ndim", "shape", "size", "squeeze", "swapaxes")
}
CODES = {cupy.dtype(name): code for code, name in enumerate(DTYPE_NAMES) if name != "bfloat16"}
permute, expand = cupy.transpose, cupy.broadcast_to


def describe(array: Any) -> tuple[Any, ...] | None:
    code = CODES.get(array.dtype)
    if code is None and array.dtype.name == "bfloat16":
        code = DTYPE_NAMES.index("bfloat16")
    data = array.data
    return None if code is None else (data.ptr, code, array.shape, array.strides, data.device_id, False)


def stream(gpu: int) -> Any:
    return cupy.cuda.get_current_stream(gpu).ptr


def _allocate(shape: tuple[int, ...], dtype: Any, gpu: int) -> Any:
    if cupy.cuda.runtime.getDevice() != gpu:
        with cupy.cuda.Device(gpu):
            return _allocate(shape, dtype, gpu)
    return cupy.ndarray(shape, dtype)


def allocator(code: int, shape: tuple[int, ...], strides: tuple[int, ...], gpu: int) -> tuple[Any, tuple[Any, ...]]:
    """As in CuPy itself, results are row-major."""
    return _allocate, (shape, dtype_of(code), gpu)
