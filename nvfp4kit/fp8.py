"""FP8Tensor: a weight [N, K] as E4M3 values and a scale for each row, which multiplies them."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from nvfp4kit.errors import InputError
from nvfp4kit.grids import E4M3, snap


def row_scales(w: Tensor) -> Tensor:
    """Powers of two [N, 1] that fit each row to E4M3. Any type holds them and scales exactly."""
    largest = w.abs().amax(1, keepdim=True).float()
    exponent = torch.frexp(largest / E4M3.top).exponent.clamp(-24, 119)
    return torch.ldexp(torch.ones_like(largest), exponent)


@dataclass(frozen=True, eq=False)
class FP8Tensor:
    values: Tensor  # float8_e4m3fn [N, K]
    scales: Tensor  # [N, 1], or one for the whole tensor

    @classmethod
    def nearest(cls, w: Tensor) -> FP8Tensor:
        scales = row_scales(w)
        return cls(snap(w.float() / scales, E4M3).to(torch.float8_e4m3fn), scales)

    @classmethod
    def checked(cls, values: Tensor, scales: Tensor) -> FP8Tensor:
        if values.dtype != torch.float8_e4m3fn or values.ndim != 2:
            raise InputError(f"FP8 weights must be a float8_e4m3fn matrix, not {values.dtype}")
        if scales.shape not in ((), (1,), (len(values),), (len(values), 1)):
            raise InputError(
                f"scales of shape {list(scales.shape)} are neither by row nor by tensor, for a "
                f"weight of shape {list(values.shape)}"
            )
        if not scales.float().isfinite().all() or (values.view(torch.uint8) & 0x7F).max() == 0x7F:
            raise InputError("a weight or its scale is NaN or infinite")
        return cls(values, scales)

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def dtype(self) -> torch.dtype:
        """The type that the weight decodes to."""
        return torch.float32

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return (self.values.float() * self.scales.float().reshape(-1, 1)).to(dtype)
