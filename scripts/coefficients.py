"""Derives the polynomial coefficients of the math functions.

    python scripts/coefficients.py > crates/fuselane-lower/src/math/coefficients.rs

Each polynomial minimises the largest relative error of the function that it is part of, by Remez exchange.
Coefficients are rounded to the working type from the lowest degree up, and the higher ones are fitted again
after each rounding, so that they make up for it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import mpmath as mp

mp.mp.prec = 200
GRID = 1500
Function = Callable[[mp.mpf], mp.mpf]


@dataclass
class Fit:
    name: str
    meaning: str
    target: Function
    weight: Function
    interval: tuple[mp.mpf, mp.mpf]
    terms: dict[int, int]  # by significand bits


def remez(points: list[mp.mpf], targets: list[mp.mpf], weights: list[mp.mpf], powers: range) -> list[mp.mpf]:
    """The coefficients of `powers` with the smallest largest weighted error over `points`."""
    count = len(powers) + 1
    # With the factor x^lowest moved into the weight, the error of the best fit alternates in sign.
    targets = [t / x ** powers[0] for x, t in zip(points, targets, strict=True)]
    weights = [abs(w * x ** powers[0]) for x, w in zip(points, weights, strict=True)]
    nodes = [round((GRID - 1) * (k + 0.6) / (count + 0.3)) for k in range(count)]
    best: tuple[mp.mpf, list[mp.mpf]] = (mp.inf, [])
    for _ in range(12):
        rows = [[points[i] ** p for p in range(count - 1)] + [(-1) ** k / weights[i]] for k, i in enumerate(nodes)]
        solution = list(mp.lu_solve(mp.matrix(rows), mp.matrix([targets[i] for i in nodes])))[:-1]
        errors = [w * (mp.polyval(solution[::-1], x) - t) for x, t, w in zip(points, targets, weights, strict=True)]
        best = min(best, (max(map(abs, errors)), solution))
        peaks = [0]
        for i, error in enumerate(errors):
            if (error > 0) != (errors[peaks[-1]] > 0):
                peaks.append(i)
            elif abs(error) > abs(errors[peaks[-1]]):
                peaks[-1] = i
        while len(peaks) > count:
            # Inner peaks go in pairs, so that the signs still alternate.
            heights = [abs(errors[peak]) for peak in peaks]
            choices = [(heights[0], 0, 1), (heights[-1], len(peaks) - 1, 1)]
            if len(peaks) > count + 1:
                choices += [(max(heights[k : k + 2]), k, 2) for k in range(len(peaks) - 1)]
            _, first, length = min(choices)
            del peaks[first : first + length]
        if peaks == nodes or len(peaks) < count:
            break
        nodes = peaks
    return best[1]


def rounded(value: mp.mpf, bits: int) -> mp.mpf:
    with mp.workprec(bits):
        return +value


def derive(fit: Fit, bits: int) -> tuple[list[mp.mpf], mp.mpf]:
    """The coefficients, lowest degree first, and the largest relative error that they leave."""
    low, high = fit.interval
    points = [low + (high - low) * (1 - mp.cospi(mp.mpf(2 * i + 1) / (2 * GRID))) / 2 for i in range(GRID)]
    residuals, weights = [fit.target(x) for x in points], [fit.weight(x) for x in points]
    coefficients = []
    for degree in range(fit.terms[bits]):
        coefficients.append(rounded(remez(points, residuals, weights, range(degree, fit.terms[bits]))[0], bits))
        residuals = [r - coefficients[-1] * x**degree for x, r in zip(points, residuals, strict=True)]
    return coefficients, max(abs(r * w) for r, w in zip(residuals, weights, strict=True))


def exp_tail(r: mp.mpf) -> mp.mpf:
    return (mp.expm1(r) - r) / r**2


def tanh_tail(s: mp.mpf) -> mp.mpf:
    return (mp.tanh(mp.sqrt(s)) / mp.sqrt(s) - 1) / s


HALF_LN2 = mp.log(2) / 2 * mp.mpf("1.0001")
TANH_LIMIT = mp.mpf("0.625")
FITS = [
    Fit("EXP", "exp(r) = 1 + r + r^2 P(r), for |r| <= ln(2) / 2", exp_tail, lambda r: r**2 / mp.exp(r),
        (-HALF_LN2, HALF_LN2), {24: 5, 53: 10}),
    Fit("EXPM1", "expm1(r) = r + r^2 P(r), for |r| <= ln(2) / 2", exp_tail, lambda r: r**2 / mp.expm1(r),
        (-HALF_LN2, HALF_LN2), {24: 6, 53: 11}),
    Fit("TANH", "tanh(x) = x + x^3 P(x^2), for |x| <= TANH_LIMIT", tanh_tail, lambda s: s / (1 + s * tanh_tail(s)),
        (mp.mpf(0), TANH_LIMIT**2), {24: 5, 53: 12}),
]  # fmt: skip


def table(name: str, comment: str, single: list[mp.mpf], double: list[mp.mpf]) -> str:
    rows = [
        f"    {field}: &[\n" + "".join(f"        {float(value)!r},\n" for value in values) + "    ],\n"
        for field, values in (("single", single), ("double", double))
    ]
    return f"\n{comment}\n#[rustfmt::skip]\npub const {name}: Table = Table {{\n{''.join(rows)}}};"


def main() -> None:
    print("//! Written by `scripts/coefficients.py`. Coefficients run from the lowest degree up.\n")
    print("#![allow(clippy::approx_constant)]\n\nuse super::Table;\n")
    print(f"pub const TANH_LIMIT: f64 = {float(TANH_LIMIT)!r};")
    ln2 = [[rounded(mp.log(2), bits), rounded(mp.log(2) - rounded(mp.log(2), bits), bits)] for bits in (24, 53)]
    print(table("LN2", "/// ln(2), as a rounded value and what that leaves.", *ln2))
    for fit in FITS:
        (single, error32), (double, error64) = derive(fit, 24), derive(fit, 53)
        errors = f"Relative error: {float(error32):.1e} in float32, {float(error64):.1e} in float64."
        print(table(fit.name, f"/// `{fit.meaning}`.\n/// {errors}", single, double))


if __name__ == "__main__":
    main()
