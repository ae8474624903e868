"""Times each operation alone, for each of its types, beside eager torch and NumPy. Times are in microseconds.

    python benchmarks/sweep.py cpu
    python benchmarks/sweep.py cuda

A ratio is the better peer's time over ours. On the CPU, ours is the time on the better peer's own arrays.
"""

import argparse
import functools
import math
import os
import statistics
import textwrap
import warnings
from collections.abc import Callable, Iterator
from typing import Any

os.environ.update(THP_MEM_ALLOC_ENABLE="1")

import fuselane as fl
import numpy as np
import scipy.special
import torch
import torch.nn.functional as F
from fuselane._dtypes import DTYPE_NAMES
from fuselane._vocabulary import OPERATIONS
from timing import TIE, compare, to_numpy

Function = Callable[..., Any]
# The bytes of each array.
SIZES = {"cpu": {"cached": 256 << 10, "large": 64 << 20}, "cuda": {"cached": 4 << 20, "large": 512 << 20}}
# A row that takes more than this share of the peer's time is timed again, at length.
CLOSE = 0.97
POSITIVE = {"sqrt", "rsqrt", "log", "log2", "log10", "log1p", "xlogy", "pow", "logit", "asin", "acos"}
SMALL_SECOND = {"pow", "ldexp", "bitwise_left_shift", "bitwise_right_shift"}


def forms() -> Iterator[tuple[str, int, Function | None, Function | None]]:
    """Each operation's name, its number of arrays, and its torch and NumPy form."""
    for name, entry in OPERATIONS.items():
        in_torch = getattr(F, name, None) or getattr(torch, name, None) or getattr(torch.special, name, None)
        in_numpy = getattr(np, entry.numpy.split()[0]) if entry.numpy else getattr(scipy.special, entry.scipy, None)
        if name not in ("where", "clamp", "threshold", "nan_to_num", "round"):
            yield name, 1 + sum("=" not in part for part in entry.parameters.split()), in_torch, in_numpy
    yield "where", 2, torch.where, np.where
    yield "clamp", 1, lambda x: torch.clamp(x, 1, 5), lambda x: np.clip(x, 1, 5)
    yield "threshold", 1, lambda x: F.threshold(x, 1, 5), None
    # NumPy leaves the NaNs of bfloat16 as they are.
    yield "nan_to_num", 1, torch.nan_to_num, lambda x: None if x.dtype.kind == "V" else np.nan_to_num(x)
    yield "round", 1, torch.round, np.round
    yield "frexp", 1, torch.frexp, np.frexp
    yield "gelu tanh", 1, lambda x: F.gelu(x, approximate="tanh"), None
    yield "x // 7", 1, lambda x: x // 7, lambda x: x // 7
    yield "x % 7", 1, lambda x: x % 7, lambda x: x % 7
    yield "x ** 3", 1, lambda x: x**3, lambda x: x**3
    yield "to float32", 1, lambda x: x.to(torch.float32, copy=True), lambda x: x.astype(np.float32)
    yield "to int32", 1, lambda x: x.to(torch.int32, copy=True), lambda x: x.astype(np.int32)
    yield "masked_fill", 2, lambda mask, x, _: x.masked_fill(mask, 1), None
    yield "rand_like", 1, torch.rand_like, None
    yield "randn_like", 1, torch.randn_like, None
    yield "dropout", 1, lambda x: F.dropout(x, 0.1), None


