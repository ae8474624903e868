"""Times fuselane beside its peers, and prints the floor and the target of each workload. Times are in microseconds.

python benchmarks/run.py cpu
python benchmarks/run.py cuda
"""

import argparse
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

# The peers get their best settings; these must be made before they load.
os.environ.update(THP_MEM_ALLOC_ENABLE="1", JAX_ENABLE_X64="1", XLA_PYTHON_CLIENT_PREALLOCATE="false")

import fuselane as fl
import jax
import numpy as np
import torch
from fuselane import _native
from timing import TIE, bandwidth, compare, first_touch, to_numpy
from workloads import CHAIN, Formula, Workload, row_sweep, workloads

Calls = dict[str, Callable[[], Any]]
# Smaller arrays stay in the caches, so the bandwidth of memory is no floor for them.
CACHE_BYTES = 64 << 20


def bound(function: Callable[..., Any], arguments: Any) -> Callable[[], Any]:
    return functools.partial(function, *arguments)


def jax_peer(formula: Formula, tensors: tuple[torch.Tensor, ...], device: str, seeds: list[torch.Tensor]) -> Calls:
    """With `seeds`, the gradients of the results, it also runs the backward pass, in the same compiled function."""
    arrays, seeds = (
        [jax.device_put(to_numpy(x.detach()), jax.devices(device)[0]) for x in xs] for xs in (tensors, seeds)
    )

    def trained(arrays: list[Any], seeds: list[Any]) -> Any:
        results, pull_back = jax.vjp(lambda *given: parts(formula.array(jax.numpy, *given)), *arrays)
        return *results, *(gradient for gradient, x in zip(pull_back(seeds), tensors, strict=True) if x.requires_grad)

    if seeds:
        return {"jax": bound(jax.jit(trained), (arrays, seeds))}
    return {"jax": bound(jax.jit(functools.partial(formula.array, jax.numpy)), arrays)}


def with_backward(function: Callable[..., Any], seeds: list[torch.Tensor]) -> Callable[..., Any]:
    def step(*tensors: torch.Tensor) -> Any:
        results = parts(function(*tensors))
        wanted = [tensor for tensor in tensors if getattr(tensor, "requires_grad", False)]
        return *results, *torch.autograd.grad(results, wanted, [*map(torch.Tensor.to, seeds, results)])

    return step if seeds else function


def numpy_peers(formula: Formula, arrays: list[np.ndarray]) -> Calls:
    peers = {"numpy": bound(functools.partial(formula.array, np), arrays)}
    if formula.scalar:
        import numba

        signature = f"{arrays[0].dtype}({', '.join(str(array.dtype) for array in arrays)})"
        for target in ("cpu", "parallel"):
            peers[f"numba {target}"] = bound(numba.vectorize([signature], target=target)(formula.scalar), arrays)
    if formula.numexpr:
        import numexpr

        peers["numexpr"] = bound(numexpr.evaluate, (formula.numexpr, dict(zip("ab", arrays, strict=False))))
    return peers


def parts(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple) else [result]


def widened(array: Any) -> torch.Tensor:
    if not isinstance(array, torch.Tensor):
        array = torch.from_numpy(np.asarray(array, np.complex128 if np.iscomplexobj(array) else np.float64))
    return array.to(torch.complex128 if array.is_complex() else torch.float64)


def check(result: Any, exact: Any, dtype: torch.dtype, typical: Callable[..., Any] = torch.mean) -> None:
    is_inexact = dtype.is_floating_point or dtype.is_complex
    tolerance = torch.finfo(dtype).eps * (16 if dtype.itemsize > 2 else 4) if is_inexact else 0
    for actual, expected in zip(map(widened, parts(result)), map(widened, parts(exact)), strict=True):
        # A sum's error follows the size of its terms.
        scale = max(1, typical(expected.abs()).item())
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance * scale)


def row(*cells: Any) -> None:
    widths = (-22, -8, 9, 9, -15, 9, 9, 9, -11)
    texts = [f"{cell * 1e6:.{2 if cell < 1e-4 else 0}f}" if isinstance(cell, float) else cell or "-" for cell in cells]
    print(
        "| " + " | ".join(t.ljust(-w) if w < 0 else t.rjust(w) for t, w in zip(texts, widths, strict=True)) + " |",
        flush=True,
    )


def header(variant: str) -> None:
    row("workload", variant, "fuselane", "on AVX2", "best peer", "its time", "floor", "target", "verdict")
    row(*(f"---{':' * is_number}" for is_number in (0, 0, 1, 1, 0, 1, 1, 1, 0)))


def verdict(ours: float, target: float) -> str:
    return "met" if ours <= TIE * target else f"{ours / target:.2f}x short"


