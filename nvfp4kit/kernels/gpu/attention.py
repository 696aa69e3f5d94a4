"""FlashAttention-2 (Dao, 2023) whose bits depend on a query's own keys alone.

Keys are cut into blocks, and blocks into segments, at fixed distances from the sequence's first
token (`origin`), so padding and evicted keys move no boundary. Each segment gets its own online
softmax (Milakov and Gimelshein, 2018), and segments are merged in order. Prefill merges as it goes.
Decode is Flash-Decoding (Dao et al., 2023) with a fixed split size: a program for each segment, and
a second kernel to merge. A masked key adds an exact zero, so it does not matter how many of them a
tile visits. For GQA, the rows of a tile are the (query, head) pairs that share one KV head.
"""

from math import prod
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nvfp4kit.kernels.gpu import attention_hopper, attention_portable
from nvfp4kit.kernels.gpu.attention_portable import no_keys
from nvfp4kit.kernels.gpu.attention_steps import (
    FLOOR,
    LOG2E,
    MOST_SPLIT,
    PAGE,
    SEGMENT,
    constants,
    live_segments,
    merge,
    normalized,
    plain_column,
    row_bytes,
)
from nvfp4kit.kernels.gpu.hopper import describe
from nvfp4kit.kernels.gpu.kv_formats import load_heads
from nvfp4kit.kernels.gpu.launch import await_inputs, card, launch
from nvfp4kit.kernels.paged import KVCache, Sequences
from nvfp4kit.kernels.sizes import ceil_div, power_of_two

# Short sequences go in bands that fit L2. Long ones are limited by compute, and by an even load.
BAND_BYTES, BANDED_KEYS = 16 << 20, 1024
# Each tile of rows dequantizes a quantized cache again. From this many rows for each sequence it is
# quicker to make a 16-bit copy of their pages first, if that takes at most so many bytes.
WIDENED_ROWS, WIDENED_BYTES = 384, 512 << 20


