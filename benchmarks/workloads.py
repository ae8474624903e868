"""The workloads. Each is written once for torch, once for NumPy-like libraries, and once per element for Numba."""

import cmath
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

Function = Callable[..., Any]
GELU = math.sqrt(2 / math.pi)


@dataclass
class Formula:
    torch: Function
    # Takes `numpy` or `jax.numpy` first.
    array: Function
    scalar: Function | None = None
    numexpr: str | None = None


@dataclass
class Workload:
    name: str
    formula: Formula
    make: Callable[[], tuple[torch.Tensor, ...]]


def chain(a: Any, b: Any) -> Any:
    return torch.nan_to_num(torch.lerp(torch.expm1(a), torch.rsqrt(b.abs() + 1), 0.3)).clamp(-2, 2)


def chain_array(xp: Any, a: Any, b: Any) -> Any:
    start = xp.expm1(a)
    return xp.clip(xp.nan_to_num(start + 0.3 * (1 / xp.sqrt(xp.abs(b) + 1) - start)), -2, 2)


def chain_scalar(a: Any, b: Any) -> Any:
    one, start = np.float32(1), math.expm1(a)
    y = start + np.float32(0.3) * (one / math.sqrt(abs(b) + one) - start)
    return np.float32(0) if y != y else min(max(y, np.float32(-2)), np.float32(2))


def gelu(xp: Any, a: Any) -> Any:
    return 0.5 * a * (1 + xp.tanh(GELU * (a + 0.044715 * a**3)))


def both(function: Function, *rest: Any) -> Formula:
    """For a formula that reads the same in torch and NumPy."""
    return Formula(lambda *arrays: function(torch, *arrays), function, *rest)


EXP = Formula(torch.exp, lambda xp, a: xp.exp(a), lambda a: math.exp(a), "exp(a)")
CHAIN = Formula(chain, chain_array, chain_scalar)
SWIGLU = Formula(lambda a, b: F.silu(a) * b, lambda xp, a, b: a / (1 + xp.exp(-a)) * b)
SQRT = both(lambda xp, a: xp.sqrt(a), lambda a: cmath.sqrt(a))
COMPLEX_EXP = both(lambda xp, a: xp.exp(a), lambda a: cmath.exp(a))
REMAINDER = both(lambda xp, a: a % 1000, lambda a: a % 1000, "a % 1000")
ADD_TRANSPOSED = Formula(lambda a, b: a + b.t(), lambda xp, a, b: a + b.T)
BIAS = Formula(lambda a, b: (a + b).relu(), lambda xp, a, b: xp.maximum(a + b, 0))


def workloads(device: str) -> list[Workload]:
    big, mid = (1 << 27, 1 << 20) if device == "cuda" else (1 << 25, 1 << 16)
    side, bf16 = 1 << 12, torch.bfloat16

    def normal(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.randn(shape, device=device, dtype=dtype)

    listed = []
    for label, n in (("1k", 1024), ("mid", mid), ("big", big)):
        listed += [
            Workload(f"exp f32 {label}", EXP, lambda n=n: (normal(n),)),
            Workload(f"chain f32 {label}", CHAIN, lambda n=n: (normal(n), normal(n))),
            Workload(f"swiglu bf16 {label}", SWIGLU, lambda n=n: (normal(n, dtype=bf16), normal(n, dtype=bf16))),
        ]
    odd = math.isqrt(big // 2) | 1
    return [
        *listed,
        Workload("sqrt c64", SQRT, lambda: (normal(big // 4, dtype=torch.complex64),)),
        Workload("exp c64", COMPLEX_EXP, lambda: (normal(big // 4, dtype=torch.complex64),)),
        Workload("frexp f32", both(lambda xp, a: xp.frexp(a)), lambda: (normal(big // 2),)),
        Workload("remainder i32", REMAINDER, lambda: (normal(big).mul(1e6).int(),)),
        Workload("add transposed", ADD_TRANSPOSED, lambda: (normal(big // side, side), normal(side, big // side))),
        Workload("bias bf16 inner 3", BIAS, lambda: (normal(big // 4, 3, dtype=bf16), normal(3, dtype=bf16))),
        # Other functions, types, sizes and layouts, as a check against tuning to the above.
        Workload("gelu f16 odd", both(gelu), lambda: (normal(mid * 12 + 77, dtype=torch.float16),)),
        Workload("gelu f64 mid", both(gelu), lambda: (normal(mid, dtype=torch.float64),)),
        Workload(
            "transposed bf16 odd", ADD_TRANSPOSED, lambda: (normal(odd, odd, dtype=bf16), normal(odd, odd, dtype=bf16))
        ),
        Workload(
            "row scale inner 5", both(lambda xp, a, b: a * b + 1), lambda: (normal(big // 8, 5), normal(big // 8, 1))
        ),
        Workload(
            "channel scale 7x7",
            both(lambda xp, a, b: a * b + 1),
            lambda: (normal(mid // 2048, 512, 7, 7), normal(512, 1, 1)),
        ),
        Workload("every second", both(lambda xp, a: a[::2] - a[1::2]), lambda: (normal(big),)),
        Workload(
            "masked stencil",
            both(lambda xp, a: xp.where(a[1:-1, 1:-1] > 0, a[2:, 1:-1] + a[:-2, 1:-1] + a[1:-1, 2:] + a[1:-1, :-2], 0)),
            lambda: (normal(odd, odd),),
        ),
    ]
