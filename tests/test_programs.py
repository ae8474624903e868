"""Random programs of views, writes and breaks on overlapping arrays, against the same program run plainly."""

import random

import fuselane as fl
import numpy as np
import pytest
import torch

SIDE = 6
# `{a}` and `{b}` stand for 6 x 6 arrays, and `{new}` for a fresh name.
STATEMENTS = [
    "{new} = {a} + {b}",
    "{new} = {a} * 3 - {b}[1]",
    "{new} = xp.maximum({a}[:, 2:3], {b})",
    "{new} = {a}.T",
    "{new} = {a}[...]",
    "{new} = {a}[None][0] - G",
    "{a} += {b} * 2",
    "{a} *= -1",
    "{a}[1] = {b}[:, 2] + 1",
    "{a}[::2] -= {b}[1::2] + 0",
    "{a}[2:, 1:] = 7",
    "{a}[...] = {b} + 5",
    "xp.subtract({a} + 0, {b} + 0, out={b})",
    "G[0] += {a}[3] + 0",
    "{new} = {a} + {b}.sum()",
]


def random_program(rng, xp, captured):
    names, lines = ["x", "y", "z"], []
    for number in range(rng.randrange(1, 9)):
        statement = rng.choice(STATEMENTS)
        lines.append(statement.format(new=f"t{number}", a=rng.choice(names), b=rng.choice(names)))
        names += [f"t{number}"] * ("{new}" in statement)
    # An effect makes the function open.
    lines += ["log.append(0)"] * (rng.random() < 0.3)
    source = "\n    ".join(["def program(x, y, z):", *lines, f"return {', '.join(rng.sample(names, 2))}"])
    namespace = {"xp": xp, "G": captured, "log": []}
    exec(source, namespace)
    return source, namespace["program"]


def run(wrap, xp, seed):
    """The results and the memory after each of several calls, with the arguments overlapping in other ways."""
    rng, memory, outcomes = random.Random(seed), xp.arange(5 * SIDE * SIDE).reshape(-1, SIDE) % 17, []
    source, program = random_program(rng, xp, memory[-SIDE:])
    program = wrap(program)
    for starts in ([0, 6, 12], [12, 0, 6], *([rng.choice([0, 3, 6, 12, 21, 24]) for _ in "xyz"] for _ in range(3))):
        results = program(*(memory[start : start + SIDE] for start in starts))
        outcomes.append([result.tolist() for result in results])
        # A write through the results shows whether they share memory as they should.
        results[0][0, 0] += 1
        outcomes.append([memory.tolist(), results[1].tolist()])
    return source, outcomes


def check_overlaps(xp, seed):
    source, expected = run(lambda program: program, xp, seed)
    assert run(fl.fuse, xp, seed)[1] == expected, source


@pytest.mark.parametrize("xp", [np, torch], ids=["numpy", "torch"])
def test_random_programs(xp):
    for seed in range(500):
        check_overlaps(xp, seed)
