"""Gives torch's attention its operands in the form that suits it best. It works on Dynamo's graph, where attention is
still one call."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")
REARRANGING = ("expand", "reshape", "unsqueeze", "repeat_interleave", operator.getitem)


def _with_dense_rows(mask: Tensor) -> Tensor:
    """On a GPU, torch takes attention apart if the rows of its mask are broadcast or transposed."""
    if not mask.is_cuda or mask.requires_grad or mask.ndim < 2 or mask.stride(-1) == 1:
        return mask
    return mask[tuple(slice(1) if stride == 0 else slice(None) for stride in mask.stride()[:-1])].contiguous()


def _attend_in_groups(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """For one token, the heads that share a key can be the rows of one query. The cache is then read once."""
    key, value = (own.squeeze(2) if own.ndim == 5 else own for own in (key, value))
    grouped = torch.unflatten(query.squeeze(2), 1, (key.shape[1], -1))
    return F.scaled_dot_product_attention(grouped, key, value, **options).flatten(1, 2).unsqueeze(2)


def _shape(node: Any) -> list[str]:
    """Sizes may be symbols, which comparing would guard."""
    return [*map(str, getattr(node.meta.get("example_value"), "shape", ()))] if isinstance(node, Node) else []


def _only_reads(node: Node) -> bool:
    return node.target in REARRANGING or isinstance(node.meta.get("example_value"), torch.SymInt | torch.Size)


def _unrepeated(node: Node, attention: Node) -> Node | None:
    """The tensor of which `node` has each head several times in a row."""
    between = node
    while between is not attention and _only_reads(between):
        between = between.next
    if between is not attention or len(node.users) > 1 or node.op != "call_method":
        return None
    source = node.all_input_nodes[0]
    shape, old = _shape(node), _shape(source)
    if len(shape) != 4 or shape[:1] + shape[2:] != old[:1] + old[-2:]:
        return None
    if node.target == "repeat_interleave":
        is_even = not any(map(_shape, node.all_input_nodes[1:]))
        return source if is_even and len(old) == 4 else None
    if (node.target, source.target) != ("reshape", "expand"):
        return None
    unexpanded = source.all_input_nodes[0]
    return unexpanded if _shape(unexpanded) == [*old[:2], "1", *old[-2:]] else None


def _group_heads(node: Node) -> None:
    options: dict[str, Any] = dict(node.kwargs)
    query, key, value = (options.pop(name) for name in PARAMETERS[:3])
    is_one_token = len(_shape(query)) == 4 and _shape(query)[2] == "1" and options.get("is_causal", False) is False
    if not is_one_token or _shape(options.get("attn_mask"))[-3:-2] not in ([], ["1"]):
        return
    if any(_shape(own)[:2] != _shape(query)[:2] for own in (key, value)):
        return
    sources = [_unrepeated(own, node) for own in (key, value)]
    if None not in sources and _shape(sources[0])[1] == _shape(sources[1])[1]:
        node.target, node.args, node.kwargs = _attend_in_groups, (query, *sources), options


def prepare_attention(module: GraphModule) -> None:
    for own in (own for own in module.modules() if isinstance(own, GraphModule)):
        for node in own.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
            node.args, node.kwargs = (), {**dict(zip(PARAMETERS, node.args, strict=False)), **node.kwargs}
            _group_heads(node)
            if isinstance(mask := node.kwargs.get("attn_mask"), Node):
                with own.graph.inserting_before(node):
                    node.update_kwarg("attn_mask", own.graph.call_function(_with_dense_rows, (mask,)))
        own.recompile()
