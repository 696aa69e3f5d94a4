"""Backward passes whose squared gradients measure the curvature of the KL to the source.

At the logits that curvature is the covariance of a token drawn from the model's own prediction.
The difference of two draws has the same covariance, twice over, and costs no product with the head.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from nvfp4kit.calibration.model import Mixture, OffloadedModel, check_finite
from nvfp4kit.loading.offload import Linear
from nvfp4kit.models.head import Head, head_input
from nvfp4kit.runtime.moe import Experts

DRAWS = 8


def backpropagate(
    hollow: OffloadedModel, rows: Tensor, seed: int, advance: Callable[[int], None], linear: Linear,
    mixture: Mixture = Experts.forward, at_head: Callable[[Tensor], None] | None = None,
) -> None:  # fmt: skip
    """`linear` and `mixture` run the source, and hook what they want the gradients of. `at_head`
    gets the head's input."""
    head, chance = (
        hollow.head,
        torch.Generator(hollow.device).manual_seed(seed << 20 | hollow.processes.rank),
    )
    with hollow.running(linear, mixture), hollow.differentiable():
        for ids in hollow.chunks(rows, 2, 32):
            hidden = head_input(hollow.model, ids)
            flat = hidden.detach().flatten(0, -2)
            check_finite("its head", flat)
            gradient = torch.cat([_drawn(head, x, chance) for x in flat.split(head.rows)])
            if at_head:
                at_head(flat)
            hidden.backward(gradient.view_as(hidden))
            advance(len(ids) * hollow.processes.size)


def _drawn(head: Head, hidden: Tensor, chance: torch.Generator) -> Tensor:
    chances = head.logits(hidden).softmax(-1, torch.float32)
    rows = head.module.weight[chances.multinomial(DRAWS, True, generator=chance)]
    return (rows[:, ::2] - rows[:, 1::2]).sum(1) * DRAWS**-0.5
