"""SwiGLU, and RoPE with the KV cache write."""

import numba
import numpy as np
from torch import Tensor

from nvfp4kit.kernels.cpu import simd
from nvfp4kit.kernels.cpu.activations import sigmoid
from nvfp4kit.kernels.cpu.lanes import LANES
from nvfp4kit.kernels.cpu.threads import KINDS, Kernel, address, helper, itemsize, share


@Kernel
def _gated_silu(task: int, tasks: int, x: int, y: int, rows: int, width: int, kind: int) -> int:
    first, last = share(task, tasks, rows)
    size = width * itemsize(kind)
    for row in range(first, last):
        for at in range(0, width, LANES):
            gate = simd.load(x + 2 * row * size, at, width, kind, 0.0)
            up = simd.load(x + (2 * row + 1) * size, at, width, kind, 0.0)
            simd.store(
                y + row * size, at, width, kind, simd.rounded_to(gate * sigmoid(gate), kind) * up
            )
    return 1


def gated_silu(x: Tensor) -> Tensor:
    rows, width = x.shape[0], x.shape[1] // 2
    y = x.new_empty(rows, width)
    _gated_silu((rows - 1) * width * 2, x.data_ptr(), y.data_ptr(), rows, width, KINDS[x.dtype])
    return y


@helper
def _rotate(source: int, target: int, cos: int, sin: int, half: int, kind: int) -> None:
    skip = half * itemsize(kind)
    for own, other, sign in ((0, skip, -1.0), (skip, 0, 1.0)):
        for at in range(0, half, LANES):
            along = simd.load(source + own, at, half, kind, 0.0) * simd.load(
                cos + own, at, half, kind, 0.0
            )
            turned = simd.load(source + other, at, half, kind, 0.0) * simd.load(
                sin + own, at, half, kind, 0.0
            )
            value = simd.rounded_to(along, kind) + simd.rounded_to(turned, kind) * sign
            simd.store(target + own, at, half, kind, value)


@Kernel
def _rotate_and_store(
    task: int, tasks: int, q: int, k: int, v: int, angles: int, slots: int, cache: int, y: int,
    q_row: int, k_row: int, v_row: int, v_skip: int, count: int, tokens: int, capacity: int,
    heads: int, key_heads: int, depth: int, kind: int,
) -> int:  # fmt: skip
    size = itemsize(kind)
    line, places = depth * size, numba.carray(simd.as_pointer(slots), count, np.int64)
    first, last = share(task, tasks, count)
    for token in range(first, last):
        cos = angles + token * line
        sin = cos + count * line
        for head in range(heads):
            source = q + token * q_row * size + head * line
            _rotate(source, y + (token * heads + head) * line, cos, sin, depth // 2, kind)
        for head in range(key_heads):
            slot = cache + ((token // tokens * key_heads + head) * capacity + places[token]) * line
            _rotate(k + token * k_row * size + head * line, slot, cos, sin, depth // 2, kind)
            for at in range(0, depth, LANES):
                value = simd.load(v + token * v_row * size + head * line, at, depth, kind, 0.0)
                simd.store(slot + v_skip * size, at, depth, kind, value)
    return 1


def rotate_and_store(
    q: Tensor, k: Tensor, v: Tensor, angles: Tensor, slots: Tensor, cache: Tensor
) -> Tensor:
    (count, heads, depth), y = q.shape, q.new_empty(q.shape)
    _rotate_and_store(
        2 * q.numel(), *map(address, (q, k, v, angles, slots, cache, y)),
        q.stride(0), k.stride(0), v.stride(0), cache.stride(0), count, slots.shape[1],
        cache.shape[3], heads, k.shape[1], depth, KINDS[q.dtype],
    )  # fmt: skip
    return y
