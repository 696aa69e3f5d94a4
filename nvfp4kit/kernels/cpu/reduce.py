"""Sums and products of rows. A long row is reduced block by block, and then its blocks are."""

import numba
import numpy as np
import torch
from torch import Tensor

from nvfp4kit.kernels.cpu import simd
from nvfp4kit.kernels.cpu.lanes import LANES
from nvfp4kit.kernels.cpu.threads import KINDS, Kernel, helper, itemsize, share

BLOCK = 32768


@helper
def _float_block(x: int, length: int, kind: int, product: int) -> float:
    """Two vectors at a time, so that one add need not wait for the one before. In a whole block
    they come from its two halves, since two streams draw more from memory than one."""
    even = odd = neutral = simd.vector(float(product))
    apart, step = (BLOCK // 2, LANES) if length == BLOCK else (LANES, 2 * LANES)
    for at in range(0, apart if length == BLOCK else length, step):
        simd.prefetch(x + at * itemsize(kind) + 2048)
        simd.prefetch(x + (at + apart) * itemsize(kind) + 2048)
        a = simd.load(x, at, length, kind, neutral)
        b = simd.load(x, at + apart, length, kind, neutral) if at + apart < length else neutral
        even, odd = (even * a, odd * b) if product else (even + a, odd + b)
    return simd.lane_product(even * odd) if product else simd.lane_sum(even + odd)


@Kernel
def _floats(
    task: int, tasks: int, x: int, y: int, count: int, length: int, kind: int, y_kind: int,
    product: int, divisor: float,
) -> int:  # fmt: skip
    blocks = -(-length // BLOCK)
    first, last = share(task, tasks, count * blocks)
    results = np.empty(LANES, np.float32)
    row, block = divmod(first, blocks)
    for job in range(first, last, LANES):
        for lane in range(min(LANES, last - job)):
            source = x + (row * length + block * BLOCK) * itemsize(kind)
            results[lane] = _float_block(source, min(BLOCK, length - block * BLOCK), kind, product)
            row, block = (row + 1, 0) if block + 1 == blocks else (row, block + 1)
        simd.store(y, job, last, y_kind, simd.get(results.ctypes.data, 0) / divisor)
    return 1


@helper
def _integer_rows(
    x: int, y: int, first: int, last: int, length: int, product: int, t: type
) -> None:
    """Arithmetic that wraps gives the same result in any order."""
    rows = numba.carray(simd.as_pointer(x), (last, length), t)
    results = numba.carray(simd.as_pointer(y), last, t)
    for row in range(first, last):
        total = t(product)
        if product:
            for at in range(length):
                total = t(total * rows[row, at])
        else:
            for at in range(length):
                total = t(total + rows[row, at])
        results[row] = total


@Kernel
def _integers(
    task: int, tasks: int, x: int, y: int, count: int, length: int, size: int, product: int
) -> int:
    first, last = share(task, tasks, count)
    if size == 4:
        _integer_rows(x, y, first, last, length, product, np.int32)
    elif size == 2:
        _integer_rows(x, y, first, last, length, product, np.int16)
    else:
        _integer_rows(x, y, first, last, length, product, np.int8)
    return 1


def reduce_rows(x: Tensor, product: bool, divisor: float) -> Tensor:
    x, (count, length), result_type = x.contiguous(), x.shape, x.dtype
    if not x.is_floating_point():
        y = x.new_empty(count)
        _integers(x.numel() // 4, x.data_ptr(), y.data_ptr(), count, length, x.itemsize, +product)
        return y
    while True:
        blocks = -(-length // BLOCK)
        y = x.new_empty(count * blocks, dtype=result_type if blocks == 1 else torch.float32)
        _floats(
            x.numel() // 2, x.data_ptr(), y.data_ptr(), count, length, KINDS[x.dtype],
            KINDS[y.dtype], +product, divisor if blocks == 1 else 1.0,
        )  # fmt: skip
        if blocks == 1:
            return y
        x, length = y, blocks
