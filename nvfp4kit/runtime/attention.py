"""Our attention kernel, behind transformers' attention and mask interfaces."""

import inspect
import re
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.utils.output_capturing import _active_collector

from nvfp4kit.errors import InputError
from nvfp4kit.formats.spec import FP8, KV_SCALES, NVFP4
from nvfp4kit.kernels import attention
from nvfp4kit.kernels.paged import round_kv
from nvfp4kit.runtime.masks import (
    Causal,
    Rows,
    additive,
    both,
    diagonal_blocks,
    make_mask,
    maskless,
    selected,
)

NAME = "nvfp4kit"
KV_FORMATS = {"fp8": FP8, "nvfp4": NVFP4}
# Arguments that reach attention after they have done their work: in the mask, in RoPE, in the
# cache or around the blocks. Listing them only spares each call the check in `_refuse_unknown`.
_SPENT = frozenset({
    "sliding_window", "position_ids", "cache_position", "use_cache", "deterministic", "labels",
    "token_type_ids", "logits_to_keep", "num_items_in_batch", "return_dict",
    "output_hidden_states", "output_router_logits",
})  # fmt: skip


class TemperatureTuning:
    """Stands in for Llama 4's switch, which scales queries by a count of tokens that includes the
    padding. To the module it is off for as long as our attention does that, by their positions."""

    def __init__(self, config: PreTrainedConfig) -> None:
        self._config = config

    def __bool__(self) -> bool:
        return self._config._attn_implementation != NAME


def _tuned(module: Any, query: Tensor, key: Tensor, rows: Rows | None) -> Tensor:
    """Inference-time temperature scaling (Nakanishi, 2025), as the module would compute it."""
    positions = rows and rows.positions
    if positions is None:
        total = rows.tokens if rows else key.shape[2]
        positions = torch.arange(-query.shape[2], 0, device=query.device)[None] + total
    steps = torch.floor((positions.float() + 1) / module.floor_scale)
    return (query * (steps.log1p() * module.attn_scale + 1)[:, None, :, None]).to(query.dtype)


def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None,
    dropout: float = 0.0, scaling: float | None = None, is_causal: bool | None = None,
    softcap: float | None = None, position_bias: Tensor | None = None,
    indices: Tensor | None = None, s_aux: Tensor | None = None, sinks: Tensor | None = None,
    block_indices: Tensor | None = None, output_attentions: bool | None = None,
    nvfp4kit_rows: Rows | None = None, **others: Any,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """`indices` [batch, queries, k] are the only keys that each query sees, as in DeepSeek's
    sparse attention, and `block_indices` number blocks of keys, as in MiniMax's. Sinks come as
    `s_aux` [heads], or as `sinks` [batch, heads, queries, 1].

    An argument that is not named here is refused, unless it has no effect."""
    if unknown := [name for name, x in others.items() if x is not None and name not in _SPENT]:
        _refuse_unknown(module, unknown, query, key, value)
    if isinstance(getattr(module, "attn_temperature_tuning", None), TemperatureTuning):
        query = _tuned(module, query, key, nvfp4kit_rows)
    if rounding := getattr(module, "kv_rounding", None):
        format, scales = KV_FORMATS[rounding[0]], rounding[1:]
        key, value = (round_kv(x, format, s) for x, s in zip((key, value), scales, strict=True))
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    mask: Any = attention_mask
    causal, kind = mask is None and bool(is_causal), Causal()
    block = 1
    if block_indices is not None:
        indices, block = block_indices, module.config.index_block_size
    if state := maskless():
        if indices is not None:  # Up to its budget, sparse attention selects every key.
            state.limits.append(block * _budget(module.config))
            mask, causal, indices = None, True, None
        if hasattr(attention_mask, "causal"):
            mask, causal, kind = None, True, attention_mask.causal  # type: ignore[union-attr]
    if indices is not None:
        if causal and nvfp4kit_rows:  # The model has left padding to the kernel too.
            mask, causal = (
                nvfp4kit_rows.causal_mask(query.shape[2], key.shape[2], key.device),
                False,
            )
        mask = both(mask, selected(indices, block, query.shape[1], key.shape[2]))
    if position_bias is not None:
        mask = both(mask, position_bias)
    weights = None
    # Some families drop `output_attentions` on the way here, and rely on transformers' collector.
    collected = () if torch.compiler.is_compiling() else _active_collector.get() or ()
    is_plain = not softcap and s_aux is None and sinks is None
    if output_attentions or "attentions" in collected or (dropout and not is_plain):
        inputs = module, query, key, value, _spelled_out(mask, causal, query, key)
        extras: dict[str, Any] = {"softcap": softcap, "s_aux": s_aux, "sinks": sinks}
        y, weights = _eager(*inputs, dropout=dropout, scaling=scaling, **extras)
        if dropout:
            return y, weights
    if dropout:  # Training with dropout is random in any case.
        mask = None if mask is None else _spelled_out(mask, causal, query, key)
        options = {"dropout": dropout, "scaling": scaling, "is_causal": causal}
        return AttentionInterface()["sdpa"](module, query, key, value, mask, **options)
    is_bare = mask is attention_mask and is_plain and not (is_causal or hasattr(mask, "nvfp4kit"))
    if is_bare and mask is not None and (sizes := diagonal_blocks(mask)):
        # Each alone, since the kernel's sums follow a key's distance from the first.
        runs = zip(*(x.to(value.dtype).split(sizes, 2) for x in (query, key, value)), strict=True)
        y = torch.cat([attention(*run, scale=scaling) for run in runs], 2)
        return y.transpose(1, 2), weights
    if mask is not None:
        layout, prepared = getattr(attention_mask, "nvfp4kit", (None, None))
        if layout is None and nvfp4kit_rows and is_causal and mask.shape[3:] == key.shape[2:3]:
            is_sliding = bool(others.get("sliding_window"))
            layout = nvfp4kit_rows.layout(key.shape[2], is_sliding, key.device)
        if layout is not None:
            if causal and layout.order is not None:  # Causality would not survive the new order.
                mask, causal = _spelled_out(mask, causal, query, key), False
            key, value = layout.keys(key), layout.keys(value)
            mask = prepared if prepared and mask is attention_mask else layout.mask(mask)
    # Under autocast, RoPE leaves q and k in FP32.
    if not query.dtype == key.dtype == value.dtype:
        query, key = query.to(value.dtype), key.to(value.dtype)
    y = attention(
        query, key, value, mask, causal=causal, window=kind.window, chunked=kind.chunked,
        scale=scaling, softcap=softcap,
        sinks=s_aux if sinks is None else sinks[..., 0].transpose(1, 2),
    )  # fmt: skip
    return y.transpose(1, 2), weights


