"""Decides, from headers alone, which layers are packed together and why the rest stay dense."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from torch import nn

from nvfp4kit.checkpoint import layout
from nvfp4kit.checkpoint.shards import Entry
from nvfp4kit.errors import CheckpointError
from nvfp4kit.kernels.devices import dtype_name
from nvfp4kit.kernels.ops import FLOATS
from nvfp4kit.models.layers import Layer, match_layers
from nvfp4kit.models.source import Source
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
_ROUTER = re.compile(r"(^|\.)(router|gate|gating|wg|shared_experts?_gate)(\.|$)")


@dataclass(frozen=True)
class Plan:
    groups: list[list[Layer]]  # the layers to pack. Each list shares a tensor scale
    dense: dict[str, str]  # every other stored key, and why it stays as it is
    ignored: list[str]  # the dense layers that the config has to name
    parameters: set[str]  # the dense keys that must be finite
    entries: dict[str, Entry]  # of the output


def make_plan(source: Source) -> Plan:
    _check_not_quantized(source)
    model, stored = source.skeleton, dict(sorted(source.shards.entries.items(), key=_natural))
    match = match_layers(model, stored)
    _check_experts(source, match.targets)
    siblings = defaultdict(list)
    for layer in match.layers:
        parent, _, leaf = layer.name.rpartition(".")
        siblings[parent, next((i for i, names in enumerate(FUSED) if leaf in names), leaf)].append(
            layer
        )
    reasons = {layer.name: _reason(model, layer, stored) for layer in match.layers}
    _keep_together(list(siblings.values()), match.layers, reasons)
    groups = [group for group in siblings.values() if not reasons[group[0].name]]
    if not groups:
        why = ", ".join(sorted({reason for reason in reasons.values() if reason})) or "it has none"
        raise CheckpointError(f"no linear layer of {source.name} can be packed ({why})")

    packed = {f"{layer.name}.weight": layer for group in groups for layer in group}
    entries, dense = dict[str, Entry](), {}
    for key, entry in stored.items():
        if key in packed:
            layer = packed[key]
            entries |= {f"{layer.name}.{p}": e for p, e in layout.entries_of(*layer.shape).items()}
        else:
            entries[key] = entry
            reason = reasons.get(key.removesuffix(".weight"))
            dense[key] = reason or _kind(model, match.targets.get(key))
    # A tied head is not stored, but engines build it all the same.
    heads = [n for n, m in model.named_modules() if m is model.get_output_embeddings()]
    ignored = list(dict.fromkeys([*(name for name, why in reasons.items() if why), *heads]))
    buffers = {name for name, _ in model.named_buffers()}
    parameters = {
        key for key in dense if key in match.targets and match.targets[key] not in buffers
    }
    return Plan(groups, dense, ignored, parameters, entries)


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


def _reason(model: Any, layer: Layer, stored: dict[str, Entry]) -> str | None:
    """Why a layer stays dense, or None."""
    if not layer.module:
        return layer.obstacle
    parts = layer.module.split(".")
    owners = [model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts) + 1)]
    text = model.config.get_text_config()
    configs = [owner.config for owner in owners if hasattr(owner, "all_tied_weights_keys")]
    tied = model.all_tied_weights_keys
    if owners[-1] is model.get_output_embeddings():
        return "output head"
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
    if layer.shape[1] % BLOCK:
        return f"{layer.shape[1]} inputs, which 16 does not divide"
    dtype = stored[f"{layer.name}.weight"].dtype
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
