"""Experts that a checkpoint holds in one tensor, and the names that engines want them under."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from nvfp4kit.checkpoint.shards import Entry
from nvfp4kit.errors import CheckpointError
from nvfp4kit.models.experts import form_of
from nvfp4kit.models.layers import ROLES, Layer, Renamer

_KNOWN_OPERATIONS = {"Transpose", "Interleave", "Concatenate"}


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
    targets = Renamer(model).targets(entries) if stacks else {}
    for key in stacks:
        target, operations = targets[key]
        if target and re.search(r"(?<!shared_)expert|_moe\.", target):
            slabs |= _slabs(model, key, entries[key].shape, target, operations)
    return slabs


def _slabs(
    model: PreTrainedModel, key: str, shape: tuple[int, ...], target: str, operations: list[Any]
) -> dict[str, Slab]:
    path, _, leaf = target.rpartition(".")
    module = model.get_submodule(path)
    form, steps = form_of(module), {type(op).__name__: op for op in operations}
    if not form or leaf not in form.stacks or steps.keys() - _KNOWN_OPERATIONS:
        raise CheckpointError(
            f"{key} holds all experts in one tensor, and {type(module).__name__} does not run them "
            "as MLPs in a way that we know, so they cannot be packed"
        )
    prefix, _, stored_leaf = key.removesuffix(".weight").rpartition(".")
    roles = form.stacks[leaf]
    if "Concatenate" in steps and stored_leaf in ROLES:  # Gate and up have a stack each.
        roles = (ROLES[stored_leaf],)
    (n, k), transposed = form.shape(roles[0]), form.transposed
    if flip := steps.get("Transpose"):
        transposed ^= shape != getattr(module, leaf).shape or not getattr(flip, "check_dims", False)
    if shape != (form.experts, *((k, len(roles) * n) if transposed else (len(roles) * n, k))):
        raise CheckpointError(f"{key} of shape {list(shape)} does not fit config.json")
    saved, leaves = _as_saved(model, target), {role: f"{role}_proj" for role in roles}
    if len(saved) == form.experts * len(roles) > len(form.stacks[leaf]):  # The family's own names.
        prefix = saved[0].rsplit(".", 3)[0]
        leaves = {ROLES[name.split(".")[-2]]: name.split(".")[-2] for name in saved}
    elif not prefix.endswith("experts"):
        prefix += ".experts"
    alternate = form.interleaved or "Interleave" in steps
    return {
        f"{prefix}.{expert}.{leaves[role]}.weight": Slab(
            key, expert, transposed,
            slice(at, None, len(roles)) if alternate else slice(at * n, (at + 1) * n), (n, k),
        )
        for expert in range(form.experts)
        for at, role in enumerate(roles)
    }  # fmt: skip


def plain_names(model: PreTrainedModel, keys: Iterable[str]) -> dict[str, str]:
    """Where a checkpoint uses the model's own names, the published ones that differ from those."""
    own = dict(model.named_parameters()) | dict(model.named_buffers())
    found = {key: _as_saved(model, key) for key in keys if key in own and ".mlp." in key}
    return {key: names[0] for key, names in found.items() if len(names) == 1 and names[0] != key}


def published_name(model: PreTrainedModel, name: str) -> str:
    """A parameter's key in its family's checkpoints, if only the name differs there."""
    key, *more = _as_saved(model, name)
    entry = Entry(torch.float32, tuple(model.get_parameter(name).shape))
    return key if not more and Renamer(model).targets({key: entry})[key] == (name, []) else name


def stack_name(model: PreTrainedModel, layer: Layer) -> str | None:
    """The parameter that an expert is part of, unless transformers stacks it from its own key."""
    if not layer.expert or layer.expert.merged:
        return None
    form: Any = form_of(model.get_submodule(layer.module))
    return f"{layer.module}.{form.stack_of(layer.expert.role)}"


def restack(
    model: PreTrainedModel, layers: Iterable[Layer], read: Callable[[Layer], Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """The reverse of `unstack`: each `stack_name`, expert by expert. `read` gives a layer's weight,
    or else its bias."""
    places: Any = {x: (name, x.expert) for x in layers if (name := stack_name(model, x))}
    ordered = sorted(places, key=places.get)
    for (name, _), own in groupby(ordered, lambda x: (places[x][0], places[x][1].number)):
        form: Any = form_of(model.get_submodule(name.rpartition(".")[0]))
        whole = form.joined([read(layer) for layer in own], 0)
        yield name, whole.t() if form.transposed else whole
