"""QK-norm, RoPE and the KV cache write, one head at a time."""

from itertools import chain

import numba
import numpy as np
from torch import Tensor

from nvfp4kit.kernels.cpu import simd
from nvfp4kit.kernels.cpu.kv_formats import store_head
from nvfp4kit.kernels.cpu.lanes import LANES
from nvfp4kit.kernels.cpu.norms import normalize_row, operand
from nvfp4kit.kernels.cpu.threads import (
    KINDS,
    Kernel,
    address,
    helper,
    itemsize,
    release,
    scratch,
    share,
)
from nvfp4kit.kernels.norms import Norm
from nvfp4kit.kernels.paged import KVCache

NO_NORM = -1.0  # in place of an eps


@helper
def _rotate(source: int, target: int, cos: int, sin: int, half: int, depth: int, kind: int) -> None:
    skip = half * itemsize(kind)
    for own, other, sign in ((0, skip, -1.0), (skip, 0, 1.0)):
        for at in range(0, half, LANES):
            along = simd.load(source + own, at, half, kind, 0.0)
            along *= simd.load(cos + own, at, half, kind, 0.0)
            turned = simd.load(source + other, at, half, kind, 0.0)
            turned *= simd.load(sin + own, at, half, kind, 0.0)
            value = simd.rounded_to(along, kind) + simd.rounded_to(turned, kind) * sign
            simd.store(target + own, at, half, kind, value)
    for at in range(2 * half, depth, LANES):
        simd.store(target, at, depth, kind, simd.load(source, at, depth, kind, 0.0))


@helper
def _heads(token: int, slot: int, page: int, job: tuple, angles: tuple, shared: tuple) -> None:
    """One token of q, k or v. A `page` of 1 with the token for its slot is a plain tensor."""
    x, token_stride, head_stride, heads, depth, y, pitch, weight, weight_kind, eps, offset = job
    cos, sin, half = angles
    kind, spare, bits, scale = shared
    for head in range(heads if slot >= 0 else 0):
        source = x + (token * token_stride + head * head_stride) * itemsize(kind)
        if eps != NO_NORM:
            normalize_row(source, spare, kind, depth, (weight, weight_kind, 0, 0, eps, offset, 0))
            source = spare
        row = y + ((slot // page * heads + head) * page + slot % page) * pitch
        target = row if bits == 16 else spare + depth * 4
        _rotate(source, target, cos, sin, half, depth, kind)
        if bits < 16:
            store_head(row, target, depth, kind, bits, scale)


@Kernel
def _tokens(
    task: int, tasks: int,
    q: int, q_token: int, q_head: int, q_heads: int, dq: int, y: int, q_pitch: int,
    q_weight: int, q_kind: int, q_eps: float, q_offset: float,
    k: int, k_token: int, k_head: int, k_heads: int, dk: int, keys: int, k_pitch: int,
    k_weight: int, k_kind: int, k_eps: float, k_offset: float,
    v: int, v_token: int, v_head: int, v_heads: int, dv: int, values: int, v_pitch: int,
    v_weight: int, v_kind: int, v_eps: float, v_offset: float,
    cos: int, sin: int, slots: int, slot_size: int, tokens: int, page: int, rotary: int, kind: int,
    bits: int, k_scale: float, v_scale: float,
) -> int:  # fmt: skip
    of_q = q, q_token, q_head, q_heads, dq, y, q_pitch, q_weight, q_kind, q_eps, q_offset
    of_k = k, k_token, k_head, k_heads, dk, keys, k_pitch, k_weight, k_kind, k_eps, k_offset
    of_v = v, v_token, v_head, v_heads, dv, values, v_pitch, v_weight, v_kind, v_eps, v_offset
    owner, spare = scratch(2 * max(dq, dk, dv))
    first, last = share(task, tasks, tokens)
    for token in range(first, last):
        # Of an int64 slot, the low half is enough.
        slot = np.int64(numba.carray(simd.as_pointer(slots + token * slot_size), 1, np.int32)[0])
        skip = token * rotary * itemsize(kind)
        angles = cos + skip, sin + skip, rotary // 2
        for job, at, size, turns, storage in (
            (of_q, token, 1, angles, (16, 1.0)),
            (of_k, slot, page, angles, (bits, k_scale)),
            (of_v, slot, page, (0, 0, 0), (bits, v_scale)),
        ):
            _heads(token, at, size, job, turns, (kind, spare, *storage))
    release(owner)
    return 1


def _job(x: Tensor | None, norm: Norm | None, target: Tensor | None) -> tuple[float, ...]:
    if x is None or target is None:
        return (0,) * 9 + (NO_NORM, 0.0)
    weight, eps, offset = norm or (None, NO_NORM, 0.0)
    source = x.data_ptr(), *x.stride()[:2], *x.shape[1:]
    pitch = target.shape[-1] * target.itemsize
    return *source, target.data_ptr(), pitch, *operand(weight), float(eps), float(offset)


def rope_and_cache(
    q: Tensor | None, k: Tensor, v: Tensor, cos: Tensor | None, sin: Tensor | None, cache: KVCache,
    slots: Tensor, by: tuple[Norm | None, ...],
) -> Tensor | None:  # fmt: skip
    y = None if q is None else q.new_empty(q.shape)
    inputs = [x if x is None or x.stride(2) == 1 else x.contiguous() for x in (q, k, v)]
    jobs = chain(*map(_job, inputs, by, (y, cache.keys, cache.values)))
    _tokens(
        8 * k.numel(), *jobs, *map(address, (cos, sin, slots)), slots.stride(0) * slots.itemsize,
        len(slots), cache.keys.shape[2], 0 if cos is None else cos.shape[1], KINDS[k.dtype],
        cache.bits, cache.key_scale, cache.value_scale,
    )  # fmt: skip
    return y
