"""transformers' attention masks, as our kernel takes them.

The kernel's sums follow a key's distance from its sequence's first token. So a mask goes with a
layout, which says where that token is and closes any padding between the real ones.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import MODEL_MAPPING
from transformers.masking_utils import sdpa_mask

from nvfp4kit.kernels import KeyMask, prepare_mask
from nvfp4kit.kernels.attend import SEGMENT
from nvfp4kit.kernels.sizes import ceil_div


class Causal(NamedTuple):
    """Causal attention within an optional window, which slides or moves in whole chunks."""

    window: int | None = None
    chunked: bool = False


class Maskless(NamedTuple):
    kind_of: Callable[[Any], Causal]  # for a mask function of transformers
    limits: list[int]  # on the length of a sequence, past which attention would not be that


_maskless: ContextVar[Maskless | None] = ContextVar("maskless", default=None)


@contextmanager
def without_masks(kind_of: Callable[[Any], Causal]) -> Iterator[list[int]]:
    """Within the block no mask is made, so that a trace holds none. Yields the limits."""
    before = _maskless.set(state := Maskless(kind_of, []))
    try:
        yield state.limits
    finally:
        _maskless.reset(before)


def maskless() -> Maskless | None:
    return None if torch.compiler.is_compiling() else _maskless.get()


class Layout(NamedTuple):
    origin: Tensor  # [batch or 1]: the index of the sequence's first token among the ordered keys
    order: Tensor | None = None  # [batch, slots]: the key in each slot, or -1 for none

    def keys(self, x: Tensor) -> Tensor:
        if self.order is None:
            return x
        return x.take_along_dim(self.order.clamp(min=0)[:, None, :, None], 2)

    def mask(self, mask: Tensor) -> KeyMask:
        if self.order is not None:
            order = self.order[:, None, None]
            mask = both(mask.take_along_dim(order.clamp(min=0), 3), order >= 0)
        return prepare_mask(mask, self.origin)

    def with_more_keys(self, own: int, total: int) -> "Layout":
        """The keys after the first `own`, such as DeepSeek-V4's compressed ones, start a segment.
        Otherwise they would move with each new token and with the padding."""
        slots = torch.arange(total + SEGMENT, device=self.origin.device)
        keys = slots - (self.origin[:, None] - own) % SEGMENT
        order = keys.where((keys >= own) & (keys < total), -1)
        order[:, :own] = slots[:own] if self.order is None else self.order
        return Layout(self.origin, order)


def _layout(real: Tensor | None, dropped: int, keys: int, device: torch.device) -> Layout:
    """`real` [batch, tokens] is False for padding. The cache has `dropped` its first tokens."""
    if real is None:
        return Layout(torch.full((1,), -dropped, device=device))
    if not _has_holes(real):
        return Layout(real.int().argmax(1) - dropped)
    kept = F.pad(real, (0, keys))[:, dropped : dropped + keys]
    return Layout(-real[:, :dropped].sum(1), (~kept).int().argsort(dim=1, stable=True))


def _has_holes(real: Tensor) -> bool:
    """Whether a row's tokens come in several runs, as when decoding follows right padding."""
    if torch.compiler.is_compiling() or (real.is_cuda and torch.cuda.is_current_stream_capturing()):
        return False
    runs = (real[:, 1:] & ~real[:, :-1]).sum(1) + real[:, 0]
    return bool((runs > 1).any())


class Rows(NamedTuple):
    """What a decoder's call knows of its sequences. It reaches attention as a keyword, for the
    layers whose mask does not come straight from `make_mask`."""

    real: Tensor | None  # [batch, tokens so far], if the decoder was given such a mask
    positions: Tensor | None  # [batch or 1, new tokens]
    tokens: int | Tensor  # so far, with the padding
    in_window: int | None  # the keys that a sliding layer's cache gives

    def layout(self, keys: int, is_sliding: bool, device: torch.device) -> Layout:
        own = min(self.in_window or keys, keys) if is_sliding else keys
        dropped = max(int(self.tokens) - own, 0)
        if self.real is None and self.positions is not None:
            last, column = self.positions.max(1)
            first = self.tokens - self.positions.shape[1] + column - last
            layout = Layout(first - dropped)
        else:
            layout = _layout(None if self.real is None else self.real != 0, dropped, own, device)
        return layout if own == keys else layout.with_more_keys(own, keys)

    def causal_mask(self, queries: int, keys: int, device: torch.device) -> Tensor:
        """For a cache that drops no keys."""
        places = torch.arange(keys, device=device)
        seen = places <= torch.arange(-queries, 0, device=device)[:, None] + self.tokens
        if self.real is None:
            real = places >= self.layout(keys, False, device).origin[:, None]
        else:
            real = F.pad(self.real != 0, (0, keys))[:, :keys]
        return seen & real[:, None, None]


