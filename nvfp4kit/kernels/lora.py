"""Adds a LoRA adapter's output (Hu et al., 2021) in two launches, rounding where PEFT's ops do."""

from torch import Tensor

from nvfp4kit.kernels.dense import linear
from nvfp4kit.kernels.ops import body


def add_lora_torch(y: Tensor, x: Tensor, a: Tensor, b: Tensor, scaling: float) -> None:
    y.copy_(y + linear(linear(x.to(a.dtype), a), b) * scaling)


def add_lora(y: Tensor, x: Tensor, a: Tensor, b: Tensor, scaling: float) -> None:
    """y += (x @ a.T @ b.T) * scaling, for x [M, K], a [rank, K] and b [N, rank] of one type.

    y [M, N] may be some columns of a wider tensor.
    """
    add = add_lora_torch if y.is_cpu else body("matmul", y).add_lora
    add(y, x, a, b, float(scaling))
