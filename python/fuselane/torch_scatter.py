"""The functions of the `torch_scatter` package, on torch tensors and NumPy arrays."""

import sys
from collections.abc import Callable
from typing import Any

from . import _scatter
from ._operations import ALL
from ._purity import PURE_IDS
from ._segments import checked_dim, checked_size, size_for
from ._tracing import peek

# The release of the original whose interface this is. Other packages ask for it.
__version__ = "2.1.2"

REDUCERS = {"sum": "sum", "add": "sum", "mean": "mean", "min": "min", "max": "max", "mul": "prod"}


def install() -> None:
    """Makes `import torch_scatter` give this module."""
    sys.modules["torch_scatter"] = sys.modules[__name__]
    # `from torch_scatter.composite import ...` and the like find their names here too.
    for part in ("composite", "utils", "scatter", "segment_coo", "segment_csr"):
        sys.modules[f"torch_scatter.{part}"] = sys.modules[__name__]


def broadcast(src: Any, other: Any, dim: int) -> Any:
    """An index, as a view in the shape of `other`. A vector is placed on `dim`."""
    before = checked_dim(dim, other.ndim) if src.ndim == 1 else 0
    return ALL["expand"](src[(*[None] * before, ..., *[None] * (other.ndim - src.ndim - before))], *other.shape)


def _by_index(name: str, has_positions: bool, kind: str, src: Any, index: Any, dim: int, out: Any, size: Any) -> Any:
    dim = checked_dim(dim, src.ndim)
    if out is not None:
        size = out.shape[checked_dim(dim, out.ndim)]
    size = size_for(index) if size is None else checked_size(size)
    return _scatter.scatter_by(name, has_positions, kind, src, index, dim, out, size)


def _reducer(reduce: str, names: tuple[str, ...] = ("sum", "add", "mean", "min", "max")) -> str:
    if reduce not in names:
        raise ValueError(f"reduce must be one of {', '.join(names)}, not {reduce!r}")
    return REDUCERS[reduce]


def scatter(src: Any, index: Any, dim: int = -1, out: Any = None, dim_size: Any = None, reduce: str = "sum") -> Any:
    """Combines the elements of `src` that share an index along `dim`, and with them those of `out`."""
    return _by_index(_reducer(reduce, tuple(REDUCERS)), False, "index", src, index, dim, out, dim_size)


def segment_coo(src: Any, index: Any, out: Any = None, dim_size: Any = None, reduce: str = "sum") -> Any:
    """As `scatter`, for an index that is sorted along its last dimension."""
    return _by_index(
        _reducer(reduce), False, "sorted index", src, index, _scatter.last_dim(index, src.ndim), out, dim_size
    )


def segment_csr(src: Any, indptr: Any, out: Any = None, reduce: str = "sum") -> Any:
    """Combines the elements of `src` from each offset up to the next. It overwrites `out`."""
    return _scatter.segment_csr(_reducer(reduce), False, src, indptr, out)


def _family(reduce: str) -> tuple[Callable[..., Any], ...]:
    """`scatter`, `segment_coo` and `segment_csr` for one way to combine."""
    name, has_positions = REDUCERS[reduce], reduce in ("min", "max")

    def general(src: Any, index: Any, dim: int = -1, out: Any = None, dim_size: Any = None) -> Any:
        return _by_index(name, has_positions, "index", src, index, dim, out, dim_size)

    def coo(src: Any, index: Any, out: Any = None, dim_size: Any = None) -> Any:
        return _by_index(
            name, has_positions, "sorted index", src, index, _scatter.last_dim(index, src.ndim), out, dim_size
        )

    def csr(src: Any, indptr: Any, out: Any = None) -> Any:
        return _scatter.segment_csr(name, has_positions, src, indptr, out)

    for function, model in ((general, "scatter"), (coo, "segment_coo"), (csr, "segment_csr")):
        first, *rest = model.split("_")
        function.__name__ = function.__qualname__ = "_".join([first, reduce, *rest])
        function.__doc__ = f"`{model}` by `{reduce}`." + " It also returns the winners' positions." * has_positions
    return general, coo, csr


scatter_sum, segment_sum_coo, segment_sum_csr = _family("sum")
scatter_add, segment_add_coo, segment_add_csr = _family("add")
scatter_mean, segment_mean_coo, segment_mean_csr = _family("mean")
scatter_min, segment_min_coo, segment_min_csr = _family("min")
scatter_max, segment_max_coo, segment_max_csr = _family("max")
scatter_mul = _family("mul")[0]


def scatter_std(
    src: Any, index: Any, dim: int = -1, out: Any = None, dim_size: Any = None, unbiased: bool = True
) -> Any:
    """The standard deviation of the elements that share an index. It overwrites `out`."""
    return _by_index("unbiased std" if unbiased else "std", False, "index", src, index, dim, out, dim_size)


def scatter_logsumexp(
    src: Any, index: Any, dim: int = -1, out: Any = None, dim_size: Any = None, eps: float = 1e-12
) -> Any:
    """`log(sum(exp(src)))` of the elements that share an index, and of that of `out`. `eps` is ignored."""
    return _by_index("logsumexp", False, "index", src, index, dim, out, dim_size)


def scatter_softmax(src: Any, index: Any, dim: int = -1, dim_size: Any = None) -> Any:
    """The softmax among the elements that share an index."""
    return _by_index("softmax", False, "index", src, index, dim, None, dim_size)


def scatter_log_softmax(src: Any, index: Any, dim: int = -1, eps: float = 1e-12, dim_size: Any = None) -> Any:
    """The logarithm of `scatter_softmax`. `eps` is ignored."""
    return _by_index("log_softmax", False, "index", src, index, dim, None, dim_size)


def gather_coo(src: Any, index: Any, out: Any = None) -> Any:
    """For each element of a sorted index, the value of `src` that it names."""
    return _scatter.gather_coo(src, index, out)


def gather_csr(src: Any, indptr: Any, out: Any = None) -> Any:
    """Each value of `src`, repeated from its offset up to the next."""
    if out is not None:
        return _scatter.gather_csr(src, indptr, out, out.shape[_scatter.last_dim(indptr, out.ndim)])
    return _scatter.gather_csr(
        src, indptr, None, 0 if 0 in indptr.shape else checked_size(max(peek(ALL["amax"](indptr)), 0))
    )


__all__ = [name for name in list(globals()) if name.startswith(("scatter", "segment_", "gather_"))]
PURE_IDS.update(id(globals()[name]) for name in __all__)
