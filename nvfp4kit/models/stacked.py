"""Experts that a checkpoint holds in one tensor, and the names that engines want them under."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from nvfp4kit.checkpoint.shards import Entry
from nvfp4kit.errors import CheckpointError
from nvfp4kit.models.layers import ROLES, Layer, Renamer, is_standard_experts

STACKS = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}


class Slab(NamedTuple):
    """Where one matrix of one expert lies."""

    key: str
    expert: int
    transposed: bool
    rows: slice
    shape: tuple[int, int]


def _as_saved(model: PreTrainedModel, name: str) -> list[str]:
    """The keys that a parameter has in the format that its family was published in."""
    tensor = model.get_parameter_or_buffer(name)
    return list(revert_weight_conversion(model, {name: torch.empty_like(tensor, device="meta")}))


def unstack(model: PreTrainedModel, entries: Mapping[str, Entry]) -> dict[str, Slab]:
    """By new key. A stack that cannot be packed is refused, as it is most of the model."""
    slabs = dict[str, Slab]()
    stacks = [key for key, e in entries.items() if len(e.shape) == 3 and min(e.shape) > 1]
    if not stacks:
        return slabs
    renamer = Renamer(model)
    for key in stacks:
        target, operations = renamer.target(key)
        if not (target and re.search(r"expert|_moe\.", f"{key} {target}")):
            continue
        path, _, leaf = target.rpartition(".")
        module = model.get_submodule(path)
        shape = entries[key].shape
        flips = [op for op in operations if type(op).__name__ == "Transpose"]
        if not is_standard_experts(module) or len(flips) < len(operations):
            raise CheckpointError(
                f"{key} holds all experts in one tensor, and {type(module).__name__} is not a "
                "plain gated MLP without biases, so they cannot be packed"
            )
        count, n, k = wanted = tuple(getattr(module, leaf).shape)
        transposed = any(shape != wanted or not getattr(op, "check_dims", False) for op in flips)
        if shape != ((count, k, n) if transposed else wanted):
            raise CheckpointError(f"{key} of shape {list(shape)} does not fit config.json")
        saved = _as_saved(model, target)
        height = n // len(STACKS[leaf])
        prefix = key.removesuffix(".weight").rpartition(".")[0]
        leaves = {role: f"{role}_proj" for role in STACKS[leaf]}
        if len(saved) == count * len(leaves):  # The family has names of its own for them.
            prefix = saved[0].rsplit(".", 3)[0]
            leaves = {ROLES[name.split(".")[-2]]: name.split(".")[-2] for name in saved}
        elif not key.endswith(leaf):
            prefix = path
        for expert in range(count):
            for at, role in enumerate(STACKS[leaf]):
                rows = slice(at * height, (at + 1) * height)
                slab = Slab(key, expert, transposed, rows, (height, k))
                slabs[f"{prefix}.{expert}.{leaves[role]}.weight"] = slab
    return slabs


def plain_names(model: PreTrainedModel, keys: Iterable[str]) -> dict[str, str]:
    """Where a checkpoint uses the model's own names, the published ones that differ from those."""
    own = dict(model.named_parameters()) | dict(model.named_buffers())
    found = {key: _as_saved(model, key) for key in keys if key in own and ".mlp." in key}
    return {key: names[0] for key, names in found.items() if len(names) == 1 and names[0] != key}


def stacking_order(layer: Layer) -> tuple[str, int, bool]:
    number, role, _ = layer.expert or (0, "", False)
    return layer.module, number, role == "up"
