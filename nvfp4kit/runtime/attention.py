"""Our attention kernel, behind transformers' attention and mask interfaces."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import sdpa_mask
from transformers.utils.output_capturing import _active_collector

from nvfp4kit.errors import InputError
from nvfp4kit.formats.spec import FP8, KV_SCALES, NVFP4
from nvfp4kit.kernels import KeyMask, attention, prepare_mask
from nvfp4kit.kernels.paged import round_kv

NAME = "nvfp4kit"
KV_FORMATS = {"fp8": FP8, "nvfp4": NVFP4}
# Arguments that reach attention after they have done their work: in the mask, in RoPE, in the
# cache or around the blocks. Listing them only spares each call the check in `_refuse_unknown`.
_SPENT = frozenset({
    "sliding_window", "position_ids", "cache_position", "use_cache", "deterministic", "labels",
    "token_type_ids", "logits_to_keep", "num_items_in_batch", "return_dict",
    "output_hidden_states", "output_router_logits",
})  # fmt: skip


_window_of: ContextVar[Callable[[Any], int | None] | None] = ContextVar("window_of", default=None)


@contextmanager
def windows_from(window_of: Callable[[Any], int | None]) -> Iterator[None]:
    """Within the block no mask is made, so that a trace holds none. Attention is causal, in the
    sliding window that `window_of` finds for transformers' mask function."""
    before = _window_of.set(window_of)
    try:
        yield
    finally:
        _window_of.reset(before)


class _Prepared(NamedTuple):
    """Rides on the mask tensor, so that a forward pass works it out once for all its layers."""

    keys: KeyMask
    order: Tensor | None  # moves the real keys together, where padding lies between them


def make_mask(
    *, q_length: int, kv_length: int, q_offset: Any = 0, kv_offset: int = 0,
    attention_mask: Tensor | None = None, allow_is_causal_skip: bool = True, **rest: Any,
) -> Tensor | None:  # fmt: skip
    """transformers' boolean mask, or None where plain causal or full attention says the same."""
    if not torch.compiler.is_compiling() and (window_of := _window_of.get()):
        stand_in = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=rest.get("device"))
        stand_in.causal_window = window_of(rest["mask_function"])  # type: ignore[attr-defined]
        return stand_in
    lined_up = (
        not isinstance(q_offset, Tensor) and kv_offset == 0 and q_offset + q_length == kv_length
    )
    mask = sdpa_mask(
        q_length=q_length, kv_length=kv_length, q_offset=q_offset, kv_offset=kv_offset,
        attention_mask=attention_mask, allow_is_causal_skip=allow_is_causal_skip and lined_up,
        **rest,
    )  # fmt: skip
    if mask is None:
        return None
    order, origin = None, torch.full((1,), -kv_offset, device=mask.device)
    if attention_mask is not None:
        origin = origin + attention_mask.int().argmax(1)
        if _has_holes(attention_mask):
            real = F.pad(attention_mask, (0, kv_length))[:, kv_offset : kv_offset + kv_length]
            order = (~real).int().argsort(dim=1, stable=True)
            origin = -attention_mask[:, :kv_offset].sum(1)
    moved = mask if order is None else mask.take_along_dim(order[:, None, None], 3)
    mask.nvfp4kit = _Prepared(prepare_mask(moved, origin), order)
    return mask


def _has_holes(real: Tensor) -> bool:
    """Whether a row's tokens come in several runs, as when decoding follows right padding."""
    if torch.compiler.is_compiling() or (real.is_cuda and torch.cuda.is_current_stream_capturing()):
        return False
    runs = (real[:, 1:] & ~real[:, :-1]).sum(1) + real[:, 0]
    return bool((runs > 1).any())


def attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None,
    dropout: float = 0.0, scaling: float | None = None, is_causal: bool | None = None,
    softcap: float | None = None, position_bias: Tensor | None = None,
    indices: Tensor | None = None, output_attentions: bool | None = None, **others: Any,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """`indices` [batch, queries, k] are the only keys that each query sees, as in DeepSeek's
    sparse attention. An argument that is not named here is refused, unless it has no effect."""
    if unknown := [name for name, x in others.items() if x is not None and name not in _SPENT]:
        _refuse_unknown(module, unknown, query, key, value)
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    causal = attention_mask is None and bool(is_causal)
    mask: Any = attention_mask
    prepared = getattr(mask, "nvfp4kit", None)
    if indices is not None:
        mask = _both(mask, _selected(indices, key.shape[2]))
    if position_bias is not None:
        mask = _both(mask, position_bias)
    if rounding := getattr(module, "kv_rounding", None):
        format, scales = KV_FORMATS[rounding[0]], rounding[1:]
        key, value = (round_kv(x, format, s) for x, s in zip((key, value), scales, strict=True))
    weights = None
    # Some families drop `output_attentions` on the way here, and rely on transformers' collector.
    collected = () if torch.compiler.is_compiling() else _active_collector.get() or ()
    if output_attentions or "attentions" in collected or (dropout and softcap):
        inputs = module, query, key, value, _additive(mask, causal, query, key)
        y, weights = _eager(*inputs, dropout=dropout, scaling=scaling, softcap=softcap)
        if dropout:
            return y, weights
    if dropout:  # Training with dropout is random in any case.
        mask = None if mask is None else _additive(mask, causal, query, key)
        options = {"dropout": dropout, "scaling": scaling, "is_causal": causal}
        return AttentionInterface()["sdpa"](module, query, key, value, mask, **options)
    if prepared is not None:
        order = prepared.order
        if order is not None:
            key, value = (x.take_along_dim(order[:, None, :, None], 2) for x in (key, value))
        if mask is attention_mask:
            mask = prepared.keys
        else:
            moved = mask if order is None else mask.take_along_dim(order[:, None, None], 3)
            mask = prepare_mask(moved, prepared.keys.origin)
    # Under autocast, RoPE leaves q and k in FP32.
    if not query.dtype == key.dtype == value.dtype:
        query, key = query.to(value.dtype), key.to(value.dtype)
    window = getattr(mask, "causal_window", None)
    if hasattr(mask, "causal_window"):
        mask, causal = None, True
    y = attention(
        query, key, value, mask, causal=causal, window=window, scale=scaling, softcap=softcap
    )
    return y.transpose(1, 2), weights


def _selected(indices: Tensor, keys: int) -> Tensor:
    """A boolean mask. An index of -1 selects nothing."""
    places = indices.long().where(indices >= 0, keys)
    mask = places.new_zeros(*places.shape[:-1], keys + 1, dtype=torch.bool)
    mask = mask.scatter(-1, places, True)[..., :keys]
    return mask[:, None] if mask.ndim == 3 else mask


def _both(first: Tensor | None, second: Tensor) -> Tensor:
    """Two masks in one. Each is boolean or additive."""
    if first is None:
        return second
    if first.dtype == second.dtype == torch.bool:
        return first & second
    if torch.bool not in (first.dtype, second.dtype):
        return first + second
    seen, added = (first, second) if first.dtype == torch.bool else (second, first)
    return added.where(seen, -torch.inf)


def _additive(mask: Tensor | None, causal: bool, query: Tensor, key: Tensor) -> Tensor:
    """The mask as eager attention takes it, with causality spelled out."""
    queries, keys = query.shape[2], key.shape[2]
    added = _both(mask, query.new_zeros(1, 1, queries, keys))
    if causal:
        added = _both(query.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries), added)
    return added.to(query.dtype).clamp(min=torch.finfo(query.dtype).min)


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
