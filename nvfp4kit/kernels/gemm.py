"""y = x @ W.T + bias, with W kept in NVFP4 and decoded one tile at a time.

x     [..., K]   float16, bfloat16 or float32
W     [N, K]     an NVFP4Tensor
bias  [N]

Weights decode exactly, products add up in FP32, and y is rounded once. A row of y has the same
bits whatever else is in the batch: float addition is not associative, so the order of the sum
over K depends on the weight's shape alone. That rules out autotuning.
"""

from typing import Any

import torch
from torch import Tensor

from nvfp4kit.errors import InputError
from nvfp4kit.formats.fp8 import FP8Tensor
from nvfp4kit.formats.nvfp4 import NVFP4Tensor, tile_shapes
from nvfp4kit.kernels.activations import gated_activation
from nvfp4kit.kernels.dense import gradient_matmul, matmul_torch
from nvfp4kit.kernels.dequantize import dequantize
from nvfp4kit.kernels.inputs import (
    QuantizedInputs,
    check_scale,
    fp4_inputs,
    int8_inputs,
    round_to_nvfp4_torch,
)
from nvfp4kit.kernels.int8 import MAX_COLUMNS, Int8Weight, row_steps
from nvfp4kit.kernels.ops import as_rows, body, check, check_vector, library_op, needs_dispatcher

Weight = NVFP4Tensor | FP8Tensor | Int8Weight


def nvfp4_matmul_torch(
    x: Tensor, weight: NVFP4Tensor, bias: Tensor | None = None, input_scale: Tensor | None = None
) -> Tensor:
    x = x if input_scale is None else round_to_nvfp4_torch(x, input_scale)
    return matmul_torch(x, weight.dequantize().T, bias)


def _backward(needed: Any, gradients: Any, x: Tensor, *inputs: Any) -> Any:
    *parts, bias, _, _, n = inputs
    if needed[3]:
        raise NotImplementedError("a packed weight and its scales cannot be trained")
    (gradient,) = gradients
    weight = NVFP4Tensor(parts[0], parts[1], parts[2], (n, x.shape[1]))
    to_x = gradient_matmul(gradient, dequantize(weight, x.dtype)) if needed[0] else None
    to_bias = gradient.sum(0) if bias is not None and needed[4] else None
    return to_x, None, None, None, to_bias, None, None, None


@library_op(lambda x, *inputs: x.new_empty(x.shape[0], inputs[-1]), _backward, linear=True)
def _nvfp4_matmul(
    x: Tensor, code_tiles: Tensor, scale_tiles: Tensor, scale: Tensor, bias: Tensor | None,
    input_scale: Tensor | None, steps: Tensor | None, n: int,
) -> Tensor:  # fmt: skip
    weight = NVFP4Tensor(code_tiles, scale_tiles, scale, (n, x.shape[1]))
    return _multiply(x, weight, bias, input_scale, steps)


def _multiply(
    x: Tensor, weight: NVFP4Tensor, bias: Tensor | None, input_scale: Tensor | None,
    steps: Tensor | None,
) -> Tensor:  # fmt: skip
    codes, scales, (n, k) = weight.code_tiles, weight.scale_tiles, weight.shape
    # The bodies take raw addresses, so this check is what keeps their reads inside the tensors.
    if not (
        (codes.shape, scales.shape) == tile_shapes(n, k)
        and codes.dtype is scales.dtype is torch.int32
        and weight.global_scale.dtype is torch.float32
        and codes.is_contiguous()
        and scales.is_contiguous()
    ):
        raise InputError(f"these are not the tensors of an NVFP4Tensor of shape {weight.shape}")
    if not (x.numel() and n):
        return matmul_torch(x, x.new_empty(1, 1).expand(k, n), bias)
    bias = bias if bias is None else bias.contiguous()
    if steps is not None:
        rounded = Int8Weight(codes, scales, steps.contiguous(), weight.global_scale, (n, k))
        return joined_matmul(int8_inputs(x), rounded, bias, n)
    return joined_matmul(x if input_scale is None else fp4_inputs(x, input_scale), weight, bias, n)


