"""Flash attention whose bits depend on a query's own keys alone.

Keys are cut into blocks, and blocks into segments, at fixed distances from the sequence's first
token (`origin`), so padding and dropped cache entries move no boundary. Each segment gets an
online softmax of its own, and segments are merged in order. Prefill merges as it goes; decode
gives each segment a program and merges in a second kernel. A masked key adds an exact zero, so
it does not matter how many of them a tile happens to visit. The rows of a tile are the
(query, head) pairs that share one key head.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from nvfp4kit.kernels.gpu.launch import Card, await_inputs, card, ceil_div, launch, power_of_two

SEGMENT = 512
LOG2E = 1.4426950408889634
# Stands in for the maximum of no scores. Unlike -inf it makes no NaN when subtracted from itself.
FLOOR = tl.constexpr(-1e38)


class _Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


def _tile(width: int, itemsize: int, card: Card) -> _Tile:
    """`keys` shapes the sums, so nothing here may depend on the batch or the lengths."""
    row_bytes = width * itemsize
    if row_bytes <= 256 and itemsize == 2:
        return _Tile(64, 64, 4, 2)
    keys = 32 if row_bytes <= 512 else 16
    return _Tile(64, keys, 4, 2) if card.shared_bytes > 200_000 else _Tile(16, keys, 1, 1)


@triton.jit
def merge(state: tl.tuple, part: tl.tuple) -> tuple:
    """Join two runs of keys, each given as (maximum score, sum of weights, weighted values)."""
    top = tl.maximum(state[0], part[0])
    old, new = tl.exp2(state[0] - top), tl.exp2(part[0] - top)
    total = tl.fma(state[1], old, part[1] * new)
    return top, total, tl.fma(state[2], old[:, None], part[2] * new[:, None])


@triton.jit
def no_keys(ROWS: tl.constexpr, DV: tl.constexpr) -> tuple:
    zeros = tl.zeros((ROWS,), tl.float32)
    return zeros + FLOOR, zeros, tl.zeros((ROWS, DV), tl.float32)


@triton.jit
def normalized(state: tl.tuple) -> tl.tensor:
    """A query that sees no key gets zeros."""
    return state[2] * tl.where(state[1] == 0.0, 0.0, tl.div_rn(1.0, state[1]))[:, None]


@triton.jit(do_not_specialize=["q_length", "k_length", "window", "origin_stride"])
def _kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Mask: tl.tensor, Spans: tl.tensor,
    Origin: tl.tensor, Out: tl.tensor, q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple,
    mask_strides: tl.tuple, origin_stride: tl.tensor, q_length: tl.tensor, k_length: tl.tensor, window: tl.tensor,
    cap_factor: tl.tensor, mask_factor: tl.tensor, factor: tl.tensor, KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, WK: tl.constexpr, WV: tl.constexpr,
    CAUSAL: tl.constexpr, CAPPED: tl.constexpr, SPLIT: tl.constexpr, SEGMENT: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    tiles = tl.cdiv(q_length * GROUP, ROWS)
    sequences = tl.num_programs(0) // tiles
    # Late queries see the most keys, so they start first.
    tile, sequence = tiles - 1 - tl.program_id(0) // sequences, tl.program_id(0) % sequences
    batch, key_head = (sequence // KEY_HEADS).to(tl.int64), (sequence % KEY_HEADS).to(tl.int64)
    rows = tile * ROWS + tl.arange(0, ROWS)
    live = rows < q_length * GROUP
    query, head = tl.minimum(rows // GROUP, q_length - 1), key_head * GROUP + rows % GROUP
    wk, wv, along = tl.arange(0, WK), tl.arange(0, WV), tl.arange(0, KEYS)
    await_inputs(ARCH)

    own = query + k_length - q_length
    first = tl.maximum(own + 1 - window, 0)
    end = own + 1 if CAUSAL else tl.zeros_like(own) + k_length
    gaps = False
    if Spans is not None:
        span = Spans + (batch * q_length + query) * 3
        first, end = tl.maximum(first, tl.load(span)), tl.minimum(end, tl.load(span + 1))
        gaps = tl.max(tl.load(span + 2), 0) != 0
    low = tl.min(tl.where(first < end, first, k_length), 0)
    high = tl.max(tl.where(first < end, end, 0), 0)
    shared_low, shared_high = tl.max(first, 0), tl.min(end, 0)
    base = 0 if Origin is None else -(-tl.load(Origin + batch * origin_stride) & (SEGMENT - 1))
    if SPLIT:
        low = tl.maximum(low, base + tl.program_id(1) * SEGMENT)
        high = tl.minimum(high, base + (tl.program_id(1) + 1) * SEGMENT)

    Q += batch * q_strides[0] + head * q_strides[1] + query.to(tl.int64) * q_strides[2]
    q = tl.load(Q[:, None] + wk[None, :], mask=wk[None, :] < DK, other=0.0)
    K += batch * k_strides[0] + key_head * k_strides[1]
    V += batch * v_strides[0] + key_head * v_strides[1]
    k_at = along[:, None] * k_strides[2] + wk[None, :]
    v_at = along[:, None] * v_strides[2] + wv[None, :]
    if Mask is not None:
        Mask += batch * mask_strides[0] + head * mask_strides[1]
        Mask += query.to(tl.int64) * mask_strides[2]

    state = no_keys(ROWS, WV)
    top, total, values = no_keys(ROWS, WV)
    for start in range(low - ((low - base) & (KEYS - 1)), high, KEYS):
        keys = start + along
        present = ((keys >= low) & (keys < high))[:, None]
        k = tl.load(K + start.to(tl.int64) * k_strides[2] + k_at, present & (wk < DK)[None, :], 0.0)
        v = tl.load(V + start.to(tl.int64) * v_strides[2] + v_at, present & (wv < DV)[None, :], 0.0)
        scores = tl.dot(q, k.T, input_precision="tf32x3")
        if CAPPED:
            scores = libdevice.tanh(scores * cap_factor)
        if gaps | (start < shared_low) | (start + KEYS > shared_high):
            seen = (keys[None, :] >= first[:, None]) & (keys[None, :] < end[:, None])
            if Mask is not None:
                given = Mask[:, None] + keys.to(tl.int64)[None, :] * mask_strides[3]
                if Mask.dtype.element_ty.is_floating():
                    added = tl.load(given, mask=seen & gaps, other=0.0).to(tl.float32)
                    scores = tl.fma(added, mask_factor, scores)
                else:
                    seen &= tl.load(given, mask=seen & gaps, other=1) != 0
            scores = tl.where(seen, scores, float("-inf"))
        raised = tl.maximum(top, tl.max(scores, 1) * factor)
        weights = tl.exp2(tl.fma(scores, factor, -raised[:, None]))
        shrink = tl.exp2(top - raised)
        top, total = raised, tl.fma(total, shrink, tl.sum(weights, 1))
        values = tl.dot(weights.to(v.dtype), v, values * shrink[:, None], input_precision="tf32x3")
        if not SPLIT:
            if (start + KEYS - base) & (SEGMENT - 1) == 0:
                state = merge(state, (top, total, values))
                top, total, values = no_keys(ROWS, WV)

    at = (batch * q_length + query) * KEY_HEADS * GROUP + head
    if SPLIT:
        at = Out + (at * tl.num_programs(1) + tl.program_id(1)) * (WV + 4)
        tl.store(at[:, None] + wv[None, :], values, mask=live[:, None])
        tl.store(at + WV, top, mask=live)
        tl.store(at + WV + 1, total, mask=live)
    else:
        y = normalized(merge(state, (top, total, values)))
        tl.store(Out + at[:, None] * DV + wv[None, :], y, mask=live[:, None] & (wv < DV)[None, :])


@triton.jit(do_not_specialize=["segments"])
def _merge_segments(
    Parts: tl.tensor, Out: tl.tensor, segments: tl.tensor, DV: tl.constexpr, WV: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:  # fmt: skip
    row, wv = tl.program_id(0).to(tl.int64) + tl.arange(0, 1), tl.arange(0, WV)[None, :]
    await_inputs(ARCH)
    state = no_keys(1, WV)
    # Eight at a time, so that their loads are in flight together.
    for start in range(0, segments, 8):
        for step in tl.static_range(8):
            at, live = Parts + (row * segments + start + step) * (WV + 4), start + step < segments
            top, total = tl.load(at + WV, live, FLOOR), tl.load(at + WV + 1, live, 0.0)
            state = merge(state, (top, total, tl.load(at[:, None] + wv, live, 0.0)))
    tl.store(Out + row[:, None] * DV + wv, normalized(state), mask=wv < DV)


def _rows_aligned(x: Tensor) -> Tensor:
    """`x` with rows that start on 16-byte boundaries, and that 32-bit offsets reach in a block."""
    *outer, last = x.stride()
    fits = last == 1 and x.data_ptr() % 16 == 0 and outer[2] < 1 << 24
    if fits and (x.is_contiguous() or not any(stride % 16 for stride in outer)):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, spans: Tensor | None,
    origin: Tensor | None, causal: bool, window: int, scale: float, softcap: float,
) -> Tensor:  # fmt: skip
    q, k, v = map(_rows_aligned, (q, k, v))
    (batch, heads, q_length, dk), (_, key_heads, k_length, dv) = q.shape, v.shape
    wk, wv, group = max(power_of_two(dk), 16), max(power_of_two(dv), 16), heads // key_heads
    tile = _tile(max(wk, wv), q.itemsize, card(q.device))
    programs = batch * key_heads * ceil_div(q_length * group, tile.rows)
    segments = ceil_div(k_length, SEGMENT) + (origin is not None)
    few = programs < 2 * card(q.device).processors and q_length * group <= 4 * tile.rows
    split = few and k_length > SEGMENT and segments < 1 << 16
    y = q.new_empty(batch, q_length, heads, dv)
    out = q.new_empty((batch * q_length * heads, segments, wv + 4), dtype=torch.float32) if split else y
    # Scores stay in the units of the product, or of its tanh, until the exponential.
    unit = softcap or scale
    launch(
        _kernel, (programs, segments if split else 1), q.device,
        q, k, v, mask, spans, origin, out, q.stride()[:3], k.stride()[:3], v.stride()[:3],
        (0,) * 4 if mask is None else mask.stride(), 0 if origin is None else origin.stride(0),
        q_length, k_length, window or k_length,
        scale / unit, 1 / unit, unit * LOG2E,
        KEY_HEADS=key_heads, GROUP=group, DK=dk, DV=dv, WK=wk, WV=wv, CAUSAL=causal,
        CAPPED=softcap > 0, SPLIT=split, SEGMENT=SEGMENT, ROWS=tile.rows, KEYS=tile.keys,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if split:
        launch(_merge_segments, (len(out),), q.device, out, y, segments, DV=dv, WV=wv, num_warps=1)
    return y
