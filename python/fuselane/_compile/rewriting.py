"""Changes to a graph that keep its meaning and make it faster."""

from typing import Any

import torch
from torch._functorch.compile_utils import fx_graph_cse
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from .._libraries.aten import traced_form
from .nodes import GATHERS, bytes_of, is_view, name_of, readers_of, tensors_of, usual, writes

aten = torch.ops.aten
without_repeats = fx_graph_cse


def _inserted(before: Node, like: Node, target: Any, *arguments: Any, **keywords: Any) -> Node:
    """It gets the type and shape of `like`, and belongs to the same pass."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, arguments, keywords)
    node.meta = {key: like.meta[key] for key in ("val", "partitioner_tag", "recompute", "ac_graph_id") if key in like.meta}
    return node


def _strides(node: Node) -> list[int]:
    return [usual(stride) for size, stride in zip(node.meta["val"].shape, node.meta["val"].stride(), strict=True) if usual(size) > 1]


def _drop_idle_copies(graph: Graph) -> None:
    """A dropout that is switched off is one."""
    for node in graph.find_nodes(op="call_function", target=aten.clone.default):
        source = node.all_input_nodes[0]
        is_lazy = any(tensor.is_conj() or tensor.is_neg() or tensor.layout is not torch.strided for tensor in tensors_of(source))
        is_private = not any(reader.op == "output" or writes(reader) for reader in readers_of(node))
        if is_private and not is_lazy and not _is_input(source) and _strides(source) == _strides(node):
            node.replace_all_uses_with(source)
            graph.erase_node(node)


def _drop_aliases(graph: Graph) -> None:
    """torch's partitioner would save what they name."""
    for node in list(graph.nodes):
        if node.target in (aten.detach.default, aten.alias.default):
            node.replace_all_uses_with(node.all_input_nodes[0], lambda user: user.op != "output")
            if not node.users:
                graph.erase_node(node)


def _is_input(node: Node) -> bool:
    """Or a view of one."""
    return node.op == "placeholder" or (is_view(node) and _is_input(node.all_input_nodes[0]))


def _put_channels_last(graph: Graph) -> None:
    """Convolutions are faster so. The order then spreads through the graph, whose results get theirs back."""
    convolutions = graph.find_nodes(op="call_function", target=aten.convolution.default)
    (output,) = graph.find_nodes(op="output")
    visible = [node for node in output.all_input_nodes if node.op != "placeholder" and tensors_of(node)]
    if not convolutions or not all(node.meta["val"].ndim == 4 and node.args[-1] == 1 for node in convolutions):
        return
    if not all(node.meta["val"].is_contiguous() and not _is_input(node) for node in visible if node.meta["val"].ndim > 2):
        return

    def in_format(node: Node, before: Node, memory_format: torch.memory_format) -> Node:
        return _inserted(before, node, aten.clone.default, node, memory_format=memory_format)

    changed: set[Node] = set()
    for node in list(graph.nodes):
        if name_of(node) in ("convolution", "convolution_backward"):
            for operand in node.args[: 2 + (name_of(node) != "convolution")]:
                if operand not in changed:
                    changed.add(copy := in_format(operand, node, torch.channels_last))
                    operand.replace_all_uses_with(copy, lambda user: name_of(user).startswith("convolution"))
            changed.add(node)
        elif changed.intersection(node.all_input_nodes) and all(tensor.ndim == 4 for tensor in tensors_of(node)):
            changed.add(node)
    for node in visible:
        if node in changed and node.meta["val"].ndim == 4:
            output.replace_input_with(node, in_format(node, node.next, torch.contiguous_format))


def prepare(graph: Graph) -> None:
    """For a whole graph, before its backward pass is split off."""
    _drop_aliases(graph)
    # These operators depend on where each element lies.
    if not any("as_strided" in name_of(node) for node in graph.nodes):
        _drop_idle_copies(graph)
        _put_channels_last(graph)


def choose_what_to_save(graph: Graph) -> None:
    """A gather that is larger than its table is done again in the backward pass, but nothing that reads an input
    which is then overwritten."""
    for node in graph.nodes:
        is_open = "recompute" not in node.meta and node.meta.get("partitioner_tag") != "is_backward"
        if is_open and name_of(node) in GATHERS and bytes_of(node) > bytes_of(node.all_input_nodes[0]):
            node.meta.update(recompute=CheckpointPolicy.MUST_RECOMPUTE, ac_graph_id=0)
    for target in {node.all_input_nodes[0] for node in graph.nodes if writes(node)}:
        for reader in readers_of(target):
            if reader.op != "output" and not writes(reader):
                reader.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def split_biases(graph: Graph) -> None:
    """Where a fused operation reads a product, it adds the bias for free."""
    for node in graph.find_nodes(op="call_function", target=aten.addmm.default):
        if not node.kwargs and all(reader.op == "call_function" and traced_form(reader.target) for reader in readers_of(node)):
            bias, *factors = node.args
            product = _inserted(node, node, aten.mm.default, *factors)
            node.target, node.args = aten.add.Tensor, (product, bias)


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
                    moved[key] = _inserted(node, operand, _on_device, *key)
                    moved[key].meta["val"] = value.new_empty((), device=devices[0])
                node.replace_input_with(operand, moved[key])
