"""The gradients of attention with no mask but a causal one, as five panel products for each band.

    P = softmax(scale q k^T)    dS = scale P (dy v^T - sum(P dy v^T))
    dq = dS k                   dk^T += q^T dS                          dv^T += dy^T P

The bands of a KV head are dealt to several parts, each with its own dk and dv. Their number follows
the shapes alone, so that of threads changes no bit.
"""

import numpy as np
import torch
from torch import Tensor

from nvfp4kit.kernels.cpu import simd
from nvfp4kit.kernels.cpu.attention import BAND, add_product, clear, pitch_for, weigh
from nvfp4kit.kernels.cpu.dense import transpose_into
from nvfp4kit.kernels.cpu.lanes import FP32, LANES
from nvfp4kit.kernels.cpu.panels import DEPTH, WIDTH, padded_rows
from nvfp4kit.kernels.cpu.threads import Kernel, address, helper, release, scratch
from nvfp4kit.kernels.sizes import power_of_two

LEAST_JOBS = 8


@helper
def _through_softmax(weights: int, slopes: int, count: int, total: float, scale: float) -> None:
    """Turn a row's weights into P, and its dy v^T into dS."""
    mean = simd.vector(0.0)
    for at in range(0, count, LANES):
        p = simd.get(weights, at) * (1 / total)
        p = simd.where_less(p, 1e-16, 0.0, p)  # Subnormal products would be slow.
        simd.put(weights, at, p)
        mean = simd.fma(p, simd.get(slopes, at), mean)
    mean = simd.vector(simd.lane_sum(mean))
    for at in range(0, count, LANES):
        simd.put(slopes, at, (simd.get(slopes, at) - mean) * simd.get(weights, at) * scale)


@Kernel
def _backward(
    task: int, tasks: int, q: int, dy: int, k: int, v: int, dq: int, sums: int, heads: int,
    parts: int, group: int, length: int, depth: int, causal: int, scale: float,
) -> int:  # fmt: skip
    """q, dy and dq are [heads, length * group, depth], and k and v [heads, length, depth]. `sums`
    is [heads, parts, 2, padded depth, pitch], for dk^T and dv^T."""
    line, pitch, turned_pitch = depth * 4, pitch_for(length), pitch_for(BAND)
    own_pitch, height = pitch_for(depth), padded_rows(depth)
    floats = (BAND * (2 * pitch + 2 * own_pitch) + height * turned_pitch) // 4
    owner, weights = scratch(floats + DEPTH * WIDTH)
    owner[:] = 0
    slopes, copies, panel = weights + BAND * pitch, weights + 2 * BAND * pitch, weights + floats * 4
    found, turned = copies + BAND * own_pitch, copies + 2 * BAND * own_pitch
    for job in range(task, heads * parts, tasks):
        head, part = divmod(job, parts)
        keys, values = k + head * length * line, v + head * length * line
        for top in range(part * BAND, length * group, parts * BAND):
            rows, first = min(BAND, length * group - top), (head * length * group + top) * line
            count = (top + rows - 1) // group + 1 if causal else length
            for x, matrix, y in ((q + first, keys, weights), (dy + first, values, slopes)):
                for row in range(rows):
                    for at in range(0, depth, LANES):
                        value = simd.load(x + row * line, at, depth, FP32, 0.0)
                        simd.put(copies + row * own_pitch, at, value)
                clear(y, pitch, rows, count)
                right: tuple = matrix, np.int64(1), depth, np.int64(FP32)
                add_product(y, pitch, copies, own_pitch, rows, panel, right, count, depth)
            for row in range(rows):
                end, at = (top + row) // group + 1 if causal else length, row * pitch
                total = weigh(weights + at, count, 0, end, (0, 0), scale, 0.0, -np.inf)
                _through_softmax(weights + at, slopes + at, count, total, scale)
            clear(found, own_pitch, rows, depth)
            right = keys, depth, np.int64(1), np.int64(FP32)
            add_product(found, own_pitch, slopes, pitch, rows, panel, right, depth, count)
            for row in range(rows):
                for at in range(0, depth, LANES):
                    value = simd.get(found + row * own_pitch, at)
                    simd.store(dq + first + row * line, at, depth, FP32, value)
            for which, (x, matrix) in enumerate(((q + first, slopes), (dy + first, weights))):
                for row in range(0, rows, LANES):
                    target, taken = turned + row * 4, min(rows - row, LANES)
                    transpose_into(target, turned_pitch, x + row * line, line, taken, depth, FP32)
                y = sums + (2 * job + which) * height * pitch
                right = matrix, pitch // 4, np.int64(1), np.int64(FP32)
                add_product(y, pitch, turned, turned_pitch, depth, panel, right, count, rows)
    release(owner)
    return 1


def backward(
    dy: Tensor, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float
) -> list[Tensor]:
    """Of q, k and v. All four are [batch, their heads, length, depth]."""
    (batch, key_heads, length, depth), group = k.shape, q.shape[1] // k.shape[1]
    heads, dtype = batch * key_heads, q.dtype
    dy, q = (x.unflatten(1, (key_heads, group)).transpose(2, 3) for x in (dy, q))
    dy, q, k, v = (x.float().contiguous() for x in (dy, q, k, v))
    parts = min(power_of_two(-(-LEAST_JOBS // heads)), -(-length * group // BAND))
    dq = torch.empty_like(q, memory_format=torch.contiguous_format)
    sums = q.new_zeros(batch, key_heads, parts, 2, padded_rows(depth), pitch_for(length) // 4)
    _backward(
        q.numel() * length // 4, *map(address, (q, dy, k, v, dq, sums)), heads, parts, group,
        length, depth, +causal, scale,
    )  # fmt: skip
    found = dq.transpose(2, 3).flatten(1, 2), *sums[..., :depth, :length].sum(2).mT.unbind(2)
    return [x.to(dtype) for x in found]
