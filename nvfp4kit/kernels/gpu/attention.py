"""FlashAttention-2 (Dao, 2023) whose bits depend on a query's own keys alone.

Keys are cut into blocks, and blocks into segments, at fixed distances from the sequence's first
token (`origin`), so padding and evicted keys move no boundary. Each segment gets its own online
softmax (Milakov and Gimelshein, 2018), and segments are merged in order. Prefill merges as it goes.
Decode is Flash-Decoding (Dao et al., 2023) with a fixed split size: a program for each segment, and
a second kernel to merge. A masked key adds an exact zero, so it does not matter how many of them a
tile visits. For GQA, the rows of a tile are the (query, head) pairs that share one KV head.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nvfp4kit.kernels.gpu import attention_hopper, attention_portable
from nvfp4kit.kernels.gpu.attention_portable import no_keys
from nvfp4kit.kernels.gpu.attention_steps import (
    FLOOR,
    SEGMENT,
    constants,
    merge,
    normalized,
    plain_column,
)
from nvfp4kit.kernels.gpu.hopper import describe
from nvfp4kit.kernels.gpu.launch import await_inputs, card, ceil_div, launch, power_of_two

LOG2E = 1.4426950408889634
# Short sequences go in bands that fit L2. Long ones are limited by compute, and by an even load.
BAND_BYTES, BANDED_KEYS = 16 << 20, 1024


class Route(NamedTuple):
    """`keys` shapes the sums, so it follows the head's width and the type alone."""

    kernel: Any
    operands: tuple[Any, ...]
    options: dict[str, int]
    rows: int
    keys: int
    width: int
    most_programs: int = 1 << 30


@triton.jit(do_not_specialize=["segments"])
def _merge_segments(
    Parts: tl.tensor, Out: tl.tensor, segments: tl.tensor, DV: tl.constexpr, WV: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:  # fmt: skip
    row, wv = tl.program_id(0).to(tl.int64) + tl.arange(0, 1), tl.arange(0, WV)[None, :]
    await_inputs(ARCH)
    done = no_keys(1, WV)
    # Eight at a time, so that their loads are in flight together.
    for start in range(0, segments, 8):
        for step in tl.static_range(8):
            at, live = Parts + (row * segments + start + step) * (WV + 4), start + step < segments
            top, total = tl.load(at + WV, live, FLOOR), tl.load(at + WV + 1, live, 0.0)
            done = merge(done, (top, total, tl.load(at[:, None] + wv, live, 0.0)), plain_column)
    tl.store(Out + row[:, None] * DV + wv, normalized(done, plain_column), mask=wv < DV)


def _rows_aligned(x: Tensor) -> Tensor:
    """`x` with each row in one piece and, if its length allows, on a 16-byte boundary."""
    *outer, last = x.stride()
    in_place = x.is_contiguous() or (last == 1 and all(s > 0 and s % 8 == 0 for s in outer))
    return (
        x if in_place and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)
    )


def uses_hopper_route(k: Tensor, v: Tensor) -> bool:
    depth = k.shape[3]
    fits = k.itemsize == 2 and depth == v.shape[3] and depth % 8 == 0 and depth <= 256
    return fits and card(k.device).arch == 90


def _hopper_route(k: Tensor, v: Tensor, rows: int, sequences: int) -> Route:
    width, processors = max(power_of_two(k.shape[3]), 64), card(k.device).processors
    keys = 128 if width <= 128 else 64
    operands = describe(k, [1, 1, keys, width]), describe(v, [1, 1, keys, width])
    if rows > 64 and sequences * ceil_div(rows, 64) > processors:
        return Route(
            attention_hopper.kernel, operands, {"maxnreg": 168}, 128, keys, width, processors
        )
    resident = 2 if width <= 128 else 1
    registers = {"maxnreg": 128 if resident == 2 else 168}
    return Route(
        attention_hopper.kernel, operands, registers, 64, keys, width, resident * processors
    )


def _portable_route(k: Tensor, v: Tensor) -> Route:
    dk, dv = k.shape[3], v.shape[3]
    wk, wv = max(power_of_two(dk), 16), max(power_of_two(dv), 16)
    row_bytes = max(wk, wv) * k.itemsize
    if k.itemsize == 2 and row_bytes <= 256:
        rows, keys, warps, stages = 64, 64, 4, 2
    elif k.itemsize == 2 and row_bytes <= 512 and card(k.device).shared_bytes > 160_000:
        rows, keys, warps, stages = 64, 32, 4, 2
    else:  # FP32 takes three products for each, and spills from any larger tile.
        rows, keys, warps, stages = (16, 32, 2, 2) if row_bytes <= 512 else (16, 16, 4, 1)
    operands = k, v, k.stride()[:3], v.stride()[:3]
    options = {"DK": dk, "WK": wk, "num_warps": warps, "num_stages": stages}
    return Route(attention_portable.kernel, operands, options, rows, keys, wv)


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, spans: Tensor | None,
    origin: Tensor | None, causal: bool, window: int, scale: float, softcap: float,
) -> Tensor:  # fmt: skip
    q, k, v = map(_rows_aligned, (q, k, v))
    (batch, heads, q_length, _), (_, key_heads, k_length, dv) = q.shape, v.shape
    rows, sequences = q_length * heads // key_heads, batch * key_heads
    hopper = uses_hopper_route(k, v)
    route = _hopper_route(k, v, rows, sequences) if hopper else _portable_route(k, v)
    jobs = sequences * ceil_div(rows, route.rows)
    # Half the processors can keep memory busy, if no mask leaves some of them short of keys.
    streams = hopper and spans is None and rows <= 64
    enough = card(q.device).processors * (0.45 if streams else 1)
    split = jobs < enough and rows <= 256 and k_length > SEGMENT.value
    segments = ceil_div(k_length, SEGMENT.value) + (origin is not None) if split else 1
    out = y = q.new_empty(batch, q_length, heads, dv)
    if split:
        out = q.new_empty((y.numel() // dv, segments, route.width + 4), dtype=torch.float32)
    single = split or (origin is None and k_length <= SEGMENT.value)
    shape = key_heads, heads // key_heads, causal, softcap > 0, split, single
    bands = ceil_div(k.nbytes + v.nbytes, BAND_BYTES) if k_length <= BANDED_KEYS else 1
    band = ceil_div(sequences, bands)
    # Scores stay in the units of the product, or of its tanh, until the exponential.
    unit = softcap or scale
    launch(
        route.kernel, (min(jobs * segments, route.most_programs),), q.device,
        *route.operands, q, mask, spans, origin, out, q.stride()[:3],
        (0, 0, 0) if mask is None else mask.stride()[:3], 0 if origin is None else origin.stride(0),
        q_length, k_length, window or k_length, sequences, segments, band,
        (scale / unit, 1 / unit, unit * LOG2E),
        C=constants(*shape, route.rows, route.keys, dv, route.width), **route.options,
    )  # fmt: skip
    if split:
        launch(
            _merge_segments,
            (len(out),),
            q.device,
            out,
            y,
            segments,
            DV=dv,
            WV=route.width,
            num_warps=1,
        )
    return y
