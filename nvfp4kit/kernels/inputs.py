"""Fake quantization of activations: rounded as for FP4 or FP8 tensor cores, and widened again.

A block's scale follows that block and a fixed tensor scale, and an FP8 scale follows its own row.
So no row depends on another. Gradients use the straight-through estimator.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from nvfp4kit.errors import InputError
from nvfp4kit.formats.grids import E2M1, E4M3, snap
from nvfp4kit.formats.spec import BLOCK
from nvfp4kit.kernels.ops import as_rows, body, check, library_op, like_input


class QuantizedInputs(NamedTuple):
    """Activations as tensor cores take them. Only a matmul reads these."""

    codes: Tensor
    scales: Tensor
    global_scale: Tensor | None
    shape: torch.Size  # [M, K]
    dtype: torch.dtype  # from before they were quantized

    @property
    def device(self) -> torch.device:
        return self.codes.device


def _on_grid(x: Tensor, scale: Tensor, fp8: bool) -> Tensor:
    return snap(x / scale.where(scale != 0, torch.inf), E4M3 if fp8 else E2M1) * scale


def round_to_nvfp4_torch(x: Tensor, global_scale: Tensor) -> Tensor:
    global_scale = global_scale.reshape(-1, 1, 1)
    blocks = as_rows(x).float().unflatten(-1, (-1, BLOCK)) * global_scale
    scale = snap(blocks.abs().amax(-1, keepdim=True) / blocks.new_full((), E2M1.top), E4M3)
    return (_on_grid(blocks, scale, False) / global_scale).view(x.shape).to(x.dtype)


def round_to_fp8_torch(x: Tensor, scale: Tensor | None = None) -> Tensor:
    wide = x.float()
    if scale is None:
        scale = wide.abs().amax(-1, keepdim=True) / wide.new_full((), E4M3.top)
    return _on_grid(wide, scale, True).to(x.dtype)


@library_op(like_input, lambda needed, gradients, *_: (gradients[0], None, None))
def _round_inputs(x: Tensor, scale: Tensor | None, fp8: bool) -> Tensor:
    if not x.numel():
        return x.new_empty(x.shape)
    kernels = body("inputs", x)
    return (kernels.round_to_fp8 if fp8 else kernels.round_to_nvfp4)(x.contiguous(), scale)


def fp4_inputs(x: Tensor, global_scale: Tensor) -> Tensor | QuantizedInputs:
    """The rows of a W4A4 matmul: packed for FP4 tensor cores, or else rounded and widened again."""
    return body("inputs", x).fp4_inputs(x.contiguous(), global_scale)


def fp8_inputs(x: Tensor, scale: Tensor | None) -> Tensor | QuantizedInputs:
    """The same for an FP8 weight, whose inputs are rounded as by `round_to_fp8`."""
    return body("inputs", x).fp8_inputs(x.contiguous(), scale)


def int8_inputs(x: Tensor) -> QuantizedInputs:
    return body("int8", x).quantize(x.contiguous())


def check_scale(name: str, scale: Tensor | None, rows: int = 1) -> None:
    if scale is not None and (scale.dtype != torch.float32 or scale.numel() not in (1, rows)):
        raise InputError(f"{name} takes one float32 scale, not {scale.dtype} {list(scale.shape)}")


def _checked(name: str, x: Tensor, scale: Tensor | None, by_row: bool = False) -> Tensor:
    check(name, x, scale)
    if scale is None and by_row:
        raise InputError(f"{name} takes a tensor for its scale, not None")
    check_scale(name, scale, x.shape[:-1].numel() if by_row else 1)
    return as_rows(x)


def round_to_nvfp4(x: Tensor, global_scale: Tensor) -> Tensor:
    """x with each 16 elements of its last axis rounded as a block of a weight would be.

    `global_scale` is one number, or one for each row.
    """
    rows = _checked("round_to_nvfp4", x, global_scale, by_row=True)
    if rows.shape[1] % BLOCK:
        raise InputError(f"round_to_nvfp4 needs rows that 16 divides, not of {rows.shape[1]}")
    return _round_inputs(rows, global_scale.contiguous(), False).view(x.shape)


def round_to_fp8(x: Tensor, scale: Tensor | None = None) -> Tensor:
    """x rounded to E4M3 times `scale`. Without one, each row's largest element maps to 448."""
    return _round_inputs(_checked("round_to_fp8", x, scale), scale, True).view(x.shape)
