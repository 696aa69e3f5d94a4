"""AWQTensor: an NVFP4 weight whose layer first multiplies its input by `pre_quant_scale` [K].

AWQ (Lin et al., 2023) divides a weight's columns by these factors before rounding it. ModelOpt
stores those that it could not fold into the layer before.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from nvfp4kit.errors import InputError
from nvfp4kit.formats.base import Parts, QuantizedTensor
from nvfp4kit.formats.nvfp4 import NVFP4Tensor
from nvfp4kit.formats.spec import NVFP4_AWQ, PRE_SCALE


@dataclass(frozen=True, eq=False)
class AWQTensor(QuantizedTensor):
    """It is no NVFP4Tensor, so that no kernel can take it and pass over the factors."""

    format, grid, has_block_scales = NVFP4_AWQ, NVFP4Tensor.grid, True
    range_scale = staticmethod(NVFP4Tensor.range_scale)
    encode = staticmethod(NVFP4Tensor.encode)
    scale_problems = staticmethod(NVFP4Tensor.scale_problems)

    code_tiles: Tensor
    scale_tiles: Tensor
    global_scale: Tensor
    pre_quant_scale: Tensor
    shape: tuple[int, int]

    @staticmethod
    def decode(parts: Mapping[str, Tensor]) -> Tensor:
        return NVFP4Tensor.decode(parts) * parts[PRE_SCALE].float()

    @classmethod
    def from_parts(cls, parts: Mapping[str, Tensor]) -> Self:
        own, factors = NVFP4Tensor.from_parts(parts), parts[PRE_SCALE].flatten()
        if len(factors) != own.shape[1] or not factors.float().isfinite().all():
            raise InputError(f"{PRE_SCALE} must be {own.shape[1]} finite numbers, one an input")
        return cls(own.code_tiles, own.scale_tiles, own.global_scale, factors, own.shape)

    def parts(self) -> Parts:
        return self.unscaled.parts() | {PRE_SCALE: self.pre_quant_scale}

    @property
    def unscaled(self) -> NVFP4Tensor:
        """The weight that the scaled input meets."""
        return NVFP4Tensor(self.code_tiles, self.scale_tiles, self.global_scale, self.shape)
