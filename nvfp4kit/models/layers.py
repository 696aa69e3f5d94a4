"""Matches a checkpoint's weights to the model's modules, by type and shape and not by family."""

import re
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key
from transformers.pytorch_utils import Conv1D

from nvfp4kit.checkpoint.contents import canonical_key
from nvfp4kit.checkpoint.shards import Entry, Shards
from nvfp4kit.errors import CheckpointError
from nvfp4kit.formats.spec import KV_SCALES, Format
from nvfp4kit.models.direct_reads import read_directly
from nvfp4kit.models.experts import form_of

_EXPERT = re.compile(r".*\.(\d+)\.(\w+)\.weight")
ROLES = {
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
    merged: bool = True  # whether transformers itself could stack it from this key


@dataclass(frozen=True)
class Layer:
    """A stored matrix that serving engines may take for a linear layer."""

    name: str  # in the checkpoint, without ".weight"
    module: str  # in the model. For an expert, the module that holds them all
    shape: tuple[int, int]  # outputs, inputs
    transposed: bool = False
    expert: Expert | None = None
    obstacle: str | None = None  # why a packed layer could not replace it
    tied_to: str | None = None  # for a head that is not stored, the key of its weight

    @property
    def key(self) -> str:
        return self.tied_to or f"{self.name}.weight"

    def read(self, shards: Shards, device: torch.device) -> Tensor:
        """The source's weight, as [outputs, inputs]."""
        weight = shards.read_exact(self.key, device)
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
    head: Layer | None

    @property
    def linears(self) -> list[Layer]:
        """The layers, and the head if it is tied. That is not stored, but engines build it."""
        return [*self.layers, self.head] if self.head and self.head.tied_to else self.layers


def hidden_size(config: PreTrainedConfig, groups: Iterable[Group]) -> int:
    """Some configs state none, and then it is the inputs of the narrowest layer."""
    stated = getattr(config.get_text_config(), "hidden_size", None)
    return stated or min(group.layers[0].shape[1] for group in groups)


def owner_of(model: PreTrainedModel, name: str) -> Any:
    """The module that holds this parameter or child."""
    return model.get_submodule(name.rpartition(".")[0])


def ancestors(model: nn.Module, path: str) -> list[nn.Module]:
    """The modules from the model itself down to the one at `path`."""
    return list(accumulate(path.split("."), nn.Module.get_submodule, initial=model))


def tied_partners(model: PreTrainedModel) -> dict[str, str]:
    """For each tied parameter, one that it is tied to."""
    tied = model.all_tied_weights_keys
    return tied | {source: copy for copy, source in tied.items()}


class Renamer:
    """Finds a stored key's place in the model, as transformers does on loading."""

    def __init__(self, model: PreTrainedModel) -> None:
        conversions = get_model_conversion_mapping(model)
        self._converters = [c for c in conversions if isinstance(c, WeightConverter)]
        self._renamings = [c for c in conversions if not isinstance(c, WeightConverter)]
        self.expected = model.state_dict()
        # A tensor that transformers splits on loading fills more parameters than its `target`.
        self.split_off = [x for c in self._converters for x in c.target_patterns[1:]]
        self._prefix = model.base_model_prefix

    def targets(self, keys: Iterable[str]) -> dict[str, tuple[str | None, list[Any]]]:
        """Each key's `target`. The keys go in transformers' order, since a rule that renames fc0 to
        fc1 and fc1 to fc2 applies only once it has seen an fc0."""
        return {key: self.target(key) for key in sorted(keys, key=dot_natural_key)}

    def target(self, key: str) -> tuple[str | None, list[Any]]:
        """The parameter or buffer, if any, and the operations that lead to it."""
        for renamings, converters in ((self._renamings, self._converters), ([], [])):
            name, pattern = rename_source_key(
                key, renamings, converters, self._prefix, self.expected
            )
            if name in self.expected:
                used = (c.operations for c in converters if pattern in c.source_patterns)
                return name, next(used, [])
        return None, []

    def next_to(self, target: str, number: int) -> str | None:
        """Another of the parameters that a rule splits tensors among, given the first."""
        rules = (c.target_patterns for c in self._converters if len(c.target_patterns) > number)
        return next((target.replace(x[0], x[number]) for x in rules if x[0] in target), None)


def match_layers(
    model: PreTrainedModel, entries: Mapping[str, Entry], packed: Container[str] = ()
) -> Match:
    """Also checks that the tensors are the ones that the config describes.

    The `packed` keys are [outputs, inputs] even where the model keeps the transpose.
    """
    renamer = Renamer(model)
    layers, targets = [], {}
    places = renamer.targets(entries)
    for key, entry in entries.items():
        target, operations = places[key]
        converted = bool(operations)
        expert = _expert_named(key)
        if expert:
            target, expert = _expert_place(model, renamer, key, target, expert)
            converted |= bool(target and not expert.merged)
        shape = entry.shape
        if target:
            targets[key] = target
            if key in packed and isinstance(owner_of(model, target), Conv1D):
                shape = shape[::-1]
            if not converted and shape != renamer.expected[target].shape:
                raise CheckpointError(
                    f"{key} has the shape {list(shape)}, but config.json implies "
                    f"{list(renamer.expected[target].shape)}"
                )
        if layer := _layer(model, key, shape, target, converted, expert):
            layers.append(layer)
            bias = f"{layer.name}.bias"
            if layer.expert and bias in entries and f"{target}_bias" in renamer.expected:
                targets[bias] = f"{target}_bias"
    _check_complete(model, set(targets.values()), layers, renamer.split_off)
    # A checkpoint's own choice of layers is taken as it is.
    plain = [] if packed else [x.module for x in layers if not (x.obstacle or x.expert)]
    read = read_directly(model, plain)
    reason = "its weight is read directly by the model"
    layers = [replace(x, obstacle=reason) if x.module in read else x for x in layers]
    return Match(layers, targets, _head(model, layers, targets))


def match_quantized(
    model: PreTrainedModel,
    entries: Mapping[str, Entry],
    shapes: Mapping[str, tuple[int, int]],
    dense: list[str],
) -> Match:
    """For the quantized layers with these shapes and the `dense` keys. All must be able to run,
    but for those that the model has no place for, such as an MTP head."""
    packed = {f"{name}.weight": Entry(torch.uint8, shape) for name, shape in shapes.items()}
    match = match_layers(model, {key: entries[key] for key in dense} | packed, packed)
    by_name = {layer.name: layer for layer in match.layers}
    shapes = {name: shape for name, shape in shapes.items() if f"{name}.weight" in match.targets}
    for name in shapes:
        obstacle = by_name[name].obstacle if name in by_name else "not a linear layer"
        if obstacle:
            raise CheckpointError(f"the layer {name} is packed, but cannot run packed: {obstacle}")
    for key in dense:
        # Passing over such a tensor, as AWQ's `pre_quant_scale`, would change the layer's result.
        if key not in match.targets and not canonical_key(key).endswith(KV_SCALES):
            for name in accumulate(key.split("."), "{}.{}".format):
                if name in shapes:
                    raise CheckpointError(
                        f"{key} belongs to the packed layer {name}, but is not supported"
                    )
    moe_blocks = {by_name[name].module for name in shapes if by_name[name].expert}
    for layer in match.layers:
        if layer.module in moe_blocks and layer.name not in shapes:
            raise CheckpointError(f"the expert {layer.name} is dense, but others are packed")
    return match


def _head(model: PreTrainedModel, layers: list[Layer], targets: dict[str, str]) -> Layer | None:
    module = model.get_output_embeddings()
    name = next((name for name, other in model.named_modules() if other is module), "")
    if stored := [layer for layer in layers if name and layer.module == name]:
        return stored[0]
    twin = model.all_tied_weights_keys.get(f"{name}.weight")
    key = next((key for key, target in targets.items() if target == twin), None)
    return Layer(name, name, tuple(module.weight.shape), tied_to=key) if key else None


def _expert_named(key: str) -> Expert | None:
    found = _EXPERT.fullmatch(key)
    return Expert(int(found[1]), ROLES[found[2]]) if found and found[2] in ROLES else None


def _expert_place(
    model: PreTrainedModel, renamer: Renamer, key: str, target: str | None, expert: Expert
) -> tuple[str | None, Expert]:  # fmt: skip
    """The stacked parameter that an expert's weight belongs in, and its place there."""
    if not target:  # The family's own checkpoints are stacked, so transformers has no rule for it.
        block, leaf = key.rsplit(".", 3)[0], f"{expert.role}_proj"
        names = [f"{block}.{leaf}", f"{block.removesuffix('.experts')}.{leaf}.weight"]
        names += [f"{block}.gate_up_proj"] * (expert.role != "down")
        found = filter(None, (renamer.target(name)[0] for name in names))
        stacks = (name for name in found if renamer.expected[name].ndim == 3)
        return next(stacks, None), expert._replace(merged=False)
    form = form_of(owner_of(model, target))
    later, number = divmod(expert.number, form.experts) if form else (0, 0)
    if later and (other := renamer.next_to(target, later)):  # as for ERNIE's vision experts
        return other, expert._replace(number=number)
    return target, expert


def _layer(
    model: PreTrainedModel, key: str, shape: tuple[int, ...], target: str | None, converted: bool,
    expert: Expert | None,
) -> Layer | None:  # fmt: skip
    if not key.endswith(".weight") or len(shape) != 2:
        return None
    name = key.removesuffix(".weight")
    if target is None:
        return Layer(name, "", shape, obstacle="not used by transformers")
    path = target.rpartition(".")[0]
    module = model.get_submodule(path)
    if isinstance(module, nn.Embedding):
        return None
    if converted and expert and (form := form_of(module)):
        fits = expert.role in form.roles and shape == form.shape(expert.role)
        if not fits or expert.number >= form.experts:
            raise CheckpointError(f"{key} of shape {list(shape)} does not fit config.json")
        return Layer(name, path, shape, expert=expert)
    if converted:
        return Layer(name, path, shape, obstacle="reshaped by transformers on loading")
    if type(module) is Conv1D:
        return Layer(name, path, shape[::-1], transposed=True)
    # Falcon's linear differs from torch's only in when it adds the bias.
    if type(module) is nn.Linear or type(module).__name__ == "FalconLinear":
        return Layer(name, path, shape)
    return Layer(name, path, shape, obstacle="not a plain linear layer")


def _check_complete(
    model: PreTrainedModel, present: set[str], layers: list[Layer], optional: list[str]
) -> None:
    for pair in model.all_tied_weights_keys.items():
        if present.intersection(pair):
            present.update(pair)
    optional = [*optional, *(model._keys_to_ignore_on_load_missing or ())]
    for name, _ in model.named_parameters():
        if name not in present and not any(re.search(pattern, name) for pattern in optional):
            raise CheckpointError(f"config.json implies a tensor {name}, but no shard has it")
    stored = {(layer.module, layer.expert[:2]) for layer in layers if layer.expert}
    for path in sorted({path for path, _ in stored}):
        form: Any = form_of(model.get_submodule(path))
        for number in range(form.experts):
            for role in form.roles:
                if (path, (number, role)) not in stored:
                    raise CheckpointError(f"expert {number} of {path} has no {role} weight")
