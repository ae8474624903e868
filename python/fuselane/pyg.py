"""An aggregation for PyTorch Geometric's `aggr=`."""

from typing import Any

import torch
from torch_geometric.nn import aggr

from ._fuse import fuse
from ._scatter import scatter_by
from ._segments import checked_dim

# As in PyTorch Geometric, the values of a tie share the gradient.
REDUCERS = {"sum": "sum", "add": "sum", "mean": "mean", "max": "amax", "min": "amin", "softmax": "softmax"}


@fuse
def _aggregate(name: str, x: Any, array: Any, kind: str, size: int, dim: int, t: Any) -> Any:
    if name == "softmax":
        x, name = x * scatter_by(name, False, kind, x * t, array, dim, None, size), "sum"
    return scatter_by(name, False, kind, x, array, dim, None, size)


class Aggregation(aggr.Aggregation):  # type: ignore[misc]
    """The "sum", "mean", "max" or "min" of each node's messages, or their sum weighted by a "softmax".

    That is of the messages times `t`, which is a parameter if `learn` is set.
    """

    def __init__(self, reduce: str = "sum", t: float = 1.0, learn: bool = False) -> None:
        super().__init__()
        if reduce not in REDUCERS:
            raise ValueError(f"reduce must be one of {', '.join(REDUCERS)}, not {reduce!r}")
        self.reducer, self.initial_t = reduce, t
        self.t = torch.nn.Parameter(torch.full((1,), float(t))) if learn else t

    def reset_parameters(self) -> None:
        if isinstance(self.t, torch.Tensor):
            torch.nn.init.constant_(self.t, self.initial_t)

    def forward(self, x: Any, index: Any = None, ptr: Any = None, dim_size: int | None = None, dim: int = -2) -> Any:
        array, kind = (index, "index") if ptr is None else (ptr, "offsets")
        plain = array.as_subclass(torch.Tensor)
        return _aggregate(REDUCERS[self.reducer], x, plain, kind, dim_size or 0, checked_dim(dim, x.ndim), self.t)

    def __repr__(self) -> str:
        return f"fuselane.pyg.Aggregation({self.reducer!r})"
