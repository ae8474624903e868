"""NumPy's spellings of the reductions. CuPy shares them."""

from typing import Any

from .._dtypes import DTYPE_NAMES, code_of
from .._errors import Unfusable
from .._native import describe
from .._reductions import accumulated, as_type, linalg_order, reduced, without_nans
from .._vocabulary import Adapter


def _kind(code: int) -> int:
    return next((rank for rank, word in ((2, "complex"), (1, "float")) if word in DTYPE_NAMES[code]), 0)


def _usual(dtype: Any, name: str, a: Any) -> Any:
    """NumPy does not simply convert first, which shows where `dtype` drops fractions or imaginary parts."""
    if dtype is not None:
        kind, least = _kind(code_of(dtype)), max(_kind(describe(a)[0]), name not in ("sum", "prod"))
        if kind < least or (kind == 2 and name in ("var", "std")):
            raise Unfusable("its `dtype` is of another kind than its result")
    return dtype


def _accumulating(name: str, compute: Adapter = accumulated) -> Adapter:
    return lambda a, axis=None, dtype=None, *, keepdims=False: compute(name, a, axis, keepdims, _usual(dtype, name, a))


def _plain(name: str) -> Adapter:
    return lambda a, axis=None, *, keepdims=False: reduced(name, a, axis, keepdims)


def _spread(name: str) -> Adapter:
    return lambda a, axis=None, dtype=None, *, ddof=0, correction=0, keepdims=False: reduced(
        name, as_type(a, _usual(dtype, name, a)), axis, keepdims, ddof or correction
    )


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    return reduced("vector_norm", x, axis, keepdims, linalg_order(x, ord, axis))


# These are both functions and methods.
METHODS: dict[str, Adapter] = {
    **{name: _accumulating(name) for name in ("sum", "prod", "mean")},
    **{name: _plain(name) for name in ("argmax", "argmin", "any", "all")},
    **{name: _plain(f"a{name}") for name in ("max", "min")},
    **{name: _spread(name) for name in ("var", "std")},
}
FUNCTIONS: dict[str, Adapter] = {
    **{name: _plain(name) for name in ("amax", "amin", "count_nonzero")},
    **{f"nan{name}": _accumulating(name, without_nans) for name in ("sum", "mean")},
    "ptp": lambda a, axis=None, *, keepdims=False: (
        reduced("amax", a, axis, keepdims) - reduced("amin", a, axis, keepdims)
    ),
}
LINALG: dict[str, Adapter] = {
    "norm": _norm,
    "vector_norm": lambda x, *, axis=None, keepdims=False, ord=2: reduced("vector_norm", x, axis, keepdims, ord),
}
