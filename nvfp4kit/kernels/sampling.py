"""Greedy, top-k, top-p (Holtzman et al., 2020) and min-p sampling, with settings for each row.

A row's token follows from its own logits, settings and draw. The filters apply in transformers'
order, and of tokens with equal logits the earlier ranks higher. No kernel sorts: a radix search
finds the lowest logit that is kept. The draw then walks the tokens above that logit in the order
of the vocabulary, and last those at it. It sums integer weights, so no small one is lost.
"""

import torch
from torch import Tensor

from nvfp4kit.kernels.ops import body

UNIT = 2.0**40  # the integer weight of a row's likeliest token
COLDEST = 1e-30  # Dividing by a lower temperature could overflow.


def _sample_row(x: Tensor, settings: list[float], draw: float) -> int:
    temperature, top_k, top_p, min_p = settings
    if not x.max().isfinite():
        return -1
    if not temperature:
        return int(x.argmax())
    weights = ((x - x.max()) / max(temperature, COLDEST)).exp()
    kept = x.argsort(descending=True, stable=True)[: int(top_k) or None]
    if top_p < 1:
        running = weights[kept].cumsum(0)
        kept = kept[: int(torch.searchsorted(running, top_p * running[-1])) + 1]
    lowest = x[kept[-1]] if 0 < top_k < len(x) or top_p < 1 else -torch.inf
    order = torch.cat([kept[x[kept] > lowest].sort().values, kept[x[kept] == lowest]])
    running = weights.where(weights >= min_p, 0)[order].cumsum(0)
    return int(order[torch.searchsorted(running, draw * running[-1], right=True)])


def sample_torch(logits: Tensor, settings: Tensor, draws: Tensor) -> Tensor:
    tokens = map(_sample_row, logits.double(), settings.tolist(), draws.tolist())
    return torch.tensor(list(tokens), device=logits.device)


def sample(logits: Tensor, settings: Tensor | None = None, draws: Tensor | None = None) -> Tensor:
    """An int64 token for each row of logits, or -1 if the row has NaN, +inf or nothing but -inf.

    settings   float32 [rows, 4]: temperature (0 is greedy), top_k (0 is off), top_p and min_p.
               Without them every row is greedy
    draws      float64 [rows], uniform in [0, 1)
    """
    if settings is not None and draws is not None:
        settings, draws = settings.contiguous(), draws.contiguous()
    return body("sampling", logits).sample(logits.contiguous(), settings, draws)


def penalize(logits: Tensor, history: Tensor, penalties: Tensor) -> Tensor:
    """FP32 logits with each row's repetition penalty (Keskar et al., 2019) on the tokens in its
    `history`, which is int64 [rows, n] and padded with -1."""
    rows, vocabulary = logits.shape
    seen = logits.new_zeros(rows, vocabulary + 1, dtype=torch.bool).scatter_(1, history + 1, True)
    x, penalties = logits.float(), penalties[:, None]
    return torch.where(seen[:, 1:], torch.where(x < 0, x * penalties, x / penalties), x)
