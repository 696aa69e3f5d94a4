"""The `quantization_config` in config.json: what it says, how it is written, and our record."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nvfp4kit.checkpoint import modelopt
from nvfp4kit.checkpoint.compressed_tensors import CompressedTensors
from nvfp4kit.checkpoint.folder import read_json, write_json
from nvfp4kit.checkpoint.layout import Layout, Scheme
from nvfp4kit.errors import CheckpointError

DEFAULT_LAYOUT: Layout = CompressedTensors()
LAYOUTS = {layout.name: layout for layout in (DEFAULT_LAYOUT, modelopt.ModelOpt())}
# The key of our own record, and the version of what it holds.
RECORD, RECORD_VERSION = "nvfp4kit", 1


def make_config(scheme: Scheme, layout: Layout) -> dict[str, Any]:
    return layout.make_config(scheme) | ({RECORD: scheme.record} if scheme.record else {})


def write_config(
    folder: Path, settings: Mapping[str, Any], scheme: Scheme | None,
    layout: Layout = DEFAULT_LAYOUT, config: dict[str, Any] | None = None,
) -> None:  # fmt: skip
    """config.json, from the source's `settings`. Without a scheme it is that of a dense model.

    `config` is a `quantization_config` in this layout, to write in place of our own.
    """
    settings = _without(settings, "_name_or_path", "quantization_config")
    if scheme:
        settings["quantization_config"] = config or make_config(scheme, layout)
        for name, content in layout.side_configs(scheme).items():
            write_json(folder / name, content)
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
    if (layout := LAYOUTS.get(str(method))) and layout.describes_nvfp4(quantization):
        return layout
    kind = quantization.get("format") or quantization.get("quant_algo")
    found = " ".join(str(part) for part in (method, kind) if part)
    raise CheckpointError(f"{name} is stored as {found}, not as NVFP4")


def make_record(recipe: dict[str, Any], source: str | None, text: str | None) -> dict[str, Any]:
    """`source` is a hub id, since a local path means nothing elsewhere. `text` is the SHA-256 of
    the calibration text."""
    record = {"version": RECORD_VERSION, "recipe": recipe, "source": source}
    return record | ({"calibration_sha256": text} if text else {})


def record_of(quantization: Mapping[str, Any]) -> dict[str, Any]:
    record = quantization.get(RECORD)
    return record if isinstance(record, dict) else {}
