"""GPTQ (Frantar et al., 2022): round the columns in turn, and let later ones absorb each error.

For a group's weight W, with the Hessian H and the drift of calibration/hessian.py:

1. Damp H, reorder it by act-order, and factor it as M D M^T (LDL, as in QuIP; Chee et al., 2023).
2. Move the target from W to W + drift H^-1, which makes up for the errors of earlier layers. This
   is the asymmetric calibration of GPTAQ (Li et al., 2025).
3. Round the target with error feedback through M and, within each attention head or block of
   outputs, through the LDL factor of their Fisher matrix too (YAQA; Tseng et al., 2025).
   kernels/gptq.py does that.
4. Lower the same loss further by coordinate descent, in kernels/descent.py.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from nvfp4kit.calibration.hessian import accumulate
from nvfp4kit.calibration.model import check_finite
from nvfp4kit.calibration.products import matmul
from nvfp4kit.checkpoint.store import Tensors
from nvfp4kit.formats.grids import E2M1, snap
from nvfp4kit.formats.spec import BLOCK
from nvfp4kit.kernels.descent import descend, newton_steps
from nvfp4kit.kernels.gptq import Rounded, round_with_feedback
from nvfp4kit.methods.layerwise import FALLBACK, GroupData
from nvfp4kit.methods.rtn import by_key
from nvfp4kit.models.layers import Group

# With plenty of tokens, this share of the drift is corrected. All of it would fit their noise.
# With quantized inputs, more would shrink the weights to hide that noise, which biases outputs.
CORRECTION, W4A4_CORRECTION = 0.65, 0.4
# H's diagonal gains DAMPING * inputs / tokens of itself, and FLOOR of its median. The diagonal of
# the outputs' Fisher matrix gains OUTPUT_DAMPING of itself.
DAMPING, FLOOR, OUTPUT_DAMPING = 2.0, 0.05, 0.1
# Sweeps of coordinate descent: where rows stand alone, and where a Fisher matrix links them.
SWEEPS, LINKED_SWEEPS = 2, 4
# With more inputs than this for each token, descent would fit only the noise in H.
DESCENT_SCARCITY = 1 / 16
# For distillation: how far from its point each weight lies best, in OFFSET_STEPS to a code of 1.
OFFSETS, OFFSET_STEPS = "offsets", 127
FEW_TOKENS, SINGULAR = "few tokens, so more damping", "a singular Hessian, so damped"


class LDL(NamedTuple):
    """H = M D M^T, with M upper triangular and ones on its diagonal."""

    m: Tensor  # with zeros in place of those ones
    d: Tensor  # the diagonal of D

    def solve(self, x: Tensor) -> Tensor:
        """x H^-1."""
        options = {"left": False, "unitriangular": True}
        x = torch.linalg.solve_triangular(self.m.mT, x, upper=False, **options)
        return torch.linalg.solve_triangular(self.m, x.div_(self.d), upper=True, **options)


def ldl(h: Tensor) -> LDL:
    """By Cholesky. Raises LinAlgError unless h [..., K, K] is positive definite."""
    upper = torch.linalg.cholesky(h.flip(-1, -2), upper=True).mT.flip(-1, -2).contiguous()
    pivots = upper.diagonal(0, -2, -1).clone()
    upper.div_(pivots[..., None, :]).diagonal(0, -2, -1).zero_()
    return LDL(upper, pivots.square())


def gptq(group: Group, weights: list[Tensor], data: GroupData, offsets: bool = False) -> Tensors:
    """The group's stored tensors. Each process rounds some of its heads or rows."""
    kind = group.format.tensor_type
    processes = data.processes
    w = torch.cat(weights).float()
    scale = kind.range_scale(w, data.largest)
    tokens = sum(processes.gather(sum(int((~batch.first).sum()) for batch in data.batches)))
    scarcity = w.shape[1] / max(tokens, 1)

    # Tokens at position 0 all but repeat one another, so their drift is no noise: all of it is
    # corrected. That is what keeps massive activations cancelling in a later block.
    share = (W4A4_CORRECTION if data.rounds_inputs else CORRECTION) / (1 + 2 * scarcity)
    shares = (1.0, share) if data.corrects_drift else (0.0, 0.0)
    weight = w.to(data.batches[0].source.dtype)
    hessian, later, drift, of_inputs = accumulate(
        weight, data.batches, data.round_inputs, shares, processes
    )
    check_finite(group.name, hessian.diagonal())
    columns = _act_order(hessian.diagonal())
    torch.index_select(hessian[columns], 1, columns, out=hessian)
    factors, singular = _damped_ldl(hessian, later[columns], DAMPING * scarcity)
    del weight
    move = factors.solve(drift.index_select(1, columns))
    target = (matmul(w, move) if of_inputs else move).add_(w.index_select(1, columns)).mul_(scale)
    del drift, move, w

    if data.output_fisher is None:
        rows, fisher = torch.arange(len(target), device=target.device), None
        target = processes.share(target)
    else:
        # An error in a row that was scaled up stands for a smaller one.
        units = scale.expand(len(target), 1).reshape(-1, data.output_fisher.shape[2], 1)
        units = units.median() / units
        by_head, fisher = _damped_fisher(data.output_fisher * units * units.mT)
        rows = by_head.flatten()
        target = target[processes.share(by_head).flatten()]
        fisher = processes.share(fisher)
    links = None if fisher is None else ldl(fisher).m
    found = round_with_feedback(target, *factors, links, kind.grid, kind.has_block_scales)
    del factors, links
    problem = target, *found, hessian, fisher
    if kind.has_block_scales and scarcity <= DESCENT_SCARCITY:
        descend(*problem, SWEEPS if fisher is None else LINKED_SWEEPS)
    steps = None
    if offsets and kind.has_block_scales:
        steps = processes.join(_as_offsets(newton_steps(*problem), found.points))
    found = Rounded(*map(processes.join, found))
    del target, hessian, problem

    made = []
    unsort = columns.argsort()
    for own in rows.argsort().split([layer.shape[0] for layer in group.layers]):
        points, block_scales = found.points[own].index_select(1, unsort), found.scales[own]
        block_scales = block_scales[:, unsort[::BLOCK] // BLOCK]
        own_scale = scale[rows[own]] if scale.ndim == 2 else scale
        made.append(kind.encode(points, block_scales, own_scale))
        if steps is not None:
            made[-1][OFFSETS] = steps[own].index_select(1, unsort)
    tensors = by_key(group, made)
    if scarcity > 0.5:
        tensors[FALLBACK + FEW_TOKENS] = torch.tensor(1)
    if singular:
        tensors[FALLBACK + SINGULAR] = torch.tensor(1)
    return tensors


def _as_offsets(steps: Tensor, points: Tensor) -> Tensor:
    """Without those that would leave the point, so that training starts from these very codes."""
    steps = steps.clamp_(-1, 1).mul_(OFFSET_STEPS).trunc_()
    stays = snap(torch.add(points, steps, alpha=1.02 / OFFSET_STEPS), E2M1) == points
    return steps.mul_(stays).to(torch.int8)


def _act_order(diagonal: Tensor) -> Tensor:
    """Columns by falling activation magnitude, since late ones have few left to absorb their
    errors. Blocks stay whole, so that no permutation is needed at run time."""
    blocks = diagonal.view(-1, BLOCK)
    inside = blocks.argsort(dim=1, descending=True, stable=True)
    order = blocks.sum(1).argsort(descending=True, stable=True)
    return (order[:, None] * BLOCK + inside[order]).flatten()


def _damped_ldl(hessian: Tensor, later: Tensor, damping: float) -> tuple[LDL, bool]:
    """Damps it in place. Gives its factors, and whether it had a dead input or needed more damping.

    Damping follows the diagonal of `later` tokens alone. In proportion to massive activations,
    it would stop any other column from absorbing their error.
    """
    diagonal = hessian.diagonal()
    singular = bool(diagonal.min() <= 0)
    floor = FLOOR * later.median() + 1e-6 * diagonal.mean()
    diagonal.add_(later, alpha=damping).add_(floor if floor > 0 else 1.0)
    for extra in (1e-4, 1e-2, 1e-1, 0):
        try:
            return ldl(hessian), singular
        except torch.linalg.LinAlgError:
            diagonal *= 1 + extra
            singular = True
    return ldl(hessian.copy_(diagonal.diag())), True


def _damped_fisher(halves: Tensor) -> tuple[Tensor, Tensor]:
    """For each head, the order of its rows and its Fisher matrix in that order. The off-diagonal
    of that is shrunk by how far the two estimates of it agree."""
    _, heads, width, _ = halves.shape
    sizes = halves.mean(0).diagonal(0, 1, 2)
    sizes = sizes + 1e-4 * sizes.mean(1, keepdim=True) + 1e-30
    order = sizes.argsort(dim=1, descending=True, stable=True)
    norms = sizes.sqrt()[:, :, None] * sizes.sqrt()[:, None]
    eye = torch.eye(width, device=halves.device)
    first, second = halves / norms * (1 - eye)
    mean = (first + second) / 2
    agreement = (first * second).sum((1, 2)) / mean.square().sum((1, 2)).clamp(min=1e-30)
    fisher = (mean * agreement.clamp(0, 1)[:, None, None] + eye * (1 + OUTPUT_DAMPING)) * norms
    each = torch.arange(heads, device=halves.device)[:, None]
    return each * width + order, fisher[each[:, None], order[:, :, None], order[:, None]]
