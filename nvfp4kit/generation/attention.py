"""A step's attention, and its view of the KV cache."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from nvfp4kit.formats.spec import Format
from nvfp4kit.generation.tracing import FilledLookups, Untraceable
from nvfp4kit.kernels.norms import Norm
from nvfp4kit.kernels.paged import KVCache, Sequences, new_cache, paged_attention
from nvfp4kit.kernels.rope import rope_and_cache
from nvfp4kit.runtime.masks import Causal


class CacheLayer(NamedTuple):
    """What one attention layer keeps for each token."""

    key_heads: int
    key_width: int
    value_width: int
    dtype: torch.dtype
    format: Format | None = None
    key_scale: float = 1.0
    value_scale: float = 1.0

    def pages(self, count: int, device: torch.device | str) -> KVCache:
        return new_cache(count, *self[:4], device, *self[4:])

    @property
    def page_bytes(self) -> int:
        page = self.pages(1, "meta")
        return page.keys.nbytes + page.values.nbytes


def kind_of_mask(sees: Callable[..., Tensor], reach: int, device: torch.device) -> Causal:
    """What a mask function of transformers does with sequences of up to `reach` tokens."""
    with FilledLookups(), _disable_current_modes():
        keys = torch.arange(reach, device=device)
        first, queries = keys[:1], keys[[reach // 3, -2, -1], None]
        window, seen = int(sees(first, first, keys, first).sum()), sees(first, first, queries, keys)
        for chunked, start in enumerate((queries + 1 - window, queries - queries % max(window, 1))):
            if torch.equal(seen, (keys <= queries) & (keys >= start)):
                return Causal(window, bool(chunked)) if window < reach else Causal()
    raise Untraceable("its mask is not causal, in a sliding window or in chunks")


class StepCache(Protocol):
    """A KV cache as one step sees it."""

    @property
    def layers(self) -> Sequence[KVCache]: ...

    @property
    def slots(self) -> Tensor:
        """Where each of the step's tokens goes."""

    def attention(self, q: Tensor, layer: KVCache, **options: Any) -> Tensor:
        """With the options of `paged_attention`."""


def attend(
    cache: StepCache, index: int, heads: Sequence[Tensor], angles: Sequence[Any],
    norms: Sequence[Any], options: dict[str, Any],
) -> Tensor:  # fmt: skip
    """A layer's attention, from q, k and v [tokens, heads, width] as its projections give them.
    A layer that shares an earlier one's cache gives q alone."""
    absent, (cos, sin, interleaved), layer = [None] * (3 - len(heads)), angles, cache.layers[index]
    q, k, v = map(_dense_heads, (*heads, *absent))
    q_norm, k_norm, v_norm = (norm and Norm(*norm) for norm in (*norms, *absent))
    q = rope_and_cache(q, k, v, cos, sin, layer, cache.slots, q_norm, k_norm, v_norm, interleaved)
    return cache.attention(q, layer, **options)


def _dense_heads(x: Any) -> Any:
    return x.contiguous() if isinstance(x, Tensor) and x.stride(2) != 1 else x


class PagedStep(NamedTuple):
    layers: Sequence[KVCache]
    slots: Tensor
    sequences: Sequences

    def attention(self, q: Tensor, layer: KVCache, **options: Any) -> Tensor:
        return paged_attention(q, layer, self.sequences, **options)
