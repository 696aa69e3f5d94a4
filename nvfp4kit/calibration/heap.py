"""Bounds the fragmentation of a CPU's heap. glibc cannot give an aligned block to the next request
of the same size, so tensors that live long among short-lived ones would double a pass's memory."""

import ctypes
import sys
import weakref

import psutil
import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

# Smaller tensors are not worth moving.
LEAST_BYTES = 1 << 18
SLACK = 128 << 20


def trim() -> None:
    """Give the heap's holes back to the system."""
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)


class Watermark:
    """Trims the heap when it has grown by more than `room` and SLACK. To do so always would cost a
    page fault for each hole that is used again."""

    def __init__(self, room: float) -> None:
        self._process = psutil.Process()
        self._most = self._process.memory_info().rss + room + SLACK

    def check(self) -> None:
        if self._process.memory_info().rss > self._most:
            trim()
            self._most = max(self._most, self._process.memory_info().rss + SLACK / 2)


class Arena(saved_tensors_hooks):
    """Lays what autograd saves end to end in one block, while there is room in it."""

    def __init__(self, nbytes: int) -> None:
        super().__init__(self._moved, lambda x: x)
        trim()
        self._heap: Watermark | None = None
        self._block, self._used = torch.empty(nbytes, dtype=torch.uint8, device="cpu"), 0
        self._last: tuple[weakref.ref[Tensor], int, Tensor] | None = None

    def clear(self) -> None:
        """After a backward pass."""
        self._used, self._last = 0, None
        self._heap = self._heap or Watermark(0)  # from what the first pass took
        self._heap.check()

    def __exit__(self, *failure: object) -> None:
        super().__exit__(*failure)
        del self._block, self._last  # Its hook refers to it, so it lives until a collection.

    def _moved(self, x: Tensor) -> Tensor:
        is_weight = isinstance(x if x._base is None else x._base, nn.Parameter)
        start = self._used
        if is_weight or not LEAST_BYTES <= x.nbytes <= len(self._block) - start:
            return x.detach()
        # Operations in a row often save one tensor, as a norm's square and its product do.
        if self._last and self._last[0]() is x and self._last[1] == x._version:
            return self._last[2]
        self._used += x.nbytes + -x.nbytes % 64
        # `data` has a version counter of its own, so filling it looks like no change to the others.
        place = self._block.data[start : start + x.nbytes].view(x.dtype)
        place = place.as_strided(x.shape, torch.empty_like(x, device="meta").stride())
        self._last = weakref.ref(x), x._version, place.copy_(x.detach())
        return place