@functools.lru_cache(maxsize=10)
def operand(device: str, dtype: torch.dtype, count: int, kind: str, place: int) -> tuple[torch.Tensor, Any]:
    """A tensor, and the same as a NumPy array if there can be one."""
    shape = (min(count, 1 << 20),)
    if dtype.is_floating_point or dtype.is_complex:
        normal = torch.randn(shape, dtype=torch.complex128 if dtype.is_complex else torch.float64)
        values = normal.abs().clamp(0.03, 2.9) / 3 if kind == "positive" and dtype.is_floating_point else normal * 2
    else:
        values = (
            torch.randint(2, shape) if dtype == torch.bool else torch.randint(1, 7 if kind == "small" else 120, shape)
        )
    tensor = values.to(dtype).to(device).repeat(count // shape[0])
    return tensor, to_numpy(tensor) if device == "cpu" and dtype != torch.complex32 else None


def operands(device: str, name: str, arity: int, dtype: torch.dtype, count: int) -> list[tuple[torch.Tensor, Any]]:
    kinds = ["positive" if name in POSITIVE else "any"] * arity
    types = [dtype] * arity
    if name in SMALL_SECOND:
        kinds[1], types[1] = "small", torch.int32 if name == "ldexp" else dtype
    mask = [operand(device, torch.bool, count, "any", 0)] * (name in ("where", "masked_fill"))
    return mask + [
        operand(device, *row, place) for place, row in enumerate(zip(types, [count] * arity, kinds, strict=True))
    ]


def applies(function: Function | None, arrays: list[Any]) -> bool:
    """Whether the library and fuselane have it for this type, as something more than handing back the argument."""
    if function is None or any(array is None for array in arrays):
        return False
    try:
        result = function(*(array[:8] for array in arrays))
        return bool(fl.fuse(function, strict=True).explain(*(array[:8] for array in arrays)).kernels) and not is_view(
            result
        )
    except (RuntimeError, TypeError, ValueError):
        return False


def is_view(result: Any) -> bool:
    return getattr(result, "base", None) is not None or getattr(result, "_base", None) is not None


def measure(
    functions: list[Function | None], given: list[tuple[torch.Tensor, Any]], is_large: bool
) -> tuple[float, float, str] | None:
    calls = {}
    for library, function, arrays in zip(
        ("torch", "numpy"), functions, map(list, zip(*given, strict=True)), strict=True
    ):
        if function and applies(function, arrays):
            calls[library] = functools.partial(function, *arrays)
            calls[f"ours on {library}"] = functools.partial(fl.fuse(function, strict=True), *arrays)
    if not calls:
        return None
    times = compare(calls, rounds=3 if is_large else 5, seconds=0.002, drops_slow=True)
    best = min(times.keys() & {"torch", "numpy"}, key=times.__getitem__)
    if times[f"ours on {best}"] > CLOSE * times[best]:
        times = compare({name: calls[name] for name in (best, f"ours on {best}")}, rounds=21, seconds=0.002)
    return times[f"ours on {best}"], times[best], best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=list(SIZES))
    parser.add_argument("names", nargs="*", help="run only these operations or types")
    parser.add_argument("--size", choices=["cached", "large"], help="run only this size")
    parser.add_argument("--rows", action="store_true", help="print every row, and not only a summary")
    options = parser.parse_intermixed_args()
    warnings.simplefilter("ignore")
    types = [name for name in options.names if name in DTYPE_NAMES] or DTYPE_NAMES
    names = set(options.names) - set(types)

    for size in [options.size] if options.size else ["cached", "large"]:
        ratios = {}
        for dtype in (getattr(torch, name) for name in types):
            count = SIZES[options.device][size] // dtype.itemsize
            for name, arity, *functions in forms():
                if names and name not in names:
                    continue
                found = measure(functions, operands(options.device, name, arity, dtype, count), size == "large")
                if found:
                    ours, theirs, peer = found
                    label = f"{name} {str(dtype).removeprefix('torch.')}"
                    ratios[label] = theirs / ours
                    times = f"{ours * 1e6:9.1f} | {peer} | {theirs * 1e6:9.1f}"
                    if options.rows:
                        print(f"| {size} | {label:32} | {times} | {ratios[label]:6.2f} |", flush=True)
        slower = [f"{label} ({ratio:.2f})" for label, ratio in ratios.items() if ratio * TIE < 1]
        mean = math.exp(statistics.fmean(map(math.log, ratios.values())))
        summary = f"{size}: {len(ratios)} rows, geometric mean {mean:.2f}, {len(slower)} slower: {', '.join(slower)}"
        print(textwrap.fill(summary, 120), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
