"""torch's functions that make a tensor from sizes and numbers."""

import functools
from typing import Any

import torch

from .. import _forms, _native
from .._dtypes import CODES, code_of
from .._errors import Unfusable
from .._rearranging import spread
from .._vocabulary import Adapter


def location_of(device: Any) -> _forms.Location:
    # A default device is one of these modes.
    if device is None and _native.consult(torch._C._len_torch_function_stack):
        raise Unfusable("a mode may choose the device")
    device = torch.device("cpu" if device is None else device)
    if device.type not in ("cpu", "cuda"):
        raise Unfusable(f"fuselane does not run on {device.type}")
    index: int | None = device.index
    return "torch", None if device.type == "cpu" else _native.consult(
        torch.cuda.current_device
    ) if index is None else index


def _code(dtype: Any, *numbers: Any) -> int:
    """That of `dtype`, or else of the default type for these numbers."""
    kinds = set(map(type, numbers)) - {type(None)}
    if dtype is not None:
        return code_of(dtype)
    if kinds and kinds <= {bool, int}:
        return CODES["int64" if int in kinds else "bool"]
    default = _native.consult(torch.get_default_dtype)
    return code_of(default.to_complex() if complex in kinds else default)


def full(size: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Any:
    return _native.full(location_of(device), size, fill_value, _code(dtype, fill_value))


def _filled(value: float, *size: Any, dtype: Any = None, device: Any = None) -> Any:
    return full(spread(size), value, dtype=dtype, device=device)


def _random(is_normal: bool, *size: Any, dtype: Any = None, device: Any = None) -> Any:
    return _native.random(location_of(device), spread(size), _code(dtype), is_normal)


def arange(start: Any, end: Any = None, step: Any = 1, *, dtype: Any = None, device: Any = None) -> Any:
    return _forms.arange(location_of(device), start, end, step, _code(dtype, start, end, step))


def _own_arange(*bounds: Any, dtype: Any = None, device: Any = None, **named: Any) -> Any:
    is_whole = dtype is not None and not dtype.is_floating_point
    if is_whole and (dtype.is_complex or any(bound % 1 for bound in (*bounds, *named.values()))):
        raise Unfusable("torch rounds the bounds first, or the type is complex")
    return arange(*bounds, dtype=dtype, device=device, **named)


FACTORIES: dict[str, Adapter] = {
    "full": full,
    "empty": functools.partial(_filled, 0.0),
    "zeros": functools.partial(_filled, 0.0),
    "ones": functools.partial(_filled, 1.0),
    "rand": functools.partial(_random, False),
    "randn": functools.partial(_random, True),
    "arange": _own_arange,
}
