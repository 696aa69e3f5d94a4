"""A fused forward pass over a static cache, for models built of Llama's block.

It runs the model's own weights, and its logits have the bits that `model(...)` gives.
"""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from nvfp4kit import kernels
from nvfp4kit.invariance import modules
from nvfp4kit.invariance.forward import InvariantForward
from nvfp4kit.invariance.model import follows_length, skip_padding
from nvfp4kit.kernels.attend import attend_to_cache
from nvfp4kit.kernels.blocks import gated_silu, rotate_and_store
from nvfp4kit.runtime import attention
from nvfp4kit.runtime.fingerprint import (
    Fingerprint,
    has_global_hooks,
    has_own_forward,
    is_unpatched,
)
from nvfp4kit.runtime.fusion import SIBLINGS, Joined
from nvfp4kit.runtime.linear import FP8Linear, NVFP4Linear, has_own_code
from nvfp4kit.runtime.moe import NVFP4Experts

FAMILIES = {"Llama", "Mistral", "Qwen2", "Qwen3", "Mixtral", "Qwen3Moe"}
_CAPTURING = "transformers.utils.output_capturing"
_LINEARS = NVFP4Linear, FP8Linear, modules.DenseLinear
# What each child must be, by the last word of its name: a type of ours, or one of the family's.
_PARTS: dict[str, tuple[type | str, ...]] = {
    "model": ("Model",), "tokens": (nn.Embedding,), "emb": ("RotaryEmbedding",),
    "layers": (nn.ModuleList,), "attn": ("Attention",), "mlp": ("MLP", "SparseMoeBlock"),
    "gate": ("TopKRouter",), "experts": (NVFP4Experts,), "fn": (modules.Activation,),
    "norm": (modules.RMSNorm,), "layernorm": (modules.RMSNorm,), "proj": _LINEARS, "head": _LINEARS,
}  # fmt: skip


def is_fusable(model: PreTrainedModel) -> bool:
    """Whether the decoder computes what the model's own code would, as the model is now."""
    family, home = type(model).__name__.removesuffix("ForCausalLM"), type(model).__module__
    if family not in FAMILIES or has_global_hooks() or not _runs_own_forward(model):
        return False
    config, code = model.config, vars(sys.modules[home]).values()
    return (
        config._attn_implementation == attention.NAME
        and ALL_ATTENTION_FUNCTIONS[attention.NAME] is attention.attend
        and ALL_MASK_ATTENTION_FUNCTIONS[attention.NAME] is attention.make_mask
        and getattr(config, "is_causal", True)
        and all(is_unpatched(x, home) for x in code if callable(x) and not isinstance(x, type))
        and has_own_code()
        and _has_usual_parts(model, family)
        and not follows_length(model.model.rotary_emb)
        and all(x.self_attn.layer_idx == at for at, x in enumerate(model.model.layers))
    )


def _has_usual_parts(parent: nn.Module, family: str) -> bool:
    children: dict[str, Any] = parent._modules
    for name, child in children.items():
        kind = type(child)
        wanted = ("DecoderLayer",) if name.isdigit() else _PARTS.get(name.rpartition("_")[2], ())
        usual = kind in wanted or kind.__name__.removeprefix(family) in wanted
        if not (usual and (kind is nn.ModuleList or _is_plain(child))):
            return False
        if kind is NVFP4Experts:
            if not child.is_grouped():
                return False
        elif not _has_usual_parts(child, family):
            return False
    return True


def _is_plain(module: nn.Module) -> bool:
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    # transformers leaves idle hooks of its own behind after a call with output_hidden_states.
    return (
        all(x is skip_padding or getattr(x, "__module__", "") == _CAPTURING for x in hooks)
        and _runs_own_forward(module)
        and getattr(module, "is_causal", True)
        and getattr(module, "name", "silu") == "silu"
    )


