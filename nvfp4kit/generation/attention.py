"""A step's attention, and its view of the KV cache."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from nvfp4kit.formats.spec import Format
from nvfp4kit.kernels.norms import Norm
from nvfp4kit.kernels.paged import KVCache, Sequences, new_cache, paged_attention
from nvfp4kit.kernels.rope import rope_and_cache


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


class StepCache(Protocol):
    """A KV cache as one step sees it."""

    @property
    def layers(self) -> Sequence[KVCache]: ...

    @property
    def slots(self) -> Tensor:
        """Where each of the step's tokens goes."""

    def attention(
        self, q: Tensor, layer: KVCache, window: int | None, scale: float, softcap: float | None
    ) -> Tensor: ...


def attend(
    cache: StepCache, index: int, heads: Sequence[Tensor], angles: Sequence[Any],
    norms: Sequence[Any], options: tuple[int | None, float, float | None],
) -> Tensor:  # fmt: skip
    """A layer's attention, from q, k and v [tokens, heads, width] as its projections give them."""
    (q, k, v), (cos, sin, interleaved) = map(_dense_heads, heads), angles
    layer = cache.layers[index]
    q_norm, k_norm, v_norm = (norm and Norm(*norm) for norm in norms)
    q = rope_and_cache(q, k, v, cos, sin, layer, cache.slots, q_norm, k_norm, v_norm, interleaved)
    return cache.attention(q, layer, *options)


def _dense_heads(x: Any) -> Any:
    return x.contiguous() if isinstance(x, Tensor) and x.stride(2) != 1 else x


class PagedStep(NamedTuple):
    layers: Sequence[KVCache]
    slots: Tensor
    sequences: Sequences

    def attention(
        self, q: Tensor, layer: KVCache, window: int | None, scale: float, softcap: float | None
    ) -> Tensor:
        return paged_attention(
            q, layer, self.sequences, window=window, scale=scale, softcap=softcap
        )
