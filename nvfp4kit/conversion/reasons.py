"""Why a tensor cannot be quantized."""

import re
from collections import defaultdict
from typing import Any

from torch import nn

from nvfp4kit.checkpoint.shards import Entry
from nvfp4kit.formats.spec import BLOCK
from nvfp4kit.kernels.devices import dtype_name
from nvfp4kit.kernels.ops import FLOATS
from nvfp4kit.models.layers import Layer

_ROUTER = re.compile(r"(^|\.)(router|gate|gating|wg|shared_experts?_gate)(\.|$)")


def reason_for(model: Any, layer: Layer, stored: dict[str, Entry], pack_head: bool) -> str | None:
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


def why_not_fp8(layer: Layer, activations: bool) -> str | None:
    if layer.transposed:
        return "vLLM cannot load a Conv1D in FP8"
    return (
        "vLLM has FP8 experts only with activations" if layer.expert and not activations else None
    )


def keep_together(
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


def kind_of(model: Any, target: str | None) -> str:
    if target is None:
        return "not used by transformers"
    path, _, leaf = target.rpartition(".")
    module = model.get_submodule(path)
    if isinstance(module, nn.Embedding):
        return "embedding"
    if "norm" in type(module).__name__.lower():
        return "norm"
    return "bias" if leaf.endswith("bias") else "not a linear layer"
