"""How ModelOpt's layout, which TensorRT-LLM reads, differs from compressed-tensors'."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

SIDE_FILE = "hf_quant_config.json"
ALGORITHMS = {"NVFP4": True, "W4A16_NVFP4": False}  # and whether each rounds its inputs
NAMES = {
    "weight_packed": "weight",
    "weight_global_scale": "weight_scale_2",
    "input_global_scale": "input_scale",
    "k_scale": "k_proj.k_scale",
    "v_scale": "v_proj.v_scale",
}
# ModelOpt stores the reciprocals of these.
_INVERTED = "weight_global_scale", "input_global_scale"


def key_for(key: str) -> str:
    owner, _, part = key.rpartition(".")
    return f"{owner}.{NAMES[part]}" if part in NAMES else key


def shape_for(key: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    return () if key.endswith(_INVERTED) else shape


def tensor_for(key: str, tensor: Tensor) -> Tensor:
    return 1 / tensor if key.endswith(_INVERTED) else tensor


def restored(key: str, part: str, tensor: Tensor) -> Tensor:
    """A part as compressed-tensors has it, whichever layout's key it came from."""
    inverted = part in _INVERTED and not key.endswith(part)
    return 1 / tensor.float().reshape(-1) if inverted else tensor


def restored_key(key: str) -> str:
    """Likewise for the key of a scale of the KV cache."""
    return re.sub(r"\.([kv])_proj\.\1_scale$", r".\1_scale", key)


def make_configs(
    ignored: list[str], rounds_inputs: bool, cache_scales: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The `quantization_config`, and the content of SIDE_FILE."""
    algorithm = next(name for name, rounds in ALGORITHMS.items() if rounds == rounds_inputs)
    shared = {"quant_algo": algorithm, "group_size": 16}
    four_bits = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": 16}
    group = {"weights": four_bits, "targets": ["Linear"]}
    config = shared | {
        "quant_method": "modelopt",
        "config_groups": {
            "group_0": group | ({"input_activations": four_bits} if rounds_inputs else {})
        },
        "ignore": ignored,
    }
    if cache_scales:
        config["kv_cache_scheme"] = {"dynamic": False, "num_bits": 8, "type": "float"}
    side = shared | {
        "kv_cache_quant_algo": "FP8" if cache_scales else None,
        "exclude_modules": ignored,
    }
    return config, {"quantization": side}
