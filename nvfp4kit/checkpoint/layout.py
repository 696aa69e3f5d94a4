"""The compressed-tensors layout: the names of a packed layer's tensors, and the config."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nvfp4kit.checkpoint.shards import Entry
from nvfp4kit.errors import CheckpointError, InputError
from nvfp4kit.tensor import BLOCK, NVFP4Tensor

CODES, SCALES, GLOBAL_SCALE = PARTS = "weight_packed", "weight_scale", "weight_global_scale"
INPUT_SCALE = "input_global_scale"
FORMAT = "nvfp4-pack-quantized"
# The key of our own record in `quantization_config`, and the version of what it holds.
RECORD, RECORD_VERSION = "nvfp4kit", 1


def entries_of(rows: int, columns: int) -> dict[str, Entry]:
    return {
        CODES: Entry(torch.uint8, (rows, columns // 2)),
        SCALES: Entry(torch.float8_e4m3fn, (rows, columns // BLOCK)),
        GLOBAL_SCALE: Entry(torch.float32, (1,)),
    }


def to_stored(weight: NVFP4Tensor) -> dict[str, Tensor]:
    return {CODES: weight.packed, SCALES: weight.scales, GLOBAL_SCALE: weight.global_scale}


def from_stored(layer: str, stored: Mapping[str, Tensor]) -> NVFP4Tensor:
    try:
        return NVFP4Tensor.from_packed(*(stored[part] for part in PARTS))
    except InputError as error:
        raise CheckpointError(f"in the layer {layer}, {error}") from error


def sort_keys(entries: Mapping[str, Entry]) -> tuple[list[str], list[str]]:
    """The names of the packed layers, each checked to be whole, and all the other keys."""
    names = [key.removesuffix(f".{CODES}") for key in entries if key.endswith(f".{CODES}")]
    parts = {f"{name}.{part}" for name in names for part in PARTS}
    if lacking := parts - entries.keys():
        name, _, part = min(lacking).rpartition(".")
        raise CheckpointError(f"the layer {name} has no {part}")
    for name in names:
        if len(entries[f"{name}.{CODES}"].shape) != 2 or f"{name}.weight" in entries:
            raise CheckpointError(f"the layer {name} is not stored as one packed matrix")
    others = [key for key in entries if key not in parts]
    for key in others:
        if key.endswith((SCALES, GLOBAL_SCALE)):
            raise CheckpointError(f"{key} belongs to a layer that has no {CODES}")
    return names, others


def make_config(
    dense_layers: list[str], recipe: dict[str, Any], source: str | None
) -> dict[str, Any]:
    """`source` is a hub id. A local path means nothing elsewhere, so it is never recorded."""
    weights = {
        "num_bits": 4,
        "type": "float",
        "strategy": "tensor_group",
        "group_size": BLOCK,
        "symmetric": True,
        "dynamic": False,
        "scale_dtype": "torch.float8_e4m3fn",
    }
    group = {"targets": ["Linear"], "format": FORMAT, "weights": weights, "input_activations": None}
    return {
        "quant_method": "compressed-tensors",
        "format": FORMAT,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": dense_layers,
        RECORD: {"version": RECORD_VERSION, "recipe": recipe, "source": source},
    }


def quantization_of(config: Mapping[str, Any]) -> Any:
    """The `quantization_config`, which some models keep with their language part, or None."""
    nested = config.get("text_config")
    places = [config, nested] if isinstance(nested, dict) else [config]
    return next((c["quantization_config"] for c in places if c.get("quantization_config")), None)


def check_readable(name: str, quantization: Any) -> None:
    """Refuse a config that does not describe NVFP4 in this layout."""
    if not isinstance(quantization, dict):
        raise CheckpointError(f"{name} is not quantized. Run `nvfp4kit quantize` on it first.")
    kind = quantization.get("quant_method"), quantization.get("format")
    if kind != ("compressed-tensors", FORMAT):
        found = " ".join(str(part) for part in kind if part)
        raise CheckpointError(f"{name} is stored as {found}, not as compressed-tensors {FORMAT}")
    if quantization.get("transform_config"):
        raise CheckpointError(f"{name} needs rotations at run time, which are not supported")


def recorded_source(quantization: Mapping[str, Any]) -> str | None:
    record = quantization.get(RECORD)
    source = record.get("source") if isinstance(record, dict) else None
    return source if isinstance(source, str) else None
