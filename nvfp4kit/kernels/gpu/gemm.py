"""Chooses the kernel, the tile and the split of K for a matmul with an NVFP4 or FP8 weight.

The split follows the weight's shape alone. Few rows compute the parts in parallel, and a second
kernel adds them in order; many rows add them in that same order inside one program. The partial
sums live in a tensor of the call's own, so streams and threads share no workspace.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from nvfp4kit.formats.fp8 import FP8Tensor
from nvfp4kit.formats.nvfp4 import NVFP4Tensor
from nvfp4kit.kernels.dense import Epilogue, SplitSum
from nvfp4kit.kernels.gemm import Weight
from nvfp4kit.kernels.gpu import (
    gemm_blackwell,
    gemm_hopper,
    gemm_portable,
    int8_gemm,
    matmul,
    tiles,
)
from nvfp4kit.kernels.gpu.activations import activation
from nvfp4kit.kernels.gpu.launch import aligned, card
from nvfp4kit.kernels.gpu.split_k import NO_EPILOGUE, summed
from nvfp4kit.kernels.inputs import QuantizedInputs
from nvfp4kit.kernels.int8 import Int8Weight
from nvfp4kit.kernels.sizes import ceil_div


def uses_hopper_route(x: Tensor | QuantizedInputs) -> bool:
    return card(x.device).arch == 90 and x.dtype != torch.float32 and x.shape[1] % 16 == 0


def _route(
    x: Tensor | QuantizedInputs, weight: Weight, width: int, plain: bool
) -> tuple[Callable[..., None], tiles.Tile, int]:
    """The kernel, its tile, and the steps in each part of K. `plain`: no GLU, no deferred sum."""
    m, (n, k), processors = x.shape[0], weight.shape, card(x.device).processors
    steps, part_steps = ceil_div(k, tiles.STEP), tiles.steps_per_part(width, k)
    parts, on_hopper = ceil_div(steps, part_steps), uses_hopper_route(x)
    if isinstance(x, QuantizedInputs) and isinstance(weight, NVFP4Tensor):
        return gemm_blackwell.multiply, tiles.blackwell_tile(m, parts), part_steps
    if on_hopper:
        fp8 = isinstance(weight, FP8Tensor)
        tile = tiles.stacked_tile(m, n, k, part_steps, processors) if plain and not fp8 else None
        tile = tile or tiles.hopper_tile(m, n, steps, parts, processors, fp8)
        return gemm_hopper.multiply, tile, part_steps
    multiply = matmul.multiply_fp8 if isinstance(weight, FP8Tensor) else gemm_portable.multiply
    return multiply, tiles.portable_tile(m, parts, x.dtype == torch.float32), part_steps


def quantized_matmul(
    x: Tensor | QuantizedInputs, weight: Weight, bias: Tensor | None, width: int,
    defer: bool = False, glu: str | None = None,
) -> Tensor | SplitSum:  # fmt: skip
    if isinstance(weight, Int8Weight):
        return int8_gemm.matmul(x, weight, bias, defer, glu)  # type: ignore[arg-type]
    x, m, (n, k) = aligned(x) if isinstance(x, Tensor) else x, x.shape[0], weight.shape
    empty = partial(torch.empty, dtype=x.dtype, device=x.device)
    multiply, tile, part_steps = _route(x, weight, width, not (defer or glu))
    stored: tuple[Tensor, ...]
    if isinstance(weight, FP8Tensor):
        stored = (aligned(weight.values.view(torch.uint8)),)
        epilogue = Epilogue(None, weight.scales.view(n), bias)
    else:
        stored = weight.code_tiles, weight.scale_tiles
        epilogue = Epilogue(weight.global_scale, None, bias)
    if tile.partial:
        sums = empty(ceil_div(k, part_steps * tiles.STEP), m, n, dtype=torch.float32)
        multiply(x, stored, NO_EPILOGUE, sums, part_steps, tile)
        split = SplitSum(sums, epilogue, x.dtype)
        if glu:
            return activation(split.columns(0, n // 2), split.columns(n // 2, n // 2), glu)
        return split if defer else summed(split)
    if glu and n % 32 == 0 and uses_hopper_route(x):
        multiply(x, stored, epilogue, y := empty(m, n // 2), part_steps, tile, glu)
        return y
    multiply(x, stored, epilogue, y := empty(m, n), part_steps, tile)
    return activation(y[:, : n // 2], y[:, n // 2 :], glu) if glu else y
