"""Prints the seconds that the first call of a 20-operation function takes in this fresh process.

python benchmarks/first_call.py fuselane|torch.compile|jax cpu|cuda
"""

import sys
import time
from typing import Any


def twenty(xp: Any, a: Any, b: Any) -> Any:
    gate = xp.tanh(a * 0.5 + b) * xp.exp(-xp.abs(b))
    mixed = xp.where(a > b, gate * a, xp.expm1(b) / (xp.sqrt(a * a + 1) + 2))
    return xp.clip(xp.maximum(mixed, gate) - 0.25, -3, 3)


def main(compiler: str, device: str) -> None:
    if compiler == "jax":
        import jax
        import jax.numpy as xp

        wrap, a = jax.jit, (xp.ones(4096, device=jax.devices(device)[0]) + 1).block_until_ready()
    else:
        import fuselane
        import torch as xp

        wrap, a = fuselane.fuse if compiler == "fuselane" else xp.compile, xp.ones(4096, device=device) + 1
    b = a + 1
    float(b[0])

    # Making the function is not timed, for any of them.
    function = wrap(lambda a, b: twenty(xp, a, b))
    start = time.perf_counter()
    result = function(a, b)
    result.block_until_ready() if compiler == "jax" else device == "cpu" or xp.cuda.synchronize()
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main(*sys.argv[1:])
