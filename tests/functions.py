"""The math functions, with their exact forms, bounds and trying inputs. `scripts/accuracy.py` shares them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import fuselane as fl
import mpmath as mp
import torch
import torch.nn.functional as F
from support import any_bits


class Function(NamedTuple):
    fused: Callable
    # On float64 tensors, and on mpmath's numbers.
    wide: Callable
    exact: Callable
    # In units in the last place.
    bound: float
    # Where the formula loses digits, errors count in the last place of this, if it is larger than the result.
    scale: Callable | None = None


def named(name, exact, bound, wide=None, scale=None):
    return {name: Function(getattr(fl, name), wide or getattr(torch, name), exact, bound, scale)}


def sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def ndtr(x):
    return mp.erfc(-x / mp.sqrt(2)) / 2 if abs(x) < 1e3 else mp.mpf(x > 0)


def gate_argument(x):
    return 2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)


def lgamma(x):
    return mp.inf if x <= 0 and x == int(x) else mp.loggamma(x).real


def bounded(function):
    """torch gives NaN at minus infinity, where the limit is zero."""
    return lambda x: function(x.clamp(min=-1e100))


def half_if_negative(x):
    return (x < 0) * abs(x) / 2


def wide_logit(x):
    return torch.where((x > 0.25) & (x < 0.75), 2 * torch.atanh(2 * x - 1), torch.logit(x))


def wide_gelu_tanh(x):
    return x * torch.sigmoid(gate_argument(x))


UNARY = {
    **named("sqrt", mp.sqrt, 0.5),
    **named("reciprocal", lambda x: 1 / x, 0.5),
    **named("exp", mp.exp, 1),
    **named("exp2", lambda x: 2**x, 1),
    **named("log", mp.log, 1),
    **named("log2", lambda x: mp.log(x, 2), 1),
    **named("expm1", mp.expm1, 2),
    **named("log1p", mp.log1p, 2),
    **named("rsqrt", lambda x: 1 / mp.sqrt(x), 2),
    **named("sin", mp.sin, 2),
    **named("cos", mp.cos, 2),
    **named("tanh", mp.tanh, 2),
    **named("erf", mp.erf, 2),
    **named("log10", mp.log10, 4),
    **named("tan", mp.tan, 4),
    **named("asin", mp.asin, 4),
    **named("acos", mp.acos, 4),
    **named("atan", mp.atan, 4),
    **named("sinh", mp.sinh, 4),
    **named("cosh", mp.cosh, 4),
    **named("deg2rad", mp.radians, 4),
    **named("rad2deg", mp.degrees, 4),
    **named("erfc", lambda x: 2 * ndtr(-x * mp.sqrt(2)), 4),
    **named("ndtr", ndtr, 4, lambda x: torch.erfc(-x * 0.5**0.5) / 2),
    **named("lgamma", lgamma, 4, scale=lambda x: (x < 0) * 1.0),
    **named("logit", lambda x: mp.log(x / (1 - x)), 4, wide_logit),
    **named("sigmoid", sigmoid, 4),
    **named("silu", lambda x: x * sigmoid(x), 4, bounded(F.silu)),
    **named("gelu", lambda x: x * ndtr(x), 4, bounded(lambda x: x * torch.erfc(-x * 0.5**0.5) / 2), half_if_negative),
    "gelu tanh": Function(
        lambda x: fl.gelu(x, approximate="tanh"),
        bounded(wide_gelu_tanh),
        lambda x: x * sigmoid(2 * mp.sqrt(2 / mp.pi) * (x + mp.mpf("0.044715") * x**3)),
        4,
        half_if_negative,
    ),
    **named("softplus", lambda x: x if x > 20 else mp.log1p(mp.exp(x)), 4, F.softplus),
    **named("logsigmoid", lambda x: -mp.log1p(mp.exp(-x)), 4, F.logsigmoid),
    **named("mish", lambda x: x * mp.tanh(mp.log1p(mp.exp(min(x, 1000)))), 4, bounded(F.mish)),
    **named("elu", lambda x: x if x > 0 else mp.expm1(x), 4, lambda x: torch.where(x > 0, x, x.expm1())),
    **named("hardsigmoid", lambda x: min(max(x + 3, 0), 6) / 6, 4, F.hardsigmoid),
    **named("hardswish", lambda x: x * min(max(x + 3, 0), 6) / 6, 4, bounded(F.hardswish)),
}
POWERS = {f"pow {n}": Function(*[lambda x, n=n: x**n] * 3, 2) for n in (2, 3, 4, 7, 31, -1, -2, -5)}
BINARY = {
    **named("pow", lambda x, y: x**y, 2),
    **named("atan2", mp.atan2, 4),
    **named("hypot", mp.hypot, 4),
    **named("xlogy", lambda x, y: x * mp.log(y), 4),
    **named("logaddexp", lambda x, y: max(x, y) + mp.log1p(mp.exp(-abs(x - y))), 4, scale=lambda x, y: 0.5),
}
CIRCULAR = ["sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"]
EXPONENTIAL = ["exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sigmoid", "silu"]
COMPLEX_UNARY = {
    **{name: UNARY[name].exact for name in ["sqrt", "rsqrt", "reciprocal", *EXPONENTIAL, *CIRCULAR]},
    "abs": abs,
    "angle": mp.arg,
    "sgn": lambda z: z / abs(z),
    "square": lambda z: z * z,
}
COMPLEX_FUNCTIONS = {
    **{name: Function(getattr(fl, name), None, exact, 4) for name, exact in COMPLEX_UNARY.items()},
    **{name: power._replace(bound=4) for name, power in POWERS.items()},
}
COMPLEX_BINARY = {
    **named("mul", lambda z, w: z * w, 4),
    **named("div", lambda z, w: z / w, 4),
    **named("pow", lambda z, w: z**w, 4),
}


def uniform(dtype, count, low, high):
    return torch.empty(count, dtype=dtype).uniform_(low, high)


def spread(dtype, count):
    """Values of every magnitude, and many where the functions bend, overflow and underflow."""
    edge = math.log(torch.finfo(dtype).max)
    ranges = [(-1, 1), (0, 3), (-10, 10), (-40, 40), (-1.2 * edge, -0.95 * edge), (0.99 * edge, 1.01 * edge)]
    turns = (torch.randint(1, 10**6, (count,)).double() * (math.pi / 2)).to(dtype)
    return torch.cat([any_bits(dtype, count), turns, *(uniform(dtype, count, *ends) for ends in ranges)])


def pairs(name, dtype, count):
    x, y = spread(dtype, count), spread(dtype, count)
    x, y = torch.cat([x, x]), torch.cat([y, y[torch.randperm(len(y))]])
    if name != "pow":
        return x, y
    # Exponents that take each base all over the range, and whole ones for negative bases.
    edge = math.log(torch.finfo(dtype).max)
    bases = torch.cat([x.abs(), 1 + uniform(dtype, 4 * count, -0.42, 0.42)])
    fitting = uniform(dtype, len(bases), -1.1 * edge, edge) / bases.log()
    return torch.cat([x, bases, x]), torch.cat([y, fitting, y.round()])


def complex_spread(dtype, count):
    """Also points around the unit circle, and around the poles and branch points."""
    real = dtype.to_real()
    offsets = torch.polar(10 ** uniform(real, count, -9, 0), uniform(real, count, -4, 4))
    circle = torch.polar(1 + offsets.real, uniform(real, count, -4, 4))
    centres = [0, 1, -1, 1j, math.pi * 1j, math.pi * 2j, math.pi / 2, math.pi * 0.5j]
    return torch.cat([torch.complex(*pairs("", real, count)), circle, *(offsets + centre for centre in centres)])


def complex_inputs(name, dtype, count):
    """`exp2` knows its angle to twice the digits of the type, which is enough up to an imaginary part of 1 / eps."""
    z = complex_spread(dtype, count)
    return z[z.imag.abs() * torch.finfo(dtype).eps < 1] if name == "exp2" else z


def complex_pairs(name, dtype, count):
    z, w = complex_spread(dtype, count), complex_spread(dtype, count)
    if name == "pow":
        return z, 3 * torch.randn(len(z), dtype=dtype) / z.log().abs().clamp(min=1).sqrt()
    return torch.cat([z, z]), torch.cat([w, w[torch.randperm(len(w))]])


def exact_errors(function, operands, results):
    """The error of each result against mpmath, with its operands. Those without a finite answer are left out."""
    limits = torch.finfo(results.dtype)
    for arguments, actual in zip(zip(*(x.tolist() for x in operands), strict=True), results.tolist(), strict=True):
        sizes = [abs(part) for argument in arguments for part in (argument.real, argument.imag)]
        if not all(map(math.isfinite, sizes)):
            continue
        smallest = min(filter(None, sizes), default=1)
        with mp.workprec(130 + int(max(0, -math.log2(smallest))) + int(math.log2(max(1, *sizes)))):
            try:
                truth = function.exact(*map(mp.mpmathify, arguments))
            except (ZeroDivisionError, OverflowError):
                continue
            if (truth.imag and not operands[0].is_complex()) or not abs(truth) <= limits.max:
                continue
            size = max(abs(truth), limits.tiny, function.scale(*arguments) if function.scale else 0)
            error = abs(mp.mpmathify(actual) - truth) / mp.ldexp(limits.eps, mp.frexp(size)[1] - 1)
            yield math.inf if mp.isnan(error) else float(error), arguments
