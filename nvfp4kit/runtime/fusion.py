"""Joins q/k/v and gate/up into one matmul each, without a second copy of their weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nvfp4kit.formats.nvfp4 import NVFP4Tensor
from nvfp4kit.kernels.gemm import can_join, joined_matmul
from nvfp4kit.runtime.linear import NVFP4Linear, end_to_end
from nvfp4kit.runtime.moe import NVFP4Experts

SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


def _joinable(layers: Sequence[Any]) -> bool:
    first = layers[0]
    alike = all(
        type(layer) is NVFP4Linear
        and layer.out_features % 16 == 0
        and layer.in_features == first.in_features
        and (layer.bias is None) == (first.bias is None)
        and torch.equal(layer.global_scale, first.global_scale)
        and layer.rounds_inputs == first.rounds_inputs
        and (not first.rounds_inputs or layer.input_global_scale == first.input_global_scale)
        for layer in layers
    )
    return alike and can_join(
        tuple(x.out_features for x in layers), first.in_features, first.code_tiles
    )


def _joined_weight(layers: Sequence[Any]) -> NVFP4Tensor | None:
    if not _joinable(layers):
        return None
    shape = sum(layer.out_features for layer in layers), layers[0].in_features
    tiles = end_to_end(layers, "code_tiles"), end_to_end(layers, "scale_tiles")
    return NVFP4Tensor(*tiles, layers[0].global_scale, shape)


def join_siblings(model: nn.Module) -> None:
    """Lay siblings out end to end at once, so that no later call has to move a weight."""
    for module in model.modules():
        if isinstance(module, NVFP4Experts):
            module.is_grouped()
        for names in SIBLINGS:
            if all(name in module._modules for name in names) and not isinstance(
                module, nn.ModuleDict
            ):
                _joined_weight([module._modules[name] for name in names])


class Joined:
    """Calls sibling layers as one, and gives their outputs side by side with unchanged bits."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self._layers, self._weight = layers, _joined_weight(layers)
        self._width = layers[0].out_features

    def __call__(self, x: Tensor) -> Tensor:
        if self._weight is None:
            return torch.cat([layer(x) for layer in self._layers], -1)
        biases = [layer.bias for layer in self._layers]
        bias = None if biases[0] is None else torch.cat(biases)
        return joined_matmul(self._layers[0].rounded(x), self._weight, bias, self._width)
