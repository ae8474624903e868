"""NumPy's spellings of the reductions. CuPy shares them."""

from typing import Any

from .._reductions import accumulated, as_type, linalg_order, reduced, without_nans
from .._vocabulary import Adapter


def _accumulating(name: str, compute: Adapter = accumulated) -> Adapter:
    return lambda a, axis=None, dtype=None, *, keepdims=False: compute(name, a, axis, keepdims, dtype)


def _plain(name: str) -> Adapter:
    return lambda a, axis=None, *, keepdims=False: reduced(name, a, axis, keepdims)


def _spread(name: str) -> Adapter:
    return lambda a, axis=None, dtype=None, *, ddof=0, correction=0, keepdims=False: reduced(
        name, as_type(a, dtype), axis, keepdims, ddof or correction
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
