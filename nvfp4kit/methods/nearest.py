"""Rounds a group's weights with no data."""

import math

import torch
from torch import Tensor

from nvfp4kit.checkpoint import layout, naming
from nvfp4kit.checkpoint.store import Tensors
from nvfp4kit.errors import CheckpointError
from nvfp4kit.fp8 import FP8Tensor
from nvfp4kit.kernels.quantize import Method, global_scale_for, largest_magnitude, pack
from nvfp4kit.models.layers import Group


def finite_largest(key: str, tensor: Tensor) -> float:
    largest = largest_magnitude(tensor)
    if not math.isfinite(largest):
        raise CheckpointError(f"{key} holds NaN or infinite values")
    return largest


def tensor_scale(group: Group, weights: list[Tensor]) -> float:
    pairs = zip(group.layers, weights, strict=True)
    return global_scale_for(max(finite_largest(layer.key, weight) for layer, weight in pairs))


def round_nearest(group: Group, weights: list[Tensor], method: Method) -> Tensors:
    """The stored tensors of the group's layers, by key."""
    scale, made = tensor_scale(group, weights), dict[str, Tensor]()
    for layer, weight in zip(group.layers, weights, strict=True):
        if group.format == "fp8":
            parts = layout.to_stored(FP8Tensor.nearest(weight))
        else:
            stored = *pack(weight, scale, method), torch.tensor([scale], dtype=torch.float32)
            parts = dict(zip(naming.PARTS, stored, strict=True))
        made |= {f"{layer.name}.{part}": tensor for part, tensor in parts.items()}
    return made
