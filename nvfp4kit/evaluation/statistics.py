"""Uncertainty of a mean over tokens. Tokens in one window are not independent, so windows count."""

import torch
from torch import Tensor

# Student's t for 95%, for the few degrees of freedom where its series is poor.
_T = {1: 12.71, 2: 4.30, 3: 3.18}


def mean_and_error(values: Tensor, counts: list[int]) -> tuple[float, float | None]:
    """`counts` gives the tokens of each window."""
    values, n = values.double(), len(counts)
    mean = values.mean().item()
    sums = (values - mean).cumsum(0)[torch.tensor(counts).cumsum(0) - 1]
    spread = sums.diff(prepend=sums.new_zeros(1)).square().sum().item()
    return mean, (spread * n / (n - 1)) ** 0.5 / len(values) if n > 1 else None


def differ(a: Tensor, b: Tensor, counts: list[int]) -> bool:
    """Whether two means over the same tokens differ at 95%, paired over windows."""
    (gap, error), freedom = mean_and_error(a - b, counts), len(counts) - 1
    if error is None:
        return False
    return abs(gap) > _T.get(freedom, 1.96 + 2.37 / freedom + 3.5 / freedom**2) * error


def quantile(values: Tensor, share: float) -> float:
    return values.kthvalue(max(round(share * len(values)), 1)).values.item()
