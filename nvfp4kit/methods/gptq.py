"""Fits one group's weights to its calibration inputs.

The target is not the source's weight W, but W moved part of the way to the least-squares map from
the inputs as they now are to the source's outputs, as in GPTAQ (Li et al., 2025). That makes up for
some of the error of earlier layers. The target is then rounded with feedback.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from nvfp4kit.calibration.hessian import Moments
from nvfp4kit.distributed import ProcessGroup
from nvfp4kit.formats.spec import BLOCK
from nvfp4kit.kernels.gptq import Rounded, round_with_feedback
from nvfp4kit.methods.factors import Factors, factor

# With plenty of tokens, the target moves this share of the way. All of it would fit their noise.
# Where inputs are rounded, more would shrink the weights to hide that noise, which biases outputs.
CORRECTION, CORRECTION_FOR_ROUNDED_INPUTS = 0.65, 0.4
# Each input's variance is raised by DAMPING times inputs / tokens of itself, and by FLOOR of the
# median one. Each output's is raised by OUTPUT_DAMPING of itself.
DAMPING, FLOOR, OUTPUT_DAMPING = 2.0, 0.05, 0.1
FEW_TOKENS, SINGULAR = "few tokens, so more damping", "a singular Hessian, so damped"


class Fitted(NamedTuple):
    rounded: Rounded
    fallbacks: list[str]


def fit(
    w: Tensor,
    scale: Tensor,
    moments: Moments,
    outputs: Tensor | None,
    fp8: bool,
    share: float,
    processes: ProcessGroup,
) -> Fitted:
    """Round `w * scale`. `outputs` holds two estimates of the curvature within each head.

    The target moves `share` of the way. Each member of the team rounds some heads or rows.
    """
    n, k = w.shape
    hessian, scarcity = moments.hessian(), k / max(moments.tokens, 1)
    columns = _loudest_first(moments.loudness)
    inputs, retried = _damped(hessian[columns[:, None], columns], DAMPING * scarcity)
    del hessian
    correction = share / (1 + 2 * scarcity) * inputs.divide(moments.pull()[:, columns])
    target = correction.add_(w[:, columns]).mul_(scale)
    rows, links = torch.arange(n, device=w.device), w.new_zeros(n, 1, 1)
    if outputs is not None:
        rows, links = _output_links(outputs)
    own = target[processes.share(rows.view(len(links), -1)).flatten()]
    part = round_with_feedback(own, inputs.links, inputs.weights, processes.share(links), fp8)
    found = Rounded(*map(processes.join, part))
    back, left = rows.argsort()[:, None], columns.argsort()
    rounded = Rounded(
        found.points[back, left],
        found.targets[back, left],
        found.scales[back, left[::BLOCK] // BLOCK],
    )
    return Fitted(rounded, [FEW_TOKENS] * (scarcity > 0.5) + [SINGULAR] * retried)


def _loudest_first(loudness: Tensor) -> Tensor:
    """An order that keeps blocks whole. Late inputs have few left to make up for their errors."""
    blocks = loudness.view(-1, BLOCK)
    inside = blocks.argsort(dim=1, descending=True, stable=True)
    order = blocks.sum(1).argsort(descending=True, stable=True)
    return (order[:, None] * BLOCK + inside[order]).flatten()


def _damped(hessian: Tensor, share: float) -> tuple[Factors, bool]:
    """The factors, and whether the Hessian had a dead input or needed more damping."""
    diagonal = hessian.diagonal()
    singular, floor = bool(diagonal.min() <= 0), FLOOR * diagonal.median() + 1e-6 * diagonal.mean()
    diagonal.mul_(1 + share).add_(floor if floor > 0 else 1.0)
    for _ in range(3):
        try:
            return factor(hessian), singular
        except torch.linalg.LinAlgError:
            diagonal *= 1.1
            singular = True
    return factor(diagonal.diag()), True


def _output_links(halves: Tensor) -> tuple[Tensor, Tensor]:
    """The order of the rows, and the links within each head. A head's correlations are trusted as
    far as its two estimates agree on them."""
    _, heads, width, _ = halves.shape
    sizes = halves.mean(0).diagonal(0, 1, 2)
    sizes = sizes + 1e-4 * sizes.mean(1, keepdim=True) + 1e-30
    order = sizes.argsort(dim=1, descending=True, stable=True)
    norms = sizes.sqrt()[:, :, None] * sizes.sqrt()[:, None]
    eye = torch.eye(width, device=halves.device)
    first, second = halves / norms * (1 - eye)
    mean = (first + second) / 2
    trust = (first * second).sum((1, 2)) / mean.square().sum((1, 2)).clamp(min=1e-30)
    curvature = (mean * trust.clamp(0, 1)[:, None, None] + eye * (1 + OUTPUT_DAMPING)) * norms
    each = torch.arange(heads, device=halves.device)[:, None]
    links = factor(curvature[each[:, None], order[:, :, None], order[:, None]]).links
    return (each * width + order).flatten(), links
