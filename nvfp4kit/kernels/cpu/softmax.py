"""Softmax and log-softmax: a row's maximum, its sum of exponentials, and then the result."""

import math

import numpy as np
from torch import Tensor

from nvfp4kit.kernels.cpu import simd
from nvfp4kit.kernels.cpu.lanes import LANES
from nvfp4kit.kernels.cpu.memory import output
from nvfp4kit.kernels.cpu.threads import KINDS, Kernel, helper, itemsize, release, scratch, share

# Lanes add in FP32 for this many elements, and those sums add in FP64.
RUN = 4096


@helper
def _summarize(x: int, length: int, kind: int, powers: int) -> tuple[float, float]:
    """The maximum and the sum of exp(x - maximum). The terms go to `powers`, unless that is 0."""
    tops = simd.vector(-np.inf)
    for at in range(0, length, LANES):
        tops = simd.maximum(tops, simd.load(x, at, length, kind, -np.inf))
    top, total = simd.lane_max(tops), 0.0
    for start in range(0, length, RUN):
        totals = simd.vector(0.0)
        for at in range(start, min(start + RUN, length), LANES):
            power = simd.exp(simd.load(x, at, length, kind, -np.inf) - top)
            totals += power
            if powers:
                simd.put(powers, at, power)
        total += simd.lane_sum(totals)
    return top, total


@Kernel
def _rows(
    task: int, tasks: int, x: int, y: int, count: int, length: int, kind: int, log: int
) -> int:
    owner, powers = scratch(0 if log else length)
    first, last = share(task, tasks, count)
    for row in range(first, last):
        source, target = x + row * length * itemsize(kind), y + row * length * itemsize(kind)
        top, total = _summarize(source, length, kind, 0 if log else powers)
        if log:
            shift = math.log(total)
            for at in range(0, length, LANES):
                value = simd.load(source, at, length, kind, 0.0) - top - shift
                simd.store(target, at, length, kind, value)
        else:
            for at in range(0, length, LANES):
                simd.store(target, at, length, kind, simd.get(powers, at) * (1 / total))
    release(owner)
    return 1


def softmax(x: Tensor, log: bool) -> Tensor:
    x, (count, length) = x.contiguous(), x.shape
    y = output(x, x.shape)
    work = (count - 1) * length * 2
    _rows(work, x.data_ptr(), y.data_ptr(), count, length, KINDS[x.dtype], int(log))
    return y
