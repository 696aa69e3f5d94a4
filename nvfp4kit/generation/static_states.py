"""The recurrent states of a transformers cache, moved to where a replayed step can update them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nvfp4kit.generation.fusion.recurrent import StepStates
from nvfp4kit.kernels.scan import Runs


class Place(NamedTuple):
    """Where a transformers cache holds one of a program's states."""

    layer: int
    field: str
    key: int
    is_transposed: bool

    def holder(self, cache: Any) -> dict[int, Tensor]:
        return getattr(cache.layers[self.layer], self.field)

    def ours(self, state: Tensor) -> Tensor:
        return state.mT if self.is_transposed else state


def can_take(cache: Any, places: Sequence[Place], kinds: Sequence[Tensor]) -> bool:
    """Whether the cache has just those states, of those sizes and types."""
    fields = "conv_states", "recurrent_states"
    every = (x for layer in cache.layers for f in fields for x in getattr(layer, f, {}).values())
    return sum(x is not None for x in every) == len(places) == len(kinds) and all(
        (held := place.holder(cache).get(place.key)) is not None
        and (held[0].numel(), held.dtype) == (kind.numel(), kind.dtype)
        for place, kind in zip(places, kinds, strict=True)
    )


class StaticStates:
    """Each sequence has two slots, which take turns. So a step can still be dropped once it has
    run, and the cache sees it only after `advance`."""

    def __init__(self, cache: Any, places: Sequence[Place], kinds: Sequence[Tensor]) -> None:
        self._places, self._side, self._views, pools = places, 0, [], []
        for place, kind in zip(places, kinds, strict=True):
            given = place.ours(place.holder(cache)[place.key])
            both = given.expand(2, *given.shape).contiguous()
            pools.append(both.view(-1, *kind.shape))
            self._views.append([place.ours(side) for side in both])
        rows = torch.arange(batch := len(given), device=given.device)
        self._tables = [
            torch.stack([rows, rows + 1, rows + 1, rows + side, rows + batch - side], 1)
            for side in (0, batch)
        ]
        self.step = StepStates(pools, Runs(self._tables[0].clone(), 1))
        # Newer versions of transformers count each layer's tokens in a tensor.
        counting = [x for x in cache.layers if getattr(x, "conv_states", {}).get(0) is not None]
        counting = [x for x in counting if hasattr(x, "cumulative_length_linear")]
        self._counts = rows.new_tensor([int(x.cumulative_length_linear) for x in counting])
        for layer, count in zip(counting, self._counts, strict=True):
            layer.cumulative_length_linear = count
        self._lend(cache)

    def _lend(self, cache: Any) -> None:
        for place, views in zip(self._places, self._views, strict=True):
            place.holder(cache)[place.key] = views[self._side]

    def are_in(self, cache: Any) -> bool:
        pairs = zip(self._places, self._views, strict=True)
        return all(place.holder(cache)[place.key] is views[self._side] for place, views in pairs)

    def advance(self, cache: Any) -> None:
        self._side ^= 1
        self.step.runs.table.copy_(self._tables[self._side])
        self._counts += 1
        self._lend(cache)
