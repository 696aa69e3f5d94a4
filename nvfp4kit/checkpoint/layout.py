"""Turns a quantized layer into its stored tensors and back."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from nvfp4kit.checkpoint import modelopt
from nvfp4kit.checkpoint.naming import (
    CODES,
    FP8_INPUT_SCALE,
    FP8_PARTS,
    GLOBAL_SCALE,
    INPUT_SCALE,
    PARTS,
    SCALES,
    StoredLayer,
)
from nvfp4kit.checkpoint.shards import Entry, Shards
from nvfp4kit.errors import CheckpointError, InputError
from nvfp4kit.fp8 import FP8Tensor
from nvfp4kit.recipe import Format
from nvfp4kit.tensor import BLOCK, NVFP4Tensor


class Quantized(NamedTuple):
    weight: NVFP4Tensor | FP8Tensor
    input_scale: Tensor | None = None


def entries_of(shape: tuple[int, int], format: Format, input_scale: bool) -> dict[str, Entry]:
    (n, k), e4m3, one = shape, torch.float8_e4m3fn, Entry(torch.float32, (1,))
    if format == "fp8":
        return {"weight": Entry(e4m3, shape), SCALES: Entry(torch.float32, (n, 1))}
    parts = {CODES: Entry(torch.uint8, (n, k // 2)), SCALES: Entry(e4m3, (n, k // BLOCK))}
    return parts | {GLOBAL_SCALE: one} | ({INPUT_SCALE: one} if input_scale else {})


def to_stored(weight: NVFP4Tensor | FP8Tensor) -> dict[str, Tensor]:
    if isinstance(weight, FP8Tensor):
        return {"weight": weight.values, SCALES: weight.scales}
    return {CODES: weight.packed, SCALES: weight.scales, GLOBAL_SCALE: weight.global_scale}


def from_stored(layer: str, stored: Mapping[str, Tensor]) -> Quantized:
    scale = stored.get(INPUT_SCALE if CODES in stored else FP8_INPUT_SCALE)
    try:
        if scale is not None:
            if scale.numel() != 1 or not 0 < scale.item() < float("inf"):
                raise InputError("the input scale must be one finite number above 0")
            scale = scale.float().reshape(1)
        if CODES in stored:
            return Quantized(NVFP4Tensor.from_packed(*(stored[part] for part in PARTS)), scale)
        return Quantized(FP8Tensor.checked(*(stored[part] for part in FP8_PARTS)), scale)
    except InputError as error:
        raise CheckpointError(f"in the layer {layer}, {error}") from error


def read_parts(shards: Shards, layer: StoredLayer, device: torch.device) -> dict[str, Tensor]:
    parts = {part: shards.read(key, device) for part, key in layer.keys.items()}
    return {part: modelopt.restored(layer.keys[part], part, x) for part, x in parts.items()}


def read_layer(shards: Shards, layer: StoredLayer, device: torch.device) -> Quantized:
    weight, input_scale = from_stored(layer.name, read_parts(shards, layer, device))
    key = layer.keys.get(GLOBAL_SCALE, GLOBAL_SCALE)
    if isinstance(weight, NVFP4Tensor) and not key.endswith(GLOBAL_SCALE):
        weight = replace(weight, multiplier=shards.read(key).item())
    return Quantized(weight, input_scale)
