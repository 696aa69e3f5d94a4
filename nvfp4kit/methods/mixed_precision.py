"""Spends a budget of bits on the layers where rounding costs the most KL."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import pairwise

import torch
from torch import Tensor

from nvfp4kit import kernels
from nvfp4kit.calibration.model import OffloadedModel
from nvfp4kit.calibration.sensitivity import measure_damage
from nvfp4kit.calibration.stored import decoded, parts_of
from nvfp4kit.checkpoint.store import Store, Tensors
from nvfp4kit.formats.spec import (
    NVFP4,
    Format,
)
from nvfp4kit.kernels.quantize import finite_largest, global_scale_for, quantize_tensor
from nvfp4kit.models.layers import Layer
from nvfp4kit.recipe.schema import Recipe

ROWS = 32


def measure_sensitivity(
    hollow: OffloadedModel,
    rows: Tensor,
    recipe: Recipe,
    trial: Store,
    advance: Callable[[int], None],
) -> Tensors:
    """For each unit, the KL a token that rounding it alone to NVFP4 would cost.

    Layers are rounded as they are in `trial`, or else without data.
    """

    def rounded(layer: Layer, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        finite_largest(layer.key, weight)
        if (name := hollow.group_of[layer.name].name) in trial:
            weight = decoded(parts_of(layer, trial[name], x.device), x.dtype, False).weight
        else:
            weight = quantize_tensor(weight).dequantize(x.dtype)
        if recipe.activations and x.numel():
            scale = x.new_tensor([global_scale_for(x.abs().max().item())], dtype=torch.float32)
            x = kernels.round_to_nvfp4(x, scale)
        return x, weight

    totals = defaultdict[str, float](float)
    for name, damage in measure_damage(hollow, rows, recipe.seed, rounded, advance).items():
        totals[hollow.group_of[name].unit] += damage.kl
    return {unit: torch.tensor(kl) for unit, kl in totals.items()}


def spend(
    costs: Mapping[str, Mapping[Format, int]], sensitivity: Mapping[str, Tensor], spare: float
) -> dict[str, Format]:
    """A format for each unit, given its bytes in each, narrowest first. The widenings that save
    most KL for their bytes come first, while there are `spare` bytes beyond NVFP4's."""
    chosen, wider = dict[str, Format].fromkeys(costs, NVFP4), []
    for unit, sizes in costs.items():
        kl = float(sensitivity.get(unit, 0))
        for old, new in pairwise(sizes):
            extra = max(sizes[new] - sizes[old], 1)
            wider.append(
                (kl * (old.squared_error - new.squared_error) / extra, unit, old, new, extra)
            )
    for _, unit, old, new, extra in sorted(wider, key=lambda step: -step[0]):
        # A checkpoint with no NVFP4 layer left would be of another format.
        last = old is NVFP4 and list(chosen.values()).count(old) == 1
        if chosen[unit] == old and extra <= spare and not last:
            chosen[unit], spare = new, spare - extra
    return chosen  # type: ignore[return-value]
