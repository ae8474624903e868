"""Wall time of whole calls, and the machine's limits."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

ROUNDS = 9
BATCH_SECONDS = 0.03


def wait(result: Any) -> None:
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


def compare(calls: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """The median seconds of each call, over interleaved batches."""
    counts = {}
    for name, call in calls.items():
        batch(call, 2)
        counts[name] = max(1, min(20_000, int(BATCH_SECONDS / min(batch(call, 2) for _ in range(2)))))
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            # The untimed part outlasts the spinning of the previous library's threads.
            batch(call, -(-counts[name] // 2))
            times[name].append(batch(call, counts[name]))
    return {name: statistics.median(runs) for name, runs in times.items()}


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
