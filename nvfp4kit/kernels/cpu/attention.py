"""Attention as two panel products around a two-pass softmax.

A query's maximum is taken over all its keys before any exponential, values are added key by
key, and the sum of weights is folded in a way that rotation cannot change. A masked key adds an
exact zero to each, so padding, chunking and neighbours change no bit. For GQA, the rows of a job
are the (query, head) pairs that share one KV head.
"""

import math

import numba
import numpy as np
import torch
from torch import Tensor

from nvfp4kit.kernels.cpu import simd
from nvfp4kit.kernels.cpu.kv_formats import load_head
from nvfp4kit.kernels.cpu.lanes import FP32, LANES
from nvfp4kit.kernels.cpu.panels import DEPTH, WIDTH, fill_panel, multiply_panel, padded_rows
from nvfp4kit.kernels.cpu.threads import KINDS, Kernel, address, helper, itemsize, release, scratch
from nvfp4kit.kernels.paged import PAGE, KVCache, Sequences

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
def weigh(
    line: int, count: int, first: int, end: int, mask: tuple, scale: float, cap: float, sink: float
) -> float:
    """Turn `count` products into weights, zero outside `first` to `end`, and return their sum with
    the sink's."""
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
    return simd.lane_sum(totals) + math.exp(np.float64(sink) - top)


