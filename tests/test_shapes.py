"""Each dimension of an array may be the short one, the long one, or the one that is reduced or indexed."""

import math
import random

import fuselane as fl
import pytest
import torch
from support import assert_same, fenced

SIZES = [2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 15, 16, 17, 31, 49, 63, 64, 130, 300]
TYPES = ["uint8", "int16", "float32", "float64"]

FUNCTIONS = {
    "sum": lambda x, dims, *_: x.sum(dims),
    "extremes": lambda x, dims, *_: x.amax(dims).sum() + x.argmin(dims[0]),
    "below the top": lambda x, dims, *_: x.amax(dims, keepdim=True) - x,
    "flip": lambda x, dims, *_: x.flip(dims),
    "transpose": lambda x, dims, *_: x.transpose(dims[0], dims[0] - 1).contiguous(),
    "difference": lambda x, dims, *_: x.diff(dim=dims[0]) * x.narrow(dims[0], 0, 1),
    "index_select": lambda x, dims, vector, _: x.index_select(dims[0], vector),
    "index_add": lambda x, dims, vector, _: x.index_add(dims[0], vector, x),
    "gather": lambda x, dims, _, full: x.gather(dims[0], full),
    "scatter_add": lambda x, dims, _, full: x.scatter_add(dims[0], full, x),
    "scatter max": lambda x, dims, _, full: x.scatter_reduce(dims[0], full, x, "amax"),
}


def case(rng, count):
    """Small whole numbers, whose sums are exact, against a guard page. Some indices name one place very often."""
    while math.prod(shape := rng.choices(SIZES, k=rng.randint(1, 3))) * 2 > count:
        pass
    shape.insert(rng.randint(0, len(shape)), count // math.prod(shape))
    x = torch.from_numpy(fenced(math.prod(shape), rng.choice(TYPES), rng.random() < 0.5))
    x = x.view(shape).copy_(torch.randint(9, shape))
    x = x.permute(rng.sample(range(x.ndim), x.ndim)) if rng.random() < 0.3 else x
    dims = tuple(rng.sample(range(x.ndim), rng.randint(1, x.ndim - 1)))
    size = x.shape[dims[0]]
    named = rng.choice([size, 2])
    return x, dims, torch.randint(named, (size,)), torch.randint(named, x.shape)


@pytest.mark.parametrize("shape", [(3, 9, 131), (3, 133, 130), (2, 17, 256), (5, 2, 8, 132)])
def test_short_rows_whose_results_lie_across_them(backend, shape):
    x = torch.randint(9, shape).float()
    x = x.permute(*reversed(range(x.ndim)))
    assert_same(backend.run(lambda x: x.amax(-1) - x.sum(-1), x), x.amax(-1) - x.sum(-1))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_random_shapes(backend, name):
    rng, function = random.Random(name + backend.name), FUNCTIONS[name]
    cases, count = {"avx512": (40, 60_000), "avx2": (40, 60_000), "cuda": (4, 60_000)}.get(backend.name, (8, 3000))
    for _ in range(cases):
        arguments = case(rng, rng.choice([count // 20, count]))
        assert_same(backend.run(function, *arguments), function(*arguments))


@pytest.mark.parametrize("shape", [(3, 5, 128), (2, 3, 40_000), (7, 1, 131), (4, 6, 9, 200)])
def test_channels_with_long_runs(backend, shape):
    def function(x):
        return *torch.var_mean(x, (0, -1)), x.transpose(0, 1).flatten(1).argmax(1)

    x = torch.randn(shape) + 100
    for ours, exact in zip(backend.run(function, x), function(x.double()), strict=True):
        torch.testing.assert_close(ours, exact.to(ours.dtype), rtol=1e-4, atol=0)


def test_a_row_of_a_batch_is_scattered_to_the_bits_that_it_has_alone():
    fused = fl.fuse(lambda x, index: x.new_zeros(len(x), 5).scatter_add(1, index.expand_as(x), x), strict=True)
    x, index = torch.randn(40, 2000), torch.randint(5, (40, 2000))
    for own in (index, index[:1]):
        alone = [fused(row[None], places[None]) for row, places in zip(x, own.expand_as(x), strict=True)]
        assert torch.equal(fused(x, own), torch.cat(alone))
