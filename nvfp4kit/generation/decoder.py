"""A fused forward pass over a static cache, for models built of Llama's block.

It runs the model's own weights, and its logits have the bits that `model(...)` gives.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nvfp4kit import kernels
from nvfp4kit.invariance import modules
from nvfp4kit.invariance.model import enter_mode, leave_mode, outside_guarantee, skip_padding
from nvfp4kit.invariance.routers import is_fused
from nvfp4kit.kernels.attend import attend_to_cache
from nvfp4kit.kernels.blocks import gated_silu, rotate_and_store
from nvfp4kit.runtime import attention
from nvfp4kit.runtime.fusion import SIBLINGS, Joined
from nvfp4kit.runtime.linear import FP8Linear, NVFP4Linear
from nvfp4kit.runtime.moe import NVFP4Experts

FAMILIES = {"Llama", "Mistral", "Qwen2", "Qwen3", "Mixtral", "Qwen3Moe"}
_OWN_PARTS = ("Model", "DecoderLayer", "Attention", "MLP", "RotaryEmbedding", "SparseMoeBlock")
_LEAVES = (
    NVFP4Linear, FP8Linear, modules.DenseLinear, modules.RMSNorm, modules.Activation,
    nn.Embedding, nn.ModuleList, nn.ModuleDict,
)  # fmt: skip


def is_fusable(model: Any) -> bool:
    """Whether the model is as `load` left it: adapters and hooks would be passed over here."""
    family, config = type(model).__name__.removesuffix("ForCausalLM"), model.config
    if family not in FAMILIES or config._attn_implementation != attention.NAME:
        return False
    own = {family + part for part in _OWN_PARTS}
    for module in (*model.model.modules(), model.lm_head):
        known = type(module) in _LEAVES or type(module).__name__ in own or is_fused(module)
        if not (known or (type(module) is NVFP4Experts and module.is_grouped())) or _is_altered(
            module
        ):
            return False
    return config.hidden_act in ("silu", "swish") and not outside_guarantee(model)


def _is_altered(module: nn.Module) -> bool:
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    # transformers leaves idle hooks of its own behind after a call with output_hidden_states.
    idle = (
        h in (skip_padding, enter_mode, leave_mode)
        or str(getattr(h, "__module__", "")).startswith("transformers.")
        for h in hooks
    )
    return module.training or ("forward" in vars(module) and not is_fused(module)) or not all(idle)


def fingerprint(model: Any) -> list[Any]:
    """Changes with anything that `is_fusable` looks at, or that a graph has the address of."""
    marks: list[Any] = [model.config._attn_implementation]
    pending = list(model._modules.values())
    for module in pending:  # Decoding calls this for each token, and `modules()` is slower.
        state = vars(module)
        if type(module) is NVFP4Experts:  # It checks its many layers faster than this loop would.
            marks += module.is_grouped(), module.addresses, id(module.act_fn)
        else:
            pending += state["_modules"].values()
        hooks = len(state["_forward_hooks"]), len(state["_forward_pre_hooks"])
        marks += id(module), state["training"], "forward" in state, hooks
        marks.append(state.get("rounds_inputs"))
        for tensor in (*state["_parameters"].values(), *state["_buffers"].values()):
            if tensor is not None:
                marks += tensor.data_ptr(), tensor.is_inference() or tensor._version
    return marks


def _norm(norm: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    return kernels.rms_norm(x, norm.weight, norm.eps, residual=residual, offset=norm.offset)


class _Places(NamedTuple):
    """Where a pass's tokens stand, in the forms that the kernels take."""

    angles: Tensor
    slots: Tensor
    spans: dict[int | None, Tensor]  # for each size of window
    origin: Tensor | None


class _Block:
    def __init__(self, layer: Any, config: Any) -> None:
        self.layer, self.attn = layer, layer.self_attn
        self.qkv = Joined([getattr(self.attn, name) for name in SIBLINGS[0]])
        dense = not hasattr(layer.mlp, "experts")
        self.gate_up = Joined([getattr(layer.mlp, name) for name in SIBLINGS[1]]) if dense else None
        self.heads = [config.num_attention_heads, *[config.num_key_value_heads] * 2]
        # Qwen gives each layer a window or none. Mistral has one for all, and Llama has none.
        shared = config.sliding_window if config.model_type in ("mistral", "mixtral") else None
        self.window = getattr(self.attn, "sliding_window", shared)
        self.norms_heads = hasattr(self.attn, "q_norm")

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

    def __init__(self, model: Any, batch: int, capacity: int) -> None:
        config, self._body, self._head = model.config, model.model, model.lm_head
        self._blocks = [
            _Block(layer, config) for layer in self._body.layers[: config.num_hidden_layers]
        ]
        like, depth = self._body.norm.weight, self._blocks[0].attn.head_dim
        self.cache = like.new_zeros(
            len(self._blocks), 2, batch, config.num_key_value_heads, capacity, depth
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
