"""Output tensors that are quick to write for the first time."""

import math
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

# From this size glibc always maps fresh pages, and faulting them in takes longer than the kernel.
_FRESH_BYTES, _MOST_KEPT_BYTES = 31 << 20, 128 << 20
# The memory of the last large outputs that were dropped. Two serve a norm and its residual.
_spare: deque[np.ndarray] = deque(maxlen=2)


def output(like: Tensor, shape: Sequence[int]) -> Tensor:
    """An empty contiguous tensor. NumPy's memory serves a large one, since it is on huge pages."""
    nbytes = math.prod(shape) * like.itemsize
    if nbytes < _FRESH_BYTES:  # torch parses loose sizes faster than a sequence of them.
        return like.new_empty(*shape) if shape else like.new_empty(())
    block = _spare_block(nbytes + 64)
    lease = block[-block.ctypes.data % 64 :][:nbytes]
    if nbytes <= _MOST_KEPT_BYTES:
        weakref.finalize(lease, _spare.append, block)
    return torch.frombuffer(lease, dtype=like.dtype).resize_(shape)


def _spare_block(nbytes: int) -> np.ndarray:
    with suppress(IndexError):
        while not nbytes <= len(block := _spare.pop()) < 2 * nbytes:
            pass
        return block
    return np.empty(nbytes, np.uint8)
