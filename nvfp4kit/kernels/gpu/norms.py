"""LayerNorm and RMSNorm of x + other, where other is absent, a residual, or x transposed."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nvfp4kit.kernels.dense import SplitSum
from nvfp4kit.kernels.gpu import int8
from nvfp4kit.kernels.gpu.launch import aligned, await_inputs, launch
from nvfp4kit.kernels.gpu.rows import head_start, hinted, request, row_tile
from nvfp4kit.kernels.gpu.split_k import operand, read, summed, touch_scale
from nvfp4kit.kernels.int8 import group_steps
from nvfp4kit.kernels.norms import Norm, norm_add_norm_unfused
from nvfp4kit.kernels.sizes import ceil_div

WHOLE_ROW = 16384
AHEAD = tl.constexpr(1 << 18)  # elements


@triton.jit
def _read(source: tl.tuple, start: tl.tensor, BLOCK: tl.constexpr, MIX: tl.constexpr) -> tuple:
    """A block of the sum in FP32, zero outside the input, and where it is inside."""
    xs, others, live_rows, length = source
    columns = start + tl.arange(0, BLOCK)[None, :]
    live = live_rows & (columns < length)
    x = tl.load(xs + columns, mask=live, other=0.0)
    # The sum is rounded to the input's type, as an unfused add would round it.
    if MIX:
        x += tl.load(others + columns.to(tl.int64) * length, mask=live, other=0.0)
    elif others is not None:
        x += tl.load(others + columns, mask=live, other=0.0)
    return x.to(tl.float32), live


@triton.jit
def _affine(vectors: tl.tuple, start: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr) -> tuple:
    columns = start + tl.arange(0, BLOCK)[None, :]
    weight = 1.0
    if vectors[0] is not None:
        weight = tl.load(vectors[0] + columns, mask=columns < length).to(tl.float32) + vectors[2]
    bias = -0.0 if vectors[1] is None else tl.load(vectors[1] + columns, mask=columns < length)
    return weight, tl.cast(bias, tl.float32)


@triton.jit
def _write(
    sink: tl.tuple,
    start: tl.tensor,
    x: tl.tensor,
    normed: tl.tensor,
    affine: tl.tuple,
    live: tl.tensor,
) -> None:
    columns = start + tl.arange(0, x.shape[1])[None, :]
    tl.store(sink[0] + columns, normed * affine[0] + affine[1], mask=live)
    if sink[1] is not None:
        tl.store(sink[1] + columns, x, mask=live)


@triton.jit
def _mean(x: tl.tensor, length: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.sum(x, 1, keep_dims=True), length.to(tl.float32))


@triton.jit
def _inverse_deviation(squares: tl.tensor, length: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return tl.div_rn(1.0, tl.sqrt_rn(_mean(squares, length) + eps))


@triton.jit
def _look_ahead(
    X: tl.tensor, at: tl.tensor, size: tl.tensor, end: tl.tensor, ARCH: tl.constexpr
) -> None:
    """Request a later program's rows, so that small squares reach L2 by rows and not by columns."""
    if at < AHEAD:
        request(X + at, tl.minimum(size, end - at), ARCH)
    if at + AHEAD + size <= end:
        request(X + at + AHEAD, size, ARCH)


