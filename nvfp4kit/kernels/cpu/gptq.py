"""The inner loop of GPTQ's error feedback. While a block is rounded, each lane tries one scale."""

import numpy as np
import torch
from torch import Tensor

from nvfp4kit.formats.grids import Grid
from nvfp4kit.formats.nvfp4 import HIGHEST_SCALE_BYTE, LOWEST_SCALE_BYTE
from nvfp4kit.kernels.cpu import simd
from nvfp4kit.kernels.cpu.grids import snap
from nvfp4kit.kernels.cpu.threads import Kernel, address, floats, helper, release, scratch, share
from nvfp4kit.kernels.gptq import FIRST_SHIFT

# The 16 entries from that of a scale's byte are the scales to try.
_BYTES = (torch.arange(144) + FIRST_SHIFT).clamp(LOWEST_SCALE_BYTE, HIGHEST_SCALE_BYTE)
_SCALES = _BYTES.to("cpu", torch.uint8).view(torch.float8_e4m3fn).float()


@helper
def _nearest_byte(largest: float) -> int:
    bits = int(np.float32(largest / np.float32(6)).view(np.int32))
    return min(max(((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3), 0), 0x7E)


@helper
def _try_scales(work: int, tries: simd.Vector, grid: tuple, w: int, m: int, k: int, d: int) -> int:
    """`work` starts with a vector of targets for each column, and gets one of points for each."""
    inverse, loss = 1.0 / tries, simd.vector(0.0)
    for j in range(16):
        t = simd.get(work, 16 * j)
        q = snap(t * inverse, grid) * tries
        simd.put(work, 256 + 16 * j, q)
        loss = simd.fma((t - q) * floats(d, 16)[j], t - q, loss)
        error, line = floats(w, 16)[j] - q, floats(m + j * k * 4, 16)
        for i in range(j + 1, 16):
            simd.put(work, 16 * i, simd.fma(error, line[i], simd.get(work, 16 * i)))
    simd.put(work, 512, loss)
    return int(floats(work + 2048, 16).argmin())


@Kernel
def _panel(
    task: int, tasks: int, targets: int, errors: int, scales: int, m: int, d: int, outputs: int,
    table: int, groups: int, height: int, k: int, start: int, end: int, top: float,
    least_normal: float, magic: float,
) -> int:  # fmt: skip
    owner, work = scratch(544 + 16 * height)
    held, passed, grid = floats(work, 544), work + 544 * 4, (top, least_normal, magic)
    begin, stop = share(task, tasks, groups)
    for group in range(begin, stop):
        links = floats(outputs + group * height * height * 4, height * height)
        for first in range(start, end, 16):
            for row in range(height):
                at, carry = (group * height + row) * k, simd.vector(0.0)
                own, aims = floats(errors + at * 4, k), floats(targets + at * 4, k)
                t = simd.get(targets, at + first)
                for i in range(start, first):
                    t = simd.fma(own[i], simd.get(m, i * k + first), t)
                for i in range(row):
                    carry = simd.fma(links[i * height + row], simd.get(passed, 16 * i), carry)
                simd.put(targets, at + first, t + carry)
                for j in range(16):
                    simd.put(work, 16 * j, aims[first + j])
                tries = simd.vector(1.0)
                if table:
                    tries = simd.get(table, _nearest_byte(simd.lane_max(simd.absolute(t + carry))))
                w, corner = errors + (at + first) * 4, m + (first * k + first) * 4
                best = _try_scales(work, tries, grid, w, corner, k, d + first * 4)
                simd.put(work, 528, tries)
                floats(scales + (at + first) // 4, 1)[0] = held[528 + best]
                for j in range(16):
                    aims[first + j], held[528 + j] = held[16 * j + best], held[256 + 16 * j + best]
                q = simd.get(work, 528)
                simd.put(w, 0, simd.get(w, 0) - q)
                simd.put(passed, 16 * row, simd.get(targets, at + first) - q - carry)
    release(owner)
    return 1


def round_panel(
    targets: Tensor, errors: Tensor, scales: Tensor, m: Tensor, d: Tensor, outputs: Tensor,
    start: int, end: int, grid: Grid, scaled: bool,
) -> None:  # fmt: skip
    tensors = targets, errors, scales, m, d, outputs, _SCALES if scaled else None
    work = 16 * len(targets) * (end - start)
    _panel(work, *map(address, tensors), *outputs.shape[:2], len(m), start, end, *grid)
