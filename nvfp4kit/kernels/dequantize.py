"""Decodes a whole NVFP4 weight in one pass, for the backward pass of its matmul."""

import torch
from torch import Tensor

from nvfp4kit.formats.base import QuantizedTensor
from nvfp4kit.formats.nvfp4 import NVFP4Tensor
from nvfp4kit.kernels.ops import body, library_op


def dequantize_torch(weight: QuantizedTensor, dtype: torch.dtype) -> Tensor:
    return weight.dequantize(dtype)


def _output_like(codes: Tensor, _: Tensor, __: Tensor, n: int, dtype: torch.dtype) -> Tensor:
    return codes.new_empty((n, codes.shape[1] // 2), dtype=dtype)


@library_op(_output_like, None)
def _dequantize(codes: Tensor, scales: Tensor, scale: Tensor, n: int, dtype: torch.dtype) -> Tensor:
    out = _output_like(codes, scales, scale, n, dtype)
    if out.numel():
        body("dequantize", codes).dequantize(codes.contiguous(), scales.contiguous(), scale, out)
    return out


def dequantize(weight: QuantizedTensor, dtype: torch.dtype) -> Tensor:
    """[N, K]. It has the twin's bits if the tensor scale is a power of two."""
    if not isinstance(weight, NVFP4Tensor):
        return dequantize_torch(weight, dtype)
    parts = weight.code_tiles, weight.scale_tiles, weight.global_scale
    return _dequantize(*parts, weight.shape[0], dtype)
