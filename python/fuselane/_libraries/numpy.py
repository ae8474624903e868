"""NumPy: its spellings, and what the engine needs from it. CuPy shares the spellings."""

import functools
import math
import operator
from types import ModuleType
from typing import Any

import numpy as np

from .. import _native, _rearranging
from .._errors import Unfusable
from .._native import Spelling, describe
from .._rearranging import shape_of
from .._vocabulary import DTYPE_NAMES, OPERATIONS, attribute, method, operators

ARRAY_TYPES = (np.ndarray,)
CONSTANT_TYPES = (np.dtype, np.number, np.bool_)
CLONE = Spelling("clone")


@functools.cache
def dtype_of(code: int) -> Any:
    if DTYPE_NAMES[code] == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(DTYPE_NAMES[code])


def _astype(array: Any, dtype: Any, *, copy: bool = True) -> Any:
    dtype = np.dtype(dtype)
    if dtype.name not in DTYPE_NAMES or not dtype.isnative:
        raise Unfusable(f"{dtype} is not a type that fuselane has")
    code = DTYPE_NAMES.index(dtype.name)
    return _native.cast(array, code) if copy or code != describe(array)[0] else array


def _transpose(array: Any, *order: Any, axes: Any = None) -> Any:
    order = order or (axes,)
    return _rearranging.reversed_dimensions(array) if order == (None,) else _rearranging.permuted(array, *order)


def vocabulary_of(namespace: ModuleType) -> dict[Any, Spelling]:
    functions = {
        "astype": method(_astype),
        "transpose": method(_transpose),
        "swapaxes": method(lambda array, axis1, axis2: _rearranging.swapped(array, axis1, axis2)),
        "squeeze": method(lambda array, axis=None: _rearranging.squeezed(array, axis, must_be_one=True)),
        "expand_dims": method(lambda array, axis: _rearranging.sliced(array, axis, None)),
        "broadcast_to": method(lambda array, shape: _native.expand(array, _rearranging.spread((shape,)))),
        "copy": method(lambda array: CLONE(array)),
        "shape": method(shape_of),
        "size": method(lambda array: math.prod(shape_of(array))),
        "ndim": method(lambda array: len(shape_of(array))),
    }
    for name, entry in OPERATIONS.items():
        # NumPy's `nan_to_num` has another parameter among the operands.
        spelling = Spelling(None if name == "nan_to_num" else name, entry.numpy_adapter)
        functions.update(dict.fromkeys(entry.numpy.split(), spelling))
    return {
        **{getattr(namespace, name): spelling for name, spelling in functions.items() if hasattr(namespace, name)},
        **{getattr(operator, name): spelling for name, spelling in operators()},
        **{name: functions[name] for name in ("astype", "transpose", "swapaxes", "squeeze", "clip")},
        operator.pos: CLONE,
        "fill": method(_native.assign),
        "T": attribute(_rearranging.reversed_dimensions),
        "mT": attribute(lambda array: _rearranging.swapped(array, -1, -2)),
        "shape": attribute(shape_of),
        "ndim": attribute(lambda array: len(shape_of(array))),
        "size": attribute(lambda array: math.prod(shape_of(array))),
        "dtype": attribute(lambda array: dtype_of(describe(array)[0])),
        "itemsize": attribute(lambda array: array.dtype.itemsize),
        "nbytes": attribute(lambda array: array.size * array.itemsize),
        # Unlike `np.copy`, the method gives row-major order, which is the same for up to one dimension.
        "copy": method(lambda array: CLONE(array) if array.ndim < 2 else _refuse("it reorders the elements")),
    }


def _refuse(reason: str) -> Any:
    raise Unfusable(reason)


VOCABULARY = {**vocabulary_of(np), "device": attribute(lambda array: "cpu")}
PURE_IDS = set(map(id, [*VOCABULARY, *np.sctypeDict.values(), np.ndarray, np.dtype, np.finfo, np.iinfo]))
REDIRECTED: dict[int, Any] = {}
permute, expand = np.transpose, np.broadcast_to


def allocator(code: int, shape: tuple[int, ...], strides: tuple[int, ...], gpu: None) -> tuple[Any, tuple[()]]:
    """The engine allocates through NumPy's C interface, and needs only the dtype."""
    return dtype_of(code), ()


def copy(array: Any) -> Any:
    return array.copy("K")


def restore(array: Any, saved: Any) -> None:
    array[...] = saved
