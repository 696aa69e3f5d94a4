"""Runs a checkpoint over the windows, and keeps a few numbers for each scored token."""

from collections.abc import Callable
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor

from nvfp4kit.checkpoint.store import Store
from nvfp4kit.evaluation.reference import BATCH_TOKENS, scored_states
from nvfp4kit.evaluation.windows import Window, batches
from nvfp4kit.kernels.divergence import divergence
from nvfp4kit.models.head import Head


class Tally(NamedTuple):
    """Without a reference, the checkpoint stands in for it."""

    loss: Tensor  # [tokens], as the others
    reference_loss: Tensor
    kl: Tensor
    agree: Tensor
    peak_bytes: Tensor  # []


@torch.no_grad()
def take_tally(
    model: Any,
    windows: list[Window],
    truth: tuple[Head, Store] | None,
    advance: Callable[[int], None],
) -> Tally:
    head, device, done, peak, found = Head(model), model.device, 0, 0, []
    for batch in batches(windows, BATCH_TOKENS[device.type]):
        hidden = wanted = torch.cat(scored_states(model, batch))
        targets = torch.cat([ids[-scored:] for ids, scored in batch]).to(device)[:, None]
        if truth:
            wanted = torch.cat([truth[1][str(done + n)]["states"] for n in range(len(batch))]).to(
                device
            )
        slices = -(-len(hidden) // head.rows)
        for ours, theirs, tokens in zip(
            *(x.chunk(slices) for x in (hidden, wanted, targets)), strict=True
        ):
            guess = head.logits(ours)
            right = truth[0].logits(theirs) if truth else guess
            numbers = divergence(guess, right)
            numbers[:, :2] -= torch.cat([x.gather(1, tokens).float() for x in (guess, right)], 1)
            found.append(numbers)
            on_gpu = device.type == "cuda"
            peak = max(
                peak,
                torch.cuda.memory_allocated(device)
                if on_gpu
                else psutil.Process().memory_info().rss,
            )
            del guess, right
        done += len(batch)
        advance(len(batch))
    loss, reference_loss, kl, agree = torch.cat(found).cpu().T.contiguous()
    return Tally(loss, reference_loss, kl.clamp(min=0), agree, torch.tensor(peak))
