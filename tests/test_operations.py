"""Each operation and type, on each back end, against eager torch and against arithmetic done by hand."""

import math
import operator
from fractions import Fraction

import fuselane as fl
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import (
    ALL_DTYPES,
    ALL_INTEGERS,
    COMPLEX,
    DTYPES,
    FLOATS,
    HALVES,
    INTEGERS,
    LENGTHS,
    any_bits,
    assert_same,
    mixed,
    sample,
    specials,
    wrapped,
)

NUMBERS = INTEGERS + FLOATS
# Operations with one right answer, which torch's kernels give too.
EXACT = [
    (operator.add, 2, DTYPES),
    (operator.sub, 2, NUMBERS),
    (operator.mul, 2, DTYPES),
    (operator.truediv, 2, DTYPES),
    (operator.neg, 1, NUMBERS),
    (torch.abs, 1, NUMBERS),
    (torch.square, 1, NUMBERS),
    (torch.reciprocal, 1, FLOATS),
    (torch.clone, 1, DTYPES),
    *((compare, 2, DTYPES) for compare in (torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge)),
    *((test, 1, DTYPES) for test in (torch.isnan, torch.isinf, torch.isfinite, torch.logical_not)),
    *((logic, 2, DTYPES) for logic in (torch.logical_and, torch.logical_or, torch.logical_xor)),
    *((bits, 2, [torch.bool, *INTEGERS]) for bits in (operator.and_, operator.or_, operator.xor)),
    (operator.invert, 1, [torch.bool, *INTEGERS]),
    (torch.nan_to_num, 1, DTYPES),
    *((test, 1, DTYPES) for test in (torch.isposinf, torch.isneginf, torch.isreal, torch.sign, torch.sgn)),
    *((rounding, 1, NUMBERS) for rounding in (torch.floor, torch.ceil, torch.trunc, torch.round)),
    (torch.frac, 1, FLOATS),
    (torch.conj_physical, 1, DTYPES),
    (lambda x: torch.signbit(x) & ~x.isnan(), 1, DTYPES),
    (lambda x, y: torch.copysign(x, y.nan_to_num()), 2, FLOATS),
    (lambda x: F.threshold(x, 1, 7), 1, NUMBERS),
    (lambda x: F.leaky_relu(x, 0.25), 1, FLOATS),
    (lambda x, y: x.masked_fill(y > 1, 3), 2, NUMBERS),
    (lambda x, y: torch.add(x, y, alpha=2), 2, INTEGERS),
    (lambda x, y, z: torch.addcmul(x, y, z, value=3), 3, INTEGERS),
]
# For these, torch leaves the sign of a zero open.
ORDERING = [
    (torch.maximum, 2, DTYPES),
    (torch.minimum, 2, DTYPES),
    (torch.clamp, 3, NUMBERS),
    (torch.relu, 1, NUMBERS),
    (torch.fmax, 2, DTYPES),
    (torch.fmin, 2, DTYPES),
    (torch.clamp_min, 2, NUMBERS),
    (torch.clamp_max, 2, NUMBERS),
    (F.hardtanh, 1, FLOATS),
    (F.relu6, 1, FLOATS),
]


def named(row):
    return row[0].__name__


@pytest.mark.parametrize("row", EXACT, ids=named)
def test_exact_operations(backend, row):
    function, arity, dtypes = row
    for dtype in dtypes:
        operands = mixed(dtype, 200, arity)
        assert_same(backend.run(function, *operands), function(*operands))


@pytest.mark.parametrize("row", ORDERING, ids=named)
def test_ordering_operations(backend, row):
    function, arity, dtypes = row
    for dtype in dtypes:
        operands = mixed(dtype, 200, arity)
        torch.testing.assert_close(
            backend.run(function, *operands), function(*operands), rtol=0, atol=0, equal_nan=True
        )


