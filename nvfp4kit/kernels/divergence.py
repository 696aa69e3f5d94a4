"""KL divergence between rows of logits in a single kernel, which writes no probabilities."""

import torch
from torch import Tensor

from nvfp4kit.kernels.ops import body

# Stands in for -inf, so that a token which neither row can give adds 0 and not NaN.
LOWEST = -1e30


def divergence_torch(guess: Tensor, truth: Tensor) -> Tensor:
    q, p = (x.double().clamp(min=LOWEST) for x in (guess, truth))
    kl = (p.softmax(1) * (p.log_softmax(1) - q.log_softmax(1))).sum(1)
    agree = ((q == q.amax(1, True)) & (p == p.amax(1, True))).any(1)
    return torch.stack([q.logsumexp(1), p.logsumexp(1), kl, agree], 1).float()


def divergence(guess: Tensor, truth: Tensor) -> Tensor:
    """For each row: the log of both normalizers, KL(truth || guess), and 1 if their tops agree."""
    guess, truth = (x.float().contiguous() for x in (guess, truth))
    found = guess.new_empty(len(guess), 4)
    body("divergence", guess).divergence(guess, truth, found)
    return found
