"""A quantized layer as a dense one, for passes that run or train it."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from nvfp4kit import kernels
from nvfp4kit.formats.grids import unpack_e2m1
from nvfp4kit.formats.spec import (
    BLOCK,
    CODES,
    GLOBAL_SCALE,
    NVFP4,
    SCALES,
)
from nvfp4kit.models.layers import Layer

# Besides the stored tensors, a finished group may hold these. Offsets say where between two grid
# points each weight lay before it was rounded, in OFFSET_STEPS to 1.
OFFSETS, OFFSET_STEPS, FALLBACK = "offsets", 127, "fallback/"


class Decoded(NamedTuple):
    weight: Tensor
    input_scale: Tensor | None = None
    fp8_inputs: bool = False

    def rounded(self, x: Tensor) -> Tensor:
        if self.input_scale is not None:
            return kernels.round_to_nvfp4(x, self.input_scale)
        return kernels.round_to_fp8(x) if self.fp8_inputs else x


def parts_of(
    layer: Layer, tensors: Mapping[str, Tensor], device: torch.device
) -> dict[str, Tensor]:
    owned = (key.rpartition(".") for key in tensors)
    return {
        part: tensors[f"{name}.{part}"].to(device) for name, _, part in owned if name == layer.name
    }


def steps_of(parts: Mapping[str, Tensor]) -> Tensor:
    """[N, K / 16, 1]: what a code of 1 is worth."""
    return (parts[SCALES].float() / parts[GLOBAL_SCALE])[..., None]


def decoded(parts: Mapping[str, Tensor], dtype: torch.dtype, activations: bool) -> Decoded:
    if CODES not in parts:
        return Decoded((parts["weight"].float() * parts[SCALES]).to(dtype), None, activations)
    blocks = unpack_e2m1(parts[CODES]).unflatten(1, (-1, BLOCK)) * steps_of(parts)
    return Decoded(blocks.flatten(1).to(dtype), parts.get(NVFP4.input_scale))
