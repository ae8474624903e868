"""torch's spellings of the reductions."""

import functools
from typing import Any

import torch
import torch.nn.functional as F

from .. import _native
from .._forms import CLONE
from .._native import Spelling, describe
from .._rearranging import CONTIGUOUS, moved
from .._reductions import REDUCTIONS, Extreme, Extremes, as_type, linalg_order, vector_norm
from .._vocabulary import Adapter, method

NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}
# The options that `torch.nn.functional` always passes on, and that change nothing if they are None.
IDLE_OPTIONS = ("size_average", "reduce", "weight", "out")
# Where the operator that autocast knows has another name.
OPERATORS = {
    **{"softmax": "softmax.int", "log_softmax": "log_softmax.int", "cross_entropy": "nll_loss"},
    **dict.fromkeys(("norm", "normalize", "vector_norm"), "norm.Scalar"),
}
# torch gives these a row-major result whatever their input, so callers may `view` it.
ROW_MAJOR = ("softmax", "log_softmax", "layer_norm", "cross_entropy")
# These keep only the order of channels-last images.
KEEPING_CHANNELS_LAST = ("rms_norm", "batch_norm")
IS_AUTOCASTING = {device: functools.partial(torch.is_autocast_enabled, device) for device in ("cpu", "cuda")}


@functools.cache
def _is_widened(name: str, device: str) -> bool:
    operator = f"aten::{OPERATORS.get(name, name)}"
    has_rule = torch._C._dispatch_has_kernel_for_dispatch_key
    return torch._C._dispatch_has_kernel(operator) and has_rule(operator, f"Autocast{device.upper()}")


def _is_channels_last(array: Any) -> bool:
    return array.ndim in (4, 5) and _native.is_contiguous(moved(array, 1, -1))


def _as_in_torch(name: str, form: Adapter) -> Spelling:
    def adapter(input: Any, *arguments: Any, **keywords: Any) -> Any:
        keywords = {
            NUMPY_NAMES.get(key, key): value
            for key, value in keywords.items()
            if key != "_stacklevel" and not (key in IDLE_OPTIONS and value is None)
        }
        # It may be that only another operand is traced.
        input = input if type(input) is _native.Traced else CLONE(input)
        if input.dtype in (torch.float16, torch.bfloat16):
            device = "cpu" if describe(input)[2][1] is None else "cuda"
            if _is_widened(name, device) and _native.consult(IS_AUTOCASTING[device]):
                input = as_type(input, torch.float32)
        result = form(input, *arguments, **keywords)
        if name in ROW_MAJOR or (name in KEEPING_CHANNELS_LAST and not _is_channels_last(result)):
            return CONTIGUOUS(result)
        return getattr(torch.return_types, name)(result) if type(result) in (Extreme, Extremes) else result

    return method(adapter)


def _norm(input: Any, p: Any = "fro", dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    return vector_norm(input, 2 if p in ("fro", None) else p, dim, keepdim, dtype=dtype)


def _linalg_norm(input: Any, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return vector_norm(input, linalg_order(input, ord, dim), dim, keepdim, dtype=dtype)


def vocabulary() -> dict[Any, Spelling]:
    spellings: dict[Any, Spelling] = {torch.linalg.norm: _as_in_torch("norm", _linalg_norm)}
    for name, form in {**REDUCTIONS, "norm": _norm}.items():
        spelling = _as_in_torch(name, form)
        # `torch.batch_norm` takes other parameters, and `torch.linalg.norm` is above.
        namespaces = {"batch_norm": [F], "norm": [torch]}.get(name, [torch, torch.special, torch.linalg, F])
        spellings.update({getattr(space, name): spelling for space in namespaces if hasattr(space, name)})
        if hasattr(torch.Tensor, name):
            spellings[name] = spellings[getattr(torch.Tensor, name)] = spelling
    return spellings
