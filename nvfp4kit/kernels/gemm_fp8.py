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
from nvfp4kit.kernels.inputs import check_scale, fp8_inputs
from nvfp4kit.kernels.ops import as_rows, check, check_vector, library_op


def fp8_matmul_torch(x: Tensor, weight: FP8Tensor, bias: Tensor | None = None) -> Tensor:
    return matmul_torch(x, weight.dequantize().T, bias)


def _backward(needed: Any, gradients: Any, x: Tensor, *inputs: Any) -> Any:
    (values, scales, bias, *_), (gradient,) = inputs, gradients
    if needed[1] or needed[2]:
        raise NotImplementedError("an FP8 weight and its scales cannot be trained")
    weight = FP8Tensor(values, scales)
    to_x = gradient_matmul(gradient, weight.dequantize(x.dtype)) if needed[0] else None
    to_bias = gradient.sum(0) if bias is not None and needed[3] else None
    return to_x, None, None, to_bias, None, None


@library_op(lambda x, values, *_: x.new_empty(x.shape[0], values.shape[0]), _backward, linear=True)
def _fp8_matmul(
    x: Tensor, values: Tensor, scales: Tensor, bias: Tensor | None, input_scale: Tensor | None,
    rounds: bool,
) -> Tensor:  # fmt: skip
    (n, k), one_each = values.shape, scales.reshape(-1)
    if values.dtype != torch.float8_e4m3fn or len(one_each) not in (1, n) or x.shape[1] != k:
        raise InputError(f"x of shape {list(x.shape)} does not fit an FP8 weight of shape {[n, k]}")
    if not (x.numel() and n):
        return fp8_matmul_torch(x, FP8Tensor(values, scales), bias)
    weight = FP8Tensor(values.contiguous(), one_each.expand(n).contiguous())
    rows = fp8_inputs(x, input_scale) if rounds else x
    return joined_matmul(rows, weight, bias if bias is None else bias.contiguous(), n)


def fp8_matmul(x: Tensor, weight: FP8Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.dequantize().T + bias` in x's type, without making the dense weight."""
    return _call(x, weight, bias, None, False)


def w8a8_matmul(x: Tensor, weight: FP8Tensor, bias: Tensor | None, scale: Tensor | None) -> Tensor:
    """`fp8_matmul` of `round_to_fp8(x, scale)`. Hopper runs it on its FP8 tensor cores."""
    check_scale("w8a8_matmul", scale)
    return _call(x, weight, bias, scale, True)


def _call(
    x: Tensor, weight: FP8Tensor, bias: Tensor | None, scale: Tensor | None, rounds: bool
) -> Tensor:
    if not isinstance(weight, FP8Tensor):
        raise InputError(f"fp8_matmul takes an FP8Tensor, not {type(weight).__name__}")
    check("fp8_matmul", x, weight.values, weight.scales, bias, scale)
    check_vector("fp8_matmul", "bias", bias, weight.shape[0])
    y = _fp8_matmul(as_rows(x), weight.values, weight.scales, bias, scale, rounds)
    return y.view(*x.shape[:-1], weight.shape[0])
