"""Each quantized layer's error, and its share of the sensitivity, for anyone's checkpoint."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from nvfp4kit.calibration.model import OffloadedModel
from nvfp4kit.calibration.sensitivity import measure_sensitivity
from nvfp4kit.checkpoint.layers import read_layer
from nvfp4kit.errors import InputError
from nvfp4kit.evaluation.scores import LayerScore
from nvfp4kit.evaluation.windows import Window
from nvfp4kit.formats.spec import PRE_SCALE
from nvfp4kit.models.layers import Group, Layer
from nvfp4kit.models.source import Source
from nvfp4kit.reporting.progress import Progress, counter
from nvfp4kit.runtime.linear import linear_type

ROWS, LENGTH = 8, 512
# A scale counts as moved by smoothing if its estimate is this many standard errors from zero.
SIGNIFICANT = 8


def score_layers(
    checkpoint: Source, original: Source, windows: list[Window], quantize_activations: bool,
    device: torch.device, progress: Progress,
) -> list[LayerScore]:  # fmt: skip
    """On the start of a few windows, spread over the text."""
    contents = checkpoint.contents
    rounded = contents.rounded_layers if quantize_activations else set()
    stored = {layer.name: layer for layer in contents.layers}
    by_place = {
        _place(x): stored[x.name] for x in checkpoint.packed_match.layers if x.name in stored
    }
    pairs = {x: by_place[_place(x)] for x in original.match.linears if _place(x) in by_place}
    if len(pairs) < len(stored):
        raise InputError(f"{checkpoint.name} has layers that {original.name} does not")
    groups = [Group([layer], own.format) for layer, own in pairs.items()]
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    model = OffloadedModel(original, groups, device, dtype)

    def quantized(layer: Layer, x: Tensor) -> Tensor:
        weight, scale = read_layer(checkpoint.shards, pairs[layer], device)
        decoded = weight.dequantize()
        rows, columns = _smoothing(decoded, model.read(layer).float())
        if pairs[layer].name in rounded:
            seen = columns / getattr(weight, PRE_SCALE, 1)
            x = (linear_type(weight.format).round_inputs(x / seen, scale) * seen).to(dtype)
        return F.linear(x, (decoded / rows / columns).to(dtype))

    full = [x.ids[:-1][:LENGTH] for x in windows if len(x.ids) == len(windows[0].ids)]
    taken = torch.stack(full[:: math.ceil(len(full) / ROWS)])
    advance = counter(progress, "Scoring layers", len(taken))
    found = measure_sensitivity(model, taken, 0, quantized, advance)
    total = sum(sensitivity.kl for sensitivity in found.values()) or 1
    return [
        LayerScore(
            name=own.name,
            format=own.format.name,
            error=found[x.name].error,
            share=found[x.name].kl / total,
        )
        for x, own in pairs.items()
    ]


def _place(layer: Layer) -> tuple:
    """Identifies a layer in the model, whatever a checkpoint calls it."""
    return layer.module, layer.expert and layer.expert[:2], layer.shape


def _smoothing(decoded: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    """The scales [N, 1] and [K] that bring the source's weight nearest to the decoded one.

    It is a rank-1 fit by alternating least squares. Smoothing may have moved such scales to or from
    a neighbour, which is no error.
    """
    products, squares, powers = decoded * source, source.square(), decoded.square()
    rows = torch.ones_like(source[:, 0])
    for _ in range(3):
        columns = _slope(rows @ products, rows.square() @ squares, powers.sum(0), len(rows))
        columns = columns / columns.median()
        rows = _slope(products @ columns, squares @ columns.square(), powers.sum(1), len(columns))
    return rows[:, None], columns


def _slope(xy: Tensor, xx: Tensor, yy: Tensor, count: int) -> Tensor:
    """By least squares. It is 1 where the rounding hides it, as for the smallest weights."""
    significant = (xy > 0) & (count * xy.square() > SIGNIFICANT**2 * (xx * yy - xy.square()))
    return (xy / xx).where(significant, 1.0)
