"""Rounds new values for weights that are quantized already."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nvfp4kit.errors import InputError
from nvfp4kit.formats.awq import AWQTensor
from nvfp4kit.formats.base import QuantizedTensor
from nvfp4kit.formats.grids import E2M1, E4M3, Grid
from nvfp4kit.formats.nvfp4 import NVFP4Tensor, global_scale_for
from nvfp4kit.formats.spec import BLOCK, CODES, SCALES
from nvfp4kit.kernels.dequantize import dequantize
from nvfp4kit.kernels.ops import body
from nvfp4kit.kernels.quantize import largest_magnitude, pack

# Rounding to nearest is used if it keeps at least this share of a change.
KEPT = 0.9


def refitted(scale: float, largest: float) -> float:
    """A tensor scale for weights up to `largest` that differs from `scale` by a power of two, so
    that values which were on the old grid are on the new one."""
    return scale * global_scale_for(largest * scale)


def _packed(w: Tensor, largest: float) -> NVFP4Tensor:
    """On a GPU this spares `from_parts`, whose checks wait for the device twice."""
    parts = pack(w, largest, "search")
    if w.is_cpu or not w.numel():
        return NVFP4Tensor.from_parts(parts)
    scale = w.new_full((1,), global_scale_for(largest), dtype=torch.float32)
    tiles = body("retile", w).retile(parts[CODES], parts[SCALES])
    return NVFP4Tensor(tiles[0], tiles[1], scale, (len(w), w.shape[1]))


def nearest(old: Any, w: Tensor, largest: float, scale: float | None = None) -> Any:
    """w in the form of `old`, as the recipe fast rounds it, or with a given NVFP4 tensor scale."""
    if isinstance(old, AWQTensor):
        w = w.float() / old.pre_quant_scale
        scale = scale or refitted(old.global_scale.item(), largest_magnitude(w))
        return _with_factors(old, nearest(old.unscaled, w, 0.0, scale))
    if not old.has_block_scales:
        parts = old.nearest(w.reshape(old.scales.numel(), -1), largest)
        return old.from_parts({k: parts[k].view(x.shape) for k, x in old.parts().items()})
    if scale is None or scale == global_scale_for(largest):
        return _packed(w, largest)
    unscaled = _packed(w.float() * scale, 0.0)
    return replace(unscaled, global_scale=unscaled.global_scale * scale)


def _with_factors(old: AWQTensor, new: Any) -> AWQTensor:
    return AWQTensor(
        new.code_tiles, new.scale_tiles, new.global_scale, old.pre_quant_scale, old.shape
    )


def nearest_experts(stack: Tensor, largest: list[float], parts: int) -> list[NVFP4Tensor]:
    """`nearest` for each of the `parts` of each expert in [experts, N, K], as one tall weight."""
    _, n, k = stack.shape
    scales = torch.tensor(list(map(global_scale_for, largest)), dtype=torch.float32)
    scales = scales.to(stack.device)
    # The scales are powers of two, so a product is exact in any type with FP32's range.
    kind = torch.bfloat16 if stack.dtype == torch.bfloat16 else torch.float32
    scaled = stack * scales.to(kind)[:, None, None]
    tall = _packed(scaled.flatten(0, 1), 0.0)
    whole = tall.code_tiles, tall.scale_tiles, scales.repeat_interleave(parts)
    pieces = zip(*(x.chunk(len(stack) * parts) for x in whole), strict=True)
    return [NVFP4Tensor(codes, blocks, scale, (n // parts, k)) for codes, blocks, scale in pieces]


def with_change(old: Any, w: Tensor) -> QuantizedTensor:
    """`old`, changed to the FP32 values `w`, as when an adapter is merged.

    A trained adapter moves each weight by far less than a step of the grid, and rounding to
    nearest would move it back. Stochastic rounding (Gupta et al., 2015) keeps such a change in
    expectation, and a low-rank one then adds up over a row while the rounding errors do not.
    """
    if isinstance(old, AWQTensor):
        return _with_factors(old, with_change(old.unscaled, w / old.pre_quant_scale))
    largest, scale = largest_magnitude(w), None
    if not math.isfinite(largest):
        raise InputError("the merged weight holds NaN or infinite values")
    if isinstance(old, NVFP4Tensor):
        # Fused siblings share the scale, so it stays unless that clips by over half a step.
        scale = old.global_scale.item()
        if largest * scale > (E2M1.top + 1) * E4M3.top:
            scale = refitted(scale, largest)
    before, new = dequantize(old, torch.float32), nearest(old, w, largest, scale)
    change = (w - before).flatten()
    if dequantize(new, torch.float32).sub_(before).flatten().dot(change) > KEPT * change.dot(
        change
    ):
        return new
    steps = scales = old.scales.float().reshape(-1, 1)
    if isinstance(old, NVFP4Tensor):
        steps = (scales / old.global_scale).view(len(w), -1).repeat_interleave(BLOCK, 1)
    points = _stochastic(torch.where(steps > 0, w / steps, 0), old.grid, hash(largest))
    codes = next(iter(old.format.parts))
    return old.from_parts(old.parts() | {codes: old.encode(points, scales, scales)[codes]})


def _stochastic(u: Tensor, grid: Grid, seed: int) -> Tensor:
    """One of the two neighbouring grid points, the nearer the likelier."""
    size = u.abs().clamp_(max=grid.top)
    power = (size.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=grid.least_normal)
    spacing = power.mul_(grid.magic / 1.5 / 2**23)
    generator = torch.Generator(u.device).manual_seed(seed)
    noise = torch.rand(u.shape, generator=generator, device=u.device)
    below = size.div_(spacing).floor()
    return (below + (noise < size - below)).mul_(spacing).copysign_(u)
