"""Fuses a NumPy function, and shows its result and its speed beside the plain code."""

import timeit

import fuselane as fl
import numpy as np


def gated(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.clip(a / (1 + np.exp(-a)) * b + 0.1 * np.tanh(b), -3, 3)


fused = fl.fuse(gated)
a, b = np.random.default_rng(0).standard_normal((2, 1_000_000), dtype=np.float32)
np.testing.assert_allclose(fused(a, b), gated(a, b), atol=1e-5)

print(fl.info())
print(f"\nkernels: {len(fused.explain(a, b).kernels)}")
for name, function in (("plain", gated), ("fused", fused)):
    seconds = min(timeit.repeat(lambda function=function: function(a, b), number=10, repeat=10)) / 10
    print(f"{name}: {function(a, b)[:4]}  {seconds * 1e3:.2f} ms")
