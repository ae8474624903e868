"""Times whole models under `torch.compile(backend="fuselane")`, beside eager torch and Inductor's default mode.

python benchmarks/models.py cpu
python benchmarks/models.py cuda --jobs 6

Each row runs in a fresh process with empty caches. A GPU runs under bfloat16 autocast. All train with `fl.optim.AdamW`.
"""

import argparse
import itertools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

os.environ.update(THP_MEM_ALLOC_ENABLE="1", CUDA_CACHE_DISABLE="1")

import fuselane as fl
import torch
from timing import TIE, compare, peak_bytes, wait
from zoo import MODELS

BATCHES = {"cpu": 4, "cuda": 32}
PRODUCTS = ("mm", "convolution", "attention")
HEADER = (
    "| model | step | batch | fuselane, ms | eager | Inductor | verdict | products | the rest, times eager's speed "
    "| first step, s | ours of that | Inductor's | peak MiB | eager's |\n| --- | --- |" + " ---: |" * 12
)


def seconds_of(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    wait(call())
    return time.perf_counter() - start


def split_seconds(call: Callable[[], Any], device: str, total: float) -> tuple[float, float]:
    """Those in matrix products, convolutions and attention, and the rest."""
    with torch.profiler.profile() as profile:
        profiled = seconds_of(call)
    events = [event for event in profile.key_averages() if event.key.startswith("aten::")]
    events = [event for event in events if any(word in event.key for word in PRODUCTS)]
    products = sum(own.self_cpu_time_total if device == "cpu" else own.self_device_time_total for own in events) / 1e6
    # A CPU's products vary by more from run to run than the rest takes.
    return products, (profiled if device == "cpu" else total) - products


def first_step(call: Callable[[], Any]) -> tuple[float, float]:
    """Its seconds, and those of them in which fuselane forms regions and first runs them."""
    from fuselane._compile.program import Program

    own = 0.0

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*arguments: Any) -> Any:
            nonlocal own
            # A call within a call counts once.
            before, start, result = own, time.perf_counter(), method(*arguments)
            own = before + time.perf_counter() - start
            return result

        return wrapper

    with mock.patch.multiple(Program, __init__=timed(Program.__init__), __call__=timed(Program.__call__)):
        return seconds_of(call), own


def measure(name: str, trains: bool, batch: int, device: str, has_inductor: bool, ready: Any, turn: Any) -> str:
    torch.manual_seed(0)
    with torch.device(device):
        model, inputs = MODELS[name].make(False).train(trains), MODELS[name].inputs(batch, False)
    inputs = {key: value for key, value in inputs.items() if trains or key != "labels"}
    # At this rate a step does all its work, and the results stay comparable.
    optimizer = fl.optim.AdamW(model.parameters(), 0.0)

    def step_of(forward: Any) -> Callable[[], Any]:
        def step() -> Any:
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"), torch.set_grad_enabled(trains):
                result = forward(**inputs)["loss" if trains else "logits"]
            if trains:
                result.backward()
                optimizer.step()
                optimizer.zero_grad()
            return result.detach()

        return step

    steps = {"eager": step_of(model), "ours": step_of(torch.compile(model, backend="fuselane"))}
    expected = steps["eager"]()
    # Loading Dynamo is part of neither's first step.
    torch.compile(torch.sin, backend="aot_eager")(expected.float().requires_grad_())
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=cache)
        (first, own), theirs = first_step(steps["ours"]), float("nan")
        if has_inductor:
            steps["Inductor"] = step_of(torch.compile(model))
            theirs = seconds_of(steps["Inductor"])
    error = (steps["ours"]() - expected).float().norm() / expected.float().norm()
    assert error < (0.2 if trains else 0.03 if device == "cuda" else 1e-4), f"{name} is off by {error}"
    ready.wait()
    with turn:
        times = compare(steps, rounds=5, seconds=0.05, warms=device == "cuda")
        (_, rest), (products, eager_rest) = (
            split_seconds(steps[kind], device, times[kind]) for kind in ("ours", "eager")
        )
        peaks = [peak_bytes(steps[kind], device) / 2**20 for kind in ("ours", "eager")]
    ours, eager, inductor = (times.get(kind, float("nan")) * 1e3 for kind in ("ours", "eager", "Inductor"))
    ratio = ours / min(eager, inductor)
    return (
        f"| {name} | {'training' if trains else 'inference'} | {batch} | {ours:.2f} | {eager:.2f} | {inductor:.2f} "
        f"| {'met' if ratio <= TIE else f'{ratio:.2f}x short'} | {products / (products + eager_rest):.0%} "
        f"| {eager_rest / rest:.1f} | {first:.1f} | {own:.1f} | {theirs:.1f} | {peaks[0]:.0f} | {peaks[1]:.0f} |"
    )


def work(*arguments: Any) -> None:
    *_, ready, _ = arguments
    try:
        print(measure(*arguments), flush=True)
    except BaseException:
        ready.abort()
        raise


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("words", nargs="*", help='run only the rows, such as "BERT training 1", that hold one of these')
    parser.add_argument("--quick", action="store_true", help="leave out Inductor")
    parser.add_argument("--jobs", type=int, default=1, help="how many rows compile at once; they are timed in turn")
    given, context = parser.parse_args(), multiprocessing.get_context("spawn")
    rows = [
        (name, trains, batch)
        for name, trains, batch in itertools.product(MODELS, (False, True), (1, BATCHES[given.device]))
        if any(word in f"{name} {'training' if trains else 'inference'} {batch}" for word in given.words or [""])
    ]
    print(HEADER, flush=True)
    for start in range(0, len(rows), given.jobs):
        together = rows[start : start + given.jobs]
        shared = given.device, not given.quick, context.Barrier(len(together)), context.Lock()
        workers = [context.Process(target=work, args=(*row, *shared)) for row in together]
        for action, worker in itertools.product(("start", "join"), workers):
            getattr(worker, action)()


if __name__ == "__main__":
    main()
