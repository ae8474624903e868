"""Costly values that a kernel would compute many times, and that a CPU stores first if the arrays are large."""

import fuselane as fl
import pytest
import torch
import torch.nn.functional as F
from support import assert_same


def rotary(x, angles):
    first, second = x.chunk(2, -1)
    return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()


def five_taps(x, _):
    y = x.tanh()
    return sum(y[..., tap : tap + 60] for tap in range(5))


FUNCTIONS = {
    "gate": lambda x, small: x * small.sigmoid(),
    "rotary": rotary,
    "divided": lambda x, small: x * (1 / small[0].abs().sqrt()),
    "short rows": lambda x, small: x * small[:, :1].erf(),
    "reduced": lambda x, small: (x * small.exp()).sum(-1),
    "after a norm": lambda x, small: F.layer_norm(x, [64]) * F.silu(small),
    "returned too": lambda x, small: torch.cat([x * (gate := small.tanh()), gate.expand_as(x)], -1),
    "stencil": five_taps,
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_batch_that_stores_them_has_the_bits_of_a_sample_that_does_not(name, dtype):
    fused, x, small = fl.fuse(FUNCTIONS[name], strict=True), torch.randn(400, 8, 64).to(dtype), torch.randn(8, 64)
    small = small.to(dtype)
    assert [len(fused.explain(own, small).kernels) > 1 for own in (x, x[-1:])] == [True, False]
    assert_same(fused(x, small)[-1:], fused(x[-1:], small))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients(name):
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((400, 8, 64), (8, 64))]
    results = [function(*inputs) for function in (fl.fuse(FUNCTIONS[name], strict=True), FUNCTIONS[name])]
    seed = torch.randn_like(results[1])
    torch.testing.assert_close(*((y, torch.autograd.grad(y, inputs, seed, materialize_grads=True)) for y in results))


def test_the_large_results_still_share_one_pass():
    function = fl.fuse(lambda x, small: (x + 1, x * small.cos(), x * small.sin()), strict=True)
    table, main = function.explain(torch.randn(400, 8, 64), torch.randn(8, 64)).kernels
    assert (table.shape, main.shape) == ((8, 64), (400, 8, 64))
    assert all("costly" in reason for reason in table.reasons)


@pytest.mark.parametrize(
    "function",
    [lambda x: x * (1 + x[0]), lambda x: x * x[:, :1].exp(), lambda x: x.softmax(-1), lambda x: x.exp().diff()],
)
def test_nothing_is_stored_that_is_cheap_or_computed_seldom(function):
    assert len(fl.fuse(function, strict=True).explain(torch.randn(1000, 1000)).kernels) == 1
