"""Chooses tokens so that a row's choice depends only on its own logits and its own seed."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nvfp4kit import kernels
from nvfp4kit.errors import InputError, NVFP4KitError
from nvfp4kit.kernels.reduce import first_largest

NO_TOKEN = -1


@dataclass(frozen=True)
class Sampler:
    temperature: float = 0.0  # 0 is greedy
    top_k: int | None = None
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"the temperature must be 0 or more, not {self.temperature}")
        if self.top_k is not None and self.top_k < 1:
            raise InputError(f"top_k must be 1 or more, not {self.top_k}")
        if not 0 < self.top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {self.top_p}")

    def choose(self, logits: Tensor, draws: Tensor) -> Tensor:
        """Tokens [batch, 1] for logits [batch, vocabulary] and uniform draws [batch, 1].

        A row with NaN or +inf gets NO_TOKEN, so that the host learns of it with no sync of its own.
        """
        if not self.temperature:
            best = first_largest(logits)  # NaN ranks highest.
            return best.where(logits.gather(1, best).abs() < math.inf, NO_TOKEN)
        order = None
        if self.top_k or self.top_p < 1:
            logits, order = logits.sort(dim=1, descending=True, stable=True)
        logits = logits[:, : self.top_k].float()
        peak = logits.amax(1, keepdim=True)
        scaled = (logits - peak) / max(self.temperature, 1e-30)
        # In integers a running sum is exact, so it does not matter how torch orders it.
        weights = (kernels.softmax(scaled).nan_to_num(0) * 2.0**40).long()
        running = weights.flatten().cumsum(0).view(weights.shape)
        running = running - (running[:, :1] - weights[:, :1])
        total, last = running[:, -1:], weights.shape[1] - 1
        if self.top_p < 1:
            enough = torch.searchsorted(running, (total.double() * self.top_p).ceil().long())
            total = running.gather(1, enough.clamp(max=last))
        picked = torch.searchsorted(running, (total * draws).long(), right=True).clamp(max=last)
        tokens = picked if order is None else order.gather(1, picked)
        return tokens.where(peak.abs() < math.inf, NO_TOKEN)


def checked(tokens: list[int]) -> list[int]:
    if NO_TOKEN in tokens:
        raise NVFP4KitError(
            "the model's logits are NaN or infinite. Its weights may be damaged, or if it runs in "
            "float16, its activations may need bfloat16 or float32."
        )
    return tokens


def uniform_draws(seeds: list[int], steps: int) -> Tensor:
    """float64 [len(seeds), steps]. A row's first draws do not depend on how many follow."""
    return torch.from_numpy(np.stack([np.random.default_rng(seed).random(steps) for seed in seeds]))
