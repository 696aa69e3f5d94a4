"""QK-norm, RoPE and the KV cache write, one head at a time."""

from itertools import chain

import numba
import numpy as np
from torch import Tensor

from nvfp4kit.kernels.cpu import simd
from nvfp4kit.kernels.cpu.kv_formats import store_head
from nvfp4kit.kernels.cpu.lanes import LANES, Builder, Value, shuffle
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


@simd.primitive()
def _neighbours(b: Builder, x: Value) -> Value:
    """-x[1], x[0], -x[3], x[2] and so on."""
    return shuffle(b, x, b.fneg(x), [i - 1 if i % 2 else LANES + i + 1 for i in range(LANES)])


@helper
def _rotate(source: int, target: int, angles: tuple, depth: int, kind: int) -> None:
    cos, sin, rotary, angle_kind, interleaved = angles
    run = rotary if interleaved else rotary // 2
    for start in range(0, rotary, max(run, 1)):
        end, apart = start + run, (-run if start else run) * itemsize(kind)
        for at in range(start, end, LANES):
            x = simd.load(source, at, end, kind, 0.0)
            if interleaved:
                partner = _neighbours(x)
            else:
                partner = simd.load(source + apart, at, end, kind, 0.0) * (1.0 if start else -1.0)
            along = simd.rounded_to(x * simd.load(cos, at, end, angle_kind, 0.0), angle_kind)
            turned = simd.rounded_to(partner * simd.load(sin, at, end, angle_kind, 0.0), angle_kind)
            simd.store(target, at, end, kind, along + turned)
    for at in range(rotary, depth, LANES):
        simd.store(target, at, depth, kind, simd.load(source, at, depth, kind, 0.0))


@helper
def _heads(token: int, slot: int, page: int, job: tuple, angles: tuple, shared: tuple) -> None:
    """One token of q, k or v. A `page` of 1 with the token for its slot is a plain tensor."""
    x, token_stride, head_stride, heads, depth, y, pitch, weight, weight_kind, eps, offset = job
    kind, spare, bits, scale = shared
    for head in range(heads if slot >= 0 else 0):
        source = x + (token * token_stride + head * head_stride) * itemsize(kind)
        if eps != NO_NORM:
            normalize_row(source, spare, kind, depth, (weight, weight_kind, 0, 0, eps, offset, 0))
            source = spare
        row = y + ((slot // page * heads + head) * page + slot % page) * pitch
        target = row if bits == 16 else spare + depth * 4
        _rotate(source, target, angles, depth, kind)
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
    angle_kind: int, interleaved: int, bits: int, k_scale: float, v_scale: float,
) -> int:  # fmt: skip
    of_q = q, q_token, q_head, q_heads, dq, y, q_pitch, q_weight, q_kind, q_eps, q_offset
    of_k = k, k_token, k_head, k_heads, dk, keys, k_pitch, k_weight, k_kind, k_eps, k_offset
    of_v = v, v_token, v_head, v_heads, dv, values, v_pitch, v_weight, v_kind, v_eps, v_offset
    owner, spare = scratch(2 * max(dq, dk, dv))
    first, last = share(task, tasks, tokens)
    for token in range(first, last):
        # Of an int64 slot, the low half is enough.
        slot = np.int64(numba.carray(simd.as_pointer(slots + token * slot_size), 1, np.int32)[0])
        skip = token * rotary * itemsize(angle_kind)
        angles = cos + skip, sin + skip, rotary, angle_kind, interleaved
        for job, at, size, turns, storage in (
            (of_q, token, 1, angles, (16, 1.0)),
            (of_k, slot, page, angles, (bits, k_scale)),
            (of_v, slot, page, (0, 0, 0, 0, 0), (bits, v_scale)),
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
    q: Tensor | None, k: Tensor | None, v: Tensor | None, cos: Tensor | None, sin: Tensor | None,
    cache: KVCache, slots: Tensor, by: tuple[Norm | None, ...], interleaved: bool = False,
) -> Tensor | None:  # fmt: skip
    y = None if q is None else q.new_empty(q.shape)
    inputs = [x if x is None or x.stride(2) == 1 else x.contiguous() for x in (q, k, v)]
    jobs = chain(*map(_job, inputs, by, (y, cache.keys, cache.values)))
    like = next(x for x in (k, q) if x is not None)
    _tokens(
        8 * like.numel(), *jobs, *map(address, (cos, sin, slots)), slots.stride(0) * slots.itemsize,
        len(slots), cache.keys.shape[2], 0 if cos is None else cos.shape[1], KINDS[like.dtype],
        operand(cos)[1], +interleaved, cache.bits, cache.key_scale, cache.value_scale,
    )  # fmt: skip
    return y