def _runs_own_forward(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    ours = forward is None or (isinstance(forward, InvariantForward) and not forward.override)
    unpatched = has_own_forward(module) and is_unpatched(type(module).__call__, "")
    return ours and unpatched and not module.training


def fingerprint(model: PreTrainedModel) -> Fingerprint:
    """Of a model that has a Decoder, which copies RoPE's frequencies and joins equal scales."""
    copied = [model.model.rotary_emb.inv_freq]
    for layer in model.model.layers:
        for owner, names in zip((layer.self_attn, layer.mlp), SIBLINGS, strict=True):
            siblings = (x for name in names if type(x := getattr(owner, name, 0)) is NVFP4Linear)
            copied += (
                x for y in siblings for x in (y.global_scale, y.input_global_scale) if x is not None
            )
    return Fingerprint(model, copied)


def _window(config: PreTrainedConfig, index: int) -> int | None:
    """As the model's masks have it: for some layers (Qwen), for all (Mistral) or for none."""
    if config.model_type in ("qwen2", "qwen3"):
        return config.sliding_window if config.layer_types[index] == "sliding_attention" else None
    return None if config.model_type == "llama" else config.sliding_window


def _norm(norm: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    return kernels.rms_norm(x, norm.weight, norm.eps, residual=residual, offset=norm.offset)


class _Places(NamedTuple):
    """Where a pass's tokens stand, in the forms that the kernels take."""

    angles: Tensor
    slots: Tensor
    spans: dict[int | None, Tensor]  # for each size of window
    origin: Tensor | None


class _Block:
    def __init__(self, layer: Any, config: PreTrainedConfig) -> None:
        self.layer, self.attn = layer, layer.self_attn
        self.qkv = Joined([getattr(self.attn, name) for name in SIBLINGS[0]])
        dense = not hasattr(layer.mlp, "experts")
        self.gate_up = Joined([getattr(layer.mlp, name) for name in SIBLINGS[1]]) if dense else None
        projections = (getattr(self.attn, name) for name in SIBLINGS[0])
        self.heads = [projection.out_features // self.attn.head_dim for projection in projections]
        self.window = _window(config, self.attn.layer_idx)
        self.norms_heads = config.model_type.startswith("qwen3")

    def __call__(
        self, x: Tensor, residual: Tensor | None, places: _Places, cache: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The block's input is x + residual, and so is its output. The next norm does the add."""
        layer, attn = self.layer, self.attn
        if residual is None:
            x, residual = _norm(layer.input_layernorm, x), x
        else:
            x, residual = _norm(layer.input_layernorm, x, residual)
        q, k, v = self.qkv(x).view(x.shape[0], -1, attn.head_dim).split_with_sizes(self.heads, 1)
        if self.norms_heads:
            q, k = _norm(attn.q_norm, q), _norm(attn.k_norm, k)
        q = rotate_and_store(q, k, v, places.angles, places.slots, cache)
        q = q.view(*places.slots.shape, -1, attn.head_dim).transpose(1, 2)
        attended = attend_to_cache(
            q, cache[0], cache[1], places.spans[self.window], places.origin, attn.scaling
        )
        x = attn.o_proj.forward(attended.view(x.shape[0], -1))
        x, residual = _norm(layer.post_attention_layernorm, x, residual)
        if self.gate_up is None:
            _, weights, choices = layer.mlp.gate.forward(x)
            return layer.mlp.experts.grouped(x, choices, weights), residual
        return layer.mlp.down_proj.forward(gated_silu(self.gate_up(x))), residual


class Decoder:
    """The model with a cache for `batch` sequences."""

    def __init__(self, model: PreTrainedModel, batch: int, capacity: int) -> None:
        config, self._body, self._head = model.config, model.model, model.lm_head
        self._blocks = [
            _Block(layer, config) for layer in self._body.layers[: config.num_hidden_layers]
        ]
        like, depth = self._body.embed_tokens.weight, self._blocks[0].attn.head_dim
        self.cache = like.new_zeros(
            len(self._blocks), 2, batch, self._blocks[0].heads[1], capacity, depth
        )
        positions = torch.arange(capacity, device=like.device)
        self._tables = torch.cat(self._body.rotary_emb(like, positions[None])).contiguous()
        self._spans = {block.window: _spans(positions, block.window) for block in self._blocks}

    def hidden(
        self, ids: Tensor, positions: Tensor, first: int = 0, padding: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Run tokens [sequences, tokens] through the blocks, for the sequences from `first` on.

        A token's place in the cache is its position, plus its sequence's int32 `padding`.
        """
        spans, slots = {size: table[positions] for size, table in self._spans.items()}, positions
        if padding is not None:
            slots = positions + padding[:, None]
            for found in spans.values():
                found[..., :2] += padding[:, None, None]
        places = _Places(self._tables.index_select(1, positions.flatten()), slots, spans, padding)
        x, residual = self._body.embed_tokens(ids.flatten()), None
        for block, cache in zip(
            self._blocks, self.cache[:, :, first : first + len(ids)], strict=True
        ):
            x, residual = block(x, residual, places, cache)
        return x, residual  # type: ignore[return-value]

    def logits(self, x: Tensor, residual: Tensor) -> Tensor:
        return self._head(_norm(self._body.norm, x, residual)[0])


def _spans(positions: Tensor, window: int | None) -> Tensor:
    first = (positions + 1 - window).clamp(min=0) if window else positions * 0
    return torch.stack([first, positions + 1, positions * 0], 1).int()