@triton.jit(do_not_specialize=["count", "length"])
def kernel(
    X: tl.tensor, Residual: tl.tensor, Weight: tl.tensor, Bias: tl.tensor, Y: tl.tensor,
    Sum: tl.tensor, count: tl.tensor, length: tl.tensor, eps: tl.tensor, offset: tl.tensor,
    CENTER: tl.constexpr, MIX: tl.constexpr, LONG: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr, ALIGN: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    length = hinted(length, ALIGN)
    # Loading the weight beside x saves a trip to memory, where it does not crowd the registers.
    EARLY: tl.constexpr = Bias is None and BLOCK <= 4096
    if MIX:
        tiles = tl.cdiv(length, ROWS)
        square = (tl.program_id(0) // tiles).to(tl.int64) * length * length
        top = tl.program_id(0) % tiles * ROWS
        if BLOCK <= 512:
            _look_ahead(X, square + top * length, ROWS * length, count.to(tl.int64) * length, ARCH)
        rows = top + tl.arange(0, ROWS)[:, None]
        at = square + rows.to(tl.int64) * length
        source = (X + at, X + square + rows, rows < length, length)
    else:
        first = tl.program_id(0).to(tl.int64) * ROWS
        head_start(X, first * length, tl.minimum(count - first, ROWS) * length, ARCH)
        rows = first + tl.arange(0, ROWS)[:, None]
        at = rows * length
        source = (X + at, None if Residual is None else Residual + at, rows < count, length)
    sink = (Y + at, None if Sum is None else Sum + at)
    vectors = (Weight, Bias, offset)
    if Weight is not None and tl.program_id(0) == 0:
        request(Weight, length, ARCH)
    await_inputs(ARCH)
    if LONG:
        mean = tl.zeros((ROWS, 1), tl.float32)
        if CENTER:
            total = tl.zeros((ROWS, BLOCK), tl.float32)
            for start in range(0, length, BLOCK):
                total += _read(source, start, BLOCK, MIX)[0]
            mean = _mean(total, length)
        squares = tl.zeros((ROWS, BLOCK), tl.float32)
        for start in range(0, length, BLOCK):
            x, live = _read(source, start, BLOCK, MIX)
            squares += tl.where(live, (x - mean) * (x - mean), 0.0)
        factor = _inverse_deviation(squares, length, eps)
        for start in range(0, length, BLOCK):
            x, live = _read(source, start, BLOCK, MIX)
            _write(
                sink, start, x, (x - mean) * factor, _affine(vectors, start, length, BLOCK), live
            )
    else:
        x, live = _read(source, 0, BLOCK, MIX)
        if EARLY:
            affine = _affine(vectors, 0, length, BLOCK)
        centered = tl.where(live, x - _mean(x, length), 0.0) if CENTER else x
        normed = centered * _inverse_deviation(centered * centered, length, eps)
        if not EARLY:
            affine = _affine(vectors, 0, length, BLOCK)
        _write(sink, 0, x, normed, affine, live)


def normalize(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    eps: float, offset: float, center: bool,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    x, (count, length) = aligned(x), x.shape
    residual, weight, bias = (t if t is None else aligned(t) for t in (residual, weight, bias))
    y, total = torch.empty_like(x), None if residual is None else torch.empty_like(x)
    tile = row_tile(length, x.itemsize, WHOLE_ROW if length <= WHOLE_ROW else WHOLE_ROW // 2)
    launch(
        kernel, (ceil_div(count, tile["ROWS"]),), x.device,
        x, residual, weight, bias, y, total, count, length, eps, offset,
        CENTER=center, MIX=False, LONG=length > tile["BLOCK"], **tile,
    )  # fmt: skip
    return y, total


def can_fuse(length: int, dtype: torch.dtype, norm: Norm) -> bool:
    """Whether `kernel` sums such a row in the layout of `tile_indices`."""
    narrower = norm.weight is not None and norm.weight.itemsize < dtype.itemsize
    return length % 16 == 0 and length <= WHOLE_ROW and not narrower


def argument(norm: Norm | None) -> tuple[Any, ...]:
    """A kernel's (weight, eps, offset). Where there is no norm, eps is None."""
    if norm is None:
        return None, None, None
    weight = norm.weight if norm.weight is None else norm.weight.contiguous()
    return weight, float(norm.eps), float(norm.offset)


@gluon.constexpr_function
def _layout(block: int, bits: int, warps: int) -> gl.BlockedLayout:
    own = min(128 // bits, block)
    lanes = min(block // own, 32)
    along = min(block // own // lanes, warps)
    return gl.BlockedLayout([1, own], [32 // lanes, lanes], [warps // along, along], [1, 0])


@gluon.jit
def tile_indices(ROWS: gl.constexpr, BLOCK: gl.constexpr, DTYPE: gl.constexpr) -> tuple:
    """Rows and columns in the layout that Triton gives `kernel`, which fixes the order of its sum.
    Fused kernels are in Gluon, since their other loads would make Triton pick another."""
    LAYOUT: gl.constexpr = _layout(BLOCK, DTYPE.primitive_bitwidth, gl.num_warps())
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    return rows, gl.arange(0, BLOCK, gl.SliceLayout(0, LAYOUT))


@gluon.jit
def load_weight(norm: gl.tuple, columns: gl.tensor, live: gl.tensor) -> gl.tensor:
    return (
        1.0 if norm[0] is None else gl.load(norm[0] + columns, live, 0.0).to(gl.float32) + norm[2]
    )


@gluon.jit
def inverse_rms(x: gl.tensor, length: gl.tensor, norm: gl.tuple) -> gl.tensor:
    return _inverse_deviation(x.to(gl.float32) * x.to(gl.float32), length, norm[1])


@gluon.jit(do_not_specialize=["count", "height"])
def _norm_add_norm(
    source: gl.tuple, first: gl.tuple, Residual: gl.tensor, second: gl.tuple, Y: gl.tensor,
    Lines: gl.tensor, Sum: gl.tensor, Gain: gl.tensor, count: gl.tensor, length: gl.tensor,
    height: gl.tensor, PARTS: gl.constexpr, RUN: gl.constexpr, ROWS: gl.constexpr,
    BLOCK: gl.constexpr, ALIGN: gl.constexpr, ARCH: gl.constexpr,
) -> None:  # fmt: skip
    """With `Lines`, they and Y are INT8 inputs of that height, in groups of RUN steps."""
    DTYPE: gl.constexpr = Sum.dtype.element_ty
    rows, columns = tile_indices(ROWS, BLOCK, DTYPE)
    rows, columns = gl.program_id(0).to(gl.int64) * ROWS + rows, columns[None, :]
    at, live = rows * length + columns, (rows < count) & (columns < length)
    touch_scale(source[2])
    if gl.program_id(0) == 0:
        if first[0] is not None:
            request(first[0], length, ARCH)
        if second[0] is not None:
            request(second[0], length, ARCH)
    await_inputs(ARCH)
    residual, weight = (
        gl.load(Residual + at, live, 0.0),
        load_weight(second, columns, columns < length),
    )
    if Gain is not None:
        gain = gl.load(Gain).to(gl.float32)
    x = read(source, at, columns, live, PARTS, DTYPE)
    if first[1] is not None:
        first_weight = load_weight(first, columns, columns < length)
        x = (x.to(gl.float32) * inverse_rms(x, length, first) * first_weight).to(DTYPE)
    x = gl.where(live, x + residual, 0.0)
    if Gain is not None:
        x = (x.to(gl.float32) * gain).to(DTYPE)
    gl.store(Sum + at, x, live)
    y = (x.to(gl.float32) * inverse_rms(x, length, second) * weight).to(DTYPE)
    if Lines is None:
        gl.store(Y + at, y, live)
    else:
        y = gl.where(live, y, 0.0).reshape(BLOCK // int8.BK, int8.BK)
        int8.store_row(y, Y, Lines, gl.program_id(0).to(gl.int64), height, length, RUN)


def norm_add_norm(
    x: Tensor | SplitSum, first: Norm | None, residual: Tensor, second: Norm,
    gain: Tensor | None = None, to_int8: bool = False,
) -> tuple[Any, Tensor]:  # fmt: skip
    residual, (count, length) = aligned(residual), residual.shape
    if not all(can_fuse(length, x.dtype, norm) for norm in (first, second) if norm):
        return norm_add_norm_unfused(summed(x), first, residual, second, gain, to_int8)
    source, parts = operand(x.contiguous() if isinstance(x, Tensor) else x)
    total, tile = torch.empty_like(residual), row_tile(length, residual.itemsize, WHOLE_ROW)
    fuses = to_int8 and tile["ROWS"] == 1
    y: Any = int8.empty_inputs(residual, count) if fuses else torch.empty_like(residual)
    out, lines = y[:2] if fuses else (y, None)
    launch(
        _norm_add_norm, (ceil_div(count, tile["ROWS"]),), y.device,
        source, argument(first), residual, argument(second), out, lines, total, gain, count, length,
        len(out), PARTS=parts, RUN=group_steps(length) if fuses else 0, **tile,
    )  # fmt: skip
    return int8.quantize(y) if to_int8 and not fuses else y, total
