"""Tiles and launches the kernel of norms.py for x + x transposed."""

import torch
from torch import Tensor

from nvfp4kit.kernels.gpu import norms
from nvfp4kit.kernels.gpu.launch import aligned, launch
from nvfp4kit.kernels.gpu.rows import row_tile
from nvfp4kit.kernels.sizes import ceil_div, power_of_two

WHOLE_MIXED_ROW = 2048


def mixing_tile(length: int, itemsize: int) -> dict[str, int]:
    """Enough rows that a piece of a column is at least 16 bytes."""
    block = min(power_of_two(length), WHOLE_MIXED_ROW)
    rows = min(max(16 // itemsize, 4096 // block), power_of_two(length))
    warps = min(max(rows * block // 1024, 4), 16)
    if 512 < length <= block:
        warps //= 2
    tile = row_tile(length, itemsize, block) | {"ROWS": rows, "num_warps": warps}
    if itemsize == 4 and block <= 1024:  # Up to 12% quicker than the compiler's own choice.
        tile["maxnreg"] = 128 if block == 1024 else 96
    return tile


def token_mixing(x: Tensor, gamma: Tensor, beta: Tensor, eps: float) -> Tensor:
    x, (batch, length, _) = aligned(x), x.shape
    y, tile = torch.empty_like(x), mixing_tile(length, x.itemsize)
    launch(
        norms.kernel, (batch * ceil_div(length, tile["ROWS"]),), x.device,
        x, None, aligned(gamma), aligned(beta), y, None, batch * length, length, eps, 0.0,
        CENTER=True, MIX=True, LONG=length > tile["BLOCK"], **tile,
    )  # fmt: skip
    return y
