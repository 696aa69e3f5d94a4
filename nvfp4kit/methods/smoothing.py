"""Smoothing, as in SmoothQuant (Xiao et al., 2022) and AWQ (Lin et al., 2023).

Each input channel of a layer is divided by s, in the norm or layer that makes it, and its column
of the weight is multiplied by s. The model's function stays the same, and only its rounding
changes. With s = (activation RMS / weight RMS) ^ ALPHA, channels with large activations get finer
rounding. Sorting an MLP's inner channels by size as well made the KL worse. For W4A4 this rule is
only where learned_smoothing.py starts.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from nvfp4kit.calibration.model import COLUMNS, ROWS, OffloadedModel
from nvfp4kit.calibration.structure import Feed, Norm
from nvfp4kit.checkpoint.store import Tensors
from nvfp4kit.formats.spec import DENSE
from nvfp4kit.kernels.quantize import finite_largest
from nvfp4kit.methods.rtn import is_fp4
from nvfp4kit.models.layers import Layer

# Inputs that will be quantized themselves gain from more smoothing.
ALPHA, W4A4_ALPHA = 0.1, 0.3
LARGEST_FACTOR = 64.0


def smoothable(model: OffloadedModel, feeds: list[Feed]) -> list[Feed]:
    """Those whose layers are all to be rounded. Weights that cast exactly would no longer."""
    targets, kept = set(model.targets.values()), []
    for feed in feeds:
        own = [feed.producer] if isinstance(feed.producer, Layer) else []
        groups = [model.group_of[x.name] for x in own + feed.readers]
        stored = f"{feed.producer.module}.weight" in targets
        if stored and not any(x.format is DENSE or is_fp4(model.read(x.layers[0])) for x in groups):
            kept.append(feed)
    return kept


def scales_by_rule(model: OffloadedModel, feed: Feed, fisher: Tensors, activations: bool) -> Tensor:
    """s, for each of the feed's channels."""
    readers = [layer for group in feed.readers for layer in group.layers]
    inputs = fisher[f"inputs/{feed.readers[0].unit}"].to(model.device)
    weights = torch.stack([_column_squares(model, x) for x in readers]).sum(0)
    ratio = _relative_rms(feed.summed(inputs)) / _relative_rms(feed.summed(weights))
    return ratio ** (W4A4_ALPHA if activations else ALPHA)


def smoothing_changes(model: OffloadedModel, feeds: list[Feed], scales: list[Tensor]) -> Tensors:
    """What `OffloadedModel.rescale` takes: new norms and biases by key, and each layer's scales."""
    changes = Tensors()
    keys = {target: key for key, target in model.targets.items()}
    for feed, wanted in zip(feeds, scales, strict=True):
        producer, s = feed.producer, wanted.clamp(1 / LARGEST_FACTOR, LARGEST_FACTOR)
        if isinstance(producer, Norm):
            key = keys[f"{producer.module}.weight"]
            changes[key], s = _divided_norm(model.tensor(key), producer.offset, s)
            divisors = s
        else:
            divisors = F.pad(s, (producer.shape[0] - len(s), 0), value=1.0)
            changes[f"{producer.name}/{ROWS}"] = 1 / divisors
        if key := keys.get(f"{producer.module}.bias", ""):
            bias = model.tensor(key)
            changes[key] = (bias / divisors).to(bias.dtype)
        readers = (layer for group in feed.readers for layer in group.layers)
        changes |= {f"{layer.name}/{COLUMNS}": feed.spread(s).clone() for layer in readers}
    return changes


def _column_squares(model: OffloadedModel, layer: Layer) -> Tensor:
    weight = model.read(layer)
    finite_largest(layer.key, weight)  # which refuses NaN and infinities
    return torch.linalg.vector_norm(weight, dim=0, dtype=torch.float32).square()


def _relative_rms(squares: Tensor) -> Tensor:
    """As multiples of their median."""
    return (squares / squares.median().clamp(min=1e-30)).clamp(1e-4, 1e12).sqrt()


def _divided_norm(weight: Tensor, offset: float, s: Tensor) -> tuple[Tensor, Tensor]:
    """The new weight as it can be stored, and the factors that this really divides by."""
    gain = weight.float() + offset
    new = (gain / s - offset).to(weight.dtype)
    real = gain / (new.float() + offset)
    usable = real.isfinite() & (real > 0)
    return new.where(usable, weight), real.where(usable, 1.0)


def smoothed_fisher(fisher: Tensors, changes: Tensors) -> Tensors:
    """Outputs that were made smaller have larger gradients."""
    changed = {}
    for key, halves in fisher.items():
        if (rows := changes.get(f"{key.removeprefix('outputs/')}/{ROWS}")) is not None:
            rows = rows.view(halves.shape[1:3])
            changed[key] = halves / rows[:, :, None] / rows[:, None]
    return fisher | changed
