"""Times the functions of `field_functions.py` beside their plain forms and `torch.compile`. In microseconds.

python benchmarks/fields.py cpu
python benchmarks/fields.py cuda
"""

from collections.abc import Callable
from typing import Any

from run import Bench, bound, header, options, parts, widened

# isort: split
import fuselane as fl
import numpy as np
import torch
from field_functions import FUNCTIONS, make
from timing import compare


def strided(tensor: torch.Tensor) -> torch.Tensor:
    """A vector gets gaps, and any other array the reverse order of dimensions in memory."""
    if tensor.ndim == 1:
        return torch.stack([tensor, tensor], 1)[:, 0]
    backwards = tuple(reversed(range(tensor.ndim)))
    return tensor.permute(backwards).contiguous().permute(backwards)


def measure(bench: Bench, function: Callable[..., Any], xp: Any, tensors: list[torch.Tensor], size: str) -> None:
    def plain(*given: Any) -> Any:
        return function(xp, *given)

    arrays = tensors if xp is torch else [tensor.numpy() for tensor in tensors]
    calls = {"ours": bound(fl.fuse(plain, strict=True), arrays), xp.__name__: bound(plain, arrays)}
    results = parts(calls["ours"]())
    for ours, expected in zip(map(widened, results), map(widened, parts(plain(*arrays))), strict=True):
        # Rounding tips a few values over a threshold.
        is_close = torch.isclose(ours, expected, rtol=1e-3, atol=1e-4 * max(1, expected.abs().max().item()))
        assert is_close.double().mean() > 1 - 1e-5, function.__name__
    if bench.has_compilers and xp is torch and size != "small":
        torch.compiler.reset()
        calls["torch.compile"] = bound(torch.compile(plain, dynamic=False), arrays)
    floor = bench.floor(sum(array.nbytes for array in arrays), sum(result.nbytes for result in results))
    times = compare(calls, rounds=3, seconds=0.01, drops_slow=True)
    bench.report(f"{function.__name__} {size}".replace("_", " "), xp.__name__, times, floor, calls["ours"])


def main() -> None:
    device, is_wanted, has_compilers = options(__doc__)
    bench, large = Bench(device, has_compilers), 1 << (22 if device == "cpu" else 26)
    header("arrays")
    for function, is_portable, kinds in FUNCTIONS:
        for size, count in {"small": 1 << 10, "large": large, "strided": large}.items():
            if is_wanted(f"{function.__name__} {size}"):
                with torch.device(device):
                    tensors = [make(kind, count) for kind in kinds]
                tensors = list(map(strided, tensors)) if size == "strided" else tensors
                for xp in (torch, np)[: 1 + (is_portable and device == "cpu")]:
                    measure(bench, function, xp, tensors, size)


if __name__ == "__main__":
    main()
