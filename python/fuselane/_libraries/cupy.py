"""CuPy: NumPy's spellings on its own functions, and what the engine needs from it."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import cupy
import numpy

from .. import _native
from .._dtypes import CODES
from .._vocabulary import attribute
from .numpy import copy, restore
from .numpy_spellings import counterpart_in, dtype_of, vocabulary_of

__all__ = ["copy", "dtype_of", "restore"]

ARRAY_TYPES = (cupy.ndarray,)
CONSTANT_TYPES = ()
VOCABULARY = {
    **vocabulary_of(cupy),
    "device": attribute(lambda array: cupy.cuda.Device(_native.describe(array)[2][1])),
    # `cupy.where` is Python around this kernel.
    cupy._sorting.search._where_ufunc: _native.Spelling("where"),
}
PURE_IDS = set(map(id, [*VOCABULARY, cupy.ndarray]))
# These insist on real arrays. NumPy's namesakes take proxies and CuPy arrays alike.
REDIRECTED = {
    id(function): getattr(numpy, name)
    for name, function in vars(cupy).items()
    if isinstance(function, FunctionType) and function in VOCABULARY and name != "where" and hasattr(numpy, name)
}
TRACED_FACTORIES: dict[int, Any] = {}
permute, expand, reshape = cupy.transpose, cupy.broadcast_to, cupy.reshape
counterpart = functools.partial(counterpart_in, cupy)


@functools.cache
def _code(dtype: Any) -> int | None:
    return CODES.get(dtype.name)


def seed_source(gpu: int) -> Callable[[], Any]:
    def draw() -> Any:
        with cupy.cuda.Device(gpu):
            return cupy.random.randint(0, 2**31 - 1, 2, dtype=cupy.int32).view(cupy.int64).reshape(()), 0, 0

    return draw


def describe(array: Any) -> tuple[Any, ...] | None:
    code, data = _code(array.dtype), array.data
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
