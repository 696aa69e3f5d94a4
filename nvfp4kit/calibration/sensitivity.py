"""What each layer's rounding alone would cost, for all layers from one backward pass.

To second order, noise at a layer's output costs half the mean square of its product with the
gradient there.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nvfp4kit.calibration.gradients import backpropagate
from nvfp4kit.calibration.model import OffloadedModel
from nvfp4kit.models.layers import Layer

# Takes a layer's input and weight in the source, and gives both as they are after rounding.
Rounding = Callable[[Layer, Tensor, Tensor], tuple[Tensor, Tensor]]


class Damage(NamedTuple):
    kl: float  # a token
    error: float  # of the layer's output, relative to its size


def measure_damage(
    hollow: OffloadedModel,
    rows: Tensor,
    seed: int,
    rounded: Rounding,
    advance: Callable[[int], None],
) -> dict[str, Damage]:
    sums = torch.zeros(len(hollow.group_of), 3, device=hollow.device)
    of = dict(zip(hollow.group_of, sums, strict=True))

    @torch.no_grad()
    def noise(layer: Layer, x: Tensor, weight: Tensor, y: Tensor) -> Tensor:
        new_x, new_weight = rounded(layer, x, weight)
        found = F.linear(x, new_weight - weight) if new_x is x else F.linear(new_x, new_weight) - y
        of[layer.name][1:] += torch.stack(
            [z.norm(dtype=torch.float32) for z in (found, y)]
        ).square()
        return found

    def linear(layer: Layer, x: Tensor, bias: Tensor | None) -> Tensor:
        def note(effects: Tensor) -> None:
            of[layer.name][0] += effects.float().square().sum() / 2

        # The gradient of this dial is the product of each token's noise with its own gradient.
        dial, weight = x.new_zeros(*x.shape[:-1], 1, requires_grad=True), hollow.weight(layer)
        dial.register_hook(note)
        y = F.linear(x, weight)
        return (y if bias is None else y + bias).addcmul(dial, noise(layer, x, weight, y))

    def at_head(hidden: Tensor) -> None:
        """The KL itself is at hand here, for a sample of the tokens."""
        if group := hollow.head_group:
            head, x = hollow.head, hidden[:: -(-len(hidden) // hollow.head.rows)]
            weight = head.module.weight
            noise(group.layers[0], x, weight, F.linear(x, weight))
            guess = head.logits(*rounded(group.layers[0], x, weight)).log_softmax(-1, torch.float32)
            kl = F.kl_div(guess, head.logits(x).softmax(-1, torch.float32), reduction="batchmean")
            of[group.name][0] += kl * len(hidden)

    backpropagate(hollow, rows, seed, advance, linear, at_head=at_head)
    return {
        name: Damage(kl / rows.numel(), (error / max(size, 1e-30)) ** 0.5)
        for name, (kl, error, size) in zip(of, hollow.processes.sum(sums).tolist(), strict=True)
    }
