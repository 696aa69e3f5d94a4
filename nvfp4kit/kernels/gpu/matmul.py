"""Dense a @ b, batched, where b may be in FP8. No tile changes the order of a row's sum.

Like the packed matmul it computes the transposed product: the tile of b is always at least 64
wide, so one kind of tensor-core instruction serves every row count.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nvfp4kit.kernels.dense import Epilogue, SplitSum
from nvfp4kit.kernels.gpu.decode import widen_fp8
from nvfp4kit.kernels.gpu.launch import await_inputs, card, drain_tensor_cores, launch
from nvfp4kit.kernels.gpu.split_k import NO_EPILOGUE, finish, operand, read, summed
from nvfp4kit.kernels.gpu.tiles import DENSE_PART, STEP, Tile, dense_tile, splits_dense
from nvfp4kit.kernels.sizes import ceil_div, power_of_two


@triton.jit
def sum_part(
    left: tl.tuple, right: tl.tuple, first: tl.tensor, end: tl.tensor, DTYPE: tl.constexpr,
    PARTS: tl.constexpr, DRAIN: tl.constexpr, BK: tl.constexpr, ARCH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    source, a, a_stride, live_rows = left
    b, b_stride, live_columns = right
    inner = tl.arange(0, BK)
    a += (first + inner).to(tl.int64)[:, None] * a_stride
    b += (first + inner).to(tl.int64)[None, :] * b_stride
    total = tl.zeros((b.shape[0], a.shape[1]), tl.float32)
    for start in range(first, end, BK):
        x = read(source, a, inner, live_rows & (inner[:, None] < end - start), PARTS, DTYPE)
        w = tl.load(b, mask=live_columns & (inner[None, :] < end - start), other=0)
        if w.dtype == tl.uint8:
            w = widen_fp8(w, tl.bfloat16 if tl.bfloat16 == DTYPE else tl.float16).to(DTYPE)
        total = tl.dot(w, x, total, input_precision="ieee")
        if DRAIN:
            drain_tensor_cores(ARCH)
        a += tl.cast(a_stride, tl.int64) * BK
        b += tl.cast(b_stride, tl.int64) * BK
    return total


@triton.jit(do_not_specialize=["M"])
def _kernel(
    source: tl.tuple, B: tl.tensor, Y: tl.tensor, epilogue: tl.tuple, scaling: tl.tensor,
    M: tl.tensor, N: tl.tensor, K: tl.tensor, part: tl.tensor, y_stride: tl.tensor,
    a_strides: tl.tuple, b_strides: tl.tuple, PARTS: tl.constexpr, PARTIAL: tl.constexpr,
    SERIAL: tl.constexpr, DRAIN: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
    BK: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    """If PARTIAL, the batch is of parts of K. With a `scaling`, the product is added onto Y."""
    DTYPE: tl.constexpr = (source[0] if B.dtype.element_ty == tl.uint8 else B).dtype.element_ty
    tiles_m, tiles_n = tl.cdiv(M, BM), tl.cdiv(N, BN)
    batch, tile = tl.program_id(0) // (tiles_m * tiles_n), tl.program_id(0) % (tiles_m * tiles_n)
    first, end = (batch * part, tl.minimum(batch * part + part, K)) if PARTIAL else (0, K)
    band, inside = tile // (16 * tiles_n) * 16, tile % (16 * tiles_n)
    batch, height = batch.to(tl.int64), tl.minimum(tiles_m - band, 16)
    rows = (band + inside % height).to(tl.int64) * BM + tl.arange(0, BM)[None, :]
    columns = (inside // height).to(tl.int64) * BN + tl.arange(0, BN)[:, None]
    left = source, batch * a_strides[0] + rows * a_strides[1], a_strides[2], rows < M
    right = B + batch * b_strides[0] + columns * b_strides[2], b_strides[1], columns < N
    await_inputs(ARCH)
    if SERIAL:
        total = tl.zeros((BN, BM), tl.float32)
        for start in range(0, K, part):
            stop = tl.minimum(start + part, K)
            total += sum_part(left, right, start, stop, DTYPE, PARTS, DRAIN, BK, ARCH)
    else:
        total = sum_part(left, right, tl.cast(first, tl.int32), end, DTYPE, PARTS, DRAIN, BK, ARCH)
    total = finish(total, columns, columns < N, epilogue)
    out, live = Y + (batch * M + rows) * y_stride + columns, (rows < M) & (columns < N)
    if scaling is not None:
        scaled = (total.to(DTYPE).to(tl.float32) * scaling).to(DTYPE)
        total = tl.load(out, live).to(tl.float32) + scaled.to(tl.float32)
    tl.store(out, total, live)


@gluon.jit(do_not_specialize=["M", "rows"])
def _fp32_parts(
    X: gl.tensor, W: gl.tensor, Parts: gl.tensor, M: gl.tensor, N: gl.tensor, K: gl.tensor,
    rows: gl.tensor, x_strides: gl.tuple, w_strides: gl.tuple, PART: gl.constexpr,
    ARCH: gl.constexpr,
) -> None:  # fmt: skip
    """One part of K for 16 outputs, held in registers while `rows` rows of x pass by. An FP32
    `tl.dot` of that size takes 10 microseconds. The explicit layout fixes the order of the sum."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4], [1, 32], [4, 1], [1, 0])
    parts, tiles = gl.cdiv(K, PART), gl.cdiv(N, 16)
    part, rest = gl.program_id(0) % parts, gl.program_id(0) // parts
    inner = part * PART + gl.arange(0, PART, gl.SliceLayout(0, LAYOUT))[None, :]
    columns = rest % tiles * 16 + gl.arange(0, 16, gl.SliceLayout(1, LAYOUT))
    W += columns.to(gl.int64)[:, None] * w_strides[1] + inner.to(gl.int64) * w_strides[0]
    X += inner.to(gl.int64) * x_strides[1]
    first = (rest // tiles).to(gl.int64) * rows
    await_inputs(ARCH)
    w = gl.load(W, (columns < N)[:, None] & (inner < K), 0.0)
    for row in range(first, gl.minimum(first + rows, M)):
        x = gl.load(X + row * x_strides[0], inner < K, 0.0).to(gl.float32)
        gl.store(Parts + (part * M + row) * N + columns, gl.sum(w * x, 1), columns < N)


def _streams(x: Tensor) -> bool:
    """Whether tiles of x go straight to shared memory, or pass through registers on the way."""
    return x.data_ptr() % 16 == 0 and [s for s in x.stride() if s % 16] == [1]


def _launch(
    a: Tensor | SplitSum, b: Tensor, epilogue: Epilogue, out: Tensor, part: int, tile: Tile,
    depth: int, scaling: float | None = None,
) -> None:  # fmt: skip
    """out [batch or parts, M, N] = a @ b. Operands with two axes serve the whole batch."""
    (batch, m, n), k, (source, parts) = out.shape, b.shape[-2], operand(a)
    a_strides = (0, *source[0].stride()[bool(parts) :])[-3:]
    streams = not parts and a.dtype == b.dtype and _streams(source[0]) and _streams(b)
    launch(
        _kernel, (batch * ceil_div(m, tile.rows) * ceil_div(n, tile.columns),), b.device,
        source, b, out, tuple(epilogue), scaling, m, n, k, part, out.stride(1) if m > 1 else n,
        a_strides, (0, *b.stride())[-3:], PARTS=parts, PARTIAL=tile.partial,
        SERIAL=part < k and not tile.partial, DRAIN=not (streams and k % 16 == 0), BM=tile.rows,
        BN=tile.columns, BK=depth, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


def _tile(m: int, b: Tensor) -> tuple[Tile, int]:
    return dense_tile(m, b.shape[-1], b.dtype == torch.float32, card(b.device))


def matmul(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    y = b.new_empty(*a.shape[:2], b.shape[2])
    _launch(a, b, Epilogue(None, None, bias), y, b.shape[1], *_tile(a.shape[1], b))
    return y


def split_linear(x: Tensor, b: Tensor) -> Tensor:
    """The FP32 parts [parts, M, N] of x @ b."""
    m, (k, n) = len(x), b.shape
    parts = x.new_empty((ceil_div(k, DENSE_PART), m, n), dtype=torch.float32)
    if b.dtype == torch.float32:
        rows = min(ceil_div(m, 32), 16)
        launch(
            _fp32_parts, (len(parts) * ceil_div(n, 16) * ceil_div(m, rows),), x.device,
            x, b, parts, m, n, k, rows, x.stride(), b.stride(), PART=DENSE_PART,
        )  # fmt: skip
    elif m <= 64:
        _launch(x, b, NO_EPILOGUE, parts, DENSE_PART, Tile(16, 64, 4, 4, True), 64)
    else:
        _launch(x, b, NO_EPILOGUE, parts, DENSE_PART, Tile(64, 64, 4, 4, True), 32)
    return parts


def _deferred_linear(x: Tensor, b: Tensor, bias: Tensor | None) -> Tensor | SplitSum:
    if splits_dense(*b.shape[::-1]):
        return SplitSum(split_linear(x, b), Epilogue(None, None, bias), b.dtype)
    return matmul(x[None], b[None], bias)[0]


def linear(x: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    return summed(_deferred_linear(x, b, bias))


def add_lora(y: Tensor, x: Tensor, a: Tensor, b: Tensor, scaling: float) -> None:
    inner, (tile, depth) = _deferred_linear(x, a.T, None), _tile(len(x), b.T)
    # Every tile of y adds the parts again, which pays only for few rows.
    inner = inner if len(x) <= 16 and len(a) <= 32 else summed(inner)
    depth = min(depth, max(power_of_two(len(a)), 16))
    _launch(inner, b.T, NO_EPILOGUE, y[None], len(a), tile._replace(stages=1), depth, scaling)


def multiply_fp8(
    x: Tensor, stored: tuple[Tensor, ...], epilogue: Epilogue, out: Tensor, part_steps: int,
    tile: Tile,
) -> None:  # fmt: skip
    """As `gemm_portable.multiply`, for the bytes of an FP8 weight."""
    out, depth = out if tile.partial else out[None], 32 if x.itemsize == 4 else 64
    _launch(x, stored[0].T, epilogue, out, part_steps * STEP, tile, depth)
