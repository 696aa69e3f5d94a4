"""CUDA graph capture."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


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
    """A function of GPU tensors of fixed shapes. It runs once, and after that replays as a graph.

    A replay returns the same tensors each time, overwritten. CPU tensors just call the function.
    """

    def __init__(self) -> None:
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: list[Tensor] = []
        self._outputs: list[Any] = []

    def __call__(self, device: torch.device, function: Callable[..., Any], *inputs: Tensor) -> Any:
        if device.type == "cpu":
            return function(*inputs)
        if self._graph is None:
            self._inputs = [given.clone() for given in inputs]
            result = function(*self._inputs)  # This compiles the kernels, which a capture may not.
            self._graph = capture(lambda: self._outputs.append(function(*self._inputs)))
            return result
        for kept, given in zip(self._inputs, inputs, strict=True):
            kept.copy_(given)
        self._graph.replay()
        return self._outputs[0]