@helper
def pitch_for(floats: int) -> int:
    """Bytes for whole panels, in an odd number of cache lines so that rows share no cache set."""
    return -(-floats // 64) * 256 + 64


@helper
def clear(c: int, pitch: int, rows: int, n: int) -> None:
    for row in range(padded_rows(rows)):
        for at in range(0, -(-n // WIDTH) * WIDTH, LANES):
            simd.put(c + row * pitch, at, 0.0)


@helper
def add_product(
    c: int, c_pitch: int, a: int, a_pitch: int, rows: int, panel: int, matrix: tuple, n: int, k: int
) -> None:
    source, k_stride, n_stride, kind = matrix
    for at in range(0, k, DEPTH):
        for left in range(0, n, WIDTH):
            corner = source + (at * k_stride + left * n_stride) * itemsize(kind)
            depth = min(DEPTH, k - at)
            fill_panel(panel, corner, depth, n - left, k_stride, n_stride, kind)
            multiply_panel(c + left * 4, c_pitch, a + at * 4, a_pitch, rows, panel, depth, True)


@helper
def _run_of_heads(
    cache: tuple, place: tuple, count: int, kind: int, bits: int, spare: int
) -> tuple:
    """The address, row stride and kind of `count` keys or values, dequantized if need be."""
    x, page_stride, head_stride, row_stride, depth, scale = cache
    at = place[0] * page_stride + place[1] * head_stride + place[2] * row_stride
    if bits == 16:
        return x + at * itemsize(kind), row_stride, kind
    for row in range(count):
        load_head(spare + row * depth * 4, x + at + row * row_stride, depth, kind, bits, scale)
    return spare, depth, FP32


@helper
def _int32(address: int, index: int) -> int:
    return numba.int64(numba.carray(simd.as_pointer(address), index + 1, np.int32)[index])


@Kernel
def _attend(
    task: int, tasks: int, q: int, k: int, v: int, y: int, batch: int, key_heads: int, group: int,
    q_length: int, k_length: int, dk: int, dv: int, q_batch: int, q_head: int, q_row: int,
    k_batch: int, k_head: int, k_row: int, v_batch: int, v_head: int, v_row: int, kind: int,
    causal: int, window: int, scale: float, cap: float, chunked: int,
    sinks: int, sink_count: int, sink_kind: int,
    mask: int, spans: int, m_batch: int, m_head: int, m_row: int, mask_kind: int,
    starts: int, lengths: int, table: int, table_stride: int, bits: int, k_scale: float,
    v_scale: float,
) -> int:  # fmt: skip
    """With a page `table`, q is one row of `q_length` tokens. Without, a sequence is one page."""
    size, page, line_bytes = itemsize(kind), k_length, key_heads * group * dv * itemsize(kind)
    band = padded_rows(min(BAND, q_length * group))
    if table:
        page, k_length = PAGE, numba.carray(simd.as_pointer(lengths), batch, np.int32).max()
        if task == 0:
            whole = numba.carray(simd.as_pointer(y), q_length * line_bytes, np.uint8)
            whole[_int32(starts, batch) * line_bytes :] = 0
    q_pitch, s_pitch, o_pitch = pitch_for(dk), pitch_for(k_length), pitch_for(dv)
    floats = DEPTH * WIDTH + (PAGE * max(dk, dv) if bits < 16 else 0)
    owner, queries = scratch(band * (q_pitch + s_pitch + o_pitch) // 4 + floats)
    scores, outputs = queries + band * q_pitch, queries + band * (q_pitch + s_pitch)
    panel, bounds, totals = outputs + band * o_pitch, np.empty((band, 3), np.int64), np.empty(band)
    spare = panel + DEPTH * WIDTH * 4
    given = numba.carray(simd.as_pointer(spans), (batch, q_length, 3), np.int32)
    keys, values = (
        (k, k_batch, k_head, k_row, dk, k_scale),
        (v, v_batch, v_head, v_row, dv, v_scale),
    )
    earlier = 0
    for item in range(batch):
        token, own_q = item * q_length, q + item * q_batch * size
        if table:
            token, k_length = _int32(starts, item), _int32(lengths, item)
            q_length, own_q = _int32(starts, item + 1) - token, q + token * q_row * size
        bands, pages = -(-q_length * group // BAND), table + item * table_stride * 4
        # Tasks take jobs in turn, because under a causal mask late jobs are the long ones.
        for job in range((task - earlier) % tasks, key_heads * bands, tasks):
            key_head = job // bands
            top = (job + key_head) % bands * BAND
            rows, low, high = min(BAND, q_length * group - top), k_length, 0
            for row in range(padded_rows(rows)):
                query, member = divmod(top + min(row, rows - 1), group)
                own = query + k_length - q_length
                first, end, gaps = max(own + 1 - window, 0), own + 1 if causal else k_length, 0
                if chunked:
                    first = max(own - own % window, 0)
                if spans:
                    first, end = max(first, given[item, query, 0]), min(end, given[item, query, 1])
                    gaps = given[item, query, 2]
                if first < end:
                    low, high = min(low, first), max(high, end)
                bounds[row, 0], bounds[row, 1], bounds[row, 2] = first, end, gaps
                source = own_q + ((key_head * group + member) * q_head + query * q_row) * size
                for at in range(0, dk, LANES):
                    simd.put(queries + row * q_pitch, at, simd.load(source, at, dk, kind, 0.0))
            if table:  # Then no panel of keys lies across two pages.
                low -= low % WIDTH
            count = max(high - low, 0)
            clear(scores, s_pitch, rows, count)
            for index in range(low // page, -(-high // page)):
                first, end = max(low, index * page), min(high, (index + 1) * page)
                place = _int32(pages, index) if table else item, key_head, first % page
                x, stride, stored = _run_of_heads(keys, place, end - first, kind, bits, spare)
                part, matrix = scores + (first - low) * 4, (x, 1, stride, stored)
                add_product(part, s_pitch, queries, q_pitch, rows, panel, matrix, end - first, dk)
            for row in range(rows):
                query, member = divmod(top + row, group)
                at = item * m_batch + (key_head * group + member) * m_head + query * m_row + low
                line = mask + at * (1 if mask_kind == BOOLEAN else itemsize(mask_kind))
                first, end = bounds[row, 0] - low, bounds[row, 1] - low
                first, end = (first, end) if first < end else (0, 0)
                masked = (line if bounds[row, 2] else 0, mask_kind)
                at = ((token + query) * key_heads + key_head) * group + member
                sink = simd.element(sinks, at % sink_count, sink_kind) if sinks else -np.inf
                line = scores + row * s_pitch
                totals[row] = weigh(line, count, first, end, masked, scale, cap, sink)
            clear(outputs, o_pitch, rows, dv)
            for index in range(low // page, -(-high // page)):
                first, end = max(low, index * page), min(high, (index + 1) * page)
                place = _int32(pages, index) if table else item, key_head, first % page
                x, stride, stored = _run_of_heads(values, place, end - first, kind, bits, spare)
                part, matrix = scores + (first - low) * 4, (x, stride, 1, stored)
                add_product(outputs, o_pitch, part, s_pitch, rows, panel, matrix, dv, end - first)
            for row in range(rows):
                query, member = divmod(top + row, group)
                target = y + (token + query) * line_bytes + (key_head * group + member) * dv * size
                factor = 0.0 if totals[row] == 0 else 1 / totals[row]
                for at in range(0, dv, LANES):
                    simd.store(target, at, dv, kind, simd.get(outputs + row * o_pitch, at) * factor)
        earlier += key_heads * bands
    release(owner)
    return 1


def _sinks(sinks: Tensor | None) -> tuple[int, int, int]:
    return (0, 1, FP32) if sinks is None else (address(sinks), sinks.numel(), KINDS[sinks.dtype])


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, spans: Tensor | None,
    origin: Tensor | None, causal: bool, window: int, scale: float, softcap: float,
    sinks: Tensor | None = None, chunked: bool = False,
) -> Tensor:  # fmt: skip
    """`origin` is not needed here: no sum has a boundary for it to place."""
    q, k, v = (
        x if x.stride(3) == 1 else x.clone(memory_format=torch.contiguous_format) for x in (q, k, v)
    )
    (batch, heads, q_length, dk), (_, key_heads, k_length, dv) = q.shape, v.shape
    y = q.new_empty(batch, q_length, heads, dv)
    _attend(
        batch * (heads * q_length + 4 * key_heads) * k_length * (dk + dv) // 16,
        *map(address, (q, k, v, y)), batch, key_heads, heads // key_heads, q_length, k_length, dk,
        dv, *q.stride()[:3], *k.stride()[:3], *v.stride()[:3], KINDS[q.dtype],
        +causal, window or k_length, scale, softcap, +chunked, *_sinks(sinks),
        address(mask), address(spans), *((0,) * 3 if mask is None else mask.stride()[:3]),
        BOOLEAN if mask is None else KINDS.get(mask.dtype, BOOLEAN), 0, 0, 0, 0, 16, 1.0, 1.0,
    )  # fmt: skip
    return y


def paged_attention(
    q: Tensor, cache: KVCache, sequences: Sequences, window: int, scale: float, softcap: float,
    sinks: Tensor | None = None, chunked: bool = False,
) -> Tensor:  # fmt: skip
    q = q if q.stride(2) == 1 else q.contiguous()
    (tokens, heads, dk), (k, v, *storage), dv = q.shape, cache, cache.value_depth
    starts, lengths, table, _ = sequences
    y, key_heads = q.new_empty(tokens, heads, dv), k.shape[1]
    _attend(
        (heads * tokens + 4 * key_heads * len(table)) * window * (dk + dv) // 16,
        *map(address, (q, k, v, y)), len(table), key_heads, heads // key_heads, tokens, 0, dk, dv,
        0, q.stride(1), q.stride(0), *k.stride()[:3], *v.stride()[:3], KINDS[q.dtype],
        1, window, scale, softcap, +chunked, *_sinks(sinks), 0, 0, 0, 0, 0, BOOLEAN,
        *map(address, (starts, lengths, table)), table.stride(0), *storage,
    )  # fmt: skip
    return y
