"""Before a graph's first run on a GPU, its regions are traced on stand-ins, so that their kernels compile at once."""

import contextlib
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from .. import _native
from .nodes import usual


def _stand_in(node: Node) -> Any:
    if not isinstance(value := node.meta["val"], torch.Tensor):
        return usual(value)
    shape, strides = ([*map(usual, sizes)] for sizes in (value.shape, value.stride()))
    if node.meta.get("is_channels_last") and value.ndim == 4:
        return torch.empty(shape, dtype=value.dtype, device=value.device, memory_format=torch.channels_last)
    return torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)


def rehearse(graph: Graph, arguments: list[Any]) -> None:
    """A region that fails here, or whose strides turn out otherwise, is traced again when it runs."""

    def trace_all() -> None:
        for node in graph.nodes:
            if isinstance(node.target, _native.Fused):
                with contextlib.suppress(Exception):
                    node.target(*map_arg(node.args, value))

    def value(node: Node) -> Any:
        return arguments[node.meta["place"]] if "place" in node.meta else _stand_in(node)

    _native.rehearse(trace_all)
