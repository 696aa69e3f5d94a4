"""Splits a curvature H into M D M^T, with M upper triangular and ones on its diagonal."""

from typing import NamedTuple

import torch
from torch import Tensor


class Factors(NamedTuple):
    links: Tensor  # M without its diagonal
    weights: Tensor  # the diagonal of D

    def divide(self, x: Tensor) -> Tensor:
        """x H^-1."""
        options = {"left": False, "unitriangular": True}
        x = torch.linalg.solve_triangular(self.links.mT, x, upper=False, **options)
        return torch.linalg.solve_triangular(self.links, x / self.weights, upper=True, **options)


def factor(h: Tensor) -> Factors:
    """Raises LinAlgError unless h [..., K, K] is positive definite."""
    upper = torch.linalg.cholesky(h.flip(-1, -2)).flip(-1, -2).contiguous()
    pivots = upper.diagonal(0, -2, -1).clone()
    upper.div_(pivots[..., None, :]).diagonal(0, -2, -1).zero_()
    return Factors(upper, pivots.square())
