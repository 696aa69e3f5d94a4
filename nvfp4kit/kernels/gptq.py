"""GPTQ's error feedback: rounds a weight so that later elements absorb earlier ones' errors.

With errors E = W - Q, this seeks the least tr(G E H E^T). H is over the inputs, as in GPTQ (Frantar
et al., 2022), and G is over groups of outputs, as in YAQA (Tseng et al., 2025). Given H = M D M^T
and G = L D' L^T, with M and L upper triangular and ones on their diagonals, the loss is a weighted
sum of the squares of L^T E M. Each element of that holds one new error and only earlier ones, so
it is what that element's rounding leaves.

Every block of 16 is rounded once for each of TRIES scales, and keeps the one that leaves least.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from nvfp4kit.formats.grids import E4M3, Grid, snap
from nvfp4kit.formats.nvfp4 import HIGHEST_SCALE_BYTE, LOWEST_SCALE_BYTE
from nvfp4kit.formats.spec import BLOCK
from nvfp4kit.kernels.ops import body

# The scales to try, in E4M3 steps from the one that maps a block's largest target to 6.
FIRST_SHIFT, TRIES = -4, 16
# GPTQ's lazy batch updates: one kernel rounds this many columns.
# A matrix product then passes their errors to the rest.
PANEL = 64
_SNAPPED = 1 << 24  # elements at a time, which bounds the temporaries
# A kernel takes a group's rows one after another. Taller groups are rounded in so many stages.
TALLEST_GROUP, STAGES = 128, 12


class Rounded(NamedTuple):
    points: Tensor  # [N, K], on the grid
    scales: Tensor  # [N, K / 16], E4M3 numbers as floats. Without block scales, all 1


def round_panel_torch(
    targets: Tensor, errors: Tensor, scales: Tensor, m: Tensor, d: Tensor, outputs: Tensor,
    start: int, end: int, grid: Grid, scaled: bool,
) -> None:  # fmt: skip
    """Round the columns from `start` to `end`. There `errors` comes in holding the weights."""
    groups, height, _ = outputs.shape
    shifts, each = torch.arange(TRIES, device=m.device) + FIRST_SHIFT, torch.arange(groups)
    for first in range(start, end, BLOCK):
        block, passed = slice(first, first + BLOCK), m.new_zeros(groups, height, BLOCK)
        for row in range(height):
            rows, carry = slice(row, None, height), (outputs[:, :, row, None] * passed).sum(1)
            t = targets[rows, block] + errors[rows, start:first] @ m[start:first, block] + carry
            byte = snap(t.abs().amax(1) / 6, E4M3).to(torch.float8_e4m3fn).view(torch.uint8)
            tries = (byte + shifts[:, None]).clamp(LOWEST_SCALE_BYTE, HIGHEST_SCALE_BYTE)
            tries = tries.to(torch.uint8).view(torch.float8_e4m3fn).float() ** scaled
            t, w = t.repeat(TRIES, 1, 1), errors[rows, block].clone()
            q = torch.empty_like(t)
            for j in range(BLOCK):
                q[..., j] = snap(t[..., j] / tries, grid) * tries
                t += (w[:, j] - q[..., j])[..., None] * m[first + j, block]
            best = ((t - q).square() @ d[block]).argmin(0), each
            targets[rows, block], errors[rows, block] = t[best], w - q[best]
            scales[rows, first // BLOCK], passed[:, row] = tries[best], t[best] - q[best] - carry


def round_with_feedback(
    w: Tensor, m: Tensor, d: Tensor, outputs: Tensor | None, grid: Grid, scaled: bool
) -> Rounded:
    """Round FP32 w [N, K], whose tensor scale or row scales are applied already, to the grid.

    `m` [K, K] is M and `outputs` [groups, rows, rows] is L, both with zeros on their diagonals.
    `scaled` says whether each block of 16 has an E4M3 scale, as in NVFP4.
    """
    if outputs is not None and outputs.shape[1] > TALLEST_GROUP:
        return _round_in_stages(w, m, d, outputs, grid, scaled)
    (n, k), w, m, d = w.shape, w.contiguous(), m.contiguous(), d.contiguous()
    outputs = w.new_zeros(n, 1, 1) if outputs is None else outputs.contiguous()
    targets, errors, scales = w.clone(), w.clone(), w.new_empty(n, k // BLOCK)
    for start in range(0, k if n else 0, PANEL):
        end = min(start + PANEL, k)
        body("gptq", w).round_panel(
            targets, errors, scales, m, d, outputs, start, end, grid, scaled
        )
        targets[:, end:].addmm_(errors[:, start:end], m[start:end, end:])
    points = errors.neg_().add_(w).view(n, k // BLOCK, BLOCK).div_(scales[..., None]).view(n, k)
    for rows in points.split(max(_SNAPPED // k, 1)):
        rows.copy_(snap(rows, grid))
    return Rounded(points, scales)


def _round_in_stages(
    w: Tensor, m: Tensor, d: Tensor, outputs: Tensor, grid: Grid, scaled: bool
) -> Rounded:
    """Block LDL over the outputs: the rows of a stage are rounded side by side, and absorb the
    errors of earlier stages. That keeps all but about 1 / STAGES of the gain."""
    (groups, height, _), k = outputs.shape, w.shape[1]
    errors, stages = w.view(groups, height, k).clone(), []
    for start, end in pairwise(height * stage // STAGES for stage in range(STAGES + 1)):
        own, links = errors[:, start:end], outputs[:, :end, start:end].mT
        carry = links[..., :start] @ errors[:, :start]
        options = {"upper": False, "unitriangular": True}
        target = torch.linalg.solve_triangular(links[..., start:], carry, **options).add_(own)
        found = round_with_feedback(target.flatten(0, 1), m, d, None, grid, scaled)
        stages.append(Rounded(*(x.unflatten(0, own.shape[:2]) for x in found)))
        own -= stages[-1].points * stages[-1].scales.repeat_interleave(BLOCK, 2)
    del errors, own
    return Rounded(*(torch.cat(parts, 1).flatten(0, 1) for parts in zip(*stages, strict=True)))
