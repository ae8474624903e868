"""The math functions, in units in the last place: every half float, and samples of the wide types."""

import functools
import math

import fuselane as fl
import numpy as np
import pytest
import torch
from functions import (
    BINARY,
    CIRCULAR,
    COMPLEX_BINARY,
    COMPLEX_FUNCTIONS,
    POWERS,
    UNARY,
    complex_inputs,
    complex_pairs,
    exact_errors,
    pairs,
    spread,
)
from support import COMPLEX, FLOATS, HALVES, any_bits, assert_same, mixed, specials, ulps

REAL = {**UNARY, **POWERS, **BINARY}


def inputs(name, dtype, count):
    return pairs(name, dtype, count) if name in BINARY else (spread(dtype, count),)


def worst_against_float64(backend, name, operands):
    function, wide = REAL[name], [operand.double() for operand in operands]
    return ulps(
        backend.run(function.fused, *operands), function.wide(*wide), function.scale and function.scale(*wide)
    ).max()


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", REAL)
def test_every_half_float(backend, name, dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    assert worst_against_float64(backend, name, (x, x[torch.randperm(len(x))]) if name in BINARY else (x,)) <= 1


@pytest.mark.parametrize("name", REAL)
def test_float32_against_float64(backend, name):
    assert worst_against_float64(backend, name, inputs(name, torch.float32, 5000)) <= REAL[name].bound


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", REAL)
def test_against_mpmath(backend, name, dtype):
    operands = inputs(name, dtype, 60)
    error, arguments = max(exact_errors(REAL[name], operands, backend.run(REAL[name].fused, *operands)))
    assert error <= REAL[name].bound, arguments


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", REAL)
def test_special_values_are_exact(backend, name, dtype):
    operands = mixed(dtype, 0, 2) if name in BINARY else [specials(dtype)]
    expected = REAL[name].wide(*(operand.double() for operand in operands))
    is_special = functools.reduce(torch.logical_or, [(x == 0) | ~x.isfinite() for x in operands])
    is_special &= (expected == expected.round()) | expected.isnan() | (name not in BINARY)
    assert_same(backend.run(REAL[name].fused, *operands)[is_special], expected[is_special].to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_powers_of_ten_have_whole_logarithms(backend, dtype):
    most = int(math.log10(torch.finfo(dtype).max)) - 1
    powers = torch.tensor([float(f"1e{exponent}") for exponent in range(-most, most + 1)], dtype=dtype)
    assert backend.run(fl.log10, powers).tolist() == list(range(-most, most + 1))


@pytest.mark.parametrize(("lowest", "tolerance"), [(-2, 1e-6), (-5.5, 3e-4), (-13, 3e-3)])
def test_gelu_keeps_digits_in_its_tail(backend, lowest, tolerance):
    x = torch.linspace(lowest, -0.01, 3000)
    torch.testing.assert_close(backend.run(fl.gelu, x).double(), UNARY["gelu"].wide(x.double()), rtol=tolerance, atol=0)


@pytest.mark.parametrize("dtype", COMPLEX[1:])
@pytest.mark.parametrize("name", [*COMPLEX_FUNCTIONS, *COMPLEX_BINARY])
def test_complex_against_mpmath(backend, name, dtype):
    function = COMPLEX_BINARY.get(name) or COMPLEX_FUNCTIONS[name]
    operands = complex_pairs(name, dtype, 8) if name in COMPLEX_BINARY else (complex_inputs(name, dtype, 15),)
    errors = exact_errors(function, operands, backend.run(function.fused, *operands))
    error, arguments = max(errors, key=lambda pair: pair[0])
    assert error <= 4, arguments


@pytest.mark.parametrize("name", COMPLEX_FUNCTIONS)
def test_complex32_is_complex64_rounded_once(backend, name):
    z, function = any_bits(torch.complex32, 500), COMPLEX_FUNCTIONS[name].fused
    result = backend.run(function, z)
    assert_same(result, backend.run(function, z.to(torch.complex64)).to(result.dtype))


# Where C99 leaves a sign open: that of a zero or an infinity beside an unknown angle, or beside a NaN.
def has_open_signs(name, z, expected):
    angle = z.real if name in ("sin", "cos", "tan") else z.imag
    return expected.isnan() | (~angle.isfinite() if name not in ("sqrt", "log") else False) | z.isnan()


@pytest.mark.parametrize("dtype", COMPLEX[1:])
@pytest.mark.parametrize("name", ["sqrt", "exp", "log", *CIRCULAR])
def test_complex_special_values_and_cuts_follow_c99(backend, name, dtype):
    """NumPy calls the C library."""
    z = specials(dtype)
    with np.errstate(all="ignore"):
        expected = torch.from_numpy(getattr(np, name)(z.numpy()))
    actual = backend.run(getattr(fl, name), z)
    actual, expected, is_open = *map(torch.view_as_real, (actual, expected)), has_open_signs(name, z, expected)[:, None]
    actual, expected = (torch.where(is_open, side.abs(), side) for side in (actual, expected))
    magnitude = expected.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True).clamp(min=torch.finfo(dtype).tiny)
    is_close = (actual - expected).abs() <= 8 * torch.finfo(dtype).eps * magnitude
    agrees = ((is_close | (actual == expected)) & (actual.signbit() == expected.signbit())) | (
        actual.isnan() & expected.isnan()
    )
    wrong = ~agrees.all(1)
    assert not wrong.any(), list(zip(z[wrong].tolist(), actual[wrong].tolist(), expected[wrong].tolist(), strict=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("width", [1, 32])
def test_quotients_are_correctly_rounded(backend, dtype, width):
    """Rows are of one magnitude each, so that a hard neighbour does not take the others into its branch."""
    rows, limits = 20_000 if backend.name == "cuda" else 300, torch.finfo(dtype)
    edges = torch.tensor([0, -0.0, 1, -1, math.inf, math.nan, limits.max, limits.tiny], dtype=dtype)
    divisors = torch.cat([any_bits(dtype, rows), (torch.randn(rows, dtype=dtype) * 10).exp(), edges.repeat(4)])[:, None]
    x = any_bits(dtype, len(divisors))[:, None] * (1 + torch.rand(len(divisors), 32, dtype=dtype))
    divisors = divisors * (1 + torch.rand(len(divisors), width, dtype=dtype) * (torch.arange(width) > 0))
    x[::2, 0], x[::3, 1] = 0, -0.0
    assert_same(backend.run(torch.div, x, divisors), x / divisors)