@pytest.mark.parametrize("dtype", FLOATS)
def test_positive_zero_is_above_negative_zero(backend, dtype):
    a, b = torch.tensor([0.0, -0.0, -0.0], dtype=dtype), torch.tensor([-0.0, 0.0, -0.0], dtype=dtype)
    assert_same(backend.run(torch.maximum, a, b), torch.tensor([0.0, 0.0, -0.0], dtype=dtype))
    assert_same(backend.run(torch.minimum, a, b), torch.tensor([-0.0, -0.0, -0.0], dtype=dtype))


@pytest.mark.parametrize("dtype", [*DTYPES, *COMPLEX[1:]])
def test_where_takes_a_mask_of_any_width(backend, dtype):
    def choose(narrow, wide, a, b):
        return torch.where((narrow > 0) & (wide > 0), a, b), torch.where((wide < 1) | (narrow < -1), b, a)

    operands = sample(torch.float32, 211), sample(torch.float64, 211), sample(dtype, 211), sample(dtype, 211)
    for actual, expected in zip(backend.run(choose, *operands), choose(*operands), strict=True):
        assert_same(actual, expected)


def nearest(value, dtype):
    """`value` rounded once to a float type, to nearest even, in exact arithmetic."""
    if isinstance(value, float) and (not math.isfinite(value) or value == 0):
        return value
    limits, exact = torch.finfo(dtype), Fraction(value)
    exponent = abs(exact.numerator).bit_length() - exact.denominator.bit_length()
    spacing = max(Fraction(2) ** exponent, Fraction(limits.tiny)) * Fraction(limits.eps)
    rounded = abs(round(exact / spacing) * spacing)
    return math.copysign(math.inf if rounded > limits.max else float(rounded), value)


def cast_by_hand(value, dtype):
    if dtype == torch.bool:
        return value != 0
    if dtype in FLOATS:
        return nearest(value, dtype)
    limits = torch.iinfo(dtype if dtype.itemsize >= 4 else torch.int32)
    if isinstance(value, float):
        value = 0 if math.isnan(value) else int(max(limits.min, min(limits.max, value)))
    return wrapped(value, dtype)


def near_ties(dtype):
    """Values beside the ties of narrower types, where rounding twice goes wrong, and beside the integer limits."""
    if dtype.itemsize < 4:
        return any_bits(dtype, 50)
    top = 8 * dtype.itemsize - 1 - dtype.is_signed if dtype in ALL_INTEGERS else 62
    ties = [
        2**e + odd * 2 ** (e - bits) for e in (15, 30, top) for bits in (8, 11, 24, 53) for odd in (1, 3) if e >= bits
    ]
    if dtype in ALL_INTEGERS:
        return torch.tensor(
            [wrapped(sign * (tie + step), dtype) for tie in ties for step in (-1, 0, 1) for sign in (1, -1)],
            dtype=dtype,
        )
    centres = torch.tensor(
        [*ties, 2**31, 2**32, 2**63, 2**64, 65520, 2**-25, 3 * 2**-25, 2**-134, 2**52, 2**53, 1], dtype=torch.float64
    ).to(dtype)
    values = torch.cat([centres, centres.nextafter(centres * 2), centres.nextafter(centres / 2)])
    return torch.cat([values, -values])


@pytest.mark.parametrize("source", [torch.bool, *ALL_INTEGERS, *FLOATS])
def test_casts_round_once_and_saturate(backend, source):
    values = torch.cat([specials(source), near_ties(source), sample(source, 50)])
    for target in (torch.bool, *ALL_INTEGERS, *FLOATS):
        by_hand = [cast_by_hand(value, target) for value in values.tolist()]
        expected = torch.tensor(by_hand, dtype=torch.float64 if target in FLOATS else target).to(target)
        assert_same(backend.run(lambda x, to=target: x.to(to, copy=True), values), expected)


@pytest.mark.parametrize("source", ALL_DTYPES)
def test_bitcast_keeps_every_bit(backend, source):
    x = any_bits(source, 70)
    for target in (dtype for dtype in ALL_DTYPES[1:] if dtype.itemsize == source.itemsize):
        for function in (lambda x, to=target: fl.bitcast(x, to), lambda x, to=target: x.view(to).clone()):
            result = backend.run(function, x)
            assert result.dtype == target and torch.equal(result.view(torch.uint8), x.view(torch.uint8))


