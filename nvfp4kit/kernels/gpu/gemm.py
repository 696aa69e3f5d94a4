"""Chooses the kernel and tile for an NVFP4 matmul, and does its split-K reduction.

The split follows the weight's shape alone. Few rows compute the parts in parallel, and a second
kernel adds them in order; many rows add them in that same order inside one program. The partial
sums live in a tensor of the call's own, so streams and threads share no workspace.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nvfp4kit.formats.nvfp4 import NVFP4Tensor
from nvfp4kit.kernels.gpu import gemm_hopper, gemm_portable, tiles
from nvfp4kit.kernels.gpu.decode import rescale
from nvfp4kit.kernels.gpu.launch import aligned, await_inputs, card, ceil_div, launch, touch


@triton.jit(do_not_specialize=["M"])
def _add_parts(
    Parts: tl.tensor, Y: tl.tensor, GlobalScale: tl.tensor, Bias: tl.tensor, M: tl.tensor,
    N: tl.tensor, PARTS: tl.constexpr, BLOCK: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if row + tl.program_id(0) == 0:
        touch(GlobalScale)
    await_inputs(ARCH)
    total = tl.zeros((BLOCK,), tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(Parts + (part * M + row) * N + columns, mask=columns < N)
    total = rescale(total, columns, N, GlobalScale, Bias)
    tl.store(Y + row * N + columns, total, mask=columns < N)


def uses_hopper_route(x: Tensor) -> bool:
    return card(x.device).arch == 90 and x.dtype != torch.float32


def nvfp4_matmul(x: Tensor, weight: NVFP4Tensor, bias: Tensor | None, width: int) -> Tensor:
    x, m, (n, k) = aligned(x), len(x), weight.shape
    part_steps = tiles.steps_per_part(width, k)
    steps = ceil_div(k, tiles.STEP)
    parts = ceil_div(steps, part_steps)
    if uses_hopper_route(x):
        tile = tiles.hopper_tile(m, n, steps, parts, card(x.device).processors)
        multiply = gemm_hopper.multiply
    else:
        multiply, tile = gemm_portable.multiply, tiles.portable_tile(m, parts, x.itemsize == 4)
    y = x.new_empty(m, n)
    if not tile.partial:
        multiply(x, weight, bias, y, part_steps, tile)
        return y
    partials = x.new_empty((parts, m, n), dtype=torch.float32)
    multiply(x, weight, None, partials, part_steps, tile)
    launch(
        _add_parts, (ceil_div(n, 512), m), x.device,
        partials, y, weight.global_scale, bias, m, n, PARTS=parts, BLOCK=512,
    )  # fmt: skip
    return y
