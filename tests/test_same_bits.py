"""Random expressions over random types, shapes and strides give the same bits on every back end."""

import random

import fuselane as fl
import pytest
import torch
from fuselane._vocabulary import OPERATIONS
from support import ALL_DTYPES, any_bits, assert_same, sample, using

# The sign of a NaN is free, and these would show it.
NAMES = [name for name, entry in OPERATIONS.items() if entry.torch is not None and name not in ("signbit", "copysign")]


def random_operand(rng, shape):
    own = [rng.choice([size, size, size, 1]) for size in shape[rng.choice([0, 0, 1]) :]]
    order, steps = rng.sample(range(len(own)), len(own)), [rng.choice([1, 1, 1, 2, 3]) for _ in own]
    stored = rng.choice([sample, any_bits])(rng.choice(ALL_DTYPES), *(own[dim] * steps[dim] + 1 for dim in order))
    start = rng.randrange(2)
    parts = [slice(start, start + size * step, step) for size, step in zip(own, steps, strict=True)]
    return stored.permute([order.index(dim) for dim in range(len(own))])[tuple(parts)]


def random_case(seed):
    rng = random.Random(seed)
    shape = [rng.choice([1, 3, 16, 35]) for _ in range(rng.randrange(1, 3))]
    operands, program = [random_operand(rng, shape) for _ in range(3)], []
    values = list(operands)
    while len(program) < 8:
        name = rng.choice(NAMES)
        count = 1 + sum("=" not in part or "None" in part for part in OPERATIONS[name].parameters.split())
        step = (getattr(fl, name), [rng.randrange(len(values)) for _ in range(1 if name == "nan_to_num" else count)])
        if rng.random() < 0.15:
            dtype = rng.choice(ALL_DTYPES)
            step = (lambda x, dtype=dtype: x.to(dtype), step[1][:1])
        try:
            values.append(fl.fuse(step[0], strict=True)(*(values[place] for place in step[1])))
            program.append(step)
        except (fl.DTypeError, fl.TraceError):
            pass

    def function(*values):
        for operation, places in program:
            values = (*values, operation(*(values[place] for place in places)))
        return values[-4:]

    return function, operands


@pytest.mark.parametrize("seed", range(60))
def test_random_expressions(backend, seed):
    with using("portable") as reference:
        function, operands = random_case(seed)
        expected = reference.run(function, *operands)
    with using(None if backend.name == "cuda" else backend.name):
        for actual, wanted in zip(backend.run(function, *operands), expected, strict=True):
            assert_same(actual, wanted)


@pytest.mark.parametrize("seed", range(60))
def test_random_logic(backend, seed):
    """Assemblers fold conditions into lookup tables, most of all where divisions leave them few predicates."""
    rng = random.Random(seed)
    forms = [
        lambda a, b, c: a & ~b,
        lambda a, b, c: ~(a | b) & c,
        lambda a, b, c: torch.where(a, b, c),
        lambda a, b, c: (a.int() | b.int()) != 0,
        lambda a, b, c: torch.where((a.int() | b.int()) != 0, c, a ^ c),
        lambda a, b, c: (a.int() & b.int()) == c.int(),
    ]
    steps = [(rng.choice(forms), rng.sample(range(-6, 0), 3), rng.randrange(4), rng.random()) for _ in range(24)]

    def function(*operands):
        masks, total = [x > limit for x in operands for limit in (-0.5, 0.5)], operands[0]
        for form, places, which, chance in steps:
            masks.append(form(*(masks[place] for place in places)))
            if chance < 0.5:
                total = torch.where(masks[-1], operands[which] / total, total)
                masks.append(operands[which] > chance)
        return total, *masks[-8:]

    operands = [torch.randn(2000, dtype=torch.float64)[::2] for _ in range(4)]
    list(map(assert_same, backend.run(function, *operands), function(*operands)))
