"""Output tensors that are quick to write for the first time."""

import ctypes
import mmap
from collections.abc import Sequence

from torch import Tensor

# From this size glibc always maps fresh pages, and faulting them in takes longer than the kernel.
_FRESH_BYTES, _HUGE_PAGE = 32 << 20, 2 << 20


def output(like: Tensor, shape: Sequence[int]) -> Tensor:
    """An empty contiguous tensor. A large one asks Linux for huge pages, as NumPy's arrays do."""
    y = like.new_empty(shape)
    if y.nbytes >= _FRESH_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        skip = -y.data_ptr() % _HUGE_PAGE
        start, size = y.data_ptr() + skip, (y.nbytes - skip) // _HUGE_PAGE * _HUGE_PAGE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
    return y
