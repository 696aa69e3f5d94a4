"""Which keys make up a quantized layer, and which layers engines join. It imports no torch.

Everything outside `modelopt` uses compressed-tensors' names and conventions.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from nvfp4kit.checkpoint import modelopt
from nvfp4kit.checkpoint.headers import Header
from nvfp4kit.errors import CheckpointError
from nvfp4kit.recipe import Format

Layout = Literal["compressed-tensors", "modelopt"]
CODES, SCALES, GLOBAL_SCALE = PARTS = "weight_packed", "weight_scale", "weight_global_scale"
FP8_PARTS = "weight", SCALES
INPUT_SCALE, FP8_INPUT_SCALE = "input_global_scale", "input_scale"
CACHE_SCALES = "k_scale", "v_scale"
# Siblings that serving engines join into one matrix, which can have only one tensor scale.
FUSED = [
    {"q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj", "g_proj",
     "q_a_proj", "kv_a_proj_with_mqa", "kv_proj"},
    {"query", "key", "value"},
    {"wq", "wk", "wv"},
    {"gate_proj", "up_proj"},
    {"w1", "w3"},
    {"in_proj_qkv", "in_proj_z"},
    {"in_proj_b", "in_proj_a"},
    {"wq_a", "wkv_a_with_mqa", "wkv", "wgate"},
]  # fmt: skip
_FUSED_AS = {leaf: str(number) for number, leaves in enumerate(FUSED) for leaf in leaves}


class StoredLayer(NamedTuple):
    name: str
    format: Format
    shape: tuple[int, int]
    keys: dict[str, str]  # for each part


def joined_as(name: str) -> tuple[str, str]:
    """The same for the layers that engines join."""
    parent, _, leaf = name.rpartition(".")
    return parent, _FUSED_AS.get(leaf, f".{leaf}")


def natural(key: str) -> list[str]:
    """Sorts layer 2 before layer 10."""
    return [part.zfill(12) if part.isdigit() else part for part in key.split(".")]


def sort_keys(headers: Mapping[str, Header]) -> tuple[list[StoredLayer], list[str]]:
    """The quantized layers, each checked to be whole, and all the other keys."""
    layers = [layer for key in headers if (layer := _layer_at(key, headers))]
    taken = {key for layer in layers for key in layer.keys.values()}
    others = [key for key in headers if key not in taken]
    for key in others:
        if key.endswith((SCALES, GLOBAL_SCALE, modelopt.NAMES[GLOBAL_SCALE])):
            raise CheckpointError(f"{key} belongs to a layer that has no {CODES}")
    return layers, others


def _layer_at(key: str, headers: Mapping[str, Header]) -> StoredLayer | None:
    """The layer whose codes or FP8 values have this key, if any."""
    (name, _, leaf), (kind, shape, _, _) = key.rpartition("."), headers[key]
    format: Format = "nvfp4"
    if leaf == CODES:
        leaves = {part: part for part in (*PARTS, INPUT_SCALE)}
    elif leaf == "weight" and kind == "U8":
        leaves = {part: modelopt.NAMES.get(part, part) for part in (*PARTS, INPUT_SCALE)}
    elif leaf == "weight" and kind == "F8_E4M3":
        format, leaves = "fp8", {part: part for part in (*FP8_PARTS, FP8_INPUT_SCALE)}
    else:
        return None
    keys = {part: own for part, leaf in leaves.items() if (own := f"{name}.{leaf}") in headers}
    if lacking := [leaves[part] for part in list(leaves)[:-1] if part not in keys]:
        raise CheckpointError(f"the layer {name} has no {lacking[0]}")
    if len(shape) != 2 or (leaf == CODES and f"{name}.weight" in headers):
        raise CheckpointError(f"the layer {name} is not stored as one packed matrix")
    return StoredLayer(name, format, (shape[0], shape[1] * (1 if format == "fp8" else 2)), keys)
