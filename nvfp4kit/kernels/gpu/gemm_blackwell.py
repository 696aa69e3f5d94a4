"""The W4A4 matmul on the FP4 tensor cores of sm_100 and sm_120. It has not run on either.

Each byte of an NVFP4Tensor's tiles holds columns c and c + 8 of one block of one row. Activations
are packed in that order too, so the weight's bytes go to the tensor cores as they are.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nvfp4kit.kernels.dense import Epilogue
from nvfp4kit.kernels.gpu.decode import bytes_of
from nvfp4kit.kernels.gpu.gemm_portable import launch_tiles
from nvfp4kit.kernels.gpu.grids import block_scale, to_grid
from nvfp4kit.kernels.gpu.launch import await_inputs, launch
from nvfp4kit.kernels.gpu.split_k import finish
from nvfp4kit.kernels.gpu.tiles import STEP, Tile
from nvfp4kit.kernels.inputs import QuantizedInputs
from nvfp4kit.kernels.sizes import ceil_div

BK, BLOCKS = tl.constexpr(STEP), tl.constexpr(64)


@triton.jit(do_not_specialize=["M"])
def _pack(
    X: tl.tensor, Codes: tl.tensor, Scales: tl.tensor, GlobalScale: tl.tensor, M: tl.tensor,
    K: tl.tensor, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    block = (tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS))[:, None]
    blocks = tl.cdiv(K, BK) * (BK // 16)
    row, at = block // blocks, block % blocks * 16 + tl.arange(0, 16)[None, :]
    await_inputs(ARCH)
    x = tl.load(X + row * K + at, (row < M) & (at < K), 0.0).to(tl.float32) * tl.load(GlobalScale)
    scale = block_scale(x)
    # With the difference of the exponent biases taken out, an FP32 number holds the smaller one.
    bits = (to_grid(x, scale, False) * 2.0**-126).to(tl.int32, bitcast=True)
    low, high = (bits >> 22 & 7 | bits >> 28 & 8).reshape(BLOCKS, 2, 8).permute(0, 2, 1).split()
    byte = (scale * 2.0**-120).to(tl.int32, bitcast=True) >> 20
    byte = tl.where(tl.sum((x != x).to(tl.int32), 1, keep_dims=True) > 0, 0x7F, byte)  # NaN
    tl.store(Codes + block * 8 + tl.arange(0, 8)[None, :], low | high << 4, row < M)
    tl.store(Scales + block, byte, row < M)


def pack(x: Tensor, global_scale: Tensor) -> QuantizedInputs:
    """Rounds as `round_to_nvfp4` does. Rows are padded with zeros to whole steps."""
    (m, k), blocks = x.shape, ceil_div(x.shape[1], STEP) * STEP // 16
    codes, scales = (x.new_empty(m, size, dtype=torch.uint8) for size in (8 * blocks, blocks))
    grid = (ceil_div(m * blocks, BLOCKS.value),)
    launch(_pack, grid, x.device, x.contiguous(), codes, scales, global_scale, m, k)
    return QuantizedInputs(codes, scales, global_scale, x.shape, x.dtype)


@triton.jit
def _sum_part(
    inputs: tl.tuple, rows: tl.tensor, codes: tl.tensor, scales: tl.tensor, start: tl.tensor,
    end: tl.tensor, K: tl.tensor,
) -> tl.tensor:  # fmt: skip
    GROUPS: tl.constexpr = codes.shape[0]
    total = tl.zeros((GROUPS * 16, rows.shape[0]), tl.float32)
    for step in range(start, end):
        # In the letters of formats/nvfp4.py, a row is (group, h, g).
        at = step * 256 + tl.arange(0, 256)[None, :]
        words = tl.load(codes + at, at < K * 2, 0).reshape(GROUPS, 32, 8)
        w = bytes_of(words).permute(0, 4, 2, 1, 3).reshape(GROUPS * 16, BK // 2)
        at = step * 32 + tl.arange(0, 32)[None, :]
        words = tl.load(scales + at, at < tl.cdiv(K, 32) * 8, 0).reshape(GROUPS, 4, 8)
        w_scales = bytes_of(words).permute(0, 3, 2, 1, 4).reshape(GROUPS * 16, BK // 16)
        at = rows * tl.cdiv(K, BK) + step
        x = tl.load(inputs[0] + at * (BK // 2) + tl.arange(0, BK // 2)[None, :])
        x_scales = tl.load(inputs[1] + at * (BK // 16) + tl.arange(0, BK // 16)[None, :])
        total = tl.dot_scaled(
            w, w_scales.to(tl.float8e4nv, bitcast=True), "e2m1",
            x.T, x_scales.to(tl.float8e4nv, bitcast=True), "e2m1", total,
        )  # fmt: skip
    # The epilogue expects sums over weights that are divided by 128.
    return total * tl.div_rn(1 / 128, tl.load(inputs[2]))


@triton.jit(do_not_specialize=["M", "part_steps"])
def _kernel(
    inputs: tl.tuple, Codes: tl.tensor, Scales: tl.tensor, Y: tl.tensor, epilogue: tl.tuple,
    M: tl.tensor, N: tl.tensor, K: tl.tensor, part_steps: tl.tensor,
    PARTIAL: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    tiles_m, steps = tl.cdiv(M, BM), tl.cdiv(K, BK)
    tile_m, tile_n, part = tl.program_id(0) % tiles_m, tl.program_id(0) // tiles_m, tl.program_id(1)
    rows = tile_m.to(tl.int64) * BM + tl.arange(0, BM)
    columns = tile_n * BN + tl.arange(0, BN)[:, None]
    groups = tl.minimum(tile_n * (BN // 16) + tl.arange(0, BN // 16), (N - 1) // 16)
    groups, read = groups.to(tl.int64)[:, None], tl.minimum(rows, M - 1)[:, None]
    codes, scales = Codes + groups * K * 2, Scales + groups * tl.cdiv(K, 32) * 8
    await_inputs(ARCH)
    if PARTIAL:
        end = tl.minimum((part + 1) * part_steps, steps)
        total = _sum_part(inputs, read, codes, scales, part * part_steps, end, K)
    else:
        total = tl.zeros((BN, BM), tl.float32)
        for start in range(0, steps, part_steps):
            end = tl.minimum(start + part_steps, steps)
            total += _sum_part(inputs, read, codes, scales, start, end, K)
        total = finish(total, columns, columns < N, epilogue)
    rows = rows[None, :]
    tl.store(Y + (part * M + rows) * N + columns, total, (rows < M) & (columns < N))


def multiply(
    x: QuantizedInputs, stored: tuple[Tensor, ...], epilogue: Epilogue, out: Tensor,
    part_steps: int, tile: Tile,
) -> None:  # fmt: skip
    """As `gemm_portable.multiply`."""
    launch_tiles(_kernel, (x[:3], *stored), x.shape, epilogue, out, part_steps, tile)
