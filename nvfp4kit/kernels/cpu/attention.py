"""Attention as two panel products around a two-pass softmax.

A query's maximum is taken over all its keys before any exponential, values are added key by
key, and the sum of weights is folded in a way that rotation cannot change. A masked key adds an
exact zero to each, so padding, chunking and neighbours change no bit. For GQA, the rows of a job
are the (query, head) pairs that share one KV head.
"""

import numba
import numpy as np
import torch
from torch import Tensor

from nvfp4kit.kernels.cpu import simd
from nvfp4kit.kernels.cpu.lanes import LANES
from nvfp4kit.kernels.cpu.panels import DEPTH, WIDTH, fill_panel, multiply_panel, padded_rows
from nvfp4kit.kernels.cpu.threads import KINDS, Kernel, address, helper, itemsize, release, scratch

BAND, BOOLEAN = 96, -1


@helper
def _tanh(x: simd.Vector) -> simd.Vector:
    """By the exponential, or by the series near 0, where that would cancel."""
    small, square = simd.exp(simd.absolute(x) * -2.0), x * x
    far = (1.0 - small) / (1.0 + small)
    series = simd.fma(simd.fma(square, 62 / 2835, -17 / 315), square, 2 / 15)
    near = simd.fma(simd.fma(series, square, -1 / 3) * square, x, x)
    return simd.where_less(square, 0.0625, near, simd.where_less(x, 0.0, 0.0 - far, far))


@helper
def _weigh(
    line: int, count: int, first: int, end: int, mask: tuple, scale: float, cap: float
) -> float:
    """Turn `count` products into weights, zero outside `first` to `end`, and return their sum."""
    given, kind = mask
    scores = numba.carray(simd.as_pointer(line), count + LANES, np.float32)
    for at in range(0, count, LANES):
        score = simd.get(line, at) * scale
        simd.put(line, at, _tanh(score * (1 / cap)) * cap if cap else score)
    if given and kind == BOOLEAN:
        allowed = numba.carray(simd.as_pointer(given), end, np.uint8)
        for key in range(first, end):
            scores[key] = scores[key] if allowed[key] else -np.inf
    elif given:
        for key in range(first, end):
            scores[key] += simd.element(given, key, kind)
    scores[:first] = -np.inf
    scores[end:] = -np.inf
    # Finite, so that a query with no keys gets weights of zero and not NaN.
    tops, totals = simd.vector(-1e38), simd.vector(0.0)
    for at in range(0, count, LANES):
        tops = simd.maximum(tops, simd.get(line, at))
    top = simd.lane_max(tops)
    for at in range(0, count, LANES):
        weight = simd.exp(simd.get(line, at) - top)
        simd.put(line, at, weight)
        totals += weight
    return simd.lane_sum(totals)


