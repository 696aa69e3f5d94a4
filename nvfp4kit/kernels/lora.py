"""Adds a LoRA adapter's output (Hu et al., 2021) in two launches, rounding where PEFT's ops do."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nvfp4kit.formats.base import QuantizedTensor
from nvfp4kit.kernels.dense import gradient_matmul, linear
from nvfp4kit.kernels.dequantize import dequantize
from nvfp4kit.kernels.ops import body


def add_lora_torch(y: Tensor, x: Tensor, a: Tensor, b: Tensor, scaling: float) -> None:
    y.copy_(y + linear(linear(x.to(a.dtype), a), b) * scaling)


def add_lora(y: Tensor, x: Tensor, a: Tensor, b: Tensor, scaling: float) -> None:
    """y += (x @ a.T @ b.T) * scaling, for x [M, K], a [rank, K] and b [N, rank] of one type.

    y [M, N] may be some columns of a wider tensor.
    """
    add = add_lora_torch if y.is_cpu else body("matmul", y).add_lora
    add(y, x, a, b, float(scaling))


class AdaptedLinear(torch.autograd.Function):
    """A frozen quantized layer with its adapter, as one node for autograd. `base` multiplies by
    `weight`, and `dropped` is the adapter's input, unless that is x itself."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, dropped: Tensor | None, a: Tensor, b: Tensor, scaling: float,
        base: Callable[[Tensor], Tensor], weight: QuantizedTensor,
    ) -> Tensor:  # fmt: skip
        rows = x if dropped is None else dropped
        with torch._C._AutoDispatchBelowADInplaceOrView():  # or y may count as a view
            y = base(x)
            # The kernel widens its input as it reads, but does not narrow it.
            add_lora(y, rows if a.dtype == torch.float32 else rows.to(a.dtype), a, b, scaling)
        ctx.save_for_backward(rows, a, b)
        ctx.others = scaling, weight, dropped is None
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """In the gradient's type, as under autocast, unless that has a narrow range."""
        (scaling, weight, is_one_input), needed = ctx.others, ctx.needs_input_grad
        dtype = torch.float32 if gradient.dtype == torch.float16 else gradient.dtype
        outer, rows, a, b = (x.to(dtype) for x in (gradient, *ctx.saved_tensors))
        inner = gradient_matmul(outer, b) * scaling
        to_x = gradient_matmul(gradient, dequantize(weight, gradient.dtype)) if needed[0] else None
        if to_x is not None and is_one_input:
            is_fused = to_x.is_cuda and to_x.dtype == dtype
            to_x.addmm_(inner, a) if is_fused else to_x.add_(gradient_matmul(inner, a))
        return (
            to_x,
            gradient_matmul(inner, a) if needed[1] else None,
            gradient_matmul(inner.T, rows) if needed[2] else None,
            gradient_matmul(outer.T, gradient_matmul(rows, a.T) * scaling) if needed[3] else None,
            *[None] * 3,
        )
