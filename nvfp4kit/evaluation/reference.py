"""The source model in plain transformers and FP32, which scores are measured against."""

from typing import Any

import torch
import torch.nn.functional as F

from nvfp4kit.checkpoint.shards import CPU
from nvfp4kit.kernels.devices import free_bytes
from nvfp4kit.models.layers import match_layers
from nvfp4kit.models.source import Source
from nvfp4kit.runtime.slots import assemble_with_slots


def load_reference(source: Source, device: torch.device) -> Any:
    """Where FP32 would not fit, the blocks' weights stay on disk and each is read as it is used."""
    match, shards = match_layers(source.skeleton, source.shards.entries), source.shards
    wide_bytes = sum(4 * entry.numel for entry in shards.entries.values())
    fits = wide_bytes < 0.6 * min(free_bytes(device), free_bytes(CPU))
    tied = {*source.skeleton.all_tied_weights_keys, *source.skeleton.all_tied_weights_keys.values()}
    layers = [
        layer
        for layer in match.layers
        if not (fits or layer.obstacle or f"{layer.module}.weight" in tied)
        and any(part.isdigit() for part in layer.module.split("."))
    ]

    def linear(layer: Any, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return F.linear(x, layer.read(shards, device).float(), bias)

    return assemble_with_slots(source, match, layers, [linear], torch.float32, device)