class Route(NamedTuple):
    """`keys` shapes the sums, so it follows the head's width and the type alone."""

    kernel: Any
    operands: tuple[Any, ...]
    options: dict[str, int]
    rows: int
    keys: int
    width: int
    most_programs: int = 1 << 30
    slices: int = 1  # of a value, each `width` wide

    def grid(self, jobs: int) -> tuple[int, int]:
        return min(jobs, self.most_programs // self.slices), self.slices


@triton.jit(do_not_specialize=["segments", "count"])
def _merge_segments(
    Parts: tl.tensor, Out: tl.tensor, Starts: tl.tensor, Lengths: tl.tensor, segments: tl.tensor,
    count: tl.tensor, sinks: tl.tuple, HEADS: tl.constexpr, DV: tl.constexpr, WV: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:  # fmt: skip
    row, wv = tl.program_id(0).to(tl.int64) + tl.arange(0, 1), tl.arange(0, WV)[None, :]
    await_inputs(ARCH)
    written = segments
    if Lengths is not None:
        written = live_segments(Lengths, tl.arange(0, MOST_SPLIT), count, segments)
        written *= tl.program_id(0) // HEADS < tl.load(Starts + count)
    done, start, end = no_keys(1, WV), 0, 1
    # Eight at a time, so that their loads are in flight together, and with those of the lengths.
    while start < end:
        for step in tl.static_range(8):
            at, exists = Parts + (row * segments + start + step) * (WV + 4), start + step < segments
            top, total = tl.load(at + WV, exists), tl.load(at + WV + 1, exists)
            values, live = tl.load(at[:, None] + wv, exists), start + step < written
            run = (
                tl.where(live, top, FLOOR),
                tl.where(live, total, 0.0),
                tl.where(live, values, 0.0),
            )
            done = merge(done, run, plain_column)
        start, end = start + 8, written
    y = normalized(done, sinks, row // HEADS, row % HEADS, plain_column)
    tl.store(Out + row[:, None] * DV + wv, y, mask=wv < DV)


@triton.jit(do_not_specialize=["count", "group"])
def _list_tiles(
    Starts: tl.tensor, Lengths: tl.tensor, Tiles: tl.tensor, count: tl.tensor, group: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    """Write the number of tiles, and for each its (sequence, index, first token, tokens, keys).

    A program places one tile. Those that see the most pages come first, which balances the load.
    """
    slot, each = tl.program_id(0), tl.arange(0, BLOCK)
    await_inputs(ARCH)
    starts, lengths = (
        tl.load(Starts + each, each < count, 0),
        tl.load(Lengths + each, each < count, 0),
    )
    queries = tl.load(Starts + each + 1, each < count, 0) - starts
    tiles = tl.cdiv(queries * group, ROWS)
    earlier = tl.cumsum(tiles, 0) <= slot
    own, tile = tl.sum(earlier.to(tl.int32)), slot - tl.sum(tl.where(earlier, tiles, 0))
    # Counted in rows, tile j of a sequence reaches as far as cached + (j + 1) * ROWS.
    cached, page = (lengths - queries) * group, PAGE * group
    reach = tl.sum(tl.where(each == own, cached, 0)) + (tile + 1) * ROWS
    beyond = tl.where(each == own, reach, (tl.cdiv(reach, page) - (each < own)) * page)
    ahead = tl.sum(tiles - tl.minimum(tl.maximum(beyond - cached, 0) // ROWS, tiles))
    total = tl.sum(tiles)
    tl.store(Tiles, total, slot == 0)
    entry = Tiles + 1 + 5 * tl.where(slot < total, ahead, slot)
    tl.store(entry, tl.where(slot < total, own, 0))
    tl.store(entry + 1, tile)
    for field in tl.static_range(3):
        tl.store(
            entry + 2 + field, tl.sum(tl.where(each == own, (starts, queries, lengths)[field], 0))
        )


@triton.jit
def _widen_rows(
    cache: tl.tuple, source: tl.tensor, target: tl.tensor, DEPTH: tl.constexpr, BITS: tl.constexpr
) -> None:
    X, scale, Y = cache
    Rows = X + source[:, :, None] * row_bytes(DEPTH, BITS)
    inner = tl.arange(0, 2 * BITS)[None, None, :]
    for column in tl.static_range(0, DEPTH, 128):
        blocks = column // 16 + tl.arange(0, 8)[None, :, None]
        columns = column + tl.arange(0, 128)[None, :]
        y = load_heads(Rows, blocks, inner, True, scale, DEPTH, BITS, Y.dtype.element_ty)
        tl.store(Y + target * DEPTH + columns, y, columns < DEPTH)


@triton.jit(do_not_specialize=["width", "window"])
def _widen_pages(
    keys: tl.tuple, values: tl.tuple, paging: tl.tuple, Places: tl.tensor, width: tl.tensor,
    window: tl.tensor, DK: tl.constexpr, DV: tl.constexpr, BITS: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    """Dequantize 32 rows of a head, if some token attends to their page. The copy has a page for
    each place in the table, and `Places` becomes its table."""
    Starts, Lengths, Table, stride, pages = paging
    place, head, heads = tl.program_id(0), tl.program_id(2), tl.num_programs(2)
    sequence, start = place // width, place % width * PAGE
    rows = tl.program_id(1) * 32 + tl.arange(0, 32)[:, None]
    await_inputs(ARCH)
    tl.store(Places + place, place)
    length = tl.load(Lengths + sequence)
    queries = tl.load(Starts + sequence + 1) - tl.load(Starts + sequence)
    if start < length and start + PAGE > length - queries + 1 - window:
        page = tl.load(Table + sequence.to(tl.int64) * stride + place % width)
        source = (tl.minimum(tl.maximum(page, 0), pages - 1).to(tl.int64) * heads + head) * PAGE
        target = (place.to(tl.int64) * heads + head) * PAGE + rows
        _widen_rows(keys, source + rows, target, DK, BITS)
        _widen_rows(values, source + rows, target, DV, BITS)


def _widened(
    q: Tensor, cache: KVCache, sequences: Sequences, window: int
) -> tuple[KVCache, Sequences]:
    """A 16-bit copy of a quantized cache's pages where that pays, which it does for prompts."""
    (starts, lengths, table, _), (pages, key_heads, _, _) = sequences, cache.keys.shape
    shape, depths = (table.numel(), key_heads, PAGE.value), (q.shape[2], cache.value_depth)
    few_rows = q.shape[:2].numel() < WIDENED_ROWS * len(table) * key_heads
    if cache.bits == 16 or few_rows or prod(shape) * sum(depths) * q.itemsize > WIDENED_BYTES:
        return cache, sequences
    keys, values = (q.new_empty(*shape, depth) for depth in depths)
    places = table.new_empty(table.shape)
    launch(
        _widen_pages, (shape[0], PAGE.value // 32, key_heads), q.device,
        (cache.keys, cache.key_scale, keys), (cache.values, cache.value_scale, values),
        (starts, lengths, table, table.stride(0), pages), places, table.shape[1], window,
        DK=depths[0], DV=depths[1], BITS=cache.bits,
    )  # fmt: skip
    return KVCache(keys, values), sequences._replace(table=places)


def _rows_aligned(x: Tensor) -> Tensor:
    """`x` with each row in one piece and, if its length allows, on a 16-byte boundary."""
    *outer, last = x.stride()
    in_place = x.is_contiguous() or (last == 1 and all(s > 0 and s % 8 == 0 for s in outer))
    return (
        x if in_place and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)
    )


def _hopper_width(dv: int) -> int:
    return min(max(power_of_two(dv), 64), 256)


def uses_hopper_route(q: Tensor, dv: int) -> bool:
    dk = q.shape[-1]
    fits = q.itemsize == 2 and dk % 8 == dv % 8 == 0 and dk <= 2 * _hopper_width(dv)
    return fits and card(q.device).arch == 90


def _hopper_route(k: Tensor, v: Tensor, dk: int, dv: int, rows: int, sequences: int) -> Route:
    width, processors = _hopper_width(dv), card(k.device).processors
    keys, resident = 128 if width <= 128 else 64, 2 if max(dk, dv) <= 128 else 1
    kernel, slices = attention_hopper.kernel, ceil_div(dv, width)
    if k.itemsize == 1:
        return Route(kernel, (k, v), {}, 64, keys, width, resident * processors, slices)
    operands = describe(k, [1, 1, keys, width]), describe(v, [1, 1, keys, width])
    # Shared memory has no room for 128 queries that are wider than 256.
    if rows > 64 and dk <= 256 and sequences * ceil_div(rows, 64) > processors:
        return Route(kernel, operands, {"maxnreg": 168}, 128, keys, width, processors, slices)
    registers = {"maxnreg": 128 if resident == 2 else 168}
    return Route(kernel, operands, registers, 64, keys, width, resident * processors, slices)


def _route(q: Tensor, k: Tensor, v: Tensor, dv: int, rows: int, sequences: int) -> Route:
    dk = q.shape[-1]
    if uses_hopper_route(q, dv):
        return _hopper_route(k, v, dk, dv, rows, sequences)
    wk, wv = max(power_of_two(dk), 16), max(power_of_two(dv), 16)
    size = max(wk, wv) * q.itemsize
    if q.itemsize == 2 and size <= 256:
        rows, keys, warps, stages = 64, 64, 4, 2
    elif q.itemsize == 2 and size <= 512 and card(k.device).shared_bytes > 160_000:
        rows, keys, warps, stages = 64, 32, 4, 2
    else:  # FP32 takes three products for each, and spills from any larger tile.
        rows, keys, warps, stages = (16, 32, 2, 2) if size <= 512 else (16, 16, 4, 1)
    if k.itemsize == 1 and card(k.device).arch >= 100:
        stages = 1  # There Triton 3.6 fails to pipeline a loop that dequantizes.
    operands = k, v, k.stride()[:3], v.stride()[:3]
    options = {"WK": wk, "num_warps": warps, "num_stages": stages}
    return Route(attention_portable.kernel, operands, options, rows, keys, wv)


def _factors(scale: float, softcap: float, *cache_scales: float) -> tuple[float, ...]:
    """Scores stay in the units of the product, or of its tanh, until the exponential."""
    unit = softcap or scale
    return scale / unit, 1 / unit, unit * LOG2E.value, *cache_scales


def _parts_for(y: Tensor, segments: int, route: Route) -> Tensor:
    shape = y.shape[:-1].numel(), segments, route.slices * route.width + 4
    return y.new_empty(shape, dtype=torch.float32)


def _by_token(sinks: Tensor | None) -> tuple[Tensor | None, int]:
    return sinks, 0 if sinks is None or sinks.ndim == 1 else sinks.shape[-1]


def _merge(
    parts: Tensor, y: Tensor, sinks: Tensor | None, starts: Tensor | None, lengths: Tensor | None
) -> None:
    (rows, segments, width), count = parts.shape, 0 if lengths is None else len(lengths)
    launch(
        _merge_segments, (rows,), y.device, parts, y, starts, lengths, segments, count,
        _by_token(sinks), HEADS=y.shape[-2], DV=y.shape[-1], WV=width - 4, num_warps=1,
    )  # fmt: skip


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, spans: Tensor | None,
    origin: Tensor | None, causal: bool, window: int, scale: float, softcap: float,
    sinks: Tensor | None = None, chunked: bool = False,
) -> Tensor:  # fmt: skip
    q, k, v = map(_rows_aligned, (q, k, v))
    (batch, heads, q_length, dk), (_, key_heads, k_length, dv) = q.shape, v.shape
    rows, sequences = q_length * heads // key_heads, batch * key_heads
    route = _route(q, k, v, dv, rows, sequences)
    jobs = sequences * ceil_div(rows, route.rows)
    # Half the processors can keep memory busy, if no mask leaves some of them short of keys.
    streams = route.kernel is attention_hopper.kernel and spans is None and rows <= 64
    enough = card(q.device).processors * (0.45 if streams else 1)
    split = jobs < enough and rows <= 256 and k_length > SEGMENT.value
    segments = ceil_div(k_length, SEGMENT.value) + (origin is not None) if split else 1
    y = q.new_empty(batch, q_length, heads, dv)
    out = _parts_for(y, segments, route) if split else y
    single = split or (origin is None and k_length <= SEGMENT.value)
    shape = key_heads, heads // key_heads, causal, chunked, softcap > 0, split, single
    bands = ceil_div(k.nbytes + v.nbytes, BAND_BYTES) if k_length <= BANDED_KEYS else 1
    launch(
        route.kernel, route.grid(jobs * segments), q.device,
        *route.operands, q, mask, spans, origin, out, q.stride()[:3],
        (0, 0, 0) if mask is None else mask.stride()[:3], 0 if origin is None else origin.stride(0),
        q_length, k_length, window or k_length, sequences, segments, ceil_div(sequences, bands),
        (None,) * 4, 0, 0, _factors(scale, softcap, 1.0, 1.0), _by_token(None if split else sinks),
        C=constants(*shape, route.rows, route.keys, dk, dv, route.width, False, 16),
        **route.options,
    )  # fmt: skip
    if split:
        _merge(out, y, sinks, None, None)
    return y


def paged_attention(
    q: Tensor, cache: KVCache, sequences: Sequences, window: int, scale: float, softcap: float,
    sinks: Tensor | None = None, chunked: bool = False,
) -> Tensor:  # fmt: skip
    cache, sequences = _widened(q, cache, sequences, window)
    q, (starts, lengths, table, most_queries) = _rows_aligned(q), sequences
    (tokens, heads, dk), key_heads, dv = q.shape, cache.keys.shape[1], cache.value_depth
    count, most_keys, group = len(table), table.shape[1] * PAGE.value, heads // key_heads
    rows = most_queries * group
    route = _route(q, cache.keys, cache.values, dv, rows, count * key_heads)
    tiles, processors = count * ceil_div(rows, route.rows), card(q.device).processors
    long = most_keys > SEGMENT.value
    split = long and tiles * key_heads < processors and rows <= 256 and count <= MOST_SPLIT.value
    reach = min(most_keys, window + most_queries + SEGMENT.value - 2)
    segments, listed = ceil_div(reach, SEGMENT.value) if split else 1, None
    # A list costs a launch. It pays where jobs queue up, and differ in length or may be empty.
    if tiles * key_heads > 2 * processors and (long or rows > route.rows):
        tiles = min(tiles, count + tokens * group // route.rows)
        listed = starts.new_empty(1 + 5 * tiles)
        launch(
            _list_tiles, (tiles,), q.device, starts, lengths, listed, count, group,
            ROWS=route.rows, BLOCK=max(power_of_two(count), 512),
        )  # fmt: skip
    y = q.new_empty(tokens, heads, dv)
    out = _parts_for(y, segments, route) if split else y
    shape = key_heads, group, True, chunked, softcap > 0, split, split or not long
    launch(
        route.kernel, route.grid(tiles * key_heads * segments), q.device,
        *route.operands, q, None, None, None, out, (q.stride(0), q.stride(1), q.stride(0)),
        (0, 0, 0), 0, most_queries, most_keys, window, count * key_heads, segments, tiles,
        (starts, lengths, table, listed), table.stride(0), tokens,
        _factors(scale, softcap, cache.key_scale, cache.value_scale),
        _by_token(None if split else sinks),
        C=constants(*shape, route.rows, route.keys, dk, dv, route.width, True, cache.bits),
        **route.options,
    )  # fmt: skip
    if split:
        _merge(out, y, sinks, starts, lengths)
    return y
