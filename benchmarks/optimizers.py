"""Times the whole `step()` of optimizers beside torch's, with fresh gradient tensors. Times are in microseconds.

python benchmarks/optimizers.py cpu
python benchmarks/optimizers.py cuda
"""

import contextlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

from run import Bench, check, header, options

# isort: split
import fuselane as fl
import torch
from timing import wait

WIDTH = 768
BLOCK = [(WIDTH,)] * 6 + [(k * WIDTH, WIDTH) for k in (3, 1, 4)] + [(3 * WIDTH,), (4 * WIDTH,), (WIDTH, 4 * WIDTH)]
SHAPES = {
    "gpt2": [(50257, WIDTH), (1024, WIDTH), (WIDTH,), (WIDTH,), *BLOCK * 12],
    "lora": [(8, 1024), (1024, 8)] * 224,
    "mlp": [(128, 64), (128,), (128, 128), (128,), (10, 128), (10,)],
}


@fl.optim.rule(state=("moment",))
def SignMomentum(param: Any, grad: Any, moment: Any, *, lr: float = 1e-4, beta: float = 0.9) -> Any:
    moment = torch.lerp(grad, moment, beta)
    return param - lr * moment.sign(), moment


class ForeachSignMomentum(torch.optim.Optimizer):
    def __init__(self, params: Any, lr: float, foreach: bool = True) -> None:
        super().__init__(params, {"lr": lr})
        self.moments = [torch.zeros_like(param) for param in params]

    @torch.no_grad()
    def step(self) -> None:
        params, lr = self.param_groups[0]["params"], self.param_groups[0]["lr"]
        torch._foreach_lerp_(self.moments, [param.grad for param in params], 0.1)
        torch._foreach_add_(params, torch._foreach_sign(self.moments), alpha=-lr)


# Ours, torch's, their settings, and the number of states.
RULES = {
    "Adagrad": (fl.optim.Adagrad, torch.optim.Adagrad, {}, 1),
    "AdamW": (fl.optim.AdamW, torch.optim.AdamW, {}, 2),
    "RMSprop": (fl.optim.RMSprop, torch.optim.RMSprop, {}, 1),
    "SGD": (fl.optim.SGD, torch.optim.SGD, {"momentum": 0.9}, 1),
    "own rule": (SignMomentum, ForeachSignMomentum, {}, 1),
}


class Trainer:
    """Gives each step gradients that are other tensors, at other addresses, than those of the step before."""

    def __init__(self, params: list[torch.Tensor], gradients: list[list[torch.Tensor]]) -> None:
        self.params, self.gradients = params, itertools.cycle(gradients)

    def host_seconds(self, step: Callable[[], Any]) -> float:
        for param, gradient in zip(self.params, next(self.gradients), strict=True):
            param.grad = gradient.detach()
        wait(None)
        start = time.perf_counter()
        step()
        return time.perf_counter() - start

    def seconds(self, step: Callable[[], Any], count: int) -> float:
        """The host and a GPU work side by side, so the slower of the two counts."""
        host = statistics.median(self.host_seconds(step) for _ in range(count))
        if not self.params[0].is_cuda:
            return host
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # The GPU idles for so many cycles that the whole step is queued before it starts.
        torch.cuda._sleep(int(min(host, 0.02) * 4e9) + 200_000)
        start.record()
        step()
        end.record()
        end.synchronize()
        return max(host, start.elapsed_time(end) / 1e3)


def peers(kind: Any, settings: dict[str, Any], params: list[torch.Tensor], compiles: bool) -> Iterator[tuple[str, Any]]:
    for name, choice in {"fused": {"fused": True}, "foreach": {"foreach": True}, "loop": {"foreach": False}}.items():
        # torch has no fused form of some, or none for this device.
        with contextlib.suppress(TypeError, RuntimeError):
            yield name, kind(params, 1e-4, **settings, **choice).step
    if compiles:
        torch.compiler.reset()
        optimizer = kind(params, 1e-4, **settings)
        yield "compiled", torch.compile(lambda: optimizer.step(), dynamic=False)


def measure(name: str, case: tuple[Any, ...], bench: Bench) -> None:
    device, compiles = bench.device, bench.has_compilers
    rule, shapes, dtype, clips = case
    ours, theirs, settings, states = RULES[rule]
    params, *gradients = ([torch.randn(shape, device=device, dtype=dtype) for shape in SHAPES[shapes]] for _ in "pgg")
    trainer = Trainer([param.requires_grad_() for param in params], gradients)

    sample = params[-1].detach().double().requires_grad_()
    norm = torch.stack([gradient.double().norm() for gradient in gradients[0]]).norm()
    sample.grad = gradients[0][-1].double() / (norm if clips else 1)
    theirs([sample], 1e-4, **settings).step()
    steps = {"ours": ours(params, 1e-4, **settings, max_grad_norm=1.0 if clips else None).step}
    trainer.host_seconds(steps["ours"])
    check(params[-1].detach(), sample.detach(), dtype)

    def clipped(step: Callable[[], Any]) -> Callable[[], Any]:
        return lambda: (torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True), step())

    first = {"ours": min(trainer.seconds(steps["ours"], 2) for _ in range(2))}
    for peer, step in peers(theirs, settings, params, compiles):
        with contextlib.suppress(RuntimeError):
            trainer.seconds(step, 1)
            steps[peer] = clipped(step) if clips else step
            first[peer] = min(trainer.seconds(steps[peer], 1) for _ in range(2))
        # Only the peers that may be the best keep their states.
        best = min((seconds for other, seconds in first.items() if other != "ours"), default=0)
        steps = {other: step for other, step in steps.items() if other == "ours" or first[other] < 1.5 * best}
    runs: dict[str, list[float]] = {other: [] for other in steps}
    for _, (other, step) in itertools.product(range(5), steps.items()):
        runs[other].append(trainer.seconds(step, max(1, min(100, int(0.02 / first[other])))))
    times = {other: statistics.median(seconds) for other, seconds in runs.items()}
    moved = sum(param.nbytes for param in params) * (3 + 2 * states + clips)
    bench.report(name, "clipped" if clips else "-", times, bench.floor(moved, 0))


def main() -> None:
    device, is_wanted, has_compilers = options(__doc__)
    bench = Bench(device, has_compilers)
    header("norm")
    types = {"f32": torch.float32, "bf16": torch.bfloat16}
    for shapes, rule, type_name, clips in itertools.product(SHAPES, RULES, types, (False, True)):
        if is_wanted(name := f"{rule} {shapes} {type_name}"):
            measure(name, (rule, shapes, types[type_name], clips), bench)


if __name__ == "__main__":
    main()
