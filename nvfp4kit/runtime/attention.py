"""Our attention kernel, behind transformers' attention and mask interfaces."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from nvfp4kit.kernels import KeyMask, attention, prepare_mask

NAME = "nvfp4kit"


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
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None,
    dropout: float = 0.0, scaling: float | None = None, is_causal: bool | None = None,
    softcap: float | None = None, position_bias: Tensor | None = None, **_: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    causal = attention_mask is None and bool(is_causal)
    if dropout:  # Training with dropout is random in any case.
        sdpa = AttentionInterface()["sdpa"]
        extra = {"is_causal": is_causal, "softcap": softcap, "position_bias": position_bias}
        return sdpa(
            module, query, key, value, attention_mask, dropout=dropout, scaling=scaling, **extra
        )
    mask: Any = attention_mask
    if position_bias is not None:
        if mask is not None and mask.dtype == torch.bool:
            mask = position_bias.where(mask, -torch.inf)
        else:
            mask = position_bias if mask is None else position_bias + mask
    elif (prepared := getattr(mask, "nvfp4kit", None)) is not None:
        mask = prepared.keys
        if prepared.order is not None:
            key, value = (
                x.take_along_dim(prepared.order[:, None, :, None], 2) for x in (key, value)
            )
    if (
        not query.dtype == key.dtype == value.dtype
    ):  # Under autocast, rotary leaves q and k in FP32.
        query, key = query.to(value.dtype), key.to(value.dtype)
    options = {"causal": causal, "scale": scaling, "softcap": softcap}
    if hasattr(mask, "causal_window"):
        mask, options = None, options | {"causal": True, "window": mask.causal_window}
    y = attention(query, key, value, mask, **options)
    return y.transpose(1, 2), None


def register() -> None:
    AttentionInterface.register(NAME, attend)
    # Without this second entry, transformers would pass no mask at all.
    AttentionMaskInterface.register(NAME, make_mask)
