"""What NumPy's functions, methods and attributes mean. CuPy shares them."""

import functools
import math
import operator
from types import ModuleType
from typing import Any

import numpy as np

from .. import _forms, _indexing, _native, _rearranging
from .._dtypes import DTYPE_NAMES, FIRST_COMPLEX, code_of
from .._errors import Unfusable
from .._forms import CLAMP, CLONE, FORMS, is_complex
from .._native import Spelling, describe, index, reinterpret
from .._rearranging import CONTIGUOUS, dimension, flattened, reshaped, shape_of, size_of, spread
from .._vocabulary import OPERATIONS, Adapter, attribute, method
from . import numpy_reductions

NAN_TO_NUM, NAN_TO_NUM_, CONJ = Spelling("nan_to_num"), Spelling("nan_to_num", in_place=True), Spelling("conj_physical")
HOST = ("numpy", None)


@functools.cache
def dtype_of(code: int) -> Any:
    if DTYPE_NAMES[code] == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    # NumPy has no complex32.
    if DTYPE_NAMES[code] == "complex32":
        raise Unfusable("NumPy has no complex32")
    return np.dtype(DTYPE_NAMES[code])


def _astype(array: Any, dtype: Any, *, copy: bool = True) -> Any:
    code = code_of(np.dtype(dtype))
    return _native.cast(array, code) if copy or code != describe(array)[0] else array


def _transpose(array: Any, *order: Any, axes: Any = None) -> Any:
    order = order or (axes,)
    return _rearranging.reversed_dimensions(array) if order == (None,) else _rearranging.permuted(array, *order)


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    return CLAMP(a, min if a_min is None else a_min, max if a_max is None else a_max)


def _nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    return (NAN_TO_NUM if copy else NAN_TO_NUM_)(x, nan, posinf, neginf)


def _real(val: Any) -> Any:
    return reinterpret(val, "real", getattr, "real") if is_complex(val) else val


def _imag(val: Any) -> Any:
    return reinterpret(val, "imag", getattr, "imag") if is_complex(val) else _forms.full_like(val, 0)


def _view(array: Any, dtype: Any) -> Any:
    return reinterpret(array, code_of(dtype), lambda array, dtype: array.view(dtype), dtype)


def _flip(m: Any, axis: Any = None) -> Any:
    rank = len(shape_of(m))
    flipped = range(rank) if axis is None else [dimension(dim, rank) for dim in spread((axis,))]
    return index(m, tuple(slice(None, None, -1 if dim in flipped else 1) for dim in range(rank)))


def _roll(a: Any, shift: Any, axis: Any = None) -> Any:
    return _rearranging.roll(a, [shift] * len(axis) if type(shift) is int and isinstance(axis, tuple) else shift, axis)


def _pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    widths = np.broadcast_to(pad_width, (len(shape_of(array)), 2))
    if widths.dtype.kind != "i" or (widths < 0).any():
        raise Unfusable("a width is not a count")
    return _rearranging.pad(array, widths[::-1].ravel().tolist(), mode, constant_values)


