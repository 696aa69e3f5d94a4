"""The matrix products that calibration spends its time in. A GPU takes them in the model's type,
which is mostly BF16. A CPU takes large ones in 16-bit block floating point, and the rest by our
FP32 kernel, which on AMD's is twice as fast as torch's MKL."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from nvfp4kit import kernels
from nvfp4kit.kernels.ops import as_rows, body

# With fewer tokens, rounding the weight takes about as long as it saves. The probes, which need
# FP32, have fewer.
LEAST_TOKENS = 144


def _fixed_point(tokens: Tensor) -> Any:
    """That kernel's module, if it pays for these tokens."""
    if tokens.is_cpu and tokens.dtype == torch.float32 and len(tokens) >= LEAST_TOKENS:
        module = body("fixed_point", tokens)
        return module if module.IS_FASTER else None
    return None


class Multiplier:
    """Multiplies inputs [..., K] by one matrix [K, N], in their own type and with no gradient."""

    def __init__(self, matrix: Tensor) -> None:
        self._matrix, self._packed = matrix, None

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        if not x.is_cpu:
            return torch.matmul(x, self._matrix.to(x.dtype), out=out)
        if not (fixed := _fixed_point(rows := as_rows(x))):
            y = kernels.matmul(x, self._matrix.to(x.dtype))
            return y if out is None else out.copy_(y)
        self._packed = self._packed or fixed.pack(self._matrix.T)
        out = x.new_empty(*x.shape[:-1], self._matrix.shape[1]) if out is None else out
        fixed.multiply(fixed.pack(rows), self._packed, as_rows(out))
        return out


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return Multiplier(b)(a)


def add_moments(squares: Tensor, products: Tensor, x: Tensor, y: Tensor | None) -> None:
    """Add x.T @ x to the lower triangle of FP32 `squares`, and any y.T @ x to `products`."""
    if fixed := _fixed_point(x):
        packed = fixed.pack(x.T)
        fixed.multiply(packed, packed, squares, adds=True, lower=True)
        if y is not None:
            fixed.multiply(fixed.pack(y.T), packed, products, adds=True)
        return
    k = x.shape[1]
    for start, end in pairwise([*range(0, k, max(k // 1024 * 128, 128)), k]):
        squares[start:, start:end] += _fp32_product(x[:, start:].T, x[:, start:end])
    if y is not None:
        products += _fp32_product(y.T, x)


def _fp32_product(a: Tensor, b: Tensor) -> Tensor:
    if a.is_cpu:
        return kernels.matmul(a.float(), b.float())
    return a @ b if a.dtype == torch.float32 else torch.mm(a, b, out_dtype=torch.float32)
