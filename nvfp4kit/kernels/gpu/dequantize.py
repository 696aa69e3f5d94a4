"""Writes out the tiles that the matmuls decode, times the tensor scale."""

import triton
import triton.language as tl
from torch import Tensor

from nvfp4kit.kernels.gpu.decode import decode, expand_scales
from nvfp4kit.kernels.gpu.launch import await_inputs, launch
from nvfp4kit.kernels.sizes import ceil_div


@triton.jit
def _kernel(
    Codes: tl.tensor, Scales: tl.tensor, GlobalScale: tl.tensor, W: tl.tensor, N: tl.tensor,
    K: tl.tensor, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes 16 rows and 256 columns."""
    steps, scale_words = tl.cdiv(K, 256), tl.cdiv(K, 32) * 8
    group, step = (tl.program_id(0) // steps).to(tl.int64), tl.program_id(0) % steps
    await_inputs(ARCH)
    at = step * 512 + tl.arange(0, 512)[None, :]
    words = tl.load(Codes + group * K * 2 + at, mask=at < K * 2, other=0).reshape(1, 16, 4, 8)
    at = step * 64 + tl.arange(0, 64)[None, :]
    pairs = tl.load(Scales + group * scale_words + at, mask=at < scale_words, other=0)
    tile = decode(words, expand_scales(pairs, tl.bfloat16), tl.bfloat16)
    weights = tile.to(tl.float32) * tl.div_rn(128.0, tl.load(GlobalScale))
    rows, columns = group * 16 + tl.arange(0, 16)[:, None], step * 256 + tl.arange(0, 256)[None, :]
    tl.store(W + rows * K + columns, weights, mask=(rows < N) & (columns < K))


def dequantize(codes: Tensor, scales: Tensor, global_scale: Tensor, out: Tensor) -> None:
    grid = (len(codes) * ceil_div(out.shape[1], 256),)
    launch(_kernel, grid, out.device, codes, scales, global_scale, out, *out.shape)
