"""FP8Tensor: a weight [N, K] as E4M3 values, times a scale for each output channel."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from nvfp4kit.errors import InputError
from nvfp4kit.formats.base import Parts, QuantizedTensor
from nvfp4kit.formats.grids import E4M3
from nvfp4kit.formats.spec import FP8, SCALES


@dataclass(frozen=True, eq=False)
class FP8Tensor(QuantizedTensor):
    format, grid = FP8, E4M3

    values: Tensor  # float8_e4m3fn [N, K]
    scales: Tensor  # [N, 1], or one for the whole tensor

    @staticmethod
    def range_scale(w: Tensor, largest: float) -> Tensor:
        """Powers of two, which any float type holds and which scale exactly."""
        tops = w.abs().amax(1, keepdim=True).float()
        exponent = torch.frexp(tops / E4M3.top).exponent.clamp(-24, 119)
        return 1 / torch.ldexp(torch.ones_like(tops), exponent)

    @staticmethod
    def encode(points: Tensor, block_scales: Tensor | None, range_scale: Tensor) -> Parts:
        return {"weight": points.to(torch.float8_e4m3fn), SCALES: 1 / range_scale}

    @staticmethod
    def decode(parts: Mapping[str, Tensor]) -> Tensor:
        return parts["weight"].float() * parts[SCALES].float().reshape(-1, 1)

    @classmethod
    def from_parts(cls, parts: Mapping[str, Tensor]) -> Self:
        values, scales = parts["weight"], parts[SCALES]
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

    def parts(self) -> Parts:
        return {"weight": self.values, SCALES: self.scales}

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]

    @property
    def device(self) -> torch.device:
        return self.values.device
