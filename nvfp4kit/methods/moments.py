"""Sums over a layer's calibration inputs, from which its error on them follows."""

from itertools import pairwise

import torch
from torch import Tensor


def _product(a: Tensor, b: Tensor) -> Tensor:
    """a.T @ b in FP32."""
    return a.T @ b if a.dtype == torch.float32 else torch.mm(a.T, b, out_dtype=torch.float32)


class Moments:
    """Of the inputs x that the quantized model gives, and of their drift from the source's."""

    def __init__(self, weight: Tensor, writes_stream: bool) -> None:
        (n, k), self._weight = weight.shape, weight
        self._squares = weight.new_zeros(k, k, dtype=torch.float32)
        # Applying the weight first is less work where it makes the rows much shorter.
        self._early = writes_stream or 2 * n < k
        self._drift = weight.new_zeros(n if self._early else k, k, dtype=torch.float32)
        self._edges = sorted({*range(0, k, max(k // 256 * 64, 128)), k})
        self.tokens = 0

    def add(self, x: Tensor, exact: Tensor, weights: Tensor, behind: Tensor | None) -> None:
        """x and the source's `exact` inputs are [tokens, K], and `weights` says what each counts.

        `behind` [tokens, N] is what the stream that the layer adds to lacks of the source's.
        """
        root = weights.sqrt().to(x.dtype)[:, None]
        drift, x = exact - x, x * root
        if self._early:
            drift = (
                drift @ self._weight.T if behind is None else behind.addmm(drift, self._weight.T)
            )
        for start, end in pairwise(self._edges):  # only the lower triangle
            self._squares[start:, start:end] += _product(x[:, start:], x[:, start:end])
        self._drift += _product(drift.mul_(root), x)
        self.tokens += len(x)

    def hessian(self) -> Tensor:
        """[K, K]: the sum of x x^T."""
        return self._squares.tril().add_(self._squares.tril(-1).T)

    def pull(self) -> Tensor:
        """[N, K]: the sum of (the source's output less W x) x^T."""
        return self._drift if self._early else self._weight.float() @ self._drift
