"""Distillation's optimizer step for E2M1 codes. As separate ops it takes longer than the passes.

A code's latent value is an int16, in LATENT_STEPS to a code of 1, and stays within LATENT_LIMIT.
Its RMSProp step is divided once more by its block's RMS gradient in codes, over a `typical` one,
which makes it a diagonal natural gradient. A move to the next grid point costs in proportion to the
curvature, so where that is high it does harm, above all to the prediction after the first token.
"""

import torch
from torch import Tensor

from nvfp4kit.formats.grids import E2M1, snap
from nvfp4kit.kernels.ops import body

DECAY, EPSILON = 0.99, 1e-20
MOST_FACTOR = 100.0  # by which that may speed a block up or slow it down
LATENT_STEPS = 4096
LATENT_LIMIT = int(6.4 * LATENT_STEPS)


def running_rms(square: Tensor, gradient: Tensor) -> Tensor:
    """Updates the second moment [..., 1] that the gradient's last axis shares. Gives its root."""
    norm = torch.linalg.vector_norm(gradient, dim=-1, keepdim=True, dtype=torch.float32)
    square.mul_(DECAY).addcmul_(norm, norm, value=(1 - DECAY) / gradient.shape[-1])
    return square.sqrt().add_(EPSILON)


def points_of(latent: Tensor) -> Tensor:
    return snap(torch.div(latent, LATENT_STEPS), E2M1)


def step_codes_torch(
    latent: Tensor, square: Tensor, weight: Tensor, gradient: Tensor, scales: Tensor,
    dither: Tensor, rate: float, typical: float,
) -> None:  # fmt: skip
    rms = running_rms(square, gradient)
    factor = (typical / (rms * scales).add_(EPSILON)).clamp_(1 / MOST_FACTOR, MOST_FACTOR)
    moved = dither.addcmul_(gradient, factor.div_(rms), value=-rate * LATENT_STEPS)
    latent.copy_(moved.floor_().add_(latent).clamp_(-LATENT_LIMIT, LATENT_LIMIT))
    weight.copy_(points_of(latent).mul_(scales))


def step_codes(
    latent: Tensor, square: Tensor, weight: Tensor, gradient: Tensor, scales: Tensor,
    dither: Tensor, rate: float, typical: float,
) -> None:  # fmt: skip
    """Updates the first three. `square` and `scales` are [N, K / 16, 1], and the others have 16 in
    place of that 1. Late moves are smaller than one step, so `dither`, uniform in [0, 1) and spent
    by this, rounds them stochastically."""
    step = body("rmsprop", latent).step_codes if latent.is_cuda else step_codes_torch
    step(latent, square, weight, gradient, scales, dither, rate, typical)
