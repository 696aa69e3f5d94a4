"""Matches a checkpoint's weights to the model's modules, by type and shape and not by family."""

import inspect
import re
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, rename_source_key
from transformers.pytorch_utils import Conv1D

from nvfp4kit.checkpoint.shards import Entry, Shards
from nvfp4kit.errors import CheckpointError, InputError
from nvfp4kit.recipe import Format

_EXPERT = re.compile(r".*\.(\d+)\.(\w+)\.weight")
_ROLES = {
    "gate_proj": "gate",
    "w1": "gate",
    "up_proj": "up",
    "w3": "up",
    "down_proj": "down",
    "w2": "down",
}


class Expert(NamedTuple):
    number: int
    role: str  # gate, up or down


@dataclass(frozen=True)
class Layer:
    """A stored matrix that serving engines may take for a linear layer."""

    name: str  # in the checkpoint, without ".weight"
    module: str  # in the model. For an expert, the module that holds them all
    shape: tuple[int, int]  # outputs, inputs
    transposed: bool = False
    expert: Expert | None = None
    obstacle: str | None = None  # why a packed layer could not stand in for it
    tied_to: str | None = None  # for a head that is not stored, the key of its weight

    @property
    def key(self) -> str:
        return self.tied_to or f"{self.name}.weight"

    def read(self, shards: Shards, device: torch.device) -> Tensor:
        """The source's weight, as [outputs, inputs]."""
        weight = shards.read(self.key, device)
        return weight.T if self.transposed else weight


class Group(NamedTuple):
    """Siblings that read one input. Engines join them, so they share a format and their scales."""

    layers: list[Layer]
    format: Format

    @property
    def name(self) -> str:
        return self.layers[0].name

    @property
    def unit(self) -> str:
        """What shares its format: the group itself, or all the experts of its block."""
        return self.layers[0].module

    @property
    def numel(self) -> int:
        return sum(layer.shape[0] * layer.shape[1] for layer in self.layers)


@dataclass(frozen=True)
class Match:
    layers: list[Layer]
    targets: dict[str, str]  # stored key -> the model's parameter or buffer, where it has one


def match_layers(model: Any, entries: Mapping[str, Entry], packed: Container[str] = ()) -> Match:
    """Also checks that the tensors are the ones that the config describes.

    The `packed` keys are [outputs, inputs] even where the model keeps the transpose.
    """
    conversions = get_model_conversion_mapping(model)
    converters = [c for c in conversions if isinstance(c, WeightConverter)]
    renamings = [c for c in conversions if not isinstance(c, WeightConverter)]
    expected, prefix = model.state_dict(), model.base_model_prefix
    layers, targets, reshaped = [], {}, False
    for key, entry in entries.items():
        target, converted = rename_source_key(key, renamings, converters, prefix, expected)
        if target not in expected:
            target, converted = rename_source_key(key, [], [], prefix, expected)
        if target in expected:
            targets[key] = target
            if key in packed and isinstance(model.get_submodule(target.rpartition(".")[0]), Conv1D):
                entry = Entry(entry.dtype, entry.shape[::-1])
            if not converted and entry.shape != expected[target].shape:
                raise CheckpointError(
                    f"{key} has the shape {list(entry.shape)}, but config.json implies "
                    f"{list(expected[target].shape)}"
                )
        layer = _layer(model, key, entry, targets.get(key), bool(converted))
        reshaped |= bool(converted) and not (layer and layer.expert)
        layers += [layer] if layer else []
    # A tensor that transformers splits on loading fills more parameters than it names.
    if not reshaped:
        _check_complete(model, set(targets.values()), layers)
    return Match(layers, targets)


