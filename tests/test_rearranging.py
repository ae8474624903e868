"""Rearrangements: one kernel each, the library's values and sharing, and random chains of them."""

import math
import random

import fuselane as fl
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_same, counting, sample


def rotary(x, angle):
    first, second = x.chunk(2, -1)
    return x * angle + torch.cat((-second, first), -1) * (1 - angle)


def interleaved_rotary(x, angle):
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.stack((-odd, even), -1).flatten(-2) * angle + x


def assembled(x, _):
    y = torch.empty_like(x)
    y[..., ::2], y[..., 1::2] = x[..., 1::2] * 2, -x[..., ::2]
    y[0, 1:3] += 1
    return y


TORCH = [
    rotary,
    interleaved_rotary,
    assembled,
    lambda x, a: (x * a).reshape(8, 3, 12) + 1,
    lambda x, a: (x * 2).reshape(16, 18).t() * 3,
    lambda x, a: x.transpose(0, 1).reshape(-1) * 2,
    lambda x, a: (x.permute(2, 0, 1) + 1).flatten()[5:-7] * 2,
    lambda x, a: x.view(18, 2, 8).unflatten(0, (9, 2)).movedim(0, -1).contiguous(),
    lambda x, a: x.flip(0, 2) + a.flip(-1),
    lambda x, a: (x + a).roll((1, -3), (1, 2)) - x.roll(5),
    lambda x, a: a.repeat(3, 6, 1) * x + x[:, :1, :4].tile(6, 4) + x[..., :8].repeat_interleave(2, -1),
    lambda x, a: (x * a).diff(2, dim=1),
    lambda x, a: x.diff(prepend=x[..., :1] * 3),
    lambda x, a: F.pad(x * a, (1, 2, 3, -1), value=7) * 2,
    lambda x, a: x.slice_scatter(x[..., :5] * 2, 2, 1, None, 3) + 1,
    lambda x, a: torch.cat([x, (x * a)[:, :2].int(), x[:, :0]], 1) + 1,
    lambda x, a: torch.stack([x * 2, x + a, -x], -1),
    lambda x, a: sum(x.split([5, 5, 6], -1)[:2]) + x.split(5, 2)[2] * x.narrow(2, -5, 5),
    lambda x, a: x[:, :, None].expand(3, 6, 4, 16).reshape(3, 24, 16) * a,
]
NUMPY = [
    lambda x: np.concatenate([np.flip(x, 1), np.roll(x, 2, axis=(0, 1))], axis=-1) + 1,
    lambda x: np.pad(x, ((1, 0), (2, 3)), constant_values=5) + np.pad(x, [(0, 1), (5, 0)]),
    lambda x: np.tile(x, (2, 1, 2)) + np.repeat(x, 2, axis=1),
    lambda x: np.stack(np.split(x, 3, axis=1), 1) * np.array_split(x, 4, 1)[0][:, None],
    lambda x: np.hstack([np.diff(x), x[:, :1]]).ravel() - np.vstack([x[1:], x[0]]).flatten(),
    lambda x: np.moveaxis(x.reshape(2, 2, 6), 0, -1).copy(),
]


@pytest.mark.parametrize("function", TORCH)
def test_torch_rearrangements_are_one_kernel(backend, function):
    for dtype in (torch.float32, torch.int16):
        x, angle = sample(dtype, 3, 6, 16), sample(dtype, 16)
        with counting() as grown:
            assert_same(backend.run(function, x, angle), function(x, angle))
        assert grown["launches"] == 1


@pytest.mark.parametrize("function", NUMPY)
def test_numpy_rearrangements_are_one_kernel(function):
    x = np.arange(24.0).reshape(4, 6)
    np.testing.assert_array_equal(fl.fuse(function, strict=True)(x), function(x), strict=True)
    assert len(fl.fuse(function).explain(x).kernels) == 1


def test_a_rotary_embedding_reads_its_input_once():
    x, angle = torch.ones(8, 64), torch.ones(64)
    assert fl.fuse(rotary).explain(x, angle).bytes_moved == 2 * x.nbytes + angle.nbytes


@pytest.mark.parametrize("length", [3, 33, 1000])
def test_adding_a_flip_in_place_reads_first(backend, length):
    x = torch.arange(1.0, length + 1)
    assert backend.run(lambda x: x.add_(x.flip(0)), x).tolist() == [length + 1] * length


