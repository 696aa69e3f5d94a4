"""Work that is recorded once and then replayed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nvfp4kit.kernels.cpu_graph import CPUGraph

# Taping a call costs what about this many replays save, so shorter runs are not taped.
RECORDED_CALL = 4


def capture(work: Callable[[], object]) -> torch.cuda.CUDAGraph:
    """Record `work`, which has run before, without running it.

    `torch.cuda.graph` would also collect garbage and empty the allocator's cache, which takes
    longer than the rest of a short generation.
    """
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            work()
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)
    return graph


class Replayed:
    """A function of tensors of fixed shapes. It runs once, and after that replays as a CUDA graph
    or from a tape. A replay returns the same tensors each time, overwritten."""

    def __init__(self) -> None:
        self._graph: torch.cuda.CUDAGraph | CPUGraph | None = None
        self._inputs: list[Tensor] = []
        self._outputs: list[Any] = []
        self._calls = 0

    def __call__(self, device: torch.device, function: Callable[..., Any], *inputs: Tensor) -> Any:
        self._calls += 1
        if self._graph is not None:
            for kept, given in zip(self._inputs, inputs, strict=True):
                kept.copy_(given)
            self._graph.replay()
            return self._outputs[0]
        if device.type == "cpu" and self._calls != RECORDED_CALL:
            return function(*inputs)
        self._inputs = [given.clone() for given in inputs]
        work = partial(function, *self._inputs)
        if device.type == "cpu":
            tape = CPUGraph()
            self._outputs.append(result := tape.record(work))
            self._graph = tape if tape.replayable else None
        else:
            result = work()  # This compiles the kernels, which a capture may not.
            self._graph = capture(lambda: self._outputs.append(work()))
        return result