@helper
def _pitch(floats: int) -> int:
    """Bytes for whole panels, in an odd number of cache lines so that rows share no cache set."""
    return -(-floats // 64) * 256 + 64


@helper
def _multiply(
    c: int, c_pitch: int, a: int, a_pitch: int, rows: int, panel: int, matrix: tuple, n: int, k: int
) -> None:
    source, k_stride, n_stride, kind = matrix
    for row in range(padded_rows(rows)):
        for at in range(0, -(-n // WIDTH) * WIDTH, LANES):
            simd.put(c + row * c_pitch, at, 0.0)
    for at in range(0, k, DEPTH):
        for left in range(0, n, WIDTH):
            corner, depth = (
                source + (at * k_stride + left * n_stride) * itemsize(kind),
                min(DEPTH, k - at),
            )
            fill_panel(panel, corner, depth, n - left, k_stride, n_stride, kind)
            multiply_panel(c + left * 4, c_pitch, a + at * 4, a_pitch, rows, panel, depth, True)


@Kernel
def _attend(
    task: int, tasks: int, q: int, k: int, v: int, mask: int, spans: int, y: int, batch: int,
    key_heads: int, group: int, q_length: int, k_length: int, dk: int, dv: int,
    q_batch: int, q_head: int, q_row: int, k_batch: int, k_head: int, k_row: int,
    v_batch: int, v_head: int, v_row: int, m_batch: int, m_head: int, m_row: int,
    kind: int, mask_kind: int, causal: int, window: int, scale: float, cap: float,
) -> int:  # fmt: skip
    size, bands = itemsize(kind), -(-q_length * group // BAND)
    band = padded_rows(min(BAND, q_length * group))
    q_pitch, s_pitch, o_pitch = _pitch(dk), _pitch(k_length), _pitch(dv)
    owner, queries = scratch(band * (q_pitch + s_pitch + o_pitch) // 4 + DEPTH * WIDTH)
    scores, outputs = queries + band * q_pitch, queries + band * (q_pitch + s_pitch)
    panel, bounds, totals = outputs + band * o_pitch, np.empty((band, 3), np.int64), np.empty(band)
    given = numba.carray(simd.as_pointer(spans), (batch, q_length, 3), np.int32)
    # Tasks take jobs in turn, because under a causal mask late jobs are the long ones.
    for job in range(task, batch * key_heads * bands, tasks):
        item, key_head = divmod(job // bands, key_heads)
        top = (job + job // bands) % bands * BAND
        rows, low, high = min(BAND, q_length * group - top), k_length, 0
        for row in range(padded_rows(rows)):
            query, member = divmod(top + min(row, rows - 1), group)
            own = query + k_length - q_length
            first, end, gaps = max(own + 1 - window, 0), own + 1 if causal else k_length, 0
            if spans:
                first, end = max(first, given[item, query, 0]), min(end, given[item, query, 1])
                gaps = given[item, query, 2]
            if first < end:
                low, high = min(low, first), max(high, end)
            bounds[row, 0], bounds[row, 1], bounds[row, 2] = first, end, gaps
            source = (
                q + (item * q_batch + (key_head * group + member) * q_head + query * q_row) * size
            )
            for at in range(0, dk, LANES):
                simd.put(queries + row * q_pitch, at, simd.load(source, at, dk, kind, 0.0))
        count = max(high - low, 0)
        keys = (k + (item * k_batch + key_head * k_head + low * k_row) * size, 1, k_row, kind)
        _multiply(scores, s_pitch, queries, q_pitch, rows, panel, keys, count, dk)
        for row in range(rows):
            query, member = divmod(top + row, group)
            at = item * m_batch + (key_head * group + member) * m_head + query * m_row + low
            line = mask + at * (1 if mask_kind == BOOLEAN else itemsize(mask_kind))
            first, end = bounds[row, 0] - low, bounds[row, 1] - low
            first, end = (first, end) if first < end else (0, 0)
            row_mask = (line if bounds[row, 2] else 0, mask_kind)
            totals[row] = _weigh(scores + row * s_pitch, count, first, end, row_mask, scale, cap)
        values = (v + (item * v_batch + key_head * v_head + low * v_row) * size, v_row, 1, kind)
        _multiply(outputs, o_pitch, scores, s_pitch, rows, panel, values, dv, count)
        for row in range(rows):
            query, member = divmod(top + row, group)
            target = (
                y
                + (((item * q_length + query) * key_heads + key_head) * group + member) * dv * size
            )
            factor = 0.0 if totals[row] == 0 else 1 / totals[row]
            for at in range(0, dv, LANES):
                simd.store(target, at, dv, kind, simd.get(outputs + row * o_pitch, at) * factor)
    release(owner)
    return 1


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, spans: Tensor | None,
    origin: Tensor | None, causal: bool, window: int, scale: float, softcap: float,
) -> Tensor:  # fmt: skip
    """`origin` is not needed here: no sum has a boundary for it to place."""
    q, k, v = (
        x if x.stride(3) == 1 else x.clone(memory_format=torch.contiguous_format) for x in (q, k, v)
    )
    (batch, heads, q_length, dk), (_, key_heads, k_length, dv) = q.shape, v.shape
    y = q.new_empty(batch, q_length, heads, dv)
    _attend(
        batch * (heads * q_length + 4 * key_heads) * k_length * (dk + dv) // 16,
        *map(address, (q, k, v, mask, spans, y)), batch, key_heads, heads // key_heads,
        q_length, k_length, dk, dv, *q.stride()[:3], *k.stride()[:3], *v.stride()[:3],
        *((0,) * 3 if mask is None else mask.stride()[:3]), KINDS[q.dtype],
        BOOLEAN if mask is None else KINDS.get(mask.dtype, BOOLEAN),
        +causal, window or k_length, scale, softcap,
    )  # fmt: skip
    return y
