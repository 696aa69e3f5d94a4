"""How much each token's output of each layer matters, and in attention, along which directions.

A token counts as the length of its gradient. The square of that would be the true curvature, but
then a few tokens would decide everything.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from nvfp4kit.calibration.gradients import backpropagate
from nvfp4kit.calibration.model import OffloadedModel
from nvfp4kit.checkpoint.store import Tensors
from nvfp4kit.models.layers import Group, Layer
from nvfp4kit.runtime.moe import Experts

WIDEST_HEAD = 128


def measure_importance(
    hollow: OffloadedModel, rows: Tensor, seed: int, advance: Callable[[int], None]
) -> Tensors:
    """`tokens/<unit>` is [rows, tokens], and `inputs/<unit>` the mean square of each input.
    `outputs/<layer>` is [2, heads, width, width]: the gradients' second moments within each head,
    for two halves of the tokens."""
    tokens, outputs = defaultdict[str, list[Tensor]](list), dict[str, Tensor]()
    current = dict[str, Tensor]()

    def note(unit: str, gradient: Tensor) -> Tensor:
        length = gradient.flatten(0, -2).norm(dim=1, dtype=torch.float32)
        known = current.get(unit)
        current[unit] = (
            length + known if known is not None and known.shape == length.shape else length
        )
        return length

    def note_layer(layer: Layer, gradient: Tensor) -> None:
        group = hollow.group_of[layer.name]
        length = note(group.unit, gradient)
        if width := head_width(hollow, group):
            tamed = gradient.flatten(0, -2) * length.clamp(min=1e-30)[:, None] ** -0.5
            halves = tamed[: len(tamed) // 2 * 2].view(2, -1, layer.shape[0] // width, width)
            key, halves = f"outputs/{layer.name}", halves.transpose(1, 2)
            outputs[key] = halves.mT @ halves + outputs.get(key, 0)

    def linear(layer: Layer, x: Tensor, bias: Tensor | None) -> Tensor:
        y, group = hollow.as_source(layer, x, bias), hollow.group_of[layer.name]
        if layer is group.layers[0] and not layer.expert:
            _add_loudness(outputs, f"inputs/{group.unit}", x.detach())
        if y.requires_grad and not layer.expert:
            y.register_hook(partial(note_layer, layer))
        return y

    def mixture(module: Experts, *inputs: Tensor) -> Tensor:
        def note_mixture(gradient: Tensor) -> None:
            note(hollow.mixtures[module], gradient)

        y = Experts.forward(module, *inputs)
        y.register_hook(note_mixture)
        return y

    def collect(count: int) -> None:
        for unit, weights in current.items():
            if len(weights) * hollow.processes.size == count * rows.shape[1]:
                tokens[unit].append(weights.view(-1, rows.shape[1]))
        current.clear()
        advance(count)

    backpropagate(hollow, rows, seed, collect, linear, mixture)
    own = {f"tokens/{unit}": torch.cat(parts) for unit, parts in tokens.items()} | outputs
    members, found = hollow.processes.gather({key: x.cpu() for key, x in own.items()}), {}
    for key in members[0]:
        parts = [member[key] for member in members if key in member]
        if not key.startswith("tokens/"):
            found[key] = torch.stack(parts).sum(0)
        elif (joined := torch.cat(parts)).shape == rows.shape:
            found[key] = joined
    return found


def _add_loudness(sums: Tensors, key: str, x: Tensor) -> None:
    """Each token counts alike, or the few with huge activations would be all that is heard."""
    squares = x.flatten(0, -2)[::3].float().square()
    sums[key] = squares.sum(1).clamp(min=1e-30) ** -1 @ squares + sums.get(key, 0)


def head_width(hollow: OffloadedModel, group: Group) -> int:
    """How many outputs to round together, or 0. Outside attention that gains little."""
    config = hollow.source.config.get_text_config()
    heads = getattr(config, "num_attention_heads", None)
    if not (isinstance(heads, int) and re.search("attn|attention", group.unit.lower())):
        return 0
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    width = math.gcd(width, *(layer.shape[0] for layer in group.layers))
    return max(part for part in range(1, WIDEST_HEAD + 1) if width % part == 0)
