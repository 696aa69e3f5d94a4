"""Rounds a group's weights with no data."""

import torch
from torch import Tensor

from nvfp4kit.checkpoint.store import Tensors
from nvfp4kit.formats.fp8 import FP8Tensor
from nvfp4kit.formats.spec import (
    FP8,
    NVFP4,
)
from nvfp4kit.kernels.quantize import Method, finite_largest, global_scale_for, pack
from nvfp4kit.models.layers import Group


def tensor_scale(group: Group, weights: list[Tensor]) -> float:
    pairs = zip(group.layers, weights, strict=True)
    return global_scale_for(max(finite_largest(layer.key, weight) for layer, weight in pairs))


def round_nearest(group: Group, weights: list[Tensor], method: Method) -> Tensors:
    """The stored tensors of the group's layers, by key."""
    scale, made = tensor_scale(group, weights), dict[str, Tensor]()
    for layer, weight in zip(group.layers, weights, strict=True):
        if group.format is FP8:
            parts = FP8Tensor.nearest(weight, 0)
        else:
            stored = *pack(weight, scale, method), torch.tensor([scale], dtype=torch.float32)
            parts = dict(zip(NVFP4.parts, stored, strict=True))
        made |= {f"{layer.name}.{part}": tensor for part, tensor in parts.items()}
    return made
