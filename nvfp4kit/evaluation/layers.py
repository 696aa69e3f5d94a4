"""Each quantized layer's error, and its share of the damage, for anyone's checkpoint."""

import torch
from torch import Tensor

from nvfp4kit.calibration.model import OffloadedModel
from nvfp4kit.calibration.sensitivity import measure_damage
from nvfp4kit.checkpoint.layers import read_layer
from nvfp4kit.errors import InputError
from nvfp4kit.evaluation.scores import LayerScore
from nvfp4kit.evaluation.windows import Window
from nvfp4kit.models.layers import Group, Layer, match_layers, match_quantized, with_head
from nvfp4kit.models.source import Source
from nvfp4kit.reporting.progress import Progress, counter
from nvfp4kit.runtime.linear import linear_type

ROWS, LENGTH = 8, 512
CLEAR = 8  # standard errors


def score_layers(
    checkpoint: Source, original: Source, windows: list[Window], rounds: bool,
    device: torch.device, progress: Progress,
) -> list[LayerScore]:  # fmt: skip
    """On the start of a few windows, spread over the text."""
    contents = checkpoint.contents
    stored, shapes = (
        {x.name: x for x in contents.layers},
        {x.name: x.shape for x in contents.layers},
    )
    ours = match_quantized(checkpoint.skeleton, checkpoint.shards.entries, shapes, contents.others)
    by_place = {_place(x): stored[x.name] for x in ours.layers if x.name in stored}
    theirs = with_head(original.skeleton, match_layers(original.skeleton, original.shards.entries))[
        0
    ]
    pairs = {x: by_place[_place(x)] for x in theirs if _place(x) in by_place}
    if len(pairs) < len(stored):
        raise InputError(f"{checkpoint.name} has layers that {original.name} does not")

    def rounded(layer: Layer, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        quantized, scale = read_layer(checkpoint.shards, pairs[layer], device)
        rows, columns = _smoothing(decoded := quantized.dequantize(), weight.float())
        format = quantized.format
        if (
            rounds
            and format in contents.rounded
            and not (scale is None and format.needs_input_scale)
        ):
            x = (linear_type(format).round_inputs(x / columns, scale) * columns).to(x.dtype)
        return x, (decoded / rows / columns).to(weight.dtype)

    hollow = OffloadedModel(original, [Group([x], pairs[x].format) for x in pairs], device)
    full = [
        window.ids[:-1][:LENGTH] for window in windows if len(window.ids) == len(windows[0].ids)
    ]
    taken = torch.stack(full[:: -(-len(full) // ROWS)])
    found = measure_damage(
        hollow, taken, 0, rounded, counter(progress, "Scoring layers", len(taken))
    )
    total = sum(damage.kl for damage in found.values()) or 1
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
    return layer.module, layer.expert and layer.expert[:2], layer.shape


def _smoothing(decoded: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    """The scales [N, 1] and [K] that bring the source's weight nearest to the decoded one.

    A recipe may have moved such scales to or from a neighbour, which is no error.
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
    clear = (xy > 0) & (count * xy.square() > CLEAR**2 * (xx * yy - xy.square()))
    return (xy / xx).where(clear, 1.0)
