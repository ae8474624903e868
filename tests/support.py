"""Inputs and comparisons that the tests share."""

import math
from contextlib import contextmanager
from dataclasses import dataclass

import fuselane as fl
import torch
from fuselane import _native

HALVES = [torch.float16, torch.bfloat16]
FLOATS = [*HALVES, torch.float32, torch.float64]
INTEGERS = [torch.int32, torch.int64]
DTYPES = [torch.bool, *INTEGERS, *FLOATS]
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


def specials(dtype):
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if dtype in INTEGERS:
        limits = torch.iinfo(dtype)
        return torch.tensor([0, 1, -1, 2, -7, limits.min, limits.max, limits.min + 1, 2**24 + 1], dtype=dtype)
    limits = torch.finfo(dtype)
    magnitudes = [0.0, 0.5, 1.0, 2.5, limits.max, limits.tiny, limits.tiny * limits.eps, math.inf]
    return torch.tensor([*magnitudes, *(-value for value in magnitudes), math.nan], dtype=torch.float64).to(dtype)


def sample(dtype, *shape):
    if dtype == torch.bool:
        return torch.rand(shape) < 0.5
    if dtype in INTEGERS:
        return torch.randint(-100, 100, shape, dtype=dtype)
    return (3 * torch.randn(shape, dtype=torch.float64)).to(dtype)


def mixed(dtype, count, operands):
    """Operands that go through every pair of special values, then through random ones."""
    special = specials(dtype)
    grids = torch.meshgrid(special, special, indexing="ij")
    heads = [grid.flatten() for grid in grids] + [special[torch.randint(len(special), (len(special) ** 2,))]]
    return [torch.cat([head, sample(dtype, count)]) for head in heads[:operands]]


def assert_same(actual, expected):
    """The same type, shape and bits; only a NaN's sign and payload are free."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    if expected.is_floating_point():
        assert torch.equal(actual.signbit() | actual.isnan(), expected.signbit() | expected.isnan())


def ulps(actual, exact):
    """The error of each element, in units in the last place of `actual`'s type. `exact` is float64."""
    limits = torch.finfo(actual.dtype)
    exponent = torch.frexp(exact.abs().clamp(limits.tiny, limits.max)).exponent - 1
    error = (actual.double() - exact).abs() / torch.ldexp(torch.full_like(exact, limits.eps), exponent)
    agrees = (actual.isnan() & exact.isnan()) | (actual.isinf() & (actual == exact.to(actual.dtype)))
    return torch.where(agrees, 0, error).nan_to_num(math.inf)
