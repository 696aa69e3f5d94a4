"""The source model in plain transformers and FP32, which scores are measured against."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nvfp4kit.checkpoint.shards import CPU
from nvfp4kit.checkpoint.store import Store
from nvfp4kit.evaluation.windows import Window, batches
from nvfp4kit.kernels.devices import free_bytes
from nvfp4kit.loading.offload import Linear, load_offloaded, zero_output
from nvfp4kit.models.head import Head, head_input
from nvfp4kit.models.layers import Layer, match_layers
from nvfp4kit.models.source import Source

BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}
# A model that is read from disk for each batch takes this many times as much at once.
_STREAMED = 4


def scored_states(model: Any, windows: list[Window]) -> list[Tensor]:
    """For each of these windows of one length, the head's input for its scored tokens."""
    ids = torch.stack([window.ids[:-1] for window in windows])
    hidden = head_input(model, ids.to(model.get_input_embeddings().weight.device))
    return [row[-window.scored :] for row, window in zip(hidden, windows, strict=True)]


class Reference:
    """One pass leaves what its head is given in a store. Logits then take only the head."""

    def __init__(self, source: Source, device: torch.device) -> None:
        self.source, self._device = source, device
        self._match = match_layers(source.skeleton, source.shards.entries)

    @property
    def _fits(self) -> bool:
        wide_bytes = sum(4 * entry.numel for entry in self.source.shards.entries.values())
        return wide_bytes < 0.6 * min(free_bytes(self._device), free_bytes(CPU))

    def _from_disk(self, layer: Layer, x: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, layer.read(self.source.shards, self._device).float(), bias)

    def _build(self, linear: Linear | None) -> Any:
        """With `linear` in place of the blocks' layers, if one is given."""
        tied = self.source.skeleton.all_tied_weights_keys
        layers = [
            layer
            for layer in self._match.layers
            if linear
            and not (layer.obstacle or f"{layer.module}.weight" in (*tied, *tied.values()))
            and any(part.isdigit() for part in layer.module.split("."))
        ]
        run = [linear or zero_output]
        return load_offloaded(self.source, self._match, layers, run, torch.float32, self._device)

    def model(self) -> Any:
        """Where FP32 would not fit, the blocks' weights stay on disk until each is used."""
        return self._build(None if self._fits else self._from_disk)

    @cached_property
    def head(self) -> Head:
        return Head(self._build(zero_output))

    @torch.no_grad()
    def run(self, windows: list[Window], store: Store, advance: Callable[[int], None]) -> None:
        """Fills in the windows that the store lacks, each under its number."""
        lacking = [number for number in range(len(windows)) if str(number) not in store]
        advance(len(windows) - len(lacking))
        if not lacking:
            return
        tokens = BATCH_TOKENS[self._device.type] * (1 if self._fits else _STREAMED)
        model, numbers = self.model(), iter(lacking)
        for batch in batches([windows[number] for number in lacking], tokens):
            for states in scored_states(model, batch):
                store[str(next(numbers))] = {"states": states}
            advance(len(batch))
        if tokens == BATCH_TOKENS[self._device.type]:
            self.head = Head(model)
