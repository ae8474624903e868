"""Changes to a graph that keep its meaning and make it faster."""

import torch
from torch._functorch.compile_utils import fx_graph_cse
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from .._libraries.aten import traced_form
from .nodes import (
    GATHERS,
    bytes_of,
    inserted,
    is_input,
    is_visible,
    name_of,
    needs_one_value,
    readers_of,
    tensors_of,
    usual,
    writes,
)
from .products import pad_products, put_channels_last

aten = torch.ops.aten
WHOLE_VIEWS = (aten.view.default, aten._unsafe_view.default, aten.permute.default, aten.t.default)
without_repeats = fx_graph_cse


def _strides(node: Node) -> list[int]:
    return [
        usual(stride)
        for size, stride in zip(node.meta["val"].shape, node.meta["val"].stride(), strict=True)
        if usual(size) > 1
    ]


def _drop_idle_copies(graph: Graph) -> None:
    """A dropout that is switched off is one."""
    for node in graph.find_nodes(op="call_function", target=aten.clone.default):
        source = node.all_input_nodes[0]
        is_lazy = any(
            tensor.is_conj() or tensor.is_neg() or tensor.layout is not torch.strided for tensor in tensors_of(source)
        )
        if not (is_visible(node) or is_lazy or is_input(source)) and _strides(source) == _strides(node):
            node.replace_all_uses_with(source)
            graph.erase_node(node)


def _drop_aliases(graph: Graph) -> None:
    """torch's partitioner would save what they name."""
    for node in list(graph.nodes):
        if node.target in (aten.detach.default, aten.alias.default):
            node.replace_all_uses_with(node.all_input_nodes[0], lambda user: user.op != "output")
            if not node.users:
                graph.erase_node(node)


def _is_whole_view(node: Node) -> bool:
    return node.target in WHOLE_VIEWS and node.all_input_nodes[0].meta["val"].is_contiguous()


def _cast_before_views(graph: Graph) -> None:
    """The casts of a value and of its transpose are then one, in the kernel that computes the value."""
    for node in graph.find_nodes(op="call_function", target=aten._to_copy.default):
        if "memory_format" in node.kwargs or is_visible(node):
            continue
        while _is_whole_view(view := node.all_input_nodes[0]):
            cast = inserted(node, node, node.target, view.args[0], **node.kwargs)
            node.target, node.args, node.kwargs = view.target, (cast, *view.args[1:]), view.kwargs
            node = cast


def _sum_one_hots(graph: Graph) -> None:
    """The gradient of cross-entropy sums rows in which one element is not 0. That takes no pass over them."""
    for node in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        casts, product = list[Node](), node.all_input_nodes[0]
        while product.target is aten._to_copy.default:
            casts, product = [product, *casts], product.all_input_nodes[0]
        is_product = product.target is aten.mul.Tensor and len(product.all_input_nodes) == 2
        if not is_product or node.args[2:] != (True,) or node.kwargs:
            continue
        one_hot, factor = product.all_input_nodes
        if one_hot.target is not aten.scatter.value or name_of(one_hot.all_input_nodes[0]) != "zeros_like":
            continue
        _, dim, index, value = one_hot.args
        is_per_row = all(str(own.meta["val"].shape) == str(node.meta["val"].shape) for own in (index, factor))
        if is_per_row and node.args[1] == [dim] and factor.meta["val"].dtype == product.meta["val"].dtype:
            total = inserted(node, node, aten.mul.Tensor, factor, value)
            for cast in casts:
                total = inserted(node, node, cast.target, total, **cast.kwargs)
            node.replace_all_uses_with(total)


def prepare(graph: Graph) -> None:
    """For a whole graph, before its backward pass is split off."""
    _drop_aliases(graph)
    # These operators depend on where each element lies.
    if not any("as_strided" in name_of(node) for node in graph.nodes):
        _drop_idle_copies(graph)
        pad_products(graph)
        _cast_before_views(graph)
        put_channels_last(graph)
    _sum_one_hots(graph)
    graph.eliminate_dead_code()


def choose_what_to_save(graph: Graph) -> None:
    """A gather that is larger than its table is done again in the backward pass, but nothing that reads an input
    which is then overwritten."""
    for node in graph.nodes:
        is_open = "recompute" not in node.meta and node.meta.get("partitioner_tag") != "is_backward"
        if is_open and name_of(node) in GATHERS and bytes_of(node) > bytes_of(node.all_input_nodes[0]):
            node.meta.update(recompute=CheckpointPolicy.MUST_RECOMPUTE, ac_graph_id=0)
        elif is_open and node.op == "call_function" and needs_one_value(node):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    for target in {node.all_input_nodes[0] for node in graph.nodes if writes(node)}:
        for reader in readers_of(target):
            if reader.op != "output" and not writes(reader):
                reader.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _on_device(number: torch.Tensor, device: torch.device) -> torch.Tensor:
    return torch.full((), number.item(), dtype=number.dtype, device=device)


def move_numbers(graph: Graph) -> None:
    """Python floats arrive as CPU tensors. A GPU's region would be traced again for each value of theirs."""
    moved: dict[tuple[Node, torch.device], Node] = {}
    for node in list(graph.nodes):
        devices = [tensor.device for tensor in tensors_of(node) if tensor.is_cuda]
        for operand in node.all_input_nodes if devices and traced_form(node.target) else ():
            value, key = operand.meta.get("val"), (operand, devices[0])
            if isinstance(value, torch.Tensor) and value.device.type == "cpu" and value.ndim == 0:
                if key not in moved:
                    moved[key] = inserted(node, operand, aten._to_copy.default, operand, device=devices[0])
                    moved[key].target, moved[key].args, moved[key].kwargs = _on_device, key, {}
                node.replace_input_with(operand, moved[key])
