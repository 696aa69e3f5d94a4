"""Lays the weights of q/k/v and of gate/up end to end, so that a step can multiply them as one."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import nn

from nvfp4kit.checkpoint.naming import fused_as
from nvfp4kit.runtime.linear import FP8Linear, NVFP4Linear, end_to_end
from nvfp4kit.runtime.moe import NVFP4Experts

SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_ROW_BUFFERS = {
    NVFP4Linear: ("code_tiles", "scale_tiles", "row_steps"),
    FP8Linear: ("values", "scales"),
}


def _join(layers: Sequence[Any]) -> None:
    layers = [getattr(layer, "base_layer", layer) for layer in layers]  # below a PEFT adapter
    if len(set(map(type, layers))) > 1:
        return
    for name in _ROW_BUFFERS.get(type(layers[0]), ()):
        if any(name not in layer._buffers for layer in layers):
            continue
        kinds = {
            (x.shape[1:], x.dtype, x.device) for x in (layer._buffers[name] for layer in layers)
        }
        if len(kinds) == 1 and all(layer._buffers[name].ndim == 2 for layer in layers):
            end_to_end(layers, name)


def join_siblings(model: nn.Module) -> None:
    """Each layer is left holding a view of its own rows, so there is no second copy."""
    for module in model.modules():
        if isinstance(module, NVFP4Experts):
            module.is_grouped()
        for names in () if isinstance(module, nn.ModuleDict) else SIBLINGS:
            if all(name in module._modules for name in names):
                _join([module._modules[name] for name in names])


def sharing_a_scale(model: nn.Module, *kinds: type) -> list[list[Any]]:
    """The model's layers of these kinds, in the groups that servers fuse under one tensor scale."""
    groups = defaultdict(list)
    for name, module in model.named_modules():
        if isinstance(module, kinds):
            groups[fused_as(name.replace(".base_layer", ""))].append(module)
    return list(groups.values())