def by_numpy(function, *tensors):
    """Half types go through float32, which holds these functions' results exactly."""
    with np.errstate(all="ignore"):
        return function(*((x.float() if x.dtype in HALVES else x).numpy() for x in tensors))


@pytest.mark.parametrize("dtype", FLOATS)
def test_frexp_and_ldexp(backend, dtype):
    x = torch.cat([specials(dtype), any_bits(dtype, 2000), sample(dtype, 100) * torch.finfo(dtype).tiny])
    mantissa, exponent = map(torch.from_numpy, by_numpy(np.frexp, x))
    actual = backend.run(torch.frexp, x)
    assert_same(actual[0], mantissa.to(dtype))
    assert_same(actual[1], exponent * x.isfinite())
    reach = 2 * torch.frexp(torch.tensor(torch.finfo(dtype).max, dtype=torch.float64))[1].item() + 60
    for shifts in (torch.randint(-reach, reach, x.shape), torch.randint(-9, 9, x.shape), any_bits(torch.int64, len(x))):
        expected = by_numpy(np.ldexp, x.double(), shifts.clamp(-9999, 9999)).tolist()
        expected = torch.tensor([nearest(value, dtype) for value in expected], dtype=torch.float64).to(dtype)
        assert_same(backend.run(torch.ldexp, x, shifts), expected)


