"""Fuses a function, and shows its result and its speed beside the plain code. It runs on NumPy, or else on torch."""

import importlib.util
import timeit
from typing import Any

import fuselane as fl

xp = importlib.import_module("numpy" if importlib.util.find_spec("numpy") else "torch")


def gated(a: Any, b: Any) -> Any:
    return xp.clip(a / (1 + xp.exp(-a)) * b + 0.1 * xp.tanh(b), -3, 3)


fused = fl.fuse(gated)
a, b = (xp.linspace(start, 4, 1_000_000, dtype=xp.float32) for start in (-4, 1))
assert xp.allclose(fused(a, b), gated(a, b), atol=1e-5)

print(fl.info())
print(f"\nkernels: {len(fused.explain(a, b).kernels)}")
for name, function in (("plain", gated), ("fused", fused)):
    seconds = min(timeit.repeat(lambda function=function: function(a, b), number=10, repeat=10)) / 10
    print(f"{name}: {function(a, b)[:4]}  {seconds * 1e3:.2f} ms")
