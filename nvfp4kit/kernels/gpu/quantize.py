"""Chooses each block's scale, rounds and packs in one pass. It mirrors cpu/quantize.py step by
step, sums included, so both devices write the same bytes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nvfp4kit.formats.nvfp4 import LOWEST_SCALE_BYTE
from nvfp4kit.kernels.gpu.grids import scale_byte, scale_value, snap
from nvfp4kit.kernels.gpu.launch import await_inputs, launch
from nvfp4kit.kernels.sizes import ceil_div

LOWEST = tl.constexpr(LOWEST_SCALE_BYTE)


@triton.jit(do_not_specialize=["blocks", "first", "last", "highest"])
def _kernel(
    W: tl.tensor, Packed: tl.tensor, Scales: tl.tensor, blocks: tl.tensor, global_scale: tl.tensor,
    first: tl.tensor, last: tl.tensor, highest: tl.tensor, BLOCKS: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    live = block < blocks
    await_inputs(ARCH)
    values: tl.tuple = ()
    largest = tl.zeros((BLOCKS,), tl.float32)
    for i in tl.static_range(16):
        value = tl.load(W + block * 16 + i, mask=live, other=0.0).to(tl.float32) * global_scale
        values += (value,)
        largest = tl.maximum(largest, tl.abs(value))
    nearest = scale_byte(largest)
    best, least = nearest, tl.full((BLOCKS,), float("inf"), tl.float32)
    for shift in range(first, last + 1):
        byte = tl.minimum(tl.maximum(nearest + shift, LOWEST), highest)
        scale = scale_value(byte)
        inverse, error = tl.div_rn(1.0, scale), tl.zeros((BLOCKS,), tl.float32)
        for i in tl.static_range(16):
            u = tl.abs(values[i]) * inverse
            miss = u - snap(u, False)
            error = tl.fma(miss, miss, error)
        error *= scale * scale
        best, least = tl.where(error < least, byte, best), tl.minimum(error, least)
    scale, word = scale_value(best), tl.zeros((BLOCKS,), tl.int64)
    for i in tl.static_range(16):
        q = snap(tl.div_rn(tl.abs(values[i]), scale), False)
        code = tl.minimum(tl.minimum(q * 2, q + 2), q * 0.5 + 4).to(tl.int32)
        word |= tl.where((values[i] < 0) & (q > 0), code + 8, code).to(tl.int64) << 4 * i
    tl.store(Packed + block, word, mask=live)
    tl.store(Scales + block, best, mask=live)


def quantize(
    w: Tensor, packed: Tensor, scales: Tensor, global_scale: float, shifts: tuple[int, int],
    highest: int,
) -> None:  # fmt: skip
    launch(
        _kernel, (ceil_div(scales.numel(), 128),), w.device,
        w, packed.view(torch.int64), scales, scales.numel(), global_scale, *shifts, highest,
        BLOCKS=128,
    )  # fmt: skip