@pytest.mark.parametrize("dtype", FLOATS)
def test_remainders_are_exact_at_any_ratio(backend, dtype):
    x, y = (torch.cat([operand, any_bits(dtype, 500)]) for operand in mixed(dtype, 500, 2))
    assert_same(backend.run(torch.fmod, x, y), torch.from_numpy(by_numpy(np.fmod, x, y)).to(dtype))
    assert_same(backend.run(torch.remainder, x, y), torch.from_numpy(by_numpy(np.remainder, x, y)).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_remainders_are_exact_around_whole_and_half_multiples(backend, dtype):
    y = any_bits(dtype, 6000)
    halves = (2 ** (torch.rand(len(y)) ** 2 * -1.1 * math.log2(torch.finfo(dtype).eps))).round().to(dtype)
    x = halves / 2 * y * (1 + torch.randint(-3, 4, y.shape).to(dtype) * torch.finfo(dtype).eps) * y.flip(0).sign()
    for name in ("fmod", "remainder"):
        assert_same(backend.run(getattr(torch, name), x, y), torch.from_numpy(by_numpy(getattr(np, name), x, y)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_whole_quotients_of_floats(backend, dtype):
    y = torch.cat([sample(dtype, 300), torch.full((300,), 0.1, dtype=dtype)])
    x = y * torch.randint(-1000, 1000, y.shape)
    for function, rounding in ((torch.floor_divide, math.floor), (fl.ceil_div, math.ceil)):
        expected = [rounding(Fraction(a) / Fraction(b)) for a, b in zip(x.tolist(), y.tolist(), strict=True)]
        assert backend.run(function, x, y).tolist() == expected
    x, y = mixed(dtype, 0, 2)
    assert_same(backend.run(torch.floor_divide, x, y), torch.from_numpy(by_numpy(np.floor_divide, x, y)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_fma_rounds_once(backend, dtype):
    a, b = sample(dtype, 200), sample(dtype, 200)
    rows = zip(a.tolist(), b.tolist(), (-a * b).tolist(), strict=True)
    assert backend.run(fl.fma, a, b, -a * b).tolist() == [
        float(Fraction(a) * Fraction(b) + Fraction(c)) for a, b, c in rows
    ]


@pytest.mark.parametrize("dtype", FLOATS)
def test_lerp_is_exact_at_both_ends(backend, dtype):
    a, b, weight = sample(dtype, 100), 1000 * sample(dtype, 100), torch.rand(100).to(dtype)
    assert_same(backend.run(torch.lerp, a, b, 0.0), a)
    assert_same(backend.run(torch.lerp, a, b, 1.0), b)
    expected = torch.lerp(a.double(), b.double(), weight.double())
    torch.testing.assert_close(backend.run(torch.lerp, a, b, weight), expected.to(dtype))


@pytest.mark.parametrize("length", LENGTHS)
def test_faults_that_peers_shipped(backend, length):
    def full(value, dtype=torch.float32):
        return torch.full((length,), value, dtype=dtype)

    assert_same(backend.run(lambda x: x.clamp(min=1), full(math.inf)), full(math.inf))
    wide = torch.float64
    assert_same(backend.run(lambda x: torch.fmod(x, 0.5), full(1e308, wide)), full(0, wide))
    assert_same(backend.run(lambda x: x % 3, full(1e20, wide)), full(int(1e20) % 3, wide))
    assert_same(backend.run(lambda x: x % math.inf, full(5.5, wide)), full(5.5, wide))
    for dtype in (torch.int32, torch.int64):
        lowest = full(torch.iinfo(dtype).min, dtype)
        assert_same(backend.run(lambda x: x % -1, lowest), full(0, dtype))
        assert_same(backend.run(torch.floor_divide, lowest, full(-1, dtype)), lowest)
    single, double, largest = torch.complex64, torch.complex128, torch.finfo(wide).max
    assert backend.run(torch.sigmoid, full(-7742 + 0j, double)).tolist() == [0] * length
    assert_same(backend.run(torch.abs, full(complex(1, largest), double)), full(largest, wide))
    assert backend.run(lambda z: z / z, full(1e20 + 1e20j, single)).tolist() == [1] * length
    assert_same(backend.run(torch.sqrt, full(complex(-4, -0.0), single)), full(complex(0, -2), single))
    assert_same(backend.run(lambda x: x.clamp(3, 2), full(1.0)), full(2.0))
    assert_same(backend.run(lambda x: x == 0.1, full(0.1, torch.float16)), full(True, torch.bool))
    assert_same(backend.run(lambda x: torch.nan_to_num(x**2), full(300, torch.float16)), full(65504, torch.float16))
    assert_same(backend.run(lambda x: (x * x).isinf(), full(300, torch.float16)), full(True, torch.bool))
    assert_same(backend.run(lambda x: x.nan_to_num(1, posinf=2, neginf=3), full(-math.inf)), full(3.0))


@pytest.mark.parametrize("length", [1, 33, 70])
def test_one_nan_in_every_position(backend, length):
    x = torch.ones(length, length).fill_diagonal_(math.nan)
    for function in (torch.maximum, lambda x, y: y.maximum(x), lambda x, y: x.clamp(y, 2), lambda x, y: y.clamp(x, 2)):
        assert_same(backend.run(function, x, torch.zeros(length, length)), x)


@pytest.mark.parametrize("dtype", HALVES)
def test_half_floats_round_once(backend, dtype):
    a, b = sample(dtype, 500), sample(dtype, 500)
    assert_same(
        backend.run(lambda a, b: (a * b + a) * 0.3, a, b), ((a.float() * b.float() + a.float()) * 0.3).to(dtype)
    )
    # An explicit cast rounds, whichever way it goes.
    assert_same(backend.run(lambda a, b: (a * b).float() + 1, a, b), (a * b).float() + 1)
    x = sample(torch.float32, 500)
    assert_same(backend.run(lambda x: x.to(dtype).float(), x), x.to(dtype).float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_products_are_not_contracted(backend, dtype):
    a, b, c = (sample(dtype, 500) for _ in range(3))
    assert_same(backend.run(lambda a, b, c: a * b + c, a, b, c), a * b + c)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_more_live_values_than_registers(backend, dtype):
    def crowded(*xs):
        terms = [x * (k + 2) for k, x in enumerate(xs * 3)]
        masks = [term > k for k, term in enumerate(terms)]
        total = sum(terms)
        for term, mask in zip(terms[::-1], masks, strict=True):
            total = torch.where(mask, total - term, term + total)
        return total

    operands = [sample(dtype, 3, 90)[:, :83] for _ in range(20)]
    assert_same(backend.run(crowded, *operands), crowded(*operands))
