"""Before a graph's first run on a GPU, its regions are traced on stand-ins, so that their kernels compile at once."""

import contextlib
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from .. import _native
from .._errors import FuselaneError
from .nodes import usual


def _stand_in(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return usual(value)
    layout = ([*map(usual, sizes)] for sizes in (value.shape, value.stride()))
    return torch.empty_strided(*layout, dtype=value.dtype, device=value.device)


def rehearse(graph: Graph, arguments: list[Any]) -> None:
    """A region whose strides turn out otherwise is traced again when it runs."""

    def trace_all() -> None:
        for node in graph.nodes:
            if isinstance(node.target, _native.Fused):
                with contextlib.suppress(FuselaneError, torch.OutOfMemoryError):
                    node.target(*map_arg(node.args, value))

    def value(node: Node) -> Any:
        return arguments[node.meta["place"]] if "place" in node.meta else _stand_in(node.meta["val"])

    _native.rehearse(trace_all)
