"""Decides, from headers alone, which layers are quantized together, to what, and why the rest stay dense."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from nvfp4kit.checkpoint import layout
from nvfp4kit.checkpoint.quant_config import Scheme
from nvfp4kit.checkpoint.shards import Entry
from nvfp4kit.conversion.choices import pinned_formats, widest
from nvfp4kit.errors import CheckpointError, RecipeError
from nvfp4kit.kernels.devices import dtype_name
from nvfp4kit.kernels.ops import FLOATS
from nvfp4kit.models.layers import Group, Layer, Match, attention_modules, match_layers
from nvfp4kit.models.source import Source
from nvfp4kit.recipe import Format, Recipe
from nvfp4kit.tensor import BLOCK

# Siblings that serving engines join into one matrix, which can have only one tensor scale.
FUSED = [
    {"q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj", "g_proj",
     "q_a_proj", "kv_a_proj_with_mqa", "kv_proj"},
    {"query", "key", "value"},
    {"wq", "wk", "wv"},
    {"gate_proj", "up_proj"},
    {"w1", "w3"},
    {"in_proj_qkv", "in_proj_z"},
    {"in_proj_b", "in_proj_a"},
    {"wq_a", "wkv_a_with_mqa", "wkv", "wgate"},
]  # fmt: skip
_ONE_FLOAT = Entry(torch.float32, (1,))
_ROUTER = re.compile(r"(^|\.)(router|gate|gating|wg|shared_experts?_gate)(\.|$)")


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
        return [group for group in self.groups if group.format != "dense"]

    @property
    def layers(self) -> list[Layer]:
        return [layer for group in self.quantized for layer in group.layers]


def make_plan(source: Source, recipe: Recipe, chosen: Mapping[str, Format] = {}) -> Plan:
    """`chosen` gives the formats, by unit, that a budget of bits has been spent on."""
    _check_not_quantized(source)
    model, stored = source.skeleton, dict(sorted(source.shards.entries.items(), key=_natural))
    match = match_layers(model, stored)
    _check_experts(source, match.targets)
    layers, head = _with_head(model, match)
    reasons = {x.name: _reason(model, x, stored, recipe.pack_head) for x in layers}
    siblings = _siblings(layers)
    _keep_together(siblings, layers, reasons)
    if recipe.pack_head and (why := reasons[head.name] if head else "the model has none"):
        raise RecipeError(f"pack_head is set, but the head cannot be packed: {why}")
    wishes, pins = pinned_formats(recipe, layers, reasons), dict[str, Format]()
    free = [group for group in siblings if not reasons[group[0].name]]
    for group in free:
        for wish in (wishes[layer.name] for layer in group if layer.name in wishes):
            pins[group[0].module] = widest([wish, pins.get(group[0].module, wish)])
    formats = {**chosen, **pins}
    groups = [Group(group, formats.get(group[0].module, "nvfp4")) for group in free]
    for group in (group for group in groups if group.format == "dense"):
        reasons |= dict.fromkeys(
            (x.name for x in group.layers), SKIPPED if group.unit in pins else SENSITIVE
        )
    if not any(group.format == "nvfp4" for group in groups):
        why = ", ".join(sorted({reason for reason in reasons.values() if reason})) or "it has none"
        raise CheckpointError(f"no linear layer of {source.name} can be packed ({why})")

    format_of = {x.name: g.format for g in groups if g.format != "dense" for x in g.layers}
    caches = attention_modules(model, groups) if recipe.kv_cache_scales else {}
    entries, dense = _entries(stored, layers, format_of, recipe.activations), {}
    entries |= {f"{name}.{leaf}": _ONE_FLOAT for name in caches for leaf in layout.CACHE_SCALES}
    for key in (key for key in stored if key.removesuffix(".weight") not in format_of):
        dense[key] = reasons.get(key.removesuffix(".weight")) or _kind(
            model, match.targets.get(key)
        )
    buffers = {name for name, _ in model.named_buffers()}
    parameters = {k for k in dense if k in match.targets and match.targets[k] not in buffers}
    scheme = Scheme(
        ignored=[_engine_name(layer) for layer in layers if reasons[layer.name]],
        fp8=[_engine_name(layer) for layer in layers if format_of.get(layer.name) == "fp8"],
        head=head.module if head and format_of.get(head.name) == "nvfp4" else None,
        rounds_inputs=recipe.activations,
        cache_scales=bool(caches),
    )
    unties = head is not None and head.name in format_of
    return Plan(groups, set(pins), dense, parameters, caches, entries, scheme, unties)


def _with_head(model: Any, match: Match) -> tuple[list[Layer], Layer | None]:
    """The layers, and the head among them. A tied one is not stored, but engines build it."""
    module = model.get_output_embeddings()
    name = next((name for name, other in model.named_modules() if other is module), None)
    head = next((layer for layer in match.layers if layer.module == name), None)
    twin = model.all_tied_weights_keys.get(f"{name}.weight")
    key = next((key for key, target in match.targets.items() if target == twin), None)
    if head or not (name and key):
        return match.layers, head
    head = Layer(name, name, (len(module.weight), module.weight.shape[1]), tied_to=key)
    return [*match.layers, head], head


def _siblings(layers: list[Layer]) -> list[list[Layer]]:
    found = defaultdict(list)
    for layer in layers:
        parent, _, leaf = layer.name.rpartition(".")
        found[parent, next((i for i, names in enumerate(FUSED) if leaf in names), leaf)].append(
            layer
        )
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
            parts = layout.entries_of(layer.shape, formats[layer.name], activations)
            entries |= {f"{layer.name}.{part}": entry for part, entry in parts.items()}
        else:
            entries[key] = stored[key]
    return entries


def _natural(item: tuple[str, Entry]) -> list[str]:
    return [part.zfill(12) if part.isdigit() else part for part in item[0].split(".")]


def _check_not_quantized(source: Source) -> None:
    entries, quantization = source.shards.entries, source.quantization
    telling = (layout.CODES, layout.SCALES, "weight_scale_inv", "qweight")
    narrow = (
        key for key, e in entries.items() if key.endswith(".weight") and e.dtype.itemsize == 1
    )
    sign = next((key for key in entries if key.endswith(telling)), None) or next(narrow, None)
    if quantization or sign:
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        evidence = f"by {method}" if method else f"it holds {sign or 'a quantization_config'}"
        raise CheckpointError(
            f"{source.name} is already quantized ({evidence}). Start from the original model."
        )


def _check_experts(source: Source, targets: dict[str, str]) -> None:
    """Most of such a model would stay dense, and engines would not expect that."""
    for key in targets:
        entry = source.shards.entries[key]
        if len(entry.shape) == 3 and re.search(r"expert|_moe\.", key) and min(entry.shape[1:]) > 1:
            raise CheckpointError(
                f"{key} holds all experts in one tensor. Only separate ones can be packed."
            )


def _reason(model: Any, layer: Layer, stored: dict[str, Entry], pack_head: bool) -> str | None:
    """Why a layer stays dense, or None."""
    if not layer.module:
        return layer.obstacle
    parts = layer.module.split(".")
    owners = [model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts) + 1)]
    text = model.config.get_text_config()
    configs = [owner.config for owner in owners if hasattr(owner, "all_tied_weights_keys")]
    tied = model.all_tied_weights_keys
    if owners[-1] is model.get_output_embeddings():
        return layer.obstacle or _unfit(layer, stored) if pack_head else "output head"
    if text is not model.config and not any(isinstance(c, type(text)) for c in configs):
        return "outside the language model"
    if not any(isinstance(owner, nn.ModuleList) for owner in owners):
        return "outside the repeated blocks"
    beside_experts = any(
        "expert" in n for owner in owners[-3:-1] for n, _ in owner.named_children()
    )
    if _ROUTER.search(layer.module) and beside_experts and not layer.expert:
        return "router"
    if layer.obstacle:
        return layer.obstacle
    if f"{layer.module}.weight" in (*tied, *tied.values()):
        return "tied to another weight"
    return _unfit(layer, stored)


def _unfit(layer: Layer, stored: dict[str, Entry]) -> str | None:
    if layer.shape[1] % BLOCK:
        return f"{layer.shape[1]} inputs, which 16 does not divide"
    dtype = stored[layer.key].dtype
    return None if dtype in FLOATS else f"stored as {dtype_name(dtype)}"


def _keep_together(
    siblings: list[list[Layer]], layers: list[Layer], reasons: dict[str, str | None]
) -> None:
    """Joined siblings, and the experts of one block, are all packed or all dense."""
    blocks = defaultdict(list)
    for layer in layers:
        if layer.expert:
            blocks[layer.module].append(layer)
    for group in (*siblings, *blocks.values()):
        if any(reasons[layer.name] for layer in group):
            for layer in group:
                reasons[layer.name] = reasons[layer.name] or "joined with a layer that stays dense"


def _kind(model: Any, target: str | None) -> str:
    if target is None:
        return "not used by transformers"
    path, _, leaf = target.rpartition(".")
    module = model.get_submodule(path)
    if isinstance(module, nn.Embedding):
        return "embedding"
    if "norm" in type(module).__name__.lower():
        return "norm"
    return "bias" if leaf.endswith("bias") else "not a linear layer"
