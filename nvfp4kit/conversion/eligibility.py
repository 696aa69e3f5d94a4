"""Which layers can be quantized, in which formats, and what a recipe's patterns ask for."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from torch import nn

from nvfp4kit.checkpoint.layout import Layout
from nvfp4kit.checkpoint.shards import Entry
from nvfp4kit.errors import InputError, RecipeError
from nvfp4kit.formats.spec import BLOCK, DENSE, FORMATS, Format
from nvfp4kit.kernels.devices import dtype_name
from nvfp4kit.kernels.ops import FLOATS
from nvfp4kit.models.layers import Group, Layer
from nvfp4kit.recipe.schema import Recipe

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_ROUTER = re.compile(r"(^|\.)(router|gate|gating|wg|shared_experts?_gate)(\.|$)")


def ineligible_layers(
    model: PreTrainedModel, fused: list[list[Layer]], stored: dict[str, Entry], pack_head: bool
) -> dict[str, str]:
    """Why each layer that has to stay dense does. Fused layers, and the experts of one MoE block,
    are all quantized or all dense."""
    found = ((x.name, _reason(model, x, stored, pack_head)) for layers in fused for x in layers)
    reasons = {name: reason for name, reason in found if reason}
    blocks = {x.module for layers in fused for x in layers if x.expert and x.name in reasons}
    for layers in fused:
        if any(x.name in reasons or (x.expert and x.module in blocks) for x in layers):
            for layer in layers:
                reasons.setdefault(layer.name, "joined with a layer that stays dense")
    return reasons


def _reason(
    model: PreTrainedModel, layer: Layer, stored: dict[str, Entry], pack_head: bool
) -> str | None:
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


def why_not_in(format: Format, layer: Layer, recipe: Recipe, layout: Layout) -> str | None:
    """Why servers could not load the layer in this format, or None."""
    name = format.name.upper()
    if format is not DENSE and format not in layout.formats:
        return f"{name} layers need the layout compressed-tensors"
    if layer.transposed and not format.serves_conv1d:
        return f"vLLM cannot load a Conv1D in {name}"
    if layer.expert and not (recipe.activations or format.serves_weight_only_experts):
        return f"vLLM has {name} experts only with activations"
    return None


def pinned_formats(
    recipe: Recipe, layout: Layout, linears: list[Layer], free: list[list[Layer]],
    reasons: dict[str, str],
) -> dict[str, Format]:  # fmt: skip
    """By unit: the widest format that `skip` or `pin` gives any of its layers."""
    units = {layer.name: layers[0].module for layers in free for layer in layers}
    wishes = [(pattern, DENSE) for pattern in recipe.skip]
    wishes += [(pattern, FORMATS[name]) for pattern, name in recipe.pin.items()]
    found = dict[str, Format]()
    for pattern, format in sorted(wishes, key=lambda wish: wish[1].bits):
        if not (matched := [layer for layer in linears if _matches(pattern, layer)]):
            raise RecipeError(
                f"the pattern {pattern!r} matches no linear layer. They have names such as "
                f"{linears[len(linears) // 2].name}."
            )
        why = next(filter(None, (why_not_in(format, x, recipe, layout) for x in matched)), None)
        if format is not DENSE and all(layer.name in reasons for layer in matched):
            why = f"{matched[0].name} stays dense: {reasons[matched[0].name]}"
        if why:
            raise RecipeError(f"{pattern!r} is pinned to {format.name}, but {why}")
        found |= {units[layer.name]: format for layer in matched if layer.name in units}
    return found


def _matches(pattern: str, layer: Layer) -> bool:
    """A pattern matches any run of whole parts of a layer's name, in any letter case."""
    wanted = f"*.{pattern.lower()}.*"
    return any(fnmatchcase(f".{name.lower()}.", wanted) for name in (layer.name, layer.module))


def attention_modules(model: PreTrainedModel, groups: list[Group]) -> dict[str, int]:
    """The stored name of each attention module, and its place in the KV cache."""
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


def kind_of(model: PreTrainedModel, target: str | None) -> str:
    """What a tensor is that belongs to no linear layer."""
    if target is None:
        return "not used by transformers"
    path, _, leaf = target.rpartition(".")
    module = model.get_submodule(path)
    if isinstance(module, nn.Embedding):
        return "embedding"
    if "norm" in type(module).__name__.lower():
        return "norm"
    return "bias" if leaf.endswith("bias") else "not a linear layer"
