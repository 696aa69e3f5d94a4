"""KL divergence in two passes over each pair of rows, the second from the cache."""

import math

import numba
import numpy as np
from torch import Tensor

from nvfp4kit.kernels.cpu import simd
from nvfp4kit.kernels.cpu.lanes import FP32, LANES
from nvfp4kit.kernels.cpu.threads import Kernel, helper, share
from nvfp4kit.kernels.divergence import LOWEST

# Lanes add in FP32 for this many elements, and those sums add in FP64.
RUN = 1024


@helper
def _logits(row: int, at: int, length: int) -> simd.Vector:
    return simd.maximum(simd.load(row, at, length, FP32, LOWEST), LOWEST)


@Kernel
def _rows(task: int, tasks: int, guess: int, truth: int, out: int, count: int, length: int) -> int:
    found = numba.carray(simd.as_pointer(out), (count, 4), np.float32)
    first, last = share(task, tasks, count)
    for row in range(first, last):
        qs, ps = guess + row * length * 4, truth + row * length * 4
        tops_q = tops_p = together = simd.vector(LOWEST)
        for at in range(0, length, LANES):
            tops_q = simd.maximum(tops_q, _logits(qs, at, length))
            tops_p = simd.maximum(tops_p, _logits(ps, at, length))
        top_q, top_p, sum_q, sum_p, gap = (
            simd.lane_max(tops_q),
            simd.lane_max(tops_p),
            0.0,
            0.0,
            0.0,
        )
        for start in range(0, length, RUN):
            sums_q = sums_p = gaps = simd.vector(0.0)
            for at in range(start, min(start + RUN, length), LANES):
                q, p = _logits(qs, at, length) - top_q, _logits(ps, at, length) - top_p
                chance, together = simd.exp(p), simd.maximum(together, p + q)
                sums_q, sums_p = sums_q + simd.exp(q), sums_p + chance
                gaps = simd.fma(chance, p - q, gaps)
            sum_q, sum_p = sum_q + simd.lane_sum(sums_q), sum_p + simd.lane_sum(sums_p)
            gap += simd.lane_sum(gaps)
        found[row, 0], found[row, 1] = top_q + math.log(sum_q), top_p + math.log(sum_p)
        found[row, 2] = gap / sum_p + math.log(sum_q / sum_p)
        found[row, 3] = simd.lane_max(together) == 0
    return 1


def divergence(guess: Tensor, truth: Tensor, out: Tensor) -> None:
    _rows(guess.numel(), guess.data_ptr(), truth.data_ptr(), out.data_ptr(), *guess.shape)
