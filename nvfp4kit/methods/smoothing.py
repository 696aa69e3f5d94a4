"""Moves a scale for each channel from one module to the next. Only their rounding changes.

Loud inputs are made quieter and their weights larger, as in AWQ (Lin et al., 2023) and SmoothQuant
(Xiao et al., 2022). Sorting an MLP's inner channels by size as well made the KL worse.
"""

import torch
from torch import Tensor

from nvfp4kit.calibration.model import COLUMNS, ROWS, OffloadedModel
from nvfp4kit.calibration.structure import Feed, Norm
from nvfp4kit.checkpoint.store import Tensors
from nvfp4kit.formats.spec import (
    DENSE,
)
from nvfp4kit.kernels.quantize import finite_largest
from nvfp4kit.models.layers import Layer

# A channel is divided by this power of its loudness over the size of its weights. Inputs that will
# be rounded themselves gain from more.
POWER, POWER_FOR_ROUNDED_INPUTS = 0.1, 0.3
FURTHEST = 64.0


def find_folds(
    hollow: OffloadedModel, feeds: list[Feed], importance: Tensors, activations: bool
) -> Tensors:
    """What `fold` takes: new norms and biases by key, and the changes to each layer."""
    folds, keys = dict[str, Tensor](), {target: key for key, target in hollow.targets.items()}
    power = POWER_FOR_ROUNDED_INPUTS if activations else POWER
    for maker, groups in feeds:
        touched = [*groups, *([hollow.group_of[maker.name]] if isinstance(maker, Layer) else [])]
        if any(g.format is DENSE for g in touched) or f"{maker.module}.weight" not in keys:
            continue
        readers = [layer for group in groups for layer in group.layers]
        loud = _relative(importance[f"inputs/{groups[0].unit}"].to(hollow.device))
        size = _relative(torch.stack([_column_squares(hollow, x) for x in readers]).sum(0))
        factors = ((loud / size) ** power).clamp(1 / FURTHEST, FURTHEST)
        if isinstance(maker, Norm):
            key = keys[f"{maker.module}.weight"]
            folds[key], factors = _divided_norm(hollow.tensor(key), maker.offset, factors)
        else:
            folds[f"{maker.name}/{ROWS}"] = 1 / factors
        if key := keys.get(f"{maker.module}.bias", ""):
            bias = hollow.tensor(key)
            folds[key] = (bias / factors).to(bias.dtype)
        folds |= {f"{layer.name}/{COLUMNS}": factors for layer in readers}
    return folds


def _column_squares(hollow: OffloadedModel, layer: Layer) -> Tensor:
    finite_largest(layer.key, weight := hollow.read(layer))
    return torch.linalg.vector_norm(weight, dim=0, dtype=torch.float32).square()


def _relative(squares: Tensor) -> Tensor:
    """Root mean squares as multiples of their median."""
    return (squares / squares.median().clamp(min=1e-30)).clamp(1e-4, 1e12).sqrt()


def _divided_norm(weight: Tensor, offset: float, factors: Tensor) -> tuple[Tensor, Tensor]:
    """The new weight as it can be stored, and the factors that this really divides by."""
    gain = weight.float() + offset
    new = (gain / factors - offset).to(weight.dtype)
    real = gain / (new.float() + offset)
    usable = real.isfinite() & (real > 0)
    return new.where(usable, weight), real.where(usable, 1.0)


def fold_importance(importance: Tensors, folds: Tensors) -> Tensors:
    """Outputs that were made smaller have larger gradients."""
    changed = {}
    for key, halves in importance.items():
        if (rows := folds.get(f"{key.removeprefix('outputs/')}/{ROWS}")) is not None:
            rows = rows.view(halves.shape[1:3])
            changed[key] = halves / rows[:, :, None] / rows[:, None]
    return importance | changed
