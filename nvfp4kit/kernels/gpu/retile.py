"""Regroups stored NVFP4 codes and scales into the tiles of formats/nvfp4.py, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nvfp4kit.formats.nvfp4 import tile_shapes
from nvfp4kit.kernels.gpu.launch import await_inputs, launch
from nvfp4kit.kernels.sizes import ceil_div


@triton.jit
def _kernel(
    Packed: tl.tensor, Scales: tl.tensor, CodeTiles: tl.tensor, ScaleTiles: tl.tensor,
    N: tl.tensor, blocks: tl.tensor, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes 16 rows and 32 blocks. `Packed` holds a block of a row as one int64."""
    steps, pairs = tl.cdiv(blocks, 32), tl.cdiv(blocks, 2)
    group, step = (tl.program_id(0) // steps).to(tl.int64), tl.program_id(0) % steps
    block, pair = (
        step * 32 + tl.arange(0, 32)[:, None, None],
        step * 16 + tl.arange(0, 16)[:, None, None],
    )
    t, g = tl.arange(0, 4)[None, :, None], tl.arange(0, 8)[None, None, :]
    words, scales = tl.zeros((32, 4, 8), tl.int32), tl.zeros((16, 1, 8), tl.int32)
    await_inputs(ARCH)
    for h in tl.static_range(2):
        row = group * 16 + 8 * h + g
        codes = tl.load(Packed + row * blocks + block, (row < N) & (block < blocks), 0)
        for u in tl.static_range(2):
            both = (codes >> 32 * u).to(tl.int32) >> 8 * t
            words |= (both & 15 | (both & 240) << 12) << 8 * h + 4 * u
            own = 2 * pair + u
            byte = tl.load(Scales + row * blocks + own, (row < N) & (own < blocks), 0)
            scales |= byte.to(tl.int32) << 16 * h + 8 * u
    tl.store(CodeTiles + (group * blocks + block) * 32 + 8 * t + g, words, block < blocks)
    tl.store(ScaleTiles + (group * pairs + pair) * 8 + g, scales, pair < pairs)


def retile(packed: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """`code_tiles` and `scale_tiles`, of contiguous tensors as `pack` makes them."""
    n, blocks = scales.shape
    codes, tiles = (packed.new_empty(x, dtype=torch.int32) for x in tile_shapes(n, 16 * blocks))
    given = packed.view(torch.int64), scales.view(torch.uint8)
    launch(
        _kernel,
        (len(codes) * ceil_div(blocks, 32),),
        packed.device,
        *given,
        codes,
        tiles,
        n,
        blocks,
    )
    return codes, tiles
