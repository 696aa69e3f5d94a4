"""Shows a packed checkpoint as dense tensors, so that an adapter trained on it can be merged."""

from dataclasses import replace

import torch
from torch import Tensor

from nvfp4kit.checkpoint.layers import read_layer
from nvfp4kit.checkpoint.quant_config import layout_of
from nvfp4kit.checkpoint.scaled_fp8 import Widened
from nvfp4kit.checkpoint.shards import CPU, Entry, Shards
from nvfp4kit.errors import CheckpointError
from nvfp4kit.formats.spec import KV_SCALES
from nvfp4kit.models.rounding import with_change
from nvfp4kit.models.source import Source


def is_nvfp4(source: Source) -> bool:
    try:
        layout_of(source.name, source.quantization)
    except CheckpointError:
        return False
    return True


class Unpacked(Shards):
    def __init__(self, source: Source) -> None:
        base = replace(source, adapter=None)
        self._stored = Widened(source.shards, base.contents, source.dtype)
        self.files = source.shards.files
        self._layers = {f"{layer.name}.weight": layer for layer in base.contents.layers}
        self._transposed = {x.key for x in base.packed_match.layers if x.transposed}
        kept = (key for key in base.contents.others if not key.endswith(KV_SCALES))
        self.entries = {key: self._stored.entries[key] for key in kept} | {
            key: Entry(source.dtype, layer.shape[::-1] if key in self._transposed else layer.shape)
            for key, layer in self._layers.items()
        }

    def read_exact(self, key: str, device: torch.device = CPU, index: int | None = None) -> Tensor:
        if key not in self._layers:
            return self._stored.read_exact(key, device, index)
        weight = read_layer(self._stored, self._layers[key], device).weight.dequantize()
        return weight.T if key in self._transposed else weight

    def read(self, key: str, device: torch.device = CPU, index: int | None = None) -> Tensor:
        return self.read_exact(key, device, index).to(self.entries[key].dtype).contiguous()


class _OnGrid(Unpacked):
    def __init__(self, packed: Source, merged: Shards) -> None:
        super().__init__(packed)
        self._merged, self.entries, self.files = merged, merged.entries, merged.files

    def read_exact(self, key: str, device: torch.device = CPU, index: int | None = None) -> Tensor:
        changed = self._merged.read_exact(key, device, index)
        if key not in self._layers:
            return changed
        old = read_layer(self._stored, self._layers[key], device).weight
        if key in self._transposed:
            return with_change(old, changed.T).dequantize().T
        return with_change(old, changed).dequantize()


def to_quantize(stored: Source, view: Source) -> Source:
    """The dense `view` of a source. If that is packed, the adapter's change is put on the old grid
    as `merge_and_unload` does it, since a recipe would round it away."""
    if not is_nvfp4(stored):
        return view
    return replace(view, shards=_OnGrid(stored, view.shards))
