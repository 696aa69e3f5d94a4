"""The `quantization_config` in config.json: what it says, how it is written, and our record."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nvfp4kit.checkpoint import modelopt
from nvfp4kit.checkpoint.folder import read_json, write_json
from nvfp4kit.checkpoint.naming import Layout
from nvfp4kit.errors import CheckpointError

PACKED, MIXED = "nvfp4-pack-quantized", "mixed-precision"
# The key of our own record, and the version of what it holds.
RECORD, RECORD_VERSION = "nvfp4kit", 1
_FOUR_BITS = {
    "num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16,
    "symmetric": True, "dynamic": False, "scale_dtype": "torch.float8_e4m3fn",
}  # fmt: skip
_EIGHT_BITS = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False}


@dataclass(frozen=True)
class Scheme:
    """What an engine has to be told, in either layout."""

    ignored: list[str]  # the linear layers that stay dense
    fp8: list[str] = field(default_factory=list)
    head: str | None = None  # its name, if it is in NVFP4
    rounds_inputs: bool = False
    cache_scales: bool = False
    record: dict[str, Any] | None = None


def make_config(scheme: Scheme) -> dict[str, Any]:
    """For compressed-tensors. A layer that a group names is taken out of "Linear"."""
    rounds = scheme.rounds_inputs
    groups = {
        "group_0": {
            "targets": _targets(["Linear", *([scheme.head] if scheme.head else [])]),
            "format": PACKED,
            "weights": _FOUR_BITS,
            "input_activations": _FOUR_BITS | {"dynamic": "local"} if rounds else None,
        }
    }
    if scheme.fp8:
        by_token = _EIGHT_BITS | {"strategy": "token", "dynamic": True}
        groups["group_1"] = {
            "targets": _targets(scheme.fp8),
            "format": "float-quantized",
            "weights": _EIGHT_BITS | {"strategy": "channel"},
            "input_activations": by_token if rounds else None,
        }
    config: dict[str, Any] = {
        "quant_method": "compressed-tensors",
        "format": MIXED if scheme.fp8 else PACKED,
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": scheme.ignored,
    }
    if scheme.cache_scales:
        config["kv_cache_scheme"] = _EIGHT_BITS | {"strategy": "tensor"}
    return config | ({RECORD: scheme.record} if scheme.record else {})


def _targets(names: list[str]) -> list[str]:
    """Some of vLLM's models call their head ".lm_head"."""
    return names + [r"re:\.lm_head$"] * ("lm_head" in names)


def write_config(
    folder: Path,
    settings: Mapping[str, Any],
    scheme: Scheme | None,
    layout: Layout,
    kept: dict[str, Any] | None = None,
) -> None:
    """config.json, from the source's `settings`. Without a scheme it is that of a dense model.

    `kept` is a compressed-tensors config to write as it is.
    """
    settings = _without(settings, "_name_or_path", "quantization_config")
    if scheme and layout == "modelopt":
        config, side = modelopt.make_configs(
            scheme.ignored, scheme.rounds_inputs, scheme.cache_scales
        )
        write_json(folder / modelopt.SIDE_FILE, side)
        settings["quantization_config"] = config | (
            {RECORD: scheme.record} if scheme.record else {}
        )
    elif scheme:
        settings["quantization_config"] = kept or make_config(scheme)
    write_json(folder / "config.json", settings)


def _without(settings: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {
        key: _without(value, *keys) if isinstance(value, dict) else value
        for key, value in settings.items()
        if key not in keys
    }


def stated_in(config: Mapping[str, Any]) -> Any:
    """The `quantization_config`, which some models keep with their language part, or None."""
    nested = config.get("text_config")
    places = [config, nested] if isinstance(nested, dict) else [config]
    return next((c["quantization_config"] for c in places if c.get("quantization_config")), None)


def quantization_of(folder: Path, config: Mapping[str, Any]) -> Any:
    """Older ModelOpt checkpoints have it only in a file of its own."""
    found = stated_in(config)
    if found is None and (folder / modelopt.SIDE_FILE).exists():
        side = read_json(folder / modelopt.SIDE_FILE).get("quantization")
        if isinstance(side, dict) and side.get("quant_algo"):
            return side | {"quant_method": "modelopt", "ignore": side.get("exclude_modules")}
    return found


def layout_of(name: str, quantization: Any) -> Layout:
    """Refuses a config that does not describe NVFP4."""
    if not isinstance(quantization, dict):
        raise CheckpointError(f"{name} is not quantized. Run `nvfp4kit quantize` on it first.")
    if quantization.get("transform_config"):
        raise CheckpointError(f"{name} needs rotations at run time, which are not supported")
    method = quantization.get("quant_method")
    kind = quantization.get("format") or quantization.get("quant_algo")
    if method == "compressed-tensors" and kind in (PACKED, MIXED):
        return "compressed-tensors"
    if method == "modelopt" and kind in (*modelopt.ALGORITHMS,):
        return "modelopt"
    found = " ".join(str(part) for part in (method, kind) if part)
    raise CheckpointError(f"{name} is stored as {found}, not as NVFP4")


def rounds_inputs(quantization: Mapping[str, Any], bits: int) -> set[bool]:
    """For each group of layers whose weights have so many bits, whether its inputs do too."""
    if quantization.get("quant_method") == "modelopt":
        return {modelopt.ALGORITHMS[quantization["quant_algo"]]} if bits == 4 else set()
    groups = quantization.get("config_groups")
    listed = [g for g in groups.values() if isinstance(g, dict)] if isinstance(groups, dict) else []

    def is_so(arguments: Any) -> bool:
        return isinstance(arguments, dict) and arguments.get("num_bits") == bits

    return {is_so(g.get("input_activations")) for g in listed if is_so(g.get("weights"))}


def make_record(recipe: dict[str, Any], source: str | None, text: str | None) -> dict[str, Any]:
    """`source` is a hub id, since a local path means nothing elsewhere. `text` is the SHA-256 of
    the calibration text."""
    record = {"version": RECORD_VERSION, "recipe": recipe, "source": source}
    return record | ({"calibration_sha256": text} if text else {})


def record_of(quantization: Mapping[str, Any]) -> dict[str, Any]:
    record = quantization.get(RECORD)
    return record if isinstance(record, dict) else {}
