"""The source model as transformers defines it, in FP32, which scores are measured against."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from nvfp4kit.checkpoint.shards import CPU
from nvfp4kit.checkpoint.store import Store
from nvfp4kit.evaluation.windows import Window, batches
from nvfp4kit.kernels.devices import free_bytes
from nvfp4kit.loading.offload import FastOnCPU, load_offloaded, set_linear, zero_output
from nvfp4kit.models.head import Head, head_input
from nvfp4kit.models.layers import Layer, tied_partners
from nvfp4kit.models.source import Source

BATCH_TOKENS = {"cpu": 1024, "cuda": 4096}
# A streamed model reads its weights again for each batch, so its batches are this much larger.
_STREAMED_BATCHES = 4
# On a CPU, reading a weight costs little beside multiplying by it, so only a small model is held.
MOST_HELD_BYTES = 1 << 30


def head_inputs(model: PreTrainedModel, windows: list[Window]) -> list[Tensor]:
    """For windows of one length: the head's input at position 0, and then for each scored token."""
    ids = torch.stack([window.ids[:-1] for window in windows])
    hidden = head_input(model, ids.to(model.get_input_embeddings().weight.device))
    return [
        torch.cat([row[:1], row[-window.scored :]])
        for row, window in zip(hidden, windows, strict=True)
    ]


class Reference:
    """One pass leaves the head's inputs in a store. Logits then take only the head."""

    def __init__(self, source: Source, device: torch.device) -> None:
        self.source = source
        self.device = device
        self._fp32_bytes = sum(4 * entry.numel for entry in source.shards.entries.values())
        head = source.match.head
        self._head_layer = head if head and not head.obstacle else None
        self._head: Head | None = None

    @property
    def _fits(self) -> bool:
        return self._fp32_bytes < 0.6 * min(free_bytes(self.device), free_bytes(CPU))

    def _from_disk(self, layer: Layer, x: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, layer.read(self.source.shards, self.device).float(), bias)

    def _load(self, streamed: bool) -> PreTrainedModel:
        """If it is `streamed`, the blocks' linear layers hold no weights."""
        tied = tied_partners(self.source.skeleton)
        layers = [
            layer
            for layer in self.source.match.layers
            if streamed
            and not (layer.obstacle or f"{layer.module}.weight" in tied)
            and any(part.isdigit() for part in layer.module.split("."))
        ]
        return load_offloaded(self.source, layers, self._from_disk, torch.float32, self.device)

    def model(self) -> PreTrainedModel:
        """For many small batches, so it is held whole if it fits."""
        return self._load(not self._fits)

    @torch.no_grad()
    def run(self, windows: list[Window], store: Store, advance: Callable[[int], None]) -> None:
        """Fills in the windows that the store lacks, each under its number."""
        lacking = [number for number in range(len(windows)) if str(number) not in store]
        advance(len(windows) - len(lacking))
        if self._head and not lacking:
            return
        large = self.device.type == "cpu" and self._fp32_bytes > MOST_HELD_BYTES
        streamed = large or not (lacking and self._fits)
        model = self._load(streamed)
        numbers = iter(lacking)
        tokens = BATCH_TOKENS[self.device.type] * (_STREAMED_BATCHES if streamed else 1)
        for batch in batches([windows[number] for number in lacking], tokens):
            with FastOnCPU():
                found = head_inputs(model, batch)
            for states in found:
                store[str(next(numbers))] = {"states": states}
            advance(len(batch))
        set_linear(model, zero_output)  # Probing the head needs none of the blocks' weights.
        self._head = Head(model)
        if self._head_layer:
            self._head.module.weight = None

    def logits_beside(self, other: nn.Module) -> Callable[[Tensor], Tensor]:
        """From the head's inputs to logits, after `run`. The head is a model's largest tensor, so
        if the `other` one has the same weight, there is no second copy."""
        head = self._head
        assert head
        weight = None
        if self._head_layer:
            stored = self._head_layer.read(self.source.shards, self.device)
            theirs = getattr(other, "weight", None)
            weight = theirs if _is_fp32_copy(theirs, stored) else stored.float()

        def logits(hidden: Tensor) -> Tensor:
            with FastOnCPU():
                return head.logits(hidden, weight)

        return logits


def _is_fp32_copy(copy: object, weight: Tensor) -> bool:
    if not isinstance(copy, Tensor) or (copy.dtype, copy.shape) != (torch.float32, weight.shape):
        return False
    pairs = zip(copy.split(1024), weight.split(1024), strict=True)
    return all(torch.equal(ours, theirs.float()) for ours, theirs in pairs)