def _split(ary: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    if type(indices_or_sections) is int and size_of(ary, axis) % max(indices_or_sections, 1):
        raise Unfusable("the parts would differ in size")
    return list(_rearranging.sections(ary, indices_or_sections, axis))


def _concatenate(arrays: Any, axis: Any = 0) -> Any:
    return _rearranging.cat([flattened(array) for array in arrays]) if axis is None else _rearranging.cat(arrays, axis)


def _polyval(p: Any, x: Any) -> Any:
    """The coefficients are an array, so they can widen the result."""
    return _forms.polyval(p if type(p) is _native.Traced else list(np.asarray(p)), x)


def _take(a: Any, indices: Any, axis: int | None = None) -> Any:
    if not getattr(indices, "ndim", 0):
        raise Unfusable("its index is no array")
    return (
        _indexing.take(a, indices)
        if axis is None
        else _native.indexed("take", (True,), axis, _indexing.index_of(indices), a)
    )


def _angle(z: Any, deg: bool = False) -> Any:
    angle = Spelling("angle")(z)
    return angle * (180 / math.pi) if deg else angle


def _full(shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    return _native.full(
        HOST, spread((shape,)), fill_value, code_of(np.result_type(fill_value) if dtype is None else dtype)
    )


def _arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    own = np.result_type(start, stop or 0, step)
    if dtype is not None and np.dtype(dtype).kind != "f" and own.kind == "f":
        raise Unfusable("NumPy rounds the step")
    return _forms.arange(HOST, start, stop, step, code_of(own if dtype is None else dtype))


FACTORIES: dict[str, Adapter] = {
    "full": _full,
    "empty": lambda shape, dtype=None: _full(shape, 0.0, dtype),
    "zeros": lambda shape, dtype=None: _full(shape, 0.0, dtype),
    "ones": lambda shape, dtype=None: _full(shape, 1.0, dtype),
    "arange": _arange,
}
# These are both functions and methods.
_METHODS: dict[str, Adapter] = {
    **numpy_reductions.METHODS,
    "astype": _astype,
    "transpose": _transpose,
    "swapaxes": lambda a, axis1, axis2: _rearranging.swapped(a, axis1, axis2),
    "squeeze": lambda a, axis=None: _rearranging.squeezed(a, axis, must_be_one=True),
    "reshape": reshaped,
    "ravel": lambda a: flattened(a if _native.is_contiguous(a) else CONTIGUOUS(a)),
    "repeat": lambda a, repeats, axis=None: _rearranging.repeat_each(a, repeats, axis),
    "take": _take,
    "clip": _clip,
    "round": lambda a, decimals=0: _forms.rounded(a, decimals),
}
_FUNCTIONS: dict[str, Adapter] = {
    **_METHODS,
    **numpy_reductions.FUNCTIONS,
    "take_along_axis": lambda arr, indices, axis=-1: _indexing.take_along(arr, indices, axis),
    "bincount": lambda x, weights=None, minlength=0: _indexing.bincount(x, weights, minlength),
    "around": _METHODS["round"],
    "nan_to_num": _nan_to_num,
    "frexp": FORMS["frexp"],
    "divmod": lambda x1, x2: (x1 // x2, x1 % x2),
    "real": _real,
    "imag": _imag,
    "angle": _angle,
    "polyval": _polyval,
    "full_like": lambda a, fill_value, dtype=None: _forms.full_like(a, fill_value, dtype=dtype),
    "empty_like": lambda a, dtype=None: _forms.full_like(a, 0, dtype=dtype),
    "zeros_like": lambda a, dtype=None: _forms.full_like(a, 0, dtype=dtype),
    "ones_like": lambda a, dtype=None: _forms.full_like(a, 1, dtype=dtype),
    "expand_dims": lambda a, axis: _rearranging.sliced(a, axis, None),
    "moveaxis": _rearranging.moved,
    "broadcast_to": lambda array, shape: _native.expand(array, spread((shape,))),
    "flip": _flip,
    "flipud": lambda m: _flip(m, 0),
    "fliplr": lambda m: _flip(m, 1),
    "roll": _roll,
    "tile": _rearranging.tile,
    "diff": lambda a, n=1, axis=-1, prepend=None, append=None: _rearranging.diff(a, n, axis, prepend, append),
    "pad": _pad,
    "split": _split,
    "array_split": lambda ary, indices_or_sections, axis=0: list(_rearranging.sections(ary, indices_or_sections, axis)),
    "concatenate": _concatenate,
    "stack": lambda arrays, axis=0: _rearranging.stack(arrays, axis),
    "hstack": lambda tup: _rearranging.cat(tup, int(tup[0].ndim > 1)),
    "vstack": lambda tup: _rearranging.cat([part[None] if part.ndim == 1 else part for part in tup]),
    "copy": lambda a: CLONE(a) if shape_of(a) else CONTIGUOUS(a),
    "shape": shape_of,
    "size": lambda a: math.prod(shape_of(a)),
    "ndim": lambda a: len(shape_of(a)),
}


def vocabulary_of(namespace: ModuleType) -> dict[Any, Spelling]:
    functions = {alias: Spelling(name) for name, entry in OPERATIONS.items() for alias in entry.numpy.split()}
    functions.update({name: method(adapter) for name, adapter in _FUNCTIONS.items()})
    return {
        **{getattr(namespace, name): spelling for name, spelling in functions.items() if hasattr(namespace, name)},
        **{getattr(namespace.linalg, name, None): method(form) for name, form in numpy_reductions.LINALG.items()},
        **{getattr(operator, name): spelling for name, spelling in _forms.operators(_indexing.get_item)},
        **{name: functions[name] for name in _METHODS},
        **dict.fromkeys(("conj", "conjugate"), method(lambda array: CONJ(array) if is_complex(array) else array)),
        namespace.add.at: method(_indexing.add_at),
        operator.pos: CLONE,
        divmod: functions["divmod"],
        "fill": method(_native.assign),
        "view": method(_view),
        # Unlike `np.copy`, the method gives row-major order.
        "copy": method(lambda array: CONTIGUOUS(array)),
        "flatten": method(lambda array: _native.rearrange("reshape", [-1], array)),
        "T": attribute(_rearranging.reversed_dimensions),
        "mT": attribute(lambda array: _rearranging.swapped(array, -1, -2)),
        "real": attribute(_real),
        "imag": attribute(_imag),
        "shape": attribute(shape_of),
        "ndim": attribute(_FUNCTIONS["ndim"]),
        "size": attribute(_FUNCTIONS["size"]),
        "dtype": attribute(lambda array: dtype_of(describe(array)[0])),
        "itemsize": attribute(lambda array: array.dtype.itemsize),
        "nbytes": attribute(lambda array: array.size * array.itemsize),
    }


def scipy_vocabulary(special: ModuleType) -> dict[Any, Spelling]:
    """Each of SciPy's ufuncs has loops for its own few types, so it is asked which one it would take."""

    def spelling(name: str, ufunc: Any) -> Spelling:
        operation = Spelling(name)

        def adapter(*operands: Any) -> Any:
            kinds = [type(x) if type(x) in (int, float) else np.result_type(getattr(x, "dtype", x)) for x in operands]
            code = code_of(ufunc.resolve_dtypes((*kinds, None))[-1])
            if code >= FIRST_COMPLEX and name not in ("expm1", "log1p"):
                raise Unfusable("it is fused only for real numbers")
            return operation(*(x.astype(dtype_of(code)) if hasattr(x, "dtype") else x for x in operands))

        return method(adapter)

    listed = {name: getattr(special, entry.scipy) for name, entry in OPERATIONS.items() if entry.scipy}
    return {ufunc: spelling(name, ufunc) for name, ufunc in listed.items() if isinstance(ufunc, np.ufunc)}


def counterpart_in(namespace: ModuleType, name: str) -> Any:
    """The function that does the operation `fuselane.name`, where one means the same."""
    names = OPERATIONS[name].numpy.split() if name in OPERATIONS else []
    return getattr(namespace, names[0] if names else name) if names or name in ("frexp", "arange", "polyval") else None
