"""Round to nearest (RTN), which needs no data."""

import math
from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from nvfp4kit.checkpoint.store import Tensors
from nvfp4kit.formats.base import Parts
from nvfp4kit.kernels.quantize import Method, finite_largest, pack
from nvfp4kit.models.layers import Group


def largest_weight(group: Group, weights: list[Tensor]) -> float:
    """Over the whole group, since servers fuse its layers and need one tensor scale for them."""
    return max(finite_largest(x.key, w) for x, w in zip(group.layers, weights, strict=True))


def by_key(group: Group, parts: Iterable[Parts]) -> Tensors:
    """The parts of each of the group's layers, under their keys in the checkpoint."""
    pairs = zip(group.layers, parts, strict=True)
    return {f"{layer.name}.{part}": x for layer, own in pairs for part, x in own.items()}


def is_fp4(weight: Tensor) -> bool:
    """Whether no value has more mantissa bits than E2M1's one, as in a decoded MXFP4 weight. One
    row settles it for any other."""
    parts = weight[:1], weight
    return all(not (part.float().view(torch.int32) & 0x3FFFFF).any() for part in parts)


def casts_exactly(group: Group, weights: list[Tensor]) -> bool:
    """Such weights are NVFP4 with scales that are powers of two, so no method should move them."""
    return group.format.tensor_type.has_block_scales and all(map(is_fp4, weights))


def _round(method: Method, group: Group, weights: list[Tensor]) -> Tensors:
    kind = group.format.tensor_type
    largest = largest_weight(group, weights)
    if largest and casts_exactly(group, weights):
        # The search finds each block's exact scale. Putting the largest at 256 leaves the others
        # all 14 powers of two that are normal in E4M3.
        method, largest = "search", 3 * 2.0 ** math.ceil(math.log2(largest / 6))
    if kind.has_block_scales:
        return by_key(group, (pack(w, largest, method) for w in weights))
    return by_key(group, (kind.nearest(w, largest) for w in weights))


# Each block's largest weight maps to 6, or each block takes the best of twelve scales by MSE.
round_to_nearest = partial(_round, "rtn")
search_scales = partial(_round, "search")
