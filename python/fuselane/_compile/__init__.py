"""The back end of `torch.compile`: AOTAutograd's graphs, cut into fused regions and the operations left to torch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from .._explain import Events, ModelExplanation
from . import rewriting
from .attention import prepare_attention
from .decompositions import decompositions
from .program import Program


def _partition(joint: GraphModule, *arguments: Any, **keywords: Any) -> Any:
    rewriting.prepare(joint.graph)
    rewriting.choose_what_to_save(joint.graph)
    return min_cut_rematerialization_partition(joint, *arguments, **keywords)


def _lower(module: GraphModule, _inputs: Sequence[Any]) -> Program:
    return Program(module)


def _lower_for_inference(module: GraphModule, _inputs: Sequence[Any]) -> Program:
    rewriting.prepare(module.graph)
    module.graph = rewriting.without_repeats(module.graph)
    return Program(module)


def compilers() -> dict[str, Any]:
    """The options for AOTAutograd."""
    return {
        "fw_compiler": _lower,
        "inference_compiler": _lower_for_inference,
        "partition_fn": _partition,
        "decompositions": decompositions(),
        "keep_inference_input_mutations": True,
    }


def backend(module: GraphModule, inputs: Sequence[Any], **options: Any) -> Callable[..., Any]:
    """What `torch.compile(model, backend="fuselane")` calls."""
    if options:
        raise TypeError(f"the fuselane back end takes no {' or '.join(options)}")
    prepare_attention(module)
    return aot_autograd(**compilers())(module, inputs)


def _leaves(results: list[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors that a backward pass from these would give a `grad`."""
    nodes: list[Any] = list({result.grad_fn: None for result in results})
    for node in nodes:
        nodes += {own: None for own, _ in node.next_functions if own is not None and own not in nodes}
    return [node.variable for node in nodes if hasattr(node, "variable")]


def explained(model: Any, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> ModelExplanation:
    with Events() as Program.events:
        try:
            results = tree_leaves(torch.compile(model, backend=backend)(*inputs, **keywords))
            # A model that computes its loss is trained by that alone.
            results = [result for result in results if isinstance(result, torch.Tensor) and result.grad_fn]
            if results := [result for result in results if result.ndim == 0] or results:
                torch.autograd.grad(results, _leaves(results), [*map(torch.ones_like, results)], allow_unused=True)
        finally:
            events, Program.events = Program.events, None
    moved = sum(kernel.bytes_read + kernel.bytes_written for kernel in events.kernels())
    saved = sum(events.of_kind("unfused bytes")) - moved
    return ModelExplanation(events.kernels(), tuple(events.of_kind("break")), moved, saved)
