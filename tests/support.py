"""Inputs and comparisons that the tests share."""

import ctypes
import math
import mmap
from contextlib import contextmanager
from dataclasses import dataclass

import fuselane as fl
import numpy as np
import torch
from fuselane import _native

HALVES = [torch.float16, torch.bfloat16]
FLOATS = [*HALVES, torch.float32, torch.float64]
COMPLEX = [torch.complex32, torch.complex64, torch.complex128]
# Those that torch has kernels for.
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
ALL_INTEGERS = [*INTEGERS, torch.uint16, torch.uint32, torch.uint64]
DTYPES = [torch.bool, *INTEGERS, *FLOATS]
ALL_DTYPES = [torch.bool, *ALL_INTEGERS, *FLOATS, *COMPLEX]
# One element, a vector body with a tail, and many bodies.
LENGTHS = [1, 33, 1000]


@dataclass
class Backend:
    name: str
    device: str

    def put(self, tensor):
        """The tensor on this back end's device, with the same strides and offset."""
        if self.device == "cpu" or not isinstance(tensor, torch.Tensor):
            return tensor
        storage = tensor.untyped_storage().to(device=self.device)
        moved = torch.empty(0, dtype=tensor.dtype, device=self.device)
        return moved.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    def run(self, function, *arguments):
        result = fl.fuse(function, strict=True)(*map(self.put, arguments))
        return tuple(part.cpu() for part in result) if isinstance(result, tuple) else result.cpu()


@contextmanager
def using(name):
    _native.use_backend(name)
    try:
        yield Backend(name, "cpu")
    finally:
        _native.use_backend(None)


@contextmanager
def counting():
    """Gives a dict that holds, afterwards, how much each of `fl.stats()` grew."""
    grown, before = {}, fl.stats()
    yield grown
    grown.update({name: now - then for name, now, then in zip(before._fields, fl.stats(), before, strict=True)})


def fenced(count, dtype, at_end):
    """An array that touches a page which nothing may read or write."""
    size = -(-count * np.dtype(dtype).itemsize // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
    for offset in (0, mmap.PAGESIZE + size):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), mmap.PAGESIZE, 0) == 0
    usable = memory[mmap.PAGESIZE : -mmap.PAGESIZE].view(dtype)
    return usable[-count:] if at_end else usable[:count]


def wrapped(value, dtype):
    limits = torch.iinfo(dtype)
    return (value - limits.min) % 2**limits.bits + limits.min


def any_bits(dtype, *shape):
    """Values of every magnitude."""
    if dtype == torch.bool:
        return sample(dtype, *shape)
    return torch.randint(256, (*shape, dtype.itemsize), dtype=torch.uint8).view(dtype).reshape(shape)


def specials(dtype):
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if dtype in ALL_INTEGERS:
        limits = torch.iinfo(dtype)
        values = [0, 1, -1, 2, -7, limits.min, limits.max, limits.min + 1, limits.max // 2 + 1, 2**24 + 1]
        return torch.tensor([wrapped(value, dtype) for value in values], dtype=dtype)
    if dtype in COMPLEX:
        return torch.view_as_complex(torch.cartesian_prod(*[specials(dtype.to_real())] * 2))
    limits = torch.finfo(dtype)
    magnitudes = [0.0, 0.5, 1.0, 2.5, limits.max, limits.tiny, limits.tiny * limits.eps, math.inf]
    return torch.tensor([*magnitudes, *(-value for value in magnitudes), math.nan], dtype=torch.float64).to(dtype)


def sample(dtype, *shape):
    if dtype == torch.bool:
        return torch.rand(shape) < 0.5
    if dtype in ALL_INTEGERS:
        return torch.randint(-100, 100, shape).to(dtype)
    if dtype in COMPLEX:
        return torch.view_as_complex(sample(dtype.to_real(), *shape, 2))
    return (3 * torch.randn(shape, dtype=torch.float64)).to(dtype)


def mixed(dtype, count, operands):
    """Operands that go through every pair of special values, then through random ones."""
    special = specials(dtype)
    grids = torch.meshgrid(special, special, indexing="ij")
    # Old torch cannot index unsigned tensors with a tensor.
    third = torch.stack([special[place] for place in torch.randint(len(special), (len(special) ** 2,)).tolist()])
    heads = [*(grid.flatten() for grid in grids), third]
    return [torch.cat([head, sample(dtype, count)]) for head in heads[:operands]]


def assert_same(actual, expected):
    """The same type, shape and bits; only a NaN's sign and payload are free."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.is_complex():
        actual, expected = (torch.view_as_real(side.resolve_conj()) for side in (actual, expected))
    if not expected.is_floating_point():
        assert actual.tolist() == expected.tolist() if actual.numel() < 10_000 else torch.equal(actual, expected)
        return
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit() | actual.isnan(), expected.signbit() | expected.isnan())


def ulps(actual, exact, scale=None):
    """The error of each element, in units in the last place of `actual`'s type. `exact` is float64.

    The places are those of `scale` where that is larger.
    """
    limits = torch.finfo(actual.dtype)
    exponent = (
        torch.frexp(exact.abs().clamp(min=0 if scale is None else scale).clamp(limits.tiny, limits.max)).exponent - 1
    )
    # An overflow counts as the step above the largest number.
    beyond = 2.0 ** math.frexp(limits.max)[1] if limits.bits < 64 else math.inf
    error = (actual.double().clamp(-beyond, beyond) - exact).abs() / torch.ldexp(
        torch.full_like(exact, limits.eps), exponent
    )
    agrees = (actual.isnan() & exact.isnan()) | (actual.isinf() & (actual == exact.to(actual.dtype)))
    return torch.where(agrees, 0, error).nan_to_num(math.inf)
