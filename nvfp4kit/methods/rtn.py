"""Round to nearest (RTN), which needs no data."""

from collections.abc import Iterable
from functools import partial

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


def _round(method: Method, group: Group, weights: list[Tensor]) -> Tensors:
    kind = group.format.tensor_type
    largest = largest_weight(group, weights)
    if kind.has_block_scales:
        return by_key(group, (pack(w, largest, method) for w in weights))
    return by_key(group, (kind.nearest(w, largest) for w in weights))


# Each block's largest weight maps to 6, or each block takes the best of twelve scales by MSE.
round_to_nearest = partial(_round, "rtn")
search_scales = partial(_round, "search")
