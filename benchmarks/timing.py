"""Wall time of whole calls, and the machine's limits."""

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
    return 2 * values.nbytes / compare({"update": values.neg_})["update"]


def first_touch() -> float:
    """Seconds per byte to allocate fresh memory in huge pages, touch each page on all threads, and free it."""
    count, page = 1 << 26, 1024

    def touch(memory: torch.Tensor) -> None:
        memory.view(-1, page)[:, 0].zero_()

    touched = torch.zeros(count)
    times = compare({"fresh": lambda: touch(torch.empty(count)), "touched": lambda: touch(touched)})
    return (times["fresh"] - times["touched"]) / touched.nbytes
