"""The paged KV cache (PagedAttention, arXiv 2309.06180), and the states of recurrent layers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nvfp4kit.generation.attention import CacheLayer


class PagedCache:
    """Pages of keys and values, and slots that each hold a sequence's recurrent states."""

    def __init__(
        self, layers: Sequence[CacheLayer], states: Sequence[Tensor], device: torch.device
    ) -> None:
        """`states` are like those of one sequence."""
        self._kinds, self._state_kinds, self._device = layers, states, device
        self.layers = [layer.pages(0, device) for layer in layers]
        self.states: list[Tensor] = []
        self.pages = self.slots = 0
        self.page_bytes = sum(layer.page_bytes for layer in layers)
        self.slot_bytes = sum(state.nbytes for state in states)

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
        """No slot is read before it has been written."""
        self.slots, self.states = count, []
        self.states += (
            x.new_empty(count, *x.shape, device=self._device) for x in self._state_kinds
        )
