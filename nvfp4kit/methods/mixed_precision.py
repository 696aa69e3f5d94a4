"""Mixed precision: keep the layers with the highest sensitivity in a wider format.

Two things ask for it. A budget of bits is spent where it saves most KL on text. And a few layers
build massive activations (Sun et al., 2024) on the first token, or cancel them again in a late
block. Rounding breaks that cancellation and destroys the first prediction, which a mean over
tokens hardly shows, so those layers are found by their sensitivity on the first token alone.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import islice, pairwise

import torch
from torch import Tensor

from nvfp4kit import kernels
from nvfp4kit.calibration.model import OffloadedModel, Rows
from nvfp4kit.calibration.replay import parts_of
from nvfp4kit.calibration.sensitivity import measure_sensitivity
from nvfp4kit.checkpoint.store import Store, Tensors
from nvfp4kit.formats.nvfp4 import NVFP4Tensor, global_scale_for
from nvfp4kit.formats.spec import NVFP4, Format
from nvfp4kit.kernels.quantize import finite_largest, pack
from nvfp4kit.models.layers import Layer
from nvfp4kit.recipe.schema import Recipe

# A unit is widened if rounding it alone would cost the first prediction this many nats.
FIRST_TOKEN_KL = 0.1
# The bytes of each unit, in each format that it can have, narrowest first.
Costs = Mapping[str, Mapping[Format, int]]


def unit_sensitivity(
    model: OffloadedModel, rows: Rows, recipe: Recipe, trial: Store | None,
    advance: Callable[[int], None],
) -> Tensors:  # fmt: skip
    """For each unit, the KL a token that rounding it alone to NVFP4 would cost.

    Layers are rounded as they are in `trial`, or else without data.
    """

    def quantized(layer: Layer, x: Tensor) -> Tensor:
        group = model.group_of[layer.name]
        if trial and group.format is NVFP4 and group.name in trial:
            parts = parts_of(layer, trial[group.name], x.device)
        else:
            weight = model.read(layer)
            parts = pack(weight, finite_largest(layer.key, weight), "search")
        if recipe.activations and x.numel():
            scale = x.new_tensor([global_scale_for(x.abs().max().item())], dtype=torch.float32)
            x = kernels.round_to_nvfp4(x, scale)
        return kernels.nvfp4_matmul(x, NVFP4Tensor.from_parts(parts))

    totals = defaultdict[str, float](float)
    for name, found in measure_sensitivity(model, rows, recipe.seed, quantized, advance).items():
        totals[model.group_of[name].unit] += found.kl
    return {unit: torch.tensor(kl) for unit, kl in totals.items()}


def protect_first_token(
    costs: Costs, sensitivity: Mapping[str, Tensor], spare: float, learns: bool
) -> dict[str, Format]:
    """The units that carry massive activations, each in a wider format. The worst come first,
    while there are `spare` bytes beyond NVFP4's.

    FP8 is enough for a method that `learns`, since it makes up for what is left. Rounding to
    nearest in FP8 can miss a lone huge weight by as much as NVFP4 does, so others go on to dense.
    """
    steps = []
    for unit, sizes in costs.items():
        if (kl := float(sensitivity.get(unit, 0))) > FIRST_TOKEN_KL:
            wider = islice(pairwise(sizes), 1 if learns else None)
            steps += [(kl * old.squared_error, unit, old, new) for old, new in wider]
    return _widen(costs, {}, steps, spare)


def spend_bits(
    costs: Costs, sensitivity: Mapping[str, Tensor], widened: Mapping[str, Format], spare: float
) -> dict[str, Format]:
    """The units to widen, those given included. Steps that save most KL for their bytes come
    first, while there are `spare` bytes."""
    steps = []
    for unit, sizes in costs.items():
        for old, new in pairwise(sizes):
            saved = float(sensitivity.get(unit, 0)) * (old.squared_error - new.squared_error)
            steps.append((saved / max(sizes[new] - sizes[old], 1), unit, old, new))
    return _widen(costs, widened, steps, spare)


def _widen(
    costs: Costs, widened: Mapping[str, Format], steps: list[tuple[float, str, Format, Format]],
    spare: float,
) -> dict[str, Format]:  # fmt: skip
    chosen = dict(widened)
    spare -= sum(costs[unit][format] - costs[unit][NVFP4] for unit, format in chosen.items())
    for _, unit, old, new in sorted(steps, key=lambda step: -step[0]):
        extra = max(costs[unit][new] - costs[unit][old], 1)
        # A checkpoint with no NVFP4 layer left would be of another format.
        last = old is NVFP4 and len(chosen) + 1 == len(costs)
        if chosen.get(unit, NVFP4) is old and extra <= spare and not last:
            chosen[unit] = new
            spare -= extra
    return chosen
