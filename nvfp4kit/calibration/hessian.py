"""Sums over a layer's calibration inputs, from which its error on them follows."""

from itertools import pairwise

import torch
from torch import Tensor

from nvfp4kit.distributed import ProcessGroup


def _product(a: Tensor, b: Tensor) -> Tensor:
    """a.T @ b in FP32."""
    return a.T @ b if a.dtype == torch.float32 else torch.mm(a.T, b, out_dtype=torch.float32)


class Moments:
    """Of the inputs x that the quantized model gives, and of their drift from the source's."""

    def __init__(self, weight: Tensor, writes_stream: bool, with_drift: bool) -> None:
        (n, k), self._weight, self._with_drift = weight.shape, weight, with_drift
        self._squares = weight.new_zeros(k, k, dtype=torch.float32)
        # Applying the weight first is also less work where it makes the rows much shorter.
        self._early = writes_stream or 2 * n < k
        self._drift = weight.new_zeros(n if self._early else k, k, dtype=torch.float32)
        self._edges = sorted({*range(0, k, max(k // 256 * 64, 128)), k})
        self.tokens = 0

    def add(self, x: Tensor, exact: Tensor, weights: Tensor, stream: Tensor | None) -> None:
        """x and the source's `exact` inputs are [tokens, K], and `weights` says what each counts.

        `stream` [2, tokens, N] is what the output is added to, in the source and in the other.
        """
        root = weights.sqrt().to(x.dtype)[:, None]
        weighted, self.tokens = x * root, self.tokens + len(x)
        for start, end in pairwise(self._edges):  # only the lower triangle
            self._squares[start:, start:end] += _product(
                weighted[:, start:], weighted[:, start:end]
            )
        if self._with_drift:
            drift = (exact - x) @ self._weight.T if self._early else exact - x
            if stream is not None:
                drift += stream[0] - stream[1]
            self._drift += _product(drift.mul_(root), weighted)

    def pool(self, processes: ProcessGroup) -> None:
        """Add those of the other processes' rows."""
        processes.sum(self._squares)
        processes.sum(self._drift)
        self.tokens = sum(processes.gather(self.tokens))

    @property
    def loudness(self) -> Tensor:
        return self._squares.diagonal()

    def hessian(self) -> Tensor:
        """[K, K]: the sum of x x^T."""
        return self._squares.tril().add_(self._squares.tril(-1).T)

    def pull(self) -> Tensor:
        """[N, K]: the sum of (what W x lacks to match the source) x^T."""
        return self._drift if self._early else self._weight.float() @ self._drift