def _budget(config: PreTrainedConfig) -> int:
    """How many keys or blocks an indexer selects."""
    named = (x for name, x in vars(config).items() if re.match("index.*_(topk|budget)", name))
    return min(named, default=0)


def _spelled_out(mask: Tensor | None, causal: bool, query: Tensor, key: Tensor) -> Tensor:
    """The mask as eager attention takes it, with causality in it."""
    queries, keys = query.shape[2], key.shape[2]
    seen = query.new_ones(1, 1, queries, keys, dtype=torch.bool)
    return additive(both(mask, seen.tril(keys - queries) if causal else seen), query.dtype)


def _eager(module: nn.Module, *inputs: Tensor | None, **options: Any) -> tuple[Tensor, Tensor]:
    """The family's own attention, which holds the whole matrix of scores."""
    homes = (vars(sys.modules[base.__module__]) for base in type(module).__mro__)
    eager = next(filter(None, (home.get("eager_attention_forward") for home in homes)), None)
    if eager is None:
        raise InputError(f"{type(module).__name__} has no eager attention to fall back on")
    with torch._C.DisableTorchFunction():  # or the module would seem to need the invariant mode
        return eager(module, *inputs, **options)


def _passed_on(module: nn.Module) -> Iterable[str]:
    """The names that the module's running `forward` got in its `**kwargs`."""
    frame = inspect.currentframe()
    while frame and not (
        frame.f_code.co_name == "forward" and frame.f_locals.get("self") is module
    ):
        frame = frame.f_back
    name = frame and inspect.getargs(frame.f_code).varkw
    return frame.f_locals.get(name, ()) if frame and name else ()


_ignored_by_eager: set[tuple[type, str]] = set()


def _refuse_unknown(module: nn.Module, names: list[str], *qkv: Tensor) -> None:
    """transformers hands a model's spare keywords down to attention. Such a one is harmless if
    the family's eager attention ignores it. One that the module adds is meant for the kernel."""
    for name in names:
        if (type(module), name) in _ignored_by_eager:
            continue
        inputs = [*(x[:1, :, :2].detach() for x in qkv), None]
        try:
            options: dict[str, Any] = {"scaling": 1.0, "dropout": 0.0}
            without = _eager(module, *inputs, **options)[0]
            # Any use of this value raises an error, or at least changes the result.
            ignored = torch.equal(
                _eager(module, *inputs, **options, **{name: object()})[0], without
            )
        except (TypeError, AttributeError, RuntimeError, IndexError, ValueError):
            ignored = False
        if not (ignored and name in _passed_on(module)):
            raise InputError(
                f"{type(module).__name__} gives attention the argument {name!r}, which our kernel "
                'cannot honour. `model.set_attn_implementation("eager")` runs the model\'s own '
                "attention, which is not batch-invariant."
            )
        _ignored_by_eager.add((type(module), name))


def quantize_kv_cache(model: PreTrainedModel, name: str) -> None:
    """Round keys and values as a cache in that format holds them, in every forward pass, with the
    checkpoint's KV scales where it has some. The engine then stores them in that format."""
    if model.config.get_text_config()._attn_implementation != NAME:
        raise InputError(f"{type(model).__name__} keeps its own attention, so it takes no kv_cache")
    for module in model.get_decoder().modules():
        if hasattr(module, "layer_idx") or hasattr(module, "is_causal"):
            scales = (getattr(module, scale, None) for scale in KV_SCALES)
            numbers = [1.0 if scale is None else float(scale.max()) for scale in scales]
            module.kv_rounding = name, *numbers


def register() -> None:
    AttentionInterface.register(NAME, attend)
    # Without this second entry, transformers would pass no mask at all.
    AttentionMaskInterface.register(NAME, make_mask)
