"""The loss and KL of each scored token, and their statistics."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import psutil
import torch
from torch import Tensor
from transformers import PreTrainedModel

from nvfp4kit.checkpoint.store import Store
from nvfp4kit.evaluation.reference import BATCH_TOKENS, Reference, head_inputs
from nvfp4kit.evaluation.scores import PositionScore
from nvfp4kit.evaluation.windows import Window, batches
from nvfp4kit.kernels.divergence import divergence
from nvfp4kit.models.head import Head

# Student's t for 95%, by degrees of freedom. For more, `differ` takes a series in their reciprocal.
_T = {1: 12.71, 2: 4.30, 3: 3.18}


class TokenScores(NamedTuple):
    """Without a reference, the checkpoint stands in for it."""

    loss: Tensor  # [tokens], as are the next three
    reference_loss: Tensor
    kl: Tensor
    top1_agrees: Tensor
    first_kl: Tensor  # [windows], of the prediction from position 0, whether or not that is scored
    peak_bytes: Tensor  # []


@torch.no_grad()
def score_tokens(
    model: PreTrainedModel,
    windows: list[Window],
    reference: Reference | None,
    store: Store,
    advance: Callable[[int], None],
) -> TokenScores:
    """The reference has already left its head's inputs in the store."""
    head = Head(model)
    device = model.device
    reference_logits = reference.logits_beside(head.module) if reference else None
    done = peak = 0
    found = []
    for batch in batches(windows, BATCH_TOKENS[device.type]):
        hidden = reference_hidden = torch.cat(head_inputs(model, batch))
        targets = torch.cat([part for ids, n in batch for part in (ids[1:2], ids[-n:])]).to(device)
        if reference:
            states = [store[str(done + number)]["states"] for number in range(len(batch))]
            reference_hidden = torch.cat(states).to(device)
        count = math.ceil(len(hidden) / head.rows)
        slices = (x.chunk(count) for x in (hidden, reference_hidden, targets[:, None]))
        for ours, theirs, tokens in zip(*slices, strict=True):
            logits = head.logits(ours)
            truth = reference_logits(theirs) if reference_logits else logits
            figures = divergence(logits, truth)
            # The first two columns are log-sum-exps. Less the target's logit, they are losses.
            figures[:, :2] -= torch.cat([x.gather(1, tokens).float() for x in (logits, truth)], 1)
            found.append(figures)
            peak = max(peak, _bytes_in_use(device))
            del logits, truth
        done += len(batch)
        advance(len(batch))
    by_window = torch.cat(found).cpu().split([1 + window.scored for window in windows])
    loss, reference_loss, kl, agrees = torch.cat([rows[1:] for rows in by_window]).T.contiguous()
    first_kl = torch.stack([rows[0, 2] for rows in by_window]).clamp(min=0)
    return TokenScores(loss, reference_loss, kl.clamp(min=0), agrees, first_kl, torch.tensor(peak))


def _bytes_in_use(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    return psutil.Process().memory_info().rss


def mean_and_error(values: Tensor, counts: list[int]) -> tuple[float, float | None]:
    """The standard error is clustered by window, since the tokens of one are not independent.

    `counts` gives the tokens of each window.
    """
    values = values.double()
    mean = values.mean().item()
    n = len(counts)
    if n == 1:
        return mean, None
    sums = torch.segment_reduce(values - mean, "sum", lengths=torch.tensor(counts))
    return mean, sums.norm().item() * math.sqrt(n / (n - 1)) / len(values)


def by_position(kl: Tensor, windows: list[Window]) -> list[PositionScore]:
    """In ranges that end at 16, 64, 256 and then at each power of two."""
    ends = [len(window.ids) - 1 for window in windows]
    positions = [torch.arange(n - w.scored, n) for n, w in zip(ends, windows, strict=True)]
    flat, found = torch.cat(positions), []
    owners = torch.arange(len(windows)).repeat_interleave(torch.tensor(list(map(len, positions))))
    for first, end in pairwise([0, 16, 64, *(256 << n for n in range(max(ends).bit_length()))]):
        inside = (first <= flat) & (flat < end)
        if counts := owners[inside].unique(return_counts=True)[1].tolist():
            mean, error = mean_and_error(kl[inside], counts)
            last = min(end, max(ends)) - 1
            found.append(
                PositionScore(first=first, last=last, tokens=sum(counts), kl=mean, error=error)
            )
    return found


def differ(a: Tensor, b: Tensor, counts: list[int]) -> bool:
    """Whether two means over the same tokens differ, by a paired t-test over windows at 95%."""
    gap, error = mean_and_error(a - b, counts)
    if error is None:
        return False
    freedom = len(counts) - 1
    return abs(gap) > _T.get(freedom, 1.96 + 2.37 / freedom + 3.5 / freedom**2) * error


def quantile(values: Tensor, share: float) -> float:
    return values.kthvalue(max(round(share * len(values)), 1)).values.item()
