"""Which layers can be quantized, in which formats, and what a recipe's patterns ask for."""

import re
from fnmatch import fnmatchcase

from torch import nn
from transformers import PreTrainedModel

from nvfp4kit.checkpoint.layout import Layout
from nvfp4kit.errors import InputError, RecipeError
from nvfp4kit.formats.spec import BLOCK, DENSE, FORMATS, Format
from nvfp4kit.kernels.devices import dtype_name
from nvfp4kit.kernels.ops import FLOATS
from nvfp4kit.models.layers import Group, Layer, ancestors, owner_of, tied_partners
from nvfp4kit.models.source import Source
from nvfp4kit.recipe.schema import Recipe

_ROUTER = re.compile(r"(^|\.)(router|gate|gating|wg|shared_experts?_gate)(\.|$)")
# The parts of sparse attention (DeepSeek's indexer and compressor) that servers build unquantized.
_SERVED_DENSE = re.compile(r"\.indexer\.(wk|weights_proj)$|\.compressor\.")


def ineligible_layers(source: Source, groups: list[Group], pack_head: bool) -> dict[str, str]:
    """Why each layer that has to stay dense does. Fused layers, and the experts of one MoE block,
    are all quantized or all dense."""
    units = {layer: group.unit for group in groups for layer in group.layers}
    reasons = {layer: _reason(source, layer, pack_head) for layer in units}
    dense = {unit for layer, unit in units.items() if reasons[layer]}
    return {
        layer.name: reasons[layer] or "joined with a layer that stays dense"
        for layer, unit in units.items()
        if unit in dense
    }


def _reason(source: Source, layer: Layer, pack_head: bool) -> str | None:
    if not layer.module:
        return layer.obstacle
    model = source.skeleton
    owners = ancestors(model, layer.module)
    if owners[-1] is model.get_output_embeddings():
        return _unfit(source, layer) if pack_head else "output head"
    text = model.config.get_text_config()
    configs = [owner.config for owner in owners if isinstance(owner, PreTrainedModel)]
    if text is not model.config and not any(isinstance(c, type(text)) for c in configs):
        return "outside the language model"
    if not any(isinstance(owner, nn.ModuleList) for owner in owners):
        return "outside the repeated blocks"
    neighbours = (name for owner in owners[-3:-1] for name, _ in owner.named_children())
    if _ROUTER.search(layer.module) and not layer.expert and any("expert" in x for x in neighbours):
        return "router"
    if _SERVED_DENSE.search(layer.name):
        return "run in 16 bits by servers"
    if f"{layer.module}.weight" in tied_partners(model):
        return layer.obstacle or "tied to another weight"
    return _unfit(source, layer)


def _unfit(source: Source, layer: Layer) -> str | None:
    if layer.obstacle:
        return layer.obstacle
    if layer.shape[1] % BLOCK:
        return f"{layer.shape[1]} inputs, which 16 does not divide"
    dtype = source.shards.entries[layer.key].dtype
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
    recipe: Recipe, layout: Layout, linears: list[Layer], groups: list[Group],
    reasons: dict[str, str],
) -> dict[str, Format]:  # fmt: skip
    """By unit: the widest format that `skip` or `pin` gives any of its layers."""
    units = {layer.name: group.unit for group in groups for layer in group.layers}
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
    for group in groups:
        if group.layers[0].transposed:
            raise InputError("kv_cache_scales is set, but vLLM cannot load those for GPT-2")
        owner = owner_of(model, group.unit)
        if "Attention" in type(owner).__name__ and getattr(owner, "layer_idx", None) is not None:
            found[group.name.rpartition(".")[0]] = owner.layer_idx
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
    module = owner_of(model, target)
    if isinstance(module, nn.Embedding):
        return "embedding"
    if "norm" in type(module).__name__.lower():
        return "norm"
    return "bias" if target.endswith("bias") else "not a linear layer"
