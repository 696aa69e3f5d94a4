"""Learns W4A4's smoothing scales by gradient descent, as OmniQuant does (Shao et al., 2024).

The loss is the KL that rounding would cost, to second order: each input's expected squared error
times its squared gradient. No rule from channel sizes finds its minimum, since the largest element
of a block is rounded far more finely than the rest. A channel that matters should be its block's
largest, but only just.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nvfp4kit.calibration.batches import total_tokens
from nvfp4kit.calibration.fisher import backpropagate
from nvfp4kit.calibration.model import OffloadedModel, Rows
from nvfp4kit.calibration.structure import Feed
from nvfp4kit.formats.spec import BLOCK
from nvfp4kit.models.layers import Layer

ROWS, STEP_TOKENS, RATE = 64, 512, 0.04
# The weights' error is judged on so many of their rows, and starts as this share of the inputs'.
WEIGHT_ROWS, WEIGHT_SHARE = 256, 0.25
# A token that matters more than this many average ones counts for the square root of the excess.
OUTLIER = 4.0
# Squared errors, in units of the square of a block's largest magnitude: of that element, from the
# E4M3 scale, and a fit to E2M1's of the others, as FLOOR + GROWTH * size^3.
TOP_ERROR, FLOOR, GROWTH = 7e-4, 5.8e-4, 0.011


def expected_error(sizes: Tensor) -> Tensor:
    """The mean squared error of rounding magnitudes near these to NVFP4. Which one is its block's
    largest is left soft, so that the gain from becoming that has a gradient."""
    blocks = sizes.unflatten(-1, (-1, BLOCK))
    top = blocks.amax(-1, keepdim=True) + 1e-15
    size = blocks / top
    square = size.square()
    is_top = square.square().square()
    is_top = is_top / is_top.sum(-1, keepdim=True).clamp(min=1)
    error = torch.minimum(square, FLOOR + GROWTH * square * size)  # The least are flushed to zero.
    return ((error + is_top * (TOP_ERROR - error)) * top.square()).flatten(-2)


class _Scales:
    """One feed's, with their optimizer."""

    def __init__(self, model: OffloadedModel, feed: Feed, start: Tensor, steps: float) -> None:
        weight = torch.cat([model.read(x) for group in feed.readers for x in group.layers])
        self._weight = weight[:: max(len(weight) // WEIGHT_ROWS, 1)].float().abs()
        self._feed, self._steps, self._done = feed, steps, 0
        self._importance: Tensor | None = None  # of each column of the weight
        self._typical = start.new_zeros(())  # the mean loss of the inputs so far
        self.log = start.log().requires_grad_()
        self._optimizer = torch.optim.Adam([self.log], RATE, eps=1e-20)

    def observe(self, x: Tensor, gradient: Tensor) -> None:
        x, gradient = x.flatten(0, -2), gradient.flatten(0, -2)
        parts = max(round(len(x) / STEP_TOKENS), 1)
        for part in range(parts):
            self._step(x[part::parts].float().abs(), gradient[part::parts].float().square())

    @torch.enable_grad()
    def _step(self, sizes: Tensor, fisher: Tensor) -> None:
        matters = fisher.sum(1, keepdim=True) * sizes.square().sum(1, keepdim=True)
        fisher = fisher * (matters / (OUTLIER * matters.mean() + 1e-30)).clamp(min=1).rsqrt()
        s = self._feed.spread(self.log.exp())
        of_inputs = (expected_error(sizes / s) * fisher).mean(0) @ s.square()
        of_weights = expected_error(self._weight * s).mean(0) / s.square()
        if self._importance is None:
            # GPTQ spreads a column's error over others, so its size counts less than squared.
            rms = (sizes / (sizes.norm(dim=1, keepdim=True) + 1e-30)).square().mean(0).sqrt()
            self._importance = (WEIGHT_SHARE * rms / (of_weights @ rms + 1e-30)).detach()
        self._typical = self._typical.lerp(of_inputs.detach(), 1 / (self._done + 1))
        loss = of_inputs / (self._typical + 1e-30) + of_weights @ self._importance
        self.log.grad = torch.autograd.grad(loss, self.log)[0].nan_to_num_(0, 0, 0)
        self._optimizer.param_groups[0]["lr"] = RATE * max(1 - self._done / self._steps, 0.02)
        self._optimizer.step()
        self._done += 1


class _Observed(torch.autograd.Function):
    """The identity. It saves x as any op does, so that gradient checkpointing can drop it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, observe: Callable[[Tensor, Tensor], None]) -> Tensor:
        ctx.observe = observe
        ctx.save_for_backward(x)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        ctx.observe(ctx.saved_tensors[0].detach(), gradient)
        return gradient, None


def learn_scales(
    model: OffloadedModel, feeds: list[Feed], scales: list[Tensor], rows: Rows, seed: int,
    advance: Callable[[int], None],
) -> list[Tensor]:  # fmt: skip
    """Better scales for each feed. Each process learns on its own rows, and they take the mean."""
    steps = total_tokens(rows) / STEP_TOKENS / model.processes.size
    learned = [_Scales(model, feed, s, steps) for feed, s in zip(feeds, scales, strict=True)]
    of_layer = {
        layer.name: own
        for feed, own in zip(feeds, learned, strict=True)
        for group in feed.readers
        for layer in group.layers
    }
    last: tuple[Tensor, Tensor] | None = None

    def linear(layer: Layer, x: Tensor, bias: Tensor | None) -> Tensor:
        nonlocal last
        if own := of_layer.get(layer.name):
            # A feed's readers take one tensor, so their gradients are summed before it is seen.
            if last is None or last[0] is not x:
                last = x, _Observed.apply(x, own.observe)
            x = last[1]
        return model.source_linear(layer, x, bias)

    backpropagate(model, rows, seed, advance, linear)
    return [(model.processes.sum(x.log.detach()) / model.processes.size).exp() for x in learned]
