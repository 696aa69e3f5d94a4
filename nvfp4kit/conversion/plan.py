"""Decides, from headers alone, what each tensor becomes."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from nvfp4kit.checkpoint import naming
from nvfp4kit.checkpoint.layers import entries_of
from nvfp4kit.checkpoint.layout import Scheme
from nvfp4kit.checkpoint.shards import Entry
from nvfp4kit.conversion.choices import pinned_formats, widest
from nvfp4kit.conversion.reasons import keep_together, kind_of, reason_for
from nvfp4kit.errors import CheckpointError, InputError, RecipeError
from nvfp4kit.formats.spec import (
    DENSE,
    FP8,
    KV_SCALES,
    NVFP4,
    Format,
)
from nvfp4kit.models.layers import Group, Layer, match_layers, with_head
from nvfp4kit.models.source import Source
from nvfp4kit.recipe.schema import Recipe

_ONE_FLOAT = Entry(torch.float32, (1,))

SKIPPED, SENSITIVE = "skipped by the recipe", "most sensitive, within the bits"


@dataclass(frozen=True)
class Plan:
    groups: list[Group]  # every group that could be quantized, with its format
    pinned: set[str]  # the units whose format the recipe fixes
    dense: dict[str, str]  # every stored key that is not quantized, and why
    parameters: set[str]  # the dense keys that must be finite
    caches: dict[str, int]  # the attention modules that get scales for the KV cache
    entries: dict[str, Entry]  # of the output
    scheme: Scheme
    unties_head: bool

    @property
    def quantized(self) -> list[Group]:
        return [group for group in self.groups if group.format is not DENSE]

    @property
    def layers(self) -> list[Layer]:
        return [layer for group in self.quantized for layer in group.layers]


def make_plan(source: Source, recipe: Recipe, chosen: Mapping[str, Format] = {}) -> Plan:
    """`chosen` gives the formats, by unit, that a budget of bits has been spent on."""
    model, stored = (
        source.skeleton,
        dict(sorted(source.shards.entries.items(), key=lambda item: naming.natural(item[0]))),
    )
    match = match_layers(model, stored)
    layers, head = with_head(model, match)
    reasons = {x.name: reason_for(model, x, stored, recipe.pack_head) for x in layers}
    siblings = _siblings(layers)
    keep_together(siblings, layers, reasons)
    if recipe.pack_head and (why := reasons[head.name] if head else "the model has none"):
        raise RecipeError(f"pack_head is set, but the head cannot be packed: {why}")
    wishes, pins = pinned_formats(recipe, layers, reasons), dict[str, Format]()
    free = [group for group in siblings if not reasons[group[0].name]]
    for first, *others in free:
        for wish in (wishes[x.name] for x in (first, *others) if x.name in wishes):
            pins[first.module] = widest([wish, pins.get(first.module, wish)])
    formats = {**chosen, **pins}
    groups = [Group(group, formats.get(group[0].module, NVFP4)) for group in free]
    for group in (group for group in groups if group.format is DENSE):
        reasons |= dict.fromkeys(
            (x.name for x in group.layers), SKIPPED if group.unit in pins else SENSITIVE
        )
    if not any(group.format is NVFP4 for group in groups):
        why = ", ".join(sorted({reason for reason in reasons.values() if reason})) or "it has none"
        raise CheckpointError(f"no linear layer of {source.name} can be packed ({why})")

    format_of = {x.name: g.format for g in groups if g.format is not DENSE for x in g.layers}
    caches = _attention_modules(model, groups) if recipe.kv_cache_scales else {}
    entries, dense = _entries(stored, layers, format_of, recipe.activations), {}
    entries |= {f"{name}.{leaf}": _ONE_FLOAT for name in caches for leaf in KV_SCALES}
    for key in (key for key in stored if key.removesuffix(".weight") not in format_of):
        dense[key] = reasons.get(key.removesuffix(".weight")) or kind_of(
            model, match.targets.get(key)
        )
    buffers = {name for name, _ in model.named_buffers()}
    parameters = {k for k in dense if k in match.targets and match.targets[k] not in buffers}
    scheme = Scheme(
        ignored=[_engine_name(layer) for layer in layers if reasons[layer.name]],
        wider={FP8: x}
        if (x := [_engine_name(x) for x in layers if format_of.get(x.name) is FP8])
        else {},
        head=head.module if head and format_of.get(head.name) is NVFP4 else None,
        rounds_inputs=recipe.activations,
        kv_scales=bool(caches),
    )
    unties = head is not None and head.name in format_of
    return Plan(groups, set(pins), dense, parameters, caches, entries, scheme, unties)


def _siblings(layers: list[Layer]) -> list[list[Layer]]:
    found = defaultdict(list)
    for layer in layers:
        found[naming.fused_as(layer.name)].append(layer)
    return list(found.values())


def _engine_name(layer: Layer) -> str:
    """A checkpoint may leave out the prefix that engines name its modules with."""
    return layer.module if layer.module.endswith(f".{layer.name}") else layer.name


def _entries(
    stored: dict[str, Entry], layers: list[Layer], formats: Mapping[str, Format], activations: bool
) -> dict[str, Entry]:
    quantized = {f"{layer.name}.weight": layer for layer in layers if layer.name in formats}
    entries = dict[str, Entry]()
    for key in {**stored, **quantized}:
        if layer := quantized.get(key):
            parts = entries_of(layer.shape, formats[layer.name], activations)
            entries |= {f"{layer.name}.{part}": entry for part, entry in parts.items()}
        else:
            entries[key] = stored[key]
    return entries


def _attention_modules(model: Any, groups: list[Group]) -> dict[str, int]:
    """The stored name of each attention module, and its place in the cache."""
    found = {}
    for layer in (group.layers[0] for group in groups):
        owner = model.get_submodule(layer.module.rpartition(".")[0])
        if "Attention" in type(owner).__name__ and getattr(owner, "layer_idx", None) is not None:
            found[layer.name.rpartition(".")[0]] = owner.layer_idx
    if any(group.layers[0].transposed for group in groups):
        raise InputError("kv_cache_scales is set, but vLLM cannot load those for GPT-2")
    if not found or getattr(model.config.get_text_config(), "kv_lora_rank", None):
        raise InputError(
            "kv_cache_scales needs a cache of plain keys and values, unlike "
            f"{type(model).__name__}'s"
        )
    return found