def test_writes_pass_only_through_views():
    def function(x):
        x.reshape(-1)[0] = 10
        x.T.reshape(-1)[1] = 20
        (torch if isinstance(x, torch.Tensor) else np).flip(x, (0,))[0, 2] = 30
        z = x + 1j
        z.imag[1] *= 5
        return z, x.reshape(3, 2)

    for make in (torch.zeros, np.zeros):
        mine, theirs = make((2, 3)), make((2, 3))
        actual, expected = fl.fuse(function, strict=True)(mine), function(theirs)
        actual[1][2, 0] = expected[1][2, 0] = 40
        assert (actual[0].tolist(), mine.tolist()) == (expected[0].tolist(), theirs.tolist())


def test_a_reshape_that_strides_cannot_follow_is_stored_and_explained():
    function, x = (
        fl.fuse(lambda x: (x.T * 2).reshape(5, 7).T.reshape(7, 5)[1:] + x[0, :5], strict=True),
        torch.randn(5, 7),
    )
    assert_same(function(x), function.function(x))
    first, _ = function.explain(x).kernels
    assert "do not come down to strides" in first.reasons[0]


def test_many_parts(backend):
    parts = [sample(torch.float32, 2, 1 + part % 7) for part in range(300)]
    assert_same(backend.run(lambda *parts: torch.cat(parts, 1) * 2, *parts), torch.cat(parts, 1) * 2)


def test_parts_that_do_not_fit():
    with pytest.raises(fl.ShapeError, match=r"cannot join shapes \[2, 3\] and \[2, 4\] along dimension 0"):
        fl.cat([torch.ones(2, 3), torch.ones(2, 4)])


def random_step(rng, shape):
    """A function of a tensor of this shape."""
    dim, size = (dim := rng.randrange(len(shape))), shape[dim]
    start, step, order, count = (
        rng.randrange(size + 1),
        rng.randrange(1, 4),
        rng.sample(range(len(shape)), len(shape)),
        math.prod(shape),
    )
    factor = rng.choice([factor for factor in range(1, max(count, 1) + 1) if count % factor == 0])
    part, margins = (*[slice(None)] * dim, slice(start, None, step)), (rng.randrange(3), rng.randrange(3))
    return rng.choice(
        [
            lambda x: x.reshape(factor, count // factor),
            lambda x: x.flatten(max(dim - 1, 0), dim),
            lambda x: x.permute(order),
            lambda x: x[part] if start < size else x,
            lambda x: x.flip(dim),
            lambda x: x.roll(start, dim),
            lambda x: F.pad(x, margins, value=3),
            lambda x: torch.cat([x[part] * 2, x], dim),
            lambda x: torch.stack([x, -x], dim),
            lambda x: x.repeat([1 + (own == dim) for own in range(len(shape))]),
            lambda x: x.slice_scatter(x[part] + 1, dim, start, None, step) if start < size else x,
            lambda x: x * x.narrow(dim, size // 2, 1) % 5,
            lambda x: x + torch.arange(shape[-1], device=x.device),
        ]
    )


def random_chain(seed):
    rng, steps = random.Random(seed), []
    x = sample(torch.float64, *(rng.choice([1, 2, 3, 4, 6, 8]) for _ in range(rng.randrange(1, 4)))).round()
    y = x = x.permute(*range(x.ndim)[:: rng.choice([1, -1])])
    for _ in range(rng.randrange(2, 6)):
        steps.append(random_step(rng, y.shape))
        y = steps[-1](y)

    def chain(x):
        for step in steps:
            x = step(x)
        return x * 2

    return chain, x


def test_random_chains(backend):
    for seed in range(60 if backend.name == "cuda" else 300):
        chain, x = random_chain(seed)
        assert backend.run(chain, x).tolist() == chain(x).tolist(), seed


def test_gradients_of_random_chains(backend):
    for seed in range(1000, 1040 if backend.name == "cuda" else 1200):
        chain, x = random_chain(seed)
        x, weights = backend.put(x).requires_grad_(), backend.put(sample(torch.float64, *chain(x).shape).round())
        actual, expected = (
            torch.autograd.grad(form(x), x, weights)[0] for form in (fl.fuse(chain, strict=True), chain)
        )
        assert actual.tolist() == expected.tolist(), seed
