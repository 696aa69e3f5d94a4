"""The paged KV cache (PagedAttention, arXiv 2309.06180), and the states of recurrent layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nvfp4kit.generation.attention import CacheLayer


class PagedCache:
    """Pages of keys and values, and a slot of recurrent state for each running request."""

    def __init__(
        self, layers: Sequence[CacheLayer], states: Sequence[Tensor], device: torch.device
    ) -> None:
        """`states` are those of one sequence."""
        self._kinds, self._device = layers, device
        self.layers = [layer.pages(0, device) for layer in layers]
        self.pages = self.slots = 0
        self.page_bytes = sum(layer.page_bytes for layer in layers)
        self.slot_bytes = sum(state.nbytes for state in states)
        # States of one shape share a pool [states, slots, ...], so one gather fetches them all.
        self._groups: dict[Any, list[int]] = {}
        for index, state in enumerate(states):
            self._groups.setdefault((state.shape[1:], state.dtype), []).append(index)
        self._pools: list[Tensor] = []

    @property
    def nbytes(self) -> int:
        return self.pages * self.page_bytes + self.slots * self.slot_bytes

    def resize(self, pages: int) -> None:
        """Layer by layer, so that growing never holds two whole caches."""
        kept = min(pages, self.pages)
        for index, kind in enumerate(self._kinds):
            old, new = self.layers[index], kind.pages(pages, self._device)
            new.keys[:kept], new.values[:kept] = old.keys[:kept], old.values[:kept]
            self.layers[index] = new
        self.pages = pages

    def make_slots(self, count: int) -> None:
        self.slots, self._pools = count, []
        for (shape, dtype), members in self._groups.items():
            pool = torch.zeros(len(members), count, *shape, dtype=dtype, device=self._device)
            self._pools.append(pool)

    def read_states(self, slots: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Copies for `write_states`, and each layer's view of them."""
        copies = [pool.index_select(1, slots) for pool in self._pools]
        states: dict[int, Tensor] = {}
        for copy, members in zip(copies, self._groups.values(), strict=True):
            states.update(zip(members, copy, strict=True))
        return copies, [states[index] for index in sorted(states)]

    def write_states(self, slots: Tensor, copies: list[Tensor]) -> None:
        for pool, copy in zip(self._pools, copies, strict=True):
            pool.index_copy_(1, slots, copy)
