"""Prints the worst error of each math function, in units in the last place, and fails if one is past its bound.

python scripts/accuracy.py every-float32    all 2^32 values against torch's float64, on the GPU if there is one
python scripts/accuracy.py sampled          seeded samples of the wide and complex types against mpmath
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

import fuselane as fl
import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import functions as known
from support import ulps

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Errors = Iterator[tuple[str, float, float, object]]


def every_float32(name: str) -> Errors:
    function = {**known.UNARY, **known.POWERS}.get(name)
    if function is None:
        return
    fused, step, worst = fl.fuse(function.fused, strict=True), 1 << (26 if DEVICE == "cuda" else 18), []
    for start in range(-(2**31), 2**31, step):
        x = torch.arange(start, start + step, device=DEVICE).int().view(torch.float32)
        wide = x.double()
        error, place = ulps(fused(x), function.wide(wide), function.scale and function.scale(wide)).max(0)
        worst.append((error.item(), x[place].item()))
    error, argument = max(worst)
    yield "float32", error, function.bound, argument


def sampled(name: str, count: int = 2500) -> Errors:
    cases = []
    for dtype in (torch.float32, torch.float64):
        if name in known.BINARY:
            cases.append((known.BINARY[name], known.pairs(name, dtype, count)))
        elif dtype == torch.float64 and (function := {**known.UNARY, **known.POWERS}.get(name)):
            cases.append((function, (known.spread(dtype, count),)))
    for dtype in (torch.complex64, torch.complex128):
        if name in known.COMPLEX_BINARY:
            cases.append((known.COMPLEX_BINARY[name], known.complex_pairs(name, dtype, count // 10)))
        elif name in known.COMPLEX_FUNCTIONS:
            cases.append((known.COMPLEX_FUNCTIONS[name], (known.complex_inputs(name, dtype, count // 10),)))
    for function, operands in cases:
        results = fl.fuse(function.fused, strict=True)(*(operand.to(DEVICE) for operand in operands)).cpu()
        error, arguments = max(known.exact_errors(function, operands, results), key=lambda found: found[0])
        yield str(operands[0].dtype).removeprefix("torch."), error, function.bound, arguments


def main() -> None:
    methods = {"every-float32": every_float32, "sampled": sampled}
    every_name = {**known.UNARY, **known.POWERS, **known.BINARY, **known.COMPLEX_FUNCTIONS, **known.COMPLEX_BINARY}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("method", choices=list(methods))
    parser.add_argument("names", nargs="*", help="only these functions")
    options, failures = parser.parse_args(), 0
    for name in options.names or every_name:
        torch.manual_seed(0)
        for dtype, error, bound, arguments in methods[options.method](name):
            verdict = "" if error <= bound else f", past the bound of {bound}"
            print(f"{name:12} {dtype:10} {error:.2f} at {arguments}{verdict}", flush=True)
            failures += error > bound
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
