"""Each operation and type, on each back end, against eager torch and against arithmetic done by hand."""

import math
import operator
from fractions import Fraction

import pytest
import torch
from support import DTYPES, FLOATS, HALVES, INTEGERS, LENGTHS, assert_same, mixed, sample, specials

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
]
# For these, torch leaves the sign of a zero open.
ORDERING = [(torch.maximum, 2, DTYPES), (torch.minimum, 2, DTYPES), (torch.clamp, 3, NUMBERS), (torch.relu, 1, NUMBERS)]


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


@pytest.mark.parametrize("dtype", DTYPES)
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
    limits = torch.iinfo(dtype)
    if isinstance(value, float):
        return 0 if math.isnan(value) else int(max(limits.min, min(limits.max, value)))
    return (value - limits.min) % 2**limits.bits + limits.min


def near_ties(dtype):
    """Values beside the ties of narrower types, where rounding twice goes wrong, and beside the integer limits."""
    if dtype in (torch.bool, *HALVES):
        return sample(dtype, 50)
    top = 30 if dtype == torch.int32 else 62
    ties = [
        2**e + odd * 2 ** (e - bits) for e in (15, 30, top) for bits in (8, 11, 24, 53) for odd in (1, 3) if e >= bits
    ]
    if dtype in INTEGERS:
        return torch.tensor(
            [sign * (tie + step) for tie in ties for step in (-1, 0, 1) for sign in (1, -1)], dtype=dtype
        )
    centres = torch.tensor(
        [*ties, 2**31, 2**63, 65520, 2**-25, 3 * 2**-25, 2**-134, 2**52, 2**53, 1], dtype=torch.float64
    ).to(dtype)
    values = torch.cat([centres, centres.nextafter(centres * 2), centres.nextafter(centres / 2)])
    return torch.cat([values, -values])


@pytest.mark.parametrize("source", DTYPES)
def test_casts_round_once_and_saturate(backend, source):
    values = torch.cat([specials(source), near_ties(source), sample(source, 50)])
    for target in DTYPES:
        by_hand = [cast_by_hand(value, target) for value in values.tolist()]
        expected = torch.tensor(by_hand, dtype=torch.float64 if target in FLOATS else target).to(target)
        assert_same(backend.run(lambda x, to=target: x.to(to, copy=True), values), expected)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_powers_wrap(backend, dtype):
    values = torch.cat([specials(dtype), sample(dtype, 50)])
    for exponent in (0, 1, 2, 3, 7, 32):
        expected = torch.tensor([cast_by_hand(value**exponent, dtype) for value in values.tolist()], dtype=dtype)
        assert_same(backend.run(lambda x, n=exponent: x**n, values), expected)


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
