"""Gives torch's matrix products and convolutions their operands in the form that suits them best."""

import math

import torch
from torch.fx import Graph, Node

from .._libraries.aten import traced_form
from .nodes import bytes_of, inserted, is_input, name_of, readers_of, tensors_of

aten = torch.ops.aten
# A GPU's fast products of half floats need rows of whole 16-byte vectors.
ALIGNMENT = 8
LEAST_PADDED_WORK = 2**33


def _split_bias(node: Node) -> Node:
    bias, *factors = node.args
    product = inserted(node, node, aten.mm.default, *factors)
    node.target, node.args = aten.add.Tensor, (product, bias)
    return product


def split_biases(graph: Graph) -> None:
    """Where only fused operations read a product, they add its bias for free."""
    for node in graph.find_nodes(op="call_function", target=aten.addmm.default):
        if not node.kwargs and all(reader.op == "call_function" and traced_form(reader.target) for reader in readers_of(node)):
            _split_bias(node)


def _padded(matrix: Node, before: Node, rows: int, columns: int) -> Node:
    if matrix.target is aten.t.default or (matrix.target is aten.permute.default and matrix.args[1] == [1, 0]):
        return inserted(before, before, aten.t.default, _padded(matrix.all_input_nodes[0], before, columns, rows))
    return inserted(before, before, aten.constant_pad_nd.default, matrix, [0, columns, 0, rows]) if rows or columns else matrix


def pad_products(graph: Graph) -> None:
    """A large product with rows of an odd length, such as a vocabulary's, takes several times as long."""
    for node in list(graph.nodes):
        if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs:
            continue
        left, right = (own.meta["val"] for own in node.args[-2:])
        sizes = rows, inner, columns = (*left.shape, right.shape[1])
        is_static = all(type(size) is int for size in (*sizes, *left.stride()))
        if not (left.is_cuda and left.dtype.itemsize == 2 and is_static and math.prod(sizes) >= LEAST_PADDED_WORK):
            continue
        more_rows, more_inner, more_columns = (-size % ALIGNMENT for size in (rows * (left.stride(0) == 1), inner, columns))
        if more_rows or more_inner or more_columns:
            node = _split_bias(node) if node.target is aten.addmm.default else node
            factors = _padded(node.args[0], node, more_rows, more_inner), _padded(node.args[1], node, more_inner, more_columns)
            product = inserted(node, node, aten.mm.default, *factors)
            for dim, size in enumerate((rows, columns)):
                product = inserted(node, node, aten.slice.Tensor, product, dim, 0, size)
            node.target, node.args, node.kwargs = aten.clone.default, (product,), {"memory_format": torch.contiguous_format}


def put_channels_last(graph: Graph) -> None:
    """Convolutions are faster so. The order then spreads through the graph, whose results get theirs back."""
    convolutions = graph.find_nodes(op="call_function", target=aten.convolution.default)
    (output,) = graph.find_nodes(op="output")
    visible = [node for node in output.all_input_nodes if node.op != "placeholder" and tensors_of(node)]
    if not convolutions or not all(node.meta["val"].ndim == 4 and node.args[-1] == 1 for node in convolutions):
        return
    # A CPU's convolutions gain less than it costs to reorder large weights.
    weights, results = (sum(map(bytes_of, nodes)) for nodes in ([node.args[1] for node in convolutions], convolutions))
    if not convolutions[0].meta["val"].is_cuda and results < 4 * weights:
        return
    if not all(node.meta["val"].is_contiguous() and not is_input(node) for node in visible if node.meta["val"].ndim > 2):
        return

    def in_format(node: Node, before: Node, memory_format: torch.memory_format) -> Node:
        return inserted(before, node, aten.clone.default, node, memory_format=memory_format)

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
