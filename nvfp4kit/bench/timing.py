"""How benchmarks time a call. A kernel has cold caches, and on a GPU runs inside a CUDA graph."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

from nvfp4kit.generation.graphs import capture

Call = Callable[[], object]
# Several times any last-level cache, so that data comes from memory on every call.
ROTATION_BYTES = 400_000_000


def copies_for(nbytes: int) -> int:
    """How many copies of an input to take in turn."""
    return max(2, min(48, ROTATION_BYTES // nbytes))


def seconds(call: Call, device: torch.device, runs: int = 1) -> float:
    """The least wall time of `runs` calls, or of fewer on a CPU once they have taken 10 s."""
    times: list[float] = []
    while len(times) < runs and (device.type == "cuda" or sum(times) < 10):
        began = time.perf_counter()
        call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - began)
    return min(times)


def microseconds(calls: Sequence[Call], device: torch.device | str, budget: float = 0.015) -> float:
    """The median time of one of `calls`, which run in turn for about `budget` seconds."""
    if torch.device(device).type == "cpu":
        return _on_cpu(calls, budget)
    calls[0]()
    graph = capture(lambda: _in_turn(calls))
    flush, times = torch.empty(ROTATION_BYTES // 2, dtype=torch.uint8, device=device), list[float]()
    began = time.perf_counter()
    while len(times) < 5 or time.perf_counter() - began < budget:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # Besides emptying L2, this keeps the GPU busy while the host queues the graph.
        flush.zero_()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return round(statistics.median(times) * 1e3 / len(calls), 2)


def _in_turn(calls: Sequence[Call]) -> None:
    for call in calls:
        call()


def _on_cpu(calls: Sequence[Call], budget: float) -> float:
    calls[0]()
    times, end = list[float](), time.perf_counter() + 20 * budget
    while len(times) < 5 or time.perf_counter() < end:
        began = time.perf_counter()
        calls[len(times) % len(calls)]()
        times.append(time.perf_counter() - began)
    return round(statistics.median(times) * 1e6, 2)
