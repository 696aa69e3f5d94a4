"""The NVFP4 matmul in plain Triton: for every card but sm_90, and for FP32 inputs on all."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from nvfp4kit.kernels.dense import Epilogue
from nvfp4kit.kernels.gpu.decode import decode, expand_scales
from nvfp4kit.kernels.gpu.launch import await_inputs, drain_tensor_cores, launch
from nvfp4kit.kernels.gpu.split_k import finish
from nvfp4kit.kernels.gpu.tiles import STEP, Tile
from nvfp4kit.kernels.sizes import ceil_div

BK = tl.constexpr(STEP)


@triton.jit
def _dot_fp32(tile: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Three BF16 numbers add up to any FP32 one, so nothing is lost as it would be in TF32."""
    # Cutting bits off, where a cast would round, keeps the largest finite numbers finite.
    high = (x.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
    rest = tl.where(x == high, 0.0, x - high)
    middle = rest.to(tl.bfloat16)
    total = tl.dot(tile, (rest - middle.to(tl.float32)).to(tl.bfloat16))
    return tl.dot(tile, high.to(tl.bfloat16), tl.dot(tile, middle, total))


@triton.jit
def sum_part(
    xs: tl.tensor, live: tl.tensor, codes: tl.tensor, scales: tl.tensor, start: tl.tensor,
    end: tl.tensor, K: tl.tensor, ARCH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    WIDE: tl.constexpr = xs.dtype.element_ty == tl.float32
    DTYPE: tl.constexpr = tl.bfloat16 if WIDE else xs.dtype.element_ty
    total = tl.zeros((codes.shape[0] * 16, xs.shape[1]), tl.float32)
    for step in range(start, end):
        at = step * 256 + tl.arange(0, 256)[None, :]
        words = tl.load(codes + at, mask=at < K * 2, other=0).reshape(codes.shape[0], 8, 4, 8)
        at = step * 32 + tl.arange(0, 32)[None, :]
        pairs = tl.load(scales + at, mask=at < tl.cdiv(K, 32) * 8, other=0)
        tile = decode(words, expand_scales(pairs, DTYPE), DTYPE)
        at = step * BK + tl.arange(0, BK)[:, None]
        x = tl.load(xs + at, mask=live & (at < K), other=0.0)
        if WIDE:
            # Tensor cores truncate as they add. Short sums, joined by rounded adds, bound that.
            total += _dot_fp32(tile, x)
        else:
            total = tl.dot(tile, x, total)
        drain_tensor_cores(ARCH)
    return total


@triton.jit(do_not_specialize=["M", "part_steps"])
def _kernel(
    X: tl.tensor, Codes: tl.tensor, Scales: tl.tensor, Y: tl.tensor, epilogue: tl.tuple,
    M: tl.tensor, N: tl.tensor, K: tl.tensor, part_steps: tl.tensor,
    PARTIAL: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    tiles_m, steps = tl.cdiv(M, BM), tl.cdiv(K, BK)
    tile_m, tile_n, part = tl.program_id(0) % tiles_m, tl.program_id(0) // tiles_m, tl.program_id(1)
    rows = tile_m.to(tl.int64) * BM + tl.arange(0, BM)[None, :]
    columns = tile_n * BN + tl.arange(0, BN)[:, None]
    groups = tl.minimum(tile_n * (BN // 16) + tl.arange(0, BN // 16), (N - 1) // 16)
    groups = groups.to(tl.int64)[:, None]
    xs, codes, scales = X + rows * K, Codes + groups * K * 2, Scales + groups * tl.cdiv(K, 32) * 8
    await_inputs(ARCH)
    if PARTIAL:
        end = tl.minimum((part + 1) * part_steps, steps)
        total = sum_part(xs, rows < M, codes, scales, part * part_steps, end, K, ARCH)
    else:
        total = tl.zeros((BN, BM), tl.float32)
        for start in range(0, steps, part_steps):
            end = tl.minimum(start + part_steps, steps)
            total += sum_part(xs, rows < M, codes, scales, start, end, K, ARCH)
        total = finish(total, columns, columns < N, epilogue)
    tl.store(Y + (part * M + rows) * N + columns, total, mask=(rows < M) & (columns < N))


def multiply(
    x: Tensor, stored: tuple[Tensor, ...], epilogue: Epilogue, out: Tensor, part_steps: int,
    tile: Tile,
) -> None:  # fmt: skip
    """Fill `out`: the result [M, N], or with `tile.partial` its FP32 parts [parts, M, N]."""
    launch_tiles(_kernel, (x, *stored), x.shape, epilogue, out, part_steps, tile)


def launch_tiles(
    kernel: Any, operands: tuple[Any, ...], shape: tuple[int, ...], epilogue: Epilogue, out: Tensor,
    part_steps: int, tile: Tile,
) -> None:  # fmt: skip
    """A program for each tile and part, of an x with that `shape`."""
    (m, k), n = shape, out.shape[-1]
    tiles = ceil_div(m, tile.rows) * ceil_div(n, tile.columns)
    launch(
        kernel, (tiles, ceil_div(k, part_steps * STEP) if tile.partial else 1), out.device,
        *operands, out, tuple(epilogue), m, n, k, part_steps,
        PARTIAL=tile.partial, BM=tile.rows, BN=tile.columns,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
