"""Gives torch's matrix products and convolutions their operands in the form that suits them best."""

import math
from typing import Any

import torch
from torch.fx import Graph, Node

from .._libraries.aten import traced_form
from .nodes import bytes_of, inserted, is_input, is_view, is_visible, name_of, readers_of, tensors_of, usual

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
        if not node.kwargs and all(
            reader.op == "call_function" and traced_form(reader.target) for reader in readers_of(node)
        ):
            _split_bias(node)


def pad_products(graph: Graph) -> None:
    """A large product with rows of an odd length, such as a vocabulary's, takes several times as long.

    Its result keeps the gaps between its rows, as it does under Inductor.
    """
    known: dict[tuple[Node, int, int], Node] = {}

    def padded(matrix: Node, rows: int, columns: int) -> Node:
        if matrix.target is aten.t.default or (matrix.target is aten.permute.default and matrix.args[1] == [1, 0]):
            return inserted(node, node, aten.t.default, padded(matrix.all_input_nodes[0], columns, rows))
        if (rows or columns) and (matrix, rows, columns) not in known:
            known[matrix, rows, columns] = inserted(
                node, node, aten.constant_pad_nd.default, matrix, [0, columns, 0, rows]
            )
        return known.get((matrix, rows, columns), matrix)

    for node in list(graph.nodes):
        if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs:
            continue
        factors: Any = node.args[-2:]
        left, right = (own.meta["val"] for own in factors)
        sizes = rows, inner, columns = left.shape[0], left.shape[1], right.shape[1]
        is_static = all(type(size) is int for size in (*sizes, *left.stride()))
        if not (left.is_cuda and left.dtype.itemsize == 2 and is_static and math.prod(sizes) >= LEAST_PADDED_WORK):
            continue
        more_rows, more_inner, more_columns = (
            -size % ALIGNMENT for size in (rows * (left.stride(0) == 1), inner, columns)
        )
        if more_rows or more_inner or more_columns:
            node = _split_bias(node) if node.target is aten.addmm.default else node
            factors = padded(factors[0], more_rows, more_inner), padded(factors[1], more_inner, more_columns)
            product = inserted(node, node, aten.mm.default, *factors)
            for dim, size in enumerate((rows, columns)):
                product = inserted(node, node, aten.slice.Tensor, product, dim, 0, size)
            node.replace_all_uses_with(product)
            graph.erase_node(node)


def _in_format(node: Node, before: Node, memory_format: torch.memory_format) -> Node:
    return inserted(before, node, aten.clone.default, node, memory_format=memory_format)


def _suits_channels_last(graph: Graph, visible: list[Node]) -> bool:
    convolutions = graph.find_nodes(op="call_function", target=aten.convolution.default)
    if not convolutions or not all(node.meta["val"].ndim == 4 and node.args[-1] == 1 for node in convolutions):
        return False
    # A CPU's convolutions gain less than it costs to reorder large weights.
    weights, results = (sum(map(bytes_of, nodes)) for nodes in ([node.args[1] for node in convolutions], convolutions))
    is_restorable = all(node.meta["val"].is_contiguous() and not is_input(node) for node in visible)
    return is_restorable and (convolutions[0].meta["val"].is_cuda or results >= 4 * weights)


def _reorder_pools(graph: Graph) -> None:
    """On a CPU, torch's pooling uses vectors only along the channels."""
    copies: dict[Node, Node] = {}
    for node in list(graph.nodes):
        if node.target not in (aten.max_pool2d_with_indices.default, aten.max_pool2d_with_indices_backward.default):
            continue
        is_forward = node.target is aten.max_pool2d_with_indices.default
        image = node.args[not is_forward]
        value = image.meta["val"]
        has_channels = value.ndim == 4 and value.is_contiguous() and usual(value.shape[1]) >= 16
        if is_forward and value.device.type == "cpu" and has_channels:
            copies[image] = _in_format(image, node, torch.channels_last)
        if image in copies:
            node.replace_input_with(image, copies[image])
            parts = (part for part in node.users if part.args[1] == 0 or is_visible(part))
            for result in list(parts) if is_forward else [node]:
                copy = _in_format(result, result.next, torch.contiguous_format)
                result.replace_all_uses_with(copy, lambda user, copy=copy: user is not copy)


def put_channels_last(graph: Graph) -> None:
    """Convolutions are faster so. The order then spreads through the graph, whose results get theirs back."""
    (output,) = graph.find_nodes(op="output")
    visible = [
        node
        for node in output.all_input_nodes
        if node.op != "placeholder" and any(own.ndim > 2 for own in tensors_of(node))
    ]
    if not _suits_channels_last(graph, visible):
        return _reorder_pools(graph)
    # The values whose strides may have changed, and those that are channels-last.
    changed, images = set[Node](), set[Node]()
    for node in list(graph.nodes):
        if name_of(node) in ("convolution", "convolution_backward"):
            for operand in node.args[: 2 + (name_of(node) != "convolution")]:
                if operand not in images:
                    images.add(copy := _in_format(operand, node, torch.channels_last))
                    operand.replace_all_uses_with(copy, lambda user: name_of(user).startswith("convolution"))
        if changed.intersection(node.all_input_nodes) or name_of(node).startswith("convolution"):
            changed.add(node)
        is_image = all(tensor.ndim == 4 for tensor in tensors_of(node)) and not is_view(node)
        if images.intersection(node.all_input_nodes) and (
            is_image or name_of(node) in ("convolution_backward", "getitem")
        ):
            images.add(node)
    for node in images:
        node.meta["is_channels_last"] = True
    for node in changed.intersection(visible):
        output.replace_input_with(node, _in_format(node, node.next, torch.contiguous_format))