class Bench:
    def __init__(self, device: str, has_compilers: bool) -> None:
        self.device, self.bandwidth, self.has_compilers = device, bandwidth(device), has_compilers
        self.reports_avx2 = device == "cpu" and fl.info().cpu == "avx512"
        print(f"Memory moves {self.bandwidth / 1e9:.0f} GB/s.\n")

    def floor(self, read: int, written: int) -> float | None:
        if read + written <= CACHE_BYTES:
            return None
        return (read + written) / self.bandwidth + (first_touch(written) if self.device == "cpu" and written else 0)

    def report(
        self, name: str, variant: str, times: dict[str, float], floor: float | None, call: Any = None, gain: float = 2
    ) -> None:
        """`times` holds ours, the peers', and perhaps that of one operation. `call` is timed again on AVX2."""
        ours, least = times.pop("ours"), 1.25 * times.pop("one operation", 0)
        best = min(times, key=times.__getitem__)
        target = max(least, min(times[best], max(times[best] / gain, 1.15 * (floor or 0))))
        row(name, variant, ours, call and self.on_avx2(call), best, times[best], floor, target, verdict(ours, target))

    def one_operation(self, kind: str) -> Calls:
        small = torch.randn(1024, device=self.device)
        operands = (small, small.clone()) if kind == "torch" else (to_numpy(small), to_numpy(small))
        return {"one operation": bound(lambda a, b: a + b, operands)}

    def measure(self, workload: Workload) -> None:
        formula, tensors = workload.formula, workload.make()
        seeds = [torch.randn_like(part) for part in parts(formula.torch(*tensors))] if workload.is_trained else []
        for tensor in tensors:
            tensor.requires_grad_(workload.is_trained and tensor.is_floating_point())
        plain = with_backward(formula.torch, seeds)
        exact = plain(*(widened(x) if x.dtype != torch.int64 else x for x in tensors))
        written = sum(part.nbytes for part in parts(plain(*tensors)))
        # A backward pass reads the inputs again.
        floor = self.floor(sum(x.nbytes for x in [*tensors, *seeds, *tensors * workload.is_trained]), written)

        torch.compiler.reset()
        compiled = torch.compile(lambda *given: formula.torch(*given), dynamic=False)
        shared, eager = {}, {"torch": bound(plain, tensors)}
        if self.has_compilers:
            shared = jax_peer(formula, tensors, self.device, seeds)
            eager["torch.compile"] = bound(with_backward(compiled, seeds), tensors)
        interfaces = {"torch": (formula.torch, tensors, eager)}
        if self.device == "cpu" and not seeds:
            arrays = [to_numpy(tensor) for tensor in tensors]
            interfaces["numpy"] = (lambda *given: formula.array(np, *given), arrays, numpy_peers(formula, arrays))
        for kind, (function, operands, peers) in interfaces.items():
            ours = bound(with_backward(fl.fuse(function, strict=True), seeds), operands)
            check(ours(), exact, tensors[0].dtype)
            times = compare({"ours": ours, **peers, **shared, **({} if floor else self.one_operation(kind))})
            self.report(workload.name, kind, times, floor, ours, 1 if workload.must_only_match else 2)

    def on_avx2(self, call: Callable[[], Any]) -> float | None:
        if not self.reports_avx2:
            return None
        _native.use_backend("avx2")
        time = compare({"avx2": call}, rounds=3, seconds=0.01)["avx2"]
        _native.use_backend(None)
        return time

    def measure_calls(self) -> None:
        """The cost of the call itself, on arrays of 64 elements."""
        tensors = [torch.randn(64, device=self.device) for _ in range(2)]
        interfaces = {"torch": (CHAIN.torch, tensors)}
        if self.device == "cpu":
            interfaces["numpy"] = (lambda a, b: CHAIN.array(np, a, b), list(map(to_numpy, tensors)))
        for kind, (function, (a, b)) in interfaces.items():

            def unguarded(a: Any, b: Any, function: Any = function) -> Any:
                # Reading the clock makes it impure, so it is traced on every call.
                return function(a, b) if time.time() else None

            warm, traced = fl.fuse(function, strict=True), fl.fuse(unguarded, strict=True)
            calls = {"warm": warm, "one operation": lambda a, b: a + b, "traced": traced, "plain": unguarded}
            times = compare({name: bound(call, (a, b)) for name, call in calls.items()})
            for ours, peer, factor in (("warm", "one operation", 1.25), ("traced", "plain", 1)):
                own, target = times[ours], factor * times[peer]
                row(f"{ours} call", kind, own, None, peer, times[peer], None, target, verdict(own, target))

    def measure_first_call(self) -> None:
        def fresh(compiler: str) -> float:
            with tempfile.TemporaryDirectory() as cache:
                caches = {"CUDA_CACHE_DISABLE": "1", "TORCHINDUCTOR_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache}
                command = [sys.executable, str(Path(__file__).with_name("first_call.py")), compiler, self.device]
                return float(subprocess.check_output(command, env={**os.environ, **caches}, text=True).split()[-1])

        ours = statistics.median(fresh("fuselane") for _ in range(3))
        peers = {compiler: fresh(compiler) for compiler in ("jax", "torch.compile")}
        target = 2e-3 if self.device == "cpu" else min(peers["jax"], peers["torch.compile"] / 10)
        for peer, seconds in peers.items():
            row("first call", "torch", ours, None, peer, seconds, None, target, verdict(ours, target))


def options(description: str | None) -> tuple[str, Callable[[str], bool], bool]:
    """The device, whether a row's name is wanted, and whether the peers that compile take part."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("words", nargs="*", help="run only the rows whose name holds one of these")
    parser.add_argument("--quick", action="store_true", help="leave out the peers that take long to compile")
    given = parser.parse_intermixed_args()
    return given.device, lambda name: not given.words or any(word in name for word in given.words), not given.quick


def main() -> None:
    device, is_wanted, has_compilers = options(__doc__)
    bench = Bench(device, has_compilers)
    header("arrays")
    for workload in workloads(device) + row_sweep(device):
        if is_wanted(workload.name):
            bench.measure(workload)
    if is_wanted("warm call, traced call"):
        bench.measure_calls()
    if is_wanted("first call"):
        bench.measure_first_call()


if __name__ == "__main__":
    main()
