"""Rounds activations to NVFP4 or FP8 and back in one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nvfp4kit.kernels.gpu import fp4_cores, gemm, gemm_blackwell
from nvfp4kit.kernels.gpu.grids import block_scale, to_grid
from nvfp4kit.kernels.gpu.launch import await_inputs, launch
from nvfp4kit.kernels.gpu.tiles import padded_rows
from nvfp4kit.kernels.inputs import QuantizedInputs
from nvfp4kit.kernels.sizes import ceil_div

BLOCKS, PIECE = tl.constexpr(64), tl.constexpr(2048)


@triton.jit(do_not_specialize=["blocks", "run"])
def _blocks(
    X: tl.tensor, Y: tl.tensor, GlobalScale: tl.tensor, blocks: tl.tensor, run: tl.tensor,
    ARCH: tl.constexpr,
) -> None:  # fmt: skip
    """Each `run` of blocks has a tensor scale."""
    block = (tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS))[:, None]
    at = block * 16 + tl.arange(0, 16)[None, :]
    await_inputs(ARCH)
    factor = tl.load(GlobalScale + tl.minimum(block, blocks - 1) // run)
    x = tl.load(X + at, mask=block < blocks, other=0.0).to(tl.float32) * factor
    scale = block_scale(x)
    tl.store(Y + at, tl.div_rn(to_grid(x, scale, False) * scale, factor), mask=block < blocks)


@triton.jit
def _rows(
    X: tl.tensor, Y: tl.tensor, Fixed: tl.tensor, Scales: tl.tensor, length: tl.tensor,
    stride: tl.tensor, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    """With `Scales`, each row's goes there, and Y takes E4M3 numbers."""
    skip, columns = tl.program_id(0).to(tl.int64) * length, tl.arange(0, PIECE)
    await_inputs(ARCH)
    if Fixed is not None:
        scale = tl.load(Fixed + tl.program_id(0) * stride)
    else:
        largest = tl.zeros((PIECE,), tl.float32)
        for start in range(0, length, PIECE):
            x = tl.load(X + skip + start + columns, mask=start + columns < length, other=0.0)
            largest = tl.maximum(largest, tl.abs(x.to(tl.float32)))
        scale = tl.div_rn(tl.max(largest, 0), 448.0)
    if Scales is not None:
        tl.store(Scales + tl.program_id(0), scale)
    for start in range(0, length, PIECE):
        at, live = skip + start + columns, start + columns < length
        y = to_grid(tl.load(X + at, live).to(tl.float32), scale, True)
        tl.store(Y + at, y * scale if Scales is None else y, live)


def round_to_nvfp4(x: Tensor, global_scale: Tensor) -> Tensor:
    y, blocks = torch.empty_like(x), x.numel() // 16
    run = blocks // global_scale.numel()
    launch(_blocks, (ceil_div(blocks, BLOCKS.value),), x.device, x, y, global_scale, blocks, run)
    return y


def fp4_inputs(x: Tensor, global_scale: Tensor) -> Tensor | QuantizedInputs:
    native = fp4_cores.usable(x.device, x.dtype)
    return (gemm_blackwell.pack if native else round_to_nvfp4)(x, global_scale)


def round_to_fp8(x: Tensor, scale: Tensor | None) -> Tensor:
    y = torch.empty_like(x)
    launch(_rows, (len(x),), x.device, x, y, scale, None, x.shape[1], 0, num_warps=8)
    return y


def fp8_inputs(x: Tensor, scale: Tensor | None) -> Tensor | QuantizedInputs:
    if not gemm.uses_hopper_route(x):
        return round_to_fp8(x, scale)
    y = x.new_empty(padded_rows(len(x)), x.shape[1], dtype=torch.float8_e4m3fn)
    scales = x.new_empty(1, len(y), dtype=torch.float32)
    stride = scale.stride(0) if scale is not None and scale.numel() > 1 else 0
    launch(_rows, (len(x),), x.device, x, y, scale, scales, x.shape[1], stride, num_warps=8)
    return QuantizedInputs(y, scales.view(torch.int32), None, x.shape, x.dtype)
