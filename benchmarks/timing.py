"""Wall time of whole calls, and the machine's limits."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import torch

TIE = 1.03


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).cpu().numpy().view(ml_dtypes.bfloat16).copy()
    return tensor.cpu().numpy().copy()


def wait(result: Any) -> None:
    result = result[-1] if isinstance(result, tuple) else result
    if hasattr(result, "block_until_ready"):
        result.block_until_ready()
    elif torch.cuda.is_initialized():
        torch.cuda.synchronize()


def batch(call: Callable[[], Any], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count - 1):
        call()
    wait(call())
    return (time.perf_counter() - start) / count


def compare(
    calls: dict[str, Callable[[], Any]],
    rounds: int = 9,
    seconds: float = 0.03,
    drops_slow: bool = False,
    warms: bool = True,
) -> dict[str, float]:
    """The median seconds of each call, over interleaved batches of about `seconds`.

    With `drops_slow`, a call that is long and several times slower than another keeps its first time. Without
    `warms`, long calls are timed at once.
    """
    first = {}
    for name, call in calls.items():
        # The very first call may compile.
        wait(call())
        first[name] = batch(call, 1)
        if not drops_slow or first[name] < 0.1:
            first[name] = min(batch(call, 2 if first[name] < seconds else 1) for _ in range(2))
    is_hopeless = {name: drops_slow and time > max(0.02, 4 * min(first.values())) for name, time in first.items()}
    times: dict[str, list[float]] = {name: [] for name in calls if not is_hopeless[name]}
    for _ in range(rounds):
        for name, runs in times.items():
            count = max(1, min(20_000, int(seconds / first[name])))
            # The untimed part outlasts the spinning of the previous library's threads.
            if warms or count > 1:
                batch(calls[name], -(-count // 2))
            runs.append(batch(calls[name], count))
    return {**first, **{name: statistics.median(runs) for name, runs in times.items()}}


def bandwidth(device: str) -> float:
    """Bytes read plus written per second, by an in-place update far larger than the caches."""
    values = torch.rand(1 << 28, device=device)
    # It is a ceiling, so the best of several tries counts: a slow one would flatter every verdict.
    return 2 * values.nbytes / min(compare({"update": values.neg_})["update"] for _ in range(8))


@functools.cache
def first_touch(size: int) -> float:
    """The seconds to allocate `size` fresh bytes in huge pages, touch each page on all threads, and free them."""
    page = 4096

    def touch(memory: torch.Tensor) -> None:
        # Each touch takes 8 bytes, so that torch finds enough elements to use all its threads.
        memory.view(-1, page)[:, :8].zero_()

    shape = (-(-size // page), page)
    touched = torch.zeros(shape, dtype=torch.uint8)
    times = compare({"fresh": lambda: touch(torch.empty_like(touched)), "touched": lambda: touch(touched)})
    return max(0.0, times["fresh"] - times["touched"])


def peak_bytes(call: Callable[[], Any], device: str) -> int:
    """The most that torch's allocator holds for a call."""
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = [own.nbytes() for own in events if (own.name(), own.device_type().name.lower()) == ("[memory]", device)]
    return max(itertools.accumulate(changes, initial=0))
