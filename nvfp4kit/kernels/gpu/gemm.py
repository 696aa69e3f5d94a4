"""Chooses the kernel, the tile and the split of K for a matmul with an NVFP4 or FP8 weight.

The split follows the weight's shape alone. Few rows compute the parts in parallel, and a second
kernel adds them in order; many rows add them in that same order inside one program. The partial
sums live in a tensor of the call's own, so streams and threads share no workspace.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from nvfp4kit.formats.fp8 import FP8Tensor
from nvfp4kit.formats.nvfp4 import NVFP4Tensor
from nvfp4kit.kernels.dense import Epilogue, SplitSum
from nvfp4kit.kernels.gpu import gemm_blackwell, gemm_hopper, gemm_portable, matmul, tiles
from nvfp4kit.kernels.gpu.activations import activation
from nvfp4kit.kernels.gpu.launch import aligned, card
from nvfp4kit.kernels.gpu.split_k import NO_EPILOGUE, summed
from nvfp4kit.kernels.inputs import QuantizedInputs
from nvfp4kit.kernels.sizes import ceil_div


def uses_hopper_route(x: Tensor) -> bool:
    return card(x.device).arch == 90 and x.dtype != torch.float32 and x.shape[1] % 16 == 0


def quantized_matmul(
    x: Tensor | QuantizedInputs, weight: NVFP4Tensor | FP8Tensor, bias: Tensor | None, width: int,
    defer: bool = False, glu: str | None = None,
) -> Tensor | SplitSum:  # fmt: skip
    x, m, (n, k) = aligned(x) if isinstance(x, Tensor) else x, x.shape[0], weight.shape
    empty = partial(torch.empty, dtype=x.dtype, device=x.device)
    part_steps = tiles.steps_per_part(width, k)
    steps = ceil_div(k, tiles.STEP)
    parts = ceil_div(steps, part_steps)
    stored: tuple[Tensor, ...]
    multiply: Any
    if isinstance(weight, FP8Tensor):
        stored = (aligned(weight.values.view(torch.uint8)),)
        epilogue = Epilogue(None, weight.scales.view(n), bias)
    else:
        stored = weight.code_tiles, weight.scale_tiles
        epilogue = Epilogue(weight.global_scale, None, bias)
    if isinstance(x, QuantizedInputs):
        tile = tiles.blackwell_tile(m, parts)
        multiply = gemm_blackwell.multiply
    elif uses_hopper_route(x):
        tile = tiles.hopper_tile(m, n, steps, parts, card(x.device).processors)
        multiply = gemm_hopper.multiply
    else:
        tile = tiles.portable_tile(m, parts, x.itemsize == 4)
        multiply = matmul.multiply_fp8 if len(stored) == 1 else gemm_portable.multiply
    if tile.partial:
        split = SplitSum(empty((parts, m, n), dtype=torch.float32), epilogue, x.dtype)
        multiply(x, stored, NO_EPILOGUE, split.parts, part_steps, tile)
        if glu:
            return activation(split.columns(0, n // 2), split.columns(n // 2, n // 2), glu)
        return split if defer else summed(split)
    if glu and isinstance(x, Tensor) and uses_hopper_route(x) and n % 32 == 0:
        multiply(x, stored, epilogue, y := empty(m, n // 2), part_steps, tile, glu)
        return y
    multiply(x, stored, epilogue, y := empty(m, n), part_steps, tile)
    return activation(y[:, : n // 2], y[:, n // 2 :], glu) if glu else y
