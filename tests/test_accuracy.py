"""The math functions, in units in the last place: every half float, and samples of the wide types."""

import math

import mpmath
import pytest
import torch
import torch.nn.functional as F
from support import FLOATS, HALVES, assert_same, specials, ulps

# The function, its exact form, and the bound for float32 and float64.
FUNCTIONS = {
    "exp": (torch.exp, mpmath.exp, 1),
    "expm1": (torch.expm1, mpmath.expm1, 2),
    "sqrt": (torch.sqrt, mpmath.sqrt, 0.5),
    "rsqrt": (torch.rsqrt, lambda x: 1 / mpmath.sqrt(x), 2),
    "tanh": (torch.tanh, mpmath.tanh, 2),
    "sigmoid": (torch.sigmoid, lambda x: 1 / (1 + mpmath.exp(-x)), 4),
    "silu": (F.silu, lambda x: x / (1 + mpmath.exp(-x)), 4),
    **{f"pow {n}": (lambda x, n=n: x**n, lambda x, n=n: x**n, 2) for n in (2, 3, 4, 7, 31, -1, -2, -5)},
}


def in_float64(name, x):
    # torch's silu of minus infinity is NaN, where the limit is zero.
    return FUNCTIONS[name][0](x.double().clamp(min=-1e300) if name == "silu" else x.double())


def spread(dtype, count):
    """Values of every magnitude, and many where the functions bend, overflow and underflow."""
    bits = {torch.float32: torch.int32, torch.float64: torch.int64}[dtype]
    anywhere = torch.randint(torch.iinfo(bits).min, torch.iinfo(bits).max, (count,), dtype=bits).view(dtype)
    edge = math.log(torch.finfo(dtype).max)
    ranges = [(-1, 1), (-20, 20), (-1.2 * edge, -0.95 * edge), (0.99 * edge, 1.001 * edge)]
    return torch.cat([anywhere, *(torch.empty(count, dtype=dtype).uniform_(*ends) for ends in ranges)])


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_half_float(backend, name, dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    assert ulps(backend.run(FUNCTIONS[name][0], x), in_float64(name, x)).max() <= 1


@pytest.mark.parametrize("name", FUNCTIONS)
def test_float32_against_float64(backend, name):
    function, _, bound = FUNCTIONS[name]
    x = spread(torch.float32, 20_000)
    assert ulps(backend.run(function, x), in_float64(name, x)).max() <= bound


@pytest.mark.parametrize("name", FUNCTIONS)
def test_float64_against_mpmath(backend, name):
    function, exact, bound = FUNCTIONS[name]
    x = spread(torch.float64, 300)
    x = x[x.abs() < 1e30].abs() if "sqrt" in name else x[x.abs() < 1e30]
    with mpmath.workprec(120):
        for argument, actual in zip(x.tolist(), backend.run(function, x).tolist(), strict=True):
            truth = exact(mpmath.mpf(argument))
            assert actual == float(truth) or abs(actual - truth) <= bound * mpmath.mpf(math.ulp(float(truth))), argument


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_special_values_are_exact(backend, name, dtype):
    x = specials(dtype)
    x = x[(x == 0) | ~x.isfinite()]
    assert_same(backend.run(FUNCTIONS[name][0], x), in_float64(name, x).to(dtype))
