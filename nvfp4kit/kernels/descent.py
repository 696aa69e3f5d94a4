"""Greedy coordinate descent on GPTQ's loss tr(G E H E^T), as in CDQuant (Nair and Suggala, 2024).

Error feedback passes an error only to later elements. But E2M1's steps are up to four times as fine
for small weights as for large ones, so an earlier small weight can often absorb it too. In each row
the move to another grid point that lowers the loss most is made, until none does. Scales stay.
"""

import math

import torch
from torch import Tensor

from nvfp4kit.formats.grids import E2M1, snap
from nvfp4kit.formats.spec import BLOCK
from nvfp4kit.kernels.ops import body

# A kernel holds so many columns of a row, and moves at most this share of them.
PANEL, MOST_MOVED = 2048, 1 / 32
# Rows that G links move in so many turns. Those of one turn do not see each other's moves.
TURNS = 6
# From this value up, they never correct an error twice over, which would make it grow.
SHARING = 0.5


def descend_panel_torch(
    points: Tensor, errors: Tensor, scales: Tensor, gradient: Tensor, h: Tensor, start: int,
    moves: int,
) -> None:  # fmt: skip
    """Moves `points` [N, K], and `errors` with them, in the columns from `start` for which
    `gradient` is given. That is errors @ h, and is spent."""
    own, each = slice(start, start + gradient.shape[1]), torch.arange(len(points))
    steps, h = scales.repeat_interleave(BLOCK, 1)[:, own], h[own, own]
    for _ in range(moves):
        wanted = snap(points[:, own] + gradient / (h.diagonal() * steps), E2M1)
        changes = (wanted - points[:, own]) * steps
        gain, column = (changes * (2 * gradient - changes * h.diagonal())).max(1)
        change = changes[each, column].where(gain > 0, 0)
        points[each, start + column] += change / steps[each, column]
        errors[each, start + column] -= change
        gradient -= change[:, None] * h[column]


def descend(
    w: Tensor, points: Tensor, scales: Tensor, h: Tensor, g: Tensor | None, sweeps: int
) -> None:
    """Moves E2M1 `points` [N, K], with block `scales`, nearer to FP32 w. `h` is [K, K], and any
    `g` is [groups, rows, rows]."""
    n, k = w.shape
    groups, height = (n, 1) if g is None else g.shape[:2]
    errors, h = _errors(w, points, scales), h.contiguous()
    errors, points = errors.view(groups, height, k), points.view(groups, height, k)
    scales = scales.view(groups, height, k // BLOCK)
    turns = [slice(turn, None, TURNS) for turn in range(min(TURNS, height) if n else 0)]
    for rows, links in [(x, None if g is None else _links(g, x)) for x in turns] * sweeps:
        mixed = (errors if links is None else links @ errors).flatten(0, 1)
        moved, steps = (x[:, rows].flatten(0, 1).contiguous() for x in (points, scales))
        before = None if links is None else mixed.clone()
        for start in range(0, k, PANEL):
            gradient = mixed @ h[:, start : start + PANEL]
            moves = math.ceil(MOST_MOVED * gradient.shape[1])
            body("descent", w).descend_panel(moved, mixed, steps, gradient, h, start, moves)
        if before is not None:
            errors[:, rows] += mixed.sub_(before).view(groups, -1, k)
            points[:, rows] = moved.view(groups, -1, k)


def newton_steps(w: Tensor, points: Tensor, scales: Tensor, h: Tensor, g: Tensor | None) -> Tensor:
    """How far each point alone would move, in codes, if there were no grid."""
    steps = (_errors(w, points, scales) @ h).div_(h.diagonal())
    if g is not None:
        links = g / g.diagonal(0, 1, 2)[..., None]
        steps = (links @ steps.view(*g.shape[:2], len(h))).flatten(0, 1)
    return steps.div_(scales.repeat_interleave(BLOCK, 1))


def _errors(w: Tensor, points: Tensor, scales: Tensor) -> Tensor:
    return scales.repeat_interleave(BLOCK, 1).mul_(points).neg_().add_(w)


def _links(g: Tensor, rows: slice) -> Tensor:
    """With the others fixed, each of these rows has GPTQ's loss for this mix of all the errors.
    They would all correct an error that they share, so each takes only a part of that."""
    own = g[:, rows, rows]
    shared = own.diagonal(0, 1, 2).diag_embed().lerp_(own, SHARING)
    return torch.cholesky_solve(g[:, rows], torch.linalg.cholesky(shared))