def joined_matmul(
    x: Tensor | QuantizedInputs,
    weight: Weight,
    bias: Tensor | None,
    width: int,
    defer: bool = False,
) -> Any:
    """x [M, K] times weights laid end to end, summed in the order of one with `width` outputs.

    An FP8 weight is contiguous, with a scale for each row. With `defer` the result may be a
    SplitSum, for a fused kernel to take.
    """
    if not (held := _held(x)).is_cpu:
        return body("gemm", held).quantized_matmul(x, weight, bias, width, defer)
    if isinstance(weight, Int8Weight):
        return body("int8", held).multiply(x, weight[:4], bias, weight.shape[0])
    return body("matmul", held).quantized_matmul(x, weight, bias)


def glu_matmul(
    x: Tensor | QuantizedInputs, weight: Weight, bias: Tensor | None, width: int, name: str
) -> Tensor:
    """`gated_activation` of the halves, gate and up, of `joined_matmul`. A GPU stores neither."""
    if (held := _held(x)).is_cpu:
        gate, up = joined_matmul(x, weight, bias, width).chunk(2, 1)
        return gated_activation(gate, up, name)
    return body("gemm", held).quantized_matmul(x, weight, bias, width, glu=name)


def _held(x: Tensor | QuantizedInputs) -> Tensor:
    return x if isinstance(x, Tensor) else x.codes


def can_join(widths: tuple[int, ...], k: int, x: Tensor) -> bool:
    """Whether weights with these output widths are all summed in one order on x's device."""
    return x.is_cpu or len({body("tiles", x).steps_per_part(n, k) for n in widths}) == 1


def nvfp4_matmul(
    x: Tensor, weight: NVFP4Tensor, bias: Tensor | None = None, input_scale: Tensor | None = None
) -> Tensor:
    """`x @ weight.dequantize().T + bias` in x's type, without making the dense weight.

    With `input_scale` it is W4A4: x is first rounded as by `round_to_nvfp4`.
    """
    _check("nvfp4_matmul", x, weight, bias, input_scale)
    check_scale("nvfp4_matmul", input_scale)
    return _call(x, weight, bias, input_scale, None)


def int8_matmul(
    x: Tensor, weight: NVFP4Tensor, bias: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    """`nvfp4_matmul` with both operands rounded to INT8, as int8.py defines it.

    `steps` is `row_steps(weight)`, for a caller that keeps it.
    """
    _check("int8_matmul", x, weight, bias, steps)
    if weight.shape[1] > MAX_COLUMNS:
        raise InputError(f"int8_matmul takes at most {MAX_COLUMNS} columns, not {weight.shape[1]}")
    steps = row_steps(weight) if steps is None else steps
    if (steps.shape, steps.dtype) != ((weight.shape[0], 1), torch.float32):
        raise InputError(f"{steps.dtype} of shape {list(steps.shape)} is not this weight's steps")
    return _call(x, weight, bias, None, steps)


def _check(
    name: str, x: Tensor, weight: NVFP4Tensor, bias: Tensor | None, other: Tensor | None
) -> None:
    if not isinstance(weight, NVFP4Tensor):
        raise InputError(f"{name} takes an NVFP4Tensor, not {type(weight).__name__}")
    check(name, x, weight.code_tiles, weight.scale_tiles, weight.global_scale, bias, other)
    shape, (n, k) = x.shape, weight.shape
    if not shape or shape[-1] != k:
        raise InputError(f"x of shape {list(shape)} does not fit a weight of shape {[n, k]}")
    check_vector(name, "bias", bias, n)


def _call(x: Tensor, weight: NVFP4Tensor, *rest: Any) -> Tensor:
    stored, n = (weight.code_tiles, weight.scale_tiles, weight.global_scale), weight.shape[0]
    if needs_dispatcher(x, *stored, *rest):
        y = _nvfp4_matmul(as_rows(x), *stored, *rest, n)
    else:
        y = _multiply(as_rows(x), weight, *rest)
    return y if x.ndim == 2 else y.view(*x.shape[:-1], n)
