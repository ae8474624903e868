"""The operators that torch takes apart for us, into those of the vocabulary."""

import functools
from typing import Any

import torch
from torch._decomp import get_decompositions

aten = torch.ops.aten

# Not every torch has them all.
NAMES = """
_batch_norm_no_update _batch_norm_with_update _batch_norm_with_update_functional _fused_rms_norm
_fused_rms_norm_backward _log_softmax _log_softmax_backward_data _native_batch_norm_legit
_native_batch_norm_legit_functional _native_batch_norm_legit_no_training _prelu_kernel _prelu_kernel_backward
_safe_softmax _softmax _softmax_backward_data _unsafe_masked_index _unsafe_masked_index_put_accumulate
batch_norm_backward binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits celu
cudnn_batch_norm cudnn_batch_norm_backward elu elu_backward embedding_dense_backward gelu_backward glu glu_backward
hardshrink hardsigmoid_backward hardswish_backward hardtanh_backward huber_loss huber_loss_backward leaky_relu_backward
log_sigmoid_backward log_sigmoid_forward logit_backward masked_fill mish_backward mse_loss mse_loss_backward
native_batch_norm native_batch_norm_backward native_dropout_backward native_group_norm native_group_norm_backward
native_layer_norm native_layer_norm_backward nll_loss2d_backward nll_loss2d_forward nll_loss_backward nll_loss_forward
select_backward sigmoid_backward silu_backward slice_backward smooth_l1_loss smooth_l1_loss_backward softplus_backward
softshrink tanh_backward threshold_backward tril triu
"""


def _transpose(input: torch.Tensor, first: int, second: int) -> torch.Tensor:
    """torch's partitioner knows only `permute` as a view."""
    order = list(range(input.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return input.permute(order)


def _select_scatter(input: torch.Tensor, src: torch.Tensor, dim: int, index: int) -> Any:
    start = index + input.shape[dim] if index < 0 else index
    return input.slice_scatter(src.unsqueeze(dim), dim, start, start + 1)


@functools.cache
def decompositions() -> dict[Any, Any]:
    listed = get_decompositions([getattr(aten, name) for name in NAMES.split() if hasattr(aten, name)])
    return {**listed, aten.transpose.int: _transpose, aten.select_scatter.default: _select_scatter}
