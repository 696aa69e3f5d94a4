"""y = x @ W.T + bias, with W kept in FP8. Each row's scale multiplies the FP32 sum.

As in the NVFP4 matmul, the order of the sum over K depends on the weight's shape alone.
"""

from typing import Any

import torch
from torch import Tensor

from nvfp4kit.errors import InputError
from nvfp4kit.formats.fp8 import FP8Tensor
from nvfp4kit.kernels.dense import gradient_matmul, matmul_torch
from nvfp4kit.kernels.gemm import joined_matmul
from nvfp4kit.kernels.ops import as_rows, check, check_vector, library_op


def fp8_matmul_torch(x: Tensor, weight: FP8Tensor, bias: Tensor | None = None) -> Tensor:
    return matmul_torch(x, weight.dequantize().T, bias)


def _backward(needed: Any, gradients: Any, x: Tensor, *inputs: Any) -> Any:
    (values, scales, bias), (gradient,) = inputs, gradients
    if needed[1] or needed[2]:
        raise NotImplementedError("an FP8 weight and its scales cannot be trained")
    weight = FP8Tensor(values, scales)
    to_x = gradient_matmul(gradient, weight.dequantize(x.dtype)) if needed[0] else None
    return to_x, None, None, gradient.sum(0) if bias is not None and needed[3] else None


@library_op(lambda x, values, *_: x.new_empty(x.shape[0], values.shape[0]), _backward, linear=True)
def _fp8_matmul(x: Tensor, values: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    (n, k), one_each = values.shape, scales.reshape(-1)
    if values.dtype != torch.float8_e4m3fn or len(one_each) not in (1, n) or x.shape[1] != k:
        raise InputError(f"x of shape {list(x.shape)} does not fit an FP8 weight of shape {[n, k]}")
    if not (x.numel() and n):
        return fp8_matmul_torch(x, FP8Tensor(values, scales), bias)
    weight = FP8Tensor(values.contiguous(), one_each.expand(n).contiguous())
    return joined_matmul(x, weight, bias if bias is None else bias.contiguous(), n)


def fp8_matmul(x: Tensor, weight: FP8Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.dequantize().T + bias` in x's type, without making the dense weight."""
    if not isinstance(weight, FP8Tensor):
        raise InputError(f"fp8_matmul takes an FP8Tensor, not {type(weight).__name__}")
    check("fp8_matmul", x, weight.values, weight.scales, bias)
    check_vector("fp8_matmul", "bias", bias, weight.shape[0])
    y = _fp8_matmul(as_rows(x), weight.values, weight.scales, bias)
    return y.view(*x.shape[:-1], weight.shape[0])
