"""Times single operations along random dimensions of random shapes, beside eager torch.

    python benchmarks/shapes.py cpu
    python benchmarks/shapes.py cuda

A ratio is torch's time over ours.
"""

import argparse
import functools
import math
import os
import random
import statistics
from collections.abc import Callable

os.environ.update(THP_MEM_ALLOC_ENABLE="1")

import fuselane as fl
import torch
import torch.nn.functional as F
from timing import TIE, batch, compare

SIZES = [2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 21, 24, 32, 49, 64, 100, 197, 256, 768]
COUNTS = {"cpu": [1 << 17, 1 << 21], "cuda": [1 << 21, 1 << 25]}
TYPES = [torch.float32] * 3 + [torch.bfloat16, torch.float64]

# Each takes an array, a dimension, an index vector and an index of the array's shape.
FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "sum": lambda x, dim, *_: x.sum(dim),
    "sum of the rest": lambda x, dim, *_: x.sum([own for own in range(x.ndim) if own != dim]),
    "argmax": lambda x, dim, *_: x.argmax(dim),
    "var": lambda x, dim, *_: x.var(dim),
    "softmax": lambda x, dim, *_: x.softmax(dim),
    "less its mean": lambda x, dim, *_: x - x.mean(dim, keepdim=True),
    "broadcast": lambda x, dim, *_: x * x.narrow(dim, 0, 1),
    "transpose": lambda x, dim, *_: x.transpose(dim, dim - 1).clone(memory_format=torch.contiguous_format),
    "flip": lambda x, dim, *_: x.flip(dim),
    "roll": lambda x, dim, *_: x.roll(1, dim),
    "pad": lambda x, dim, *_: F.pad(x, [0, 0] * (x.ndim - 1 - dim) + [1, 2]),
    "index_select": lambda x, dim, vector, _: x.index_select(dim, vector),
    "index_add": lambda x, dim, vector, _: x.index_add(dim, vector, x),
    "gather": lambda x, dim, _, full: x.gather(dim, full),
    "scatter_add": lambda x, dim, _, full: x.scatter_add(dim, full, x),
}


def measure(function: Callable[..., torch.Tensor], rng: random.Random, device: str) -> tuple[float, str]:
    count = rng.choice(COUNTS[device])
    while math.prod(shape := rng.choices(SIZES, k=rng.randint(1, 3))) * 2 > count:
        pass
    shape.insert(rng.randint(0, len(shape)), count // math.prod(shape))
    is_permuted, dim = rng.random() < 0.25, rng.randrange(len(shape))
    with torch.device(device):
        x = torch.randn(shape, dtype=rng.choice(TYPES))
        x = x.permute(rng.sample(range(x.ndim), x.ndim)) if is_permuted else x
        indices = [torch.randint(x.shape[dim], own) for own in ([x.shape[dim]], x.shape)]
    ours, theirs = (functools.partial(own, x, dim, *indices) for own in (fl.fuse(function, strict=True), function))
    exact = function(x.double(), dim, *indices).double()
    assert (ours() - exact).norm() <= 2 * torch.finfo(x.dtype).eps ** 0.75 * exact.norm()
    times = compare({"ours": ours, "torch": theirs}, rounds=3, seconds=0.002)
    kind = str(x.dtype).removeprefix("torch.") + ("" if x.is_contiguous() else ", permuted")
    return times["torch"] / times["ours"], f"dimension {dim} of {list(x.shape)}, {kind}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=list(COUNTS))
    parser.add_argument("names", nargs="*", help="run only these operations")
    parser.add_argument("--cases", type=int, default=60, help="how many shapes each operation gets")
    parser.add_argument("--seed", default="")
    options = parser.parse_args()
    # A fresh process's threads take a moment to settle on their own cores.
    batch(torch.rand(1 << 22, device=options.device).exp, 2000)
    print("| operation | geometric mean | slower | worst | for |\n| --- | ---: | ---: | ---: | --- |")
    for name in options.names or FUNCTIONS:
        rng = random.Random(name + options.seed)
        found = [measure(FUNCTIONS[name], rng, options.device) for _ in range(options.cases)]
        ratios, (worst, case) = [ratio for ratio, _ in found], min(found)
        mean, slower = statistics.geometric_mean(ratios), sum(ratio * TIE < 1 for ratio in ratios)
        print(f"| {name} | {mean:.1f} | {slower} of {len(ratios)} | {worst:.2f} | {case} |", flush=True)


if __name__ == "__main__":
    main()