@torch.compiler.assume_constant_result
def _needs_eager_mask(config_type: type) -> bool:
    """The code of a family that has only eager attention may count on an additive mask."""
    model: Any = MODEL_MAPPING.get(config_type, None)
    return isinstance(model, type) and not (model._supports_sdpa or model._supports_flash_attn)  # type: ignore[attr-defined]


def make_mask(
    *, q_length: int, kv_length: int, q_offset: Any = 0, kv_offset: int = 0,
    attention_mask: Tensor | None = None, allow_is_causal_skip: bool = True, **rest: Any,
) -> Tensor | None:  # fmt: skip
    """transformers' mask, or None where plain causal or full attention says the same. Its layout
    rides on it, so that a forward pass works that out once for all its layers."""
    if state := maskless():
        stand_in = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=rest.get("device"))
        stand_in.causal = state.kind_of(rest["mask_function"])  # type: ignore[attr-defined]
        return stand_in
    is_eager = _needs_eager_mask(type(rest.get("config")))
    # PaliGemma's layers call themselves bidirectional, so without a mask they would be.
    allow_is_causal_skip &= (
        getattr(rest.get("config"), "use_bidirectional_attention", 0) is not True
    )
    lined_up = (
        not isinstance(q_offset, Tensor) and kv_offset == 0 and q_offset + q_length == kv_length
    )
    mask = sdpa_mask(
        q_length=q_length, kv_length=kv_length, q_offset=q_offset, kv_offset=kv_offset,
        attention_mask=attention_mask,
        allow_is_causal_skip=allow_is_causal_skip and lined_up and not is_eager, **rest,
    )  # fmt: skip
    if mask is None:
        return None
    layout = _layout(attention_mask, kv_offset, kv_length, mask.device)
    prepared = layout.mask(mask)
    if is_eager:
        mask = additive(mask, rest["dtype"])
    # A copy of the handle, or the mask would hold itself and outlive the forward pass.
    mask.nvfp4kit = layout, prepared._replace(mask=prepared.mask.detach())
    return mask


def diagonal_blocks(mask: Tensor) -> list[int] | None:
    """Their sizes, if the mask only keeps apart runs that lie end to end in one row, as Pixtral's
    images do. The answer rides on the mask, for the other layers."""
    if mask.shape[:-1] != (1, 1, mask.shape[-1]) or torch.compiler.is_compiling():
        return None
    if not hasattr(mask, "blocks"):
        seen = mask[0, 0] if mask.dtype == torch.bool else mask[0, 0] == 0
        firsts = seen.byte().argmax(1)
        is_plain = mask.dtype == torch.bool or (seen | (mask <= torch.finfo(mask.dtype).min)).all()
        holds = is_plain and (firsts.diff() >= 0).all() and seen.equal(firsts[:, None] == firsts)
        sizes = firsts.unique_consecutive(return_counts=True)[1].tolist()
        mask.blocks = sizes if holds else None  # type: ignore[attr-defined]
    return mask.blocks  # type: ignore[attr-defined]


def selected(indices: Tensor, block: int, heads: int, keys: int) -> Tensor:
    """A boolean mask, from the numbers [batch, queries, k] or [batch, groups of heads, queries, k]
    of blocks of keys. An index of -1 selects nothing."""
    blocks = ceil_div(keys, block)
    places = indices.long().where(indices >= 0, blocks)
    mask = places.new_zeros(*places.shape[:-1], blocks + 1, dtype=torch.bool)
    mask = mask.scatter(-1, places, True).repeat_interleave(block, -1)[..., :keys]
    return mask[:, None] if mask.ndim == 3 else mask.repeat_interleave(heads // mask.shape[1], 1)


def both(first: Tensor | None, second: Tensor) -> Tensor:
    """Two masks in one. Each is boolean or additive."""
    if first is None:
        return second
    if first.dtype == second.dtype == torch.bool:
        return first & second
    if torch.bool not in (first.dtype, second.dtype):
        return first + second
    seen, added = (first, second) if first.dtype == torch.bool else (second, first)
    return added.where(seen, -torch.inf)


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """As eager attention takes it."""
    return both(mask, mask.new_zeros((), dtype=dtype)).to(dtype).clamp(min=torch.finfo(dtype).min)