def _layer(model: Any, key: str, entry: Entry, target: str | None, converted: bool) -> Layer | None:
    if not key.endswith(".weight") or len(entry.shape) != 2:
        return None
    name, shape = key.removesuffix(".weight"), (entry.shape[0], entry.shape[1])
    if target is None:
        return Layer(name, "", shape, obstacle="not used by transformers")
    path = target.rpartition(".")[0]
    module = model.get_submodule(path)
    if isinstance(module, nn.Embedding):
        return None
    if converted and (expert := _expert(module, key, shape)):
        return Layer(name, path, shape, expert=expert)
    if converted:
        return Layer(name, path, shape, obstacle="reshaped by transformers on loading")
    if type(module) not in (nn.Linear, Conv1D) and not _is_plain_subclass(module):
        return Layer(name, path, shape, obstacle="not a plain linear layer")
    parent, _, child = path.rpartition(".")
    owner: type = type(model.get_submodule(parent))
    read = child in _weights_read_by(owner)
    transposed = isinstance(module, Conv1D)
    obstacle = "its weight is read directly by the model" if read else None
    return Layer(name, path, shape[::-1] if transposed else shape, transposed, None, obstacle)


def _is_plain_subclass(module: nn.Module) -> bool:
    """Falcon's linear differs from torch's only in when it adds the bias."""
    return type(module).__name__ == "FalconLinear"


def _expert(module: Any, key: str, shape: tuple[int, int]) -> Expert | None:
    """One matrix of transformers' standard block of experts: gated, and with no biases."""
    found = _EXPERT.fullmatch(key)
    standard = {name for name, _ in module.named_parameters()} == {"gate_up_proj", "down_proj"}
    gate = getattr(getattr(module, "_apply_gate", None), "__name__", "")
    if not (found and found[2] in _ROLES and standard and gate == "_default_apply_gate"):
        return None
    expert = Expert(int(found[1]), _ROLES[found[2]])
    count, hidden, inner = module.down_proj.shape
    wanted = (hidden, inner) if expert.role == "down" else (inner, hidden)
    if getattr(module, "is_transposed", False):
        return None
    if shape != wanted or expert.number >= count:
        raise CheckpointError(f"{key} of shape {list(shape)} does not fit config.json")
    return expert


def attention_modules(model: Any, groups: list[Group]) -> dict[str, int]:
    """The stored name of each attention module, and its place in the cache."""
    found = {}
    for layer in (group.layers[0] for group in groups):
        owner = model.get_submodule(layer.module.rpartition(".")[0])
        if "Attention" in type(owner).__name__ and getattr(owner, "layer_idx", None) is not None:
            found[layer.name.rpartition(".")[0]] = owner.layer_idx
    if not found or getattr(model.config.get_text_config(), "kv_lora_rank", None):
        raise InputError(
            f"kv_cache_scales needs plain keys and values to cache, which {type(model).__name__} lacks"
        )
    return found


@cache
def source_of(function: Callable[..., Any]) -> str:
    return inspect.getsource(function)


@cache
def _weights_read_by(owner: type) -> frozenset[str]:
    """The children whose `.weight` a module computes with, as Mamba's mixer does."""
    found: set[str] = set()
    for base in owner.__mro__:
        if base.__module__.startswith(("transformers.models", "torch.nn.modules.transformer")):
            for name, member in vars(base).items():
                if inspect.isfunction(member) and not re.search("init|resize|tie|embeddings", name):
                    source = source_of(member)
                    found.update(
                        re.findall(
                            r"self\.(\w+)\.weight\b(?!\.dtype|\.device|, torch\.Tensor)", source
                        )
                    )
    return frozenset(found)


def _check_complete(model: Any, present: set[str], layers: list[Layer]) -> None:
    tied = model.all_tied_weights_keys
    present |= {a for a, b in tied.items() if b in present} | {
        b for a, b in tied.items() if a in present
    }
    optional = model._keys_to_ignore_on_load_missing or ()
    for name, _ in model.named_parameters():
        if name not in present and not any(re.search(pattern, name) for pattern in optional):
            raise CheckpointError(f"config.json implies a tensor {name}, but no shard has it")
    stored = {(layer.module, layer.expert) for layer in layers if layer.expert}
    for path in sorted({path for path, _ in stored}):
        for number in range(len(model.get_submodule(path).down_proj)):
            for role in ("gate", "up", "down"):
                if (path, (number, role)) not in stored:
                    raise CheckpointError(f"expert {number} of {path} has no {role} weight")
