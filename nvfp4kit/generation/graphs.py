"""Work that is recorded once and then replayed, and the transfers that feed it."""

import threading
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nvfp4kit.kernels.cpu_graph import CPUGraph

# The call at which work is recorded. On a GPU the first compiles its kernels, which a capture may
# not. On a CPU, recording costs what several replays save.
RECORDED_CALL = {"cuda": 2, "cpu": 4}
_capturing = threading.Lock()


@cache
def _stream(purpose: str, device: int) -> torch.cuda.Stream:
    """One stream captures all graphs, since they can share memory only if they share that too."""
    return torch.cuda.Stream(device)


def capture(work: Callable[[], object], pool: Any = None) -> torch.cuda.CUDAGraph:
    """Record `work`, which has run before, without running it.

    `torch.cuda.graph` would also collect garbage and empty the allocator's cache, which takes
    longer than the rest of a short generation.
    """
    graph, stream = torch.cuda.CUDAGraph(), _stream("capture", torch.cuda.current_device())
    with _capturing, torch.cuda.stream(stream):
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            work()
        finally:
            graph.capture_end()
    return graph


class Replayed:
    """Runs work whose inputs stay in place, soon as a CUDA graph or a CPUGraph. A replay returns
    the same tensor each time. Graphs of one memory `pool` may overwrite each other's."""

    def __init__(self, device: torch.device, pool: Any = None) -> None:
        self._device, self._pool = device, pool
        self._graph: torch.cuda.CUDAGraph | CPUGraph | None = None
        self._outputs: list[Tensor] = []
        self._calls = 0

    @property
    def is_recorded(self) -> bool:
        return self._graph is not None

    def __call__(self, work: Callable[[], Tensor]) -> Tensor:
        self._calls += 1
        if self._calls == RECORDED_CALL[self._device.type]:
            if self._device.type == "cpu":
                graph = CPUGraph()
                self._outputs.append(graph.record(work))
                self._graph = graph if graph.replayable else None
                return self._outputs[0]
            self._graph = capture(lambda: self._outputs.append(work()), self._pool)
        if self._graph is None:
            return work()
        self._graph.replay()
        return self._outputs[0]


class Upload:
    """Device tensors that are all filled from NumPy arrays by one copy, for which no one waits."""

    def __init__(self, arrays: Sequence[np.ndarray], device: torch.device) -> None:
        # Triton compiles a kernel again for a tensor that is not on a 16-byte boundary.
        *self._starts, size = accumulate((-(-x.nbytes // 16) * 16 for x in arrays), initial=0)
        self._bytes = torch.empty(size, dtype=torch.uint8, device=device)
        self.tensors = [
            self._bytes[start : start + x.nbytes].view(torch.from_numpy(x).dtype).view(x.shape)
            for start, x in zip(self._starts, arrays, strict=True)
        ]

    def fill(self, arrays: Sequence[np.ndarray]) -> list[Tensor]:
        host = torch.empty_like(self._bytes, device="cpu", pin_memory=self._bytes.is_cuda)
        written = host.numpy()
        for start, x in zip(self._starts, arrays, strict=True):
            written[start : start + x.nbytes] = x.reshape(-1).view(np.uint8)
        self._bytes.copy_(host, non_blocking=True)
        return self.tensors


def upload(device: torch.device, *arrays: np.ndarray) -> list[Tensor]:
    return Upload(arrays, device).fill(arrays)


class Download:
    """Copies tensors to the host beside the device's later work."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._sources, self._copies, self._done = tensors, tensors, None
        if tensors[0].is_cuda:
            stream = _stream("download", tensors[0].device.index)
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                self._copies = [x.to("cpu", non_blocking=True) for x in tensors]
                self._done = stream.record_event()

    def lists(self) -> list[Any]:
        if self._done is not None:
            self._done.synchronize()
        return [x.tolist() for x in self._copies]
