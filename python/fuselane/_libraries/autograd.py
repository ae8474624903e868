"""The `autograd.Function`s through which torch sees fused steps."""

import functools
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .torch import DTYPES, device_of

is_grad_enabled, set_grad_enabled = torch.is_grad_enabled, torch._C._set_grad_enabled


class Fused(torch.autograd.Function):
    forward = staticmethod(_native.forward)
    backward = staticmethod(_native.backward)  # type: ignore[assignment]


# `Function.apply` itself spends microseconds on `torch.func`, under which no step runs.
apply = super(torch.autograd.Function, Fused).apply


class Overwritten(torch.autograd.Function):
    """Gives a tensor that a kernel has written the history of the stand-in for its new values."""

    @staticmethod
    def forward(context: Any, target: Tensor, _stand_in: Tensor | None) -> Tensor:
        context.mark_dirty(target)
        return target

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        needs_old, needs_new = context.needs_input_grad
        return gradient.new_zeros(()).expand_as(gradient) if needs_old else None, gradient if needs_new else None


def overwritten(target: Tensor, stand_in: Tensor | None) -> Any:
    with torch.enable_grad():
        return Overwritten.apply(target, stand_in)


def stand_in(code: int, shape: tuple[int, ...], gpu: int | None) -> Tensor:
    return torch.empty_strided(shape, [0] * len(shape), dtype=DTYPES[code], device=device_of(gpu))


def is_protected(tensor: Tensor) -> bool:
    """Whether autograd forbids writing to it."""
    base = tensor if tensor._base is None else tensor._base
    return (base.is_leaf and base.requires_grad) or (tensor.is_leaf and tensor.requires_grad)


def plain(tensor: Tensor) -> Tensor:
    """A gradient with ordinary memory, if it can have that."""
    dense = tensor if tensor.layout is torch.strided else tensor.to_dense()
    if dense._is_zerotensor():
        return torch.zeros(dense.shape, dtype=dense.dtype, device=dense.device)
    return dense.resolve_conj().resolve_neg()


def backward_of_batch(context: Any, gradients: tuple[Any, ...], suspect: Tensor) -> tuple[Any, ...] | None:
    """For `is_grads_batched`, which hides a dimension in the gradients: one backward pass for each row of it."""
    is_batch = torch._C._functorch.is_legacy_batchedtensor
    if not is_batch(suspect):
        return None
    torch._C._vmapmode_increment_nesting()
    level = torch._C._vmapmode_decrement_nesting()
    count = len(torch._remove_batch_dim(suspect, level, 0, 0))
    shown = [None if part is None else torch._remove_batch_dim(part, level, count, 0) for part in gradients]
    rows = [_native.backward(context, *(None if part is None else part[row] for part in shown)) for row in range(count)]
    columns = zip(*rows, strict=True)
    return tuple(None if parts[0] is None else torch._add_batch_dim(torch.stack(parts), 0, level) for parts in columns)


@functools.cache
def clamp_shares_ties() -> bool:
    """Older torch gives the whole gradient to a value that equals its bound."""
    # A checkpoint's hooks must not see what this saves.
    unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with torch.inference_mode(False), torch.enable_grad(), unhooked:
        x = torch.zeros((), device="cpu", requires_grad=True)
        return not torch.autograd.grad(x.clamp_min(0), x)[0].item()
