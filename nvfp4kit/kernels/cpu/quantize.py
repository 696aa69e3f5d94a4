"""Chooses each block's scale, rounds and packs in one pass. Each lane takes one block."""

import numba
import numpy as np
from torch import Tensor

from nvfp4kit.kernels.cpu import simd
from nvfp4kit.kernels.cpu.dense import transpose_into
from nvfp4kit.kernels.cpu.grids import E2M1, E4M3, nearest, snap_size
from nvfp4kit.kernels.cpu.lanes import LANES
from nvfp4kit.kernels.cpu.threads import KINDS, Kernel, helper, itemsize, release, scratch, share

SMALLEST_SCALE = 2.0**-6
# One step of an E4M3 number, in the bits of the same number as a float.
SCALE_STEP = 1 << 20


@helper
def _best_scale(sizes: int, largest: simd.Vector, search: tuple) -> simd.Vector:
    first, last, highest = search
    # With the three mantissa bits of E4M3, but not yet held to a valid range.
    best = start = nearest(simd.maximum(largest / 6.0, 2.0**-20), 2.0**-20, E4M3[2])
    least = simd.vector(np.inf)
    for shift in range(first, last + 1):
        scale = simd.add_to_bits(start, shift * SCALE_STEP)
        scale = simd.minimum(simd.maximum(scale, SMALLEST_SCALE), highest)
        if first == last:
            return scale
        inverse, error = 1.0 / scale, simd.vector(0.0)
        for at in range(0, 16 * LANES, LANES):
            u = simd.get(sizes, at) * inverse
            miss = u - snap_size(u, E2M1)
            error = simd.fma(miss, miss, error)
        error *= scale * scale
        best, least = simd.where_less(error, least, scale, best), simd.minimum(least, error)
    return best


@Kernel
def _blocks(
    task: int, tasks: int, w: int, packed: int, scales: int, blocks: int, kind: int,
    global_scale: float, first: int, last: int, highest: float,
) -> int:  # fmt: skip
    owner, values = scratch(3 * 16 * LANES)
    sizes, results = values + 1024, values + 2048
    found = numba.carray(simd.as_pointer(results), (5, LANES), np.float32)
    words = numba.carray(simd.as_pointer(packed), (blocks, 4), np.uint16)
    scale_bytes = numba.carray(simd.as_pointer(scales), blocks, np.uint8)
    begin, end = share(task, tasks, blocks)
    for block in range(begin, end, LANES):
        count, stride = min(LANES, end - block), 16 * itemsize(kind)
        transpose_into(values, 64, w + block * stride, stride, count, 16, kind)
        largest = simd.vector(0.0)
        for at in range(0, 16 * LANES, LANES):
            size = simd.absolute(simd.get(values, at) * global_scale)
            largest = simd.maximum(largest, size)
            simd.put(sizes, at, size)
        scale = _best_scale(sizes, largest, (first, last, highest))
        # Four codes make a 16-bit word, which a float holds exactly.
        for word in range(4):
            total = simd.vector(0.0)
            for at in range((4 * word + 3) * LANES, (4 * word - 1) * LANES, -LANES):
                q = snap_size(simd.get(sizes, at) / scale, E2M1)
                code = simd.minimum(simd.minimum(q + q, q + 2.0), simd.fma(q, 0.5, 4.0))
                sign = simd.where_less(simd.get(values, at), 0.0, 8.0, 0.0)
                total = simd.fma(total, 16.0, simd.where_less(0.0, q, code + sign, code))
            simd.put(results, word * LANES, total)
        simd.put(results, 4 * LANES, scale)
        for lane in range(count):
            for word in range(4):
                words[block + lane, word] = np.int32(found[word, lane])
            bits = np.float32(found[4, lane]).view(np.int32)
            scale_bytes[block + lane] = (bits >> 20) - (120 << 3)
    release(owner)
    return 1


def quantize(
    w: Tensor, packed: Tensor, scales: Tensor, global_scale: float, shifts: tuple[int, int],
    highest: int,
) -> None:  # fmt: skip
    _blocks(
        4 * w.numel(), *(x.data_ptr() for x in (w, packed, scales)), scales.numel(),
        KINDS[w.dtype], global_scale, *shifts, (8 + highest % 8) * 2.0 ** (highest // 8 - 10),
    )  # fmt: skip
