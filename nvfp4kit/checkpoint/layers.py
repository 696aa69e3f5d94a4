"""Reads a quantized layer's stored tensors, from any layout."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from nvfp4kit.checkpoint.contents import StoredLayer
from nvfp4kit.checkpoint.shards import DTYPES, Entry, Shards
from nvfp4kit.errors import CheckpointError, InputError
from nvfp4kit.formats.base import Parts, QuantizedTensor
from nvfp4kit.formats.nvfp4 import NVFP4Tensor
from nvfp4kit.formats.spec import GLOBAL_SCALE, Format

ONE_FLOAT = Entry(torch.float32, (1,))


class Quantized(NamedTuple):
    weight: QuantizedTensor
    input_scale: Tensor | None = None


def entries_of(shape: tuple[int, int], format: Format, rounds_inputs: bool) -> dict[str, Entry]:
    """What we write for a layer, by part."""
    parts = {key: Entry(DTYPES[x.kind], x.shape(*shape)) for key, x in format.parts.items()}
    if rounds_inputs and format.needs_input_scale:
        parts[format.input_scale] = ONE_FLOAT
    return parts


def from_parts(name: str, format: Format, parts: Mapping[str, Tensor]) -> Quantized:
    """Refuses a damaged layer by its name."""
    try:
        if (scale := parts.get(format.input_scale)) is not None:
            if scale.numel() != 1 or not 0 < scale.item() < float("inf"):
                raise InputError("the input scale must be one finite number above 0")
            scale = scale.float().reshape(1)
        return Quantized(format.tensor_type.from_parts(parts), scale)
    except InputError as error:
        raise CheckpointError(f"in the layer {name}, {error}") from error


def read_parts(shards: Shards, layer: StoredLayer, device: torch.device) -> Parts:
    """As compressed-tensors would store them."""
    parts = {part: shards.read(key, device) for part, key in layer.keys.items()}
    inverted = parts.keys() & set(layer.layout.inverted)
    return parts | {part: 1 / parts[part].float().reshape(-1) for part in inverted}


def read_layer(shards: Shards, layer: StoredLayer, device: torch.device) -> Quantized:
    weight, input_scale = from_parts(layer.name, layer.format, read_parts(shards, layer, device))
    if isinstance(weight, NVFP4Tensor) and GLOBAL_SCALE in layer.layout.inverted:
        weight = replace(weight, multiplier=shards.read(layer.keys[GLOBAL_SCALE]).item())
    return Quantized(weight, input_scale)
