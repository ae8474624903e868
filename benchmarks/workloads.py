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
    # A call is a forward and a backward pass.
    is_trained: bool = False
    # The target is the best peer's time.
    must_only_match: bool = False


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
SQDIST = Formula(lambda a, b: ((a - b) ** 2).sum(), lambda xp, a, b: ((a - b) ** 2).sum(), None, "sum((a - b) ** 2)")
AMINMAX = Formula(lambda a: tuple(torch.aminmax(a)), lambda xp, a: (a.min(), a.max()))


def rms(x: Any, w: Any) -> Any:
    wide = x if x.dtype == torch.float64 else x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * w


def rms_array(xp: Any, x: Any, w: Any) -> Any:
    wide = x.astype(xp.float32)
    return (wide / xp.sqrt((wide * wide).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype) * w


def softmax_array(xp: Any, x: Any) -> Any:
    wide = x.astype(xp.float32)
    exponentials = xp.exp(wide - wide.max(-1, keepdims=True))
    return (exponentials / exponentials.sum(-1, keepdims=True)).astype(x.dtype)


def layer_norm_array(xp: Any, x: Any, w: Any, b: Any) -> Any:
    wide = x.astype(xp.float32)
    return ((wide - wide.mean(-1, keepdims=True)) / xp.sqrt(wide.var(-1, keepdims=True) + 1e-5) * w + b).astype(x.dtype)


def cross_entropy_array(xp: Any, x: Any, labels: Any) -> Any:
    shifted = x - x.max(-1, keepdims=True)
    return (xp.log(xp.exp(shifted).sum(-1)) - xp.take_along_axis(shifted, labels[:, None], -1)[:, 0]).mean()


SOFTMAX = Formula(lambda a: a.softmax(-1), softmax_array)
ROW_SUM = both(lambda xp, a: a.sum(1))
RESIDUAL_RMS = Formula(lambda x, r, w: (rms(x + r, w), x + r), lambda xp, x, r, w: (rms_array(xp, x + r, w), x + r))
LAYER_NORM = Formula(lambda x, w, b: F.layer_norm(x, w.shape, w, b), layer_norm_array)
CROSS_ENTROPY = Formula(F.cross_entropy, cross_entropy_array)
ROW_LENGTHS = [2, 3, 7, 16, 33, 100, 255, 1000, 4097, 16_384, 50_257, 2**18 + 1, 2**20]


def row_sweep(device: str) -> list[Workload]:
    count = 1 << (26 if device == "cuda" else 23)
    return [
        Workload(
            f"rows {name} {n}", formula, lambda n=n: (torch.randn(count // n, n, device=device),), must_only_match=True
        )
        for name, formula in (("sum", ROW_SUM), ("softmax", SOFTMAX))
        for n in ROW_LENGTHS
    ]


def workloads(device: str, shrink: int = 1) -> list[Workload]:
    big, mid = (1 << 27, 1 << 20) if device == "cuda" else (1 << 25, 1 << 16)
    big, side, bf16 = big // shrink, 1 << 12, torch.bfloat16

    def normal(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.randn(shape, device=device, dtype=dtype)

    def halves(*shapes: tuple[int, ...]) -> tuple[torch.Tensor, ...]:
        return tuple(normal(*shape, dtype=bf16) for shape in shapes)

    listed, tokens = [], (big // 2 // side, side)
    for label, n in (("1k", 1024), ("mid", mid), ("big", big)):
        listed += [
            Workload(f"exp f32 {label}", EXP, lambda n=n: (normal(n),)),
            Workload(f"chain f32 {label}", CHAIN, lambda n=n: (normal(n), normal(n))),
            Workload(f"swiglu bf16 {label}", SWIGLU, lambda n=n: (normal(n, dtype=bf16), normal(n, dtype=bf16))),
            Workload(f"sqdist f32 {label}", SQDIST, lambda n=n: (normal(n), normal(n))),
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
        Workload("aminmax f32", AMINMAX, lambda: (normal(big),)),
        Workload("sum columns", both(lambda xp, a: a.sum(0)), lambda: (normal(big // 256, 256),)),
        Workload("sum rows of 5", ROW_SUM, lambda: (normal(big // 8, 5),)),
        Workload("argmax rows", both(lambda xp, a: a.argmax(1)), lambda: (normal(big // 1024, 1000),)),
        Workload("softmax bf16", SOFTMAX, lambda: halves((big // side, side))),
        Workload("rmsnorm bf16", Formula(rms, rms_array), lambda: halves((big // side, side), (side,))),
        Workload("train add rmsnorm", RESIDUAL_RMS, lambda: halves(tokens, tokens, (side,)), is_trained=True),
        Workload("train layer norm", LAYER_NORM, lambda: halves(tokens, (side,), (side,)), is_trained=True),
        Workload(
            "train cross-entropy",
            CROSS_ENTROPY,
            lambda: (normal(big >> 16, 50_257), torch.randint(50_257, (big >> 16,), device=device)),
            is_trained=True,
        ),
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
