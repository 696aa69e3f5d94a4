"""The `quantization_config` in config.json: what it says, how it is written, and our record."""

from pathlib import Path
from typing import Any

from nvfp4kit.checkpoint import modelopt
from nvfp4kit.checkpoint.compressed_tensors import CompressedTensors
from nvfp4kit.checkpoint.folder import CONFIG, Json, read_json, write_json
from nvfp4kit.checkpoint.layout import Layout, Scheme
from nvfp4kit.errors import CheckpointError

DEFAULT_LAYOUT: Layout = CompressedTensors()
LAYOUTS = {layout.name: layout for layout in (DEFAULT_LAYOUT, modelopt.ModelOpt())}
# The key of our own record, and the version of what it holds.
RECORD, RECORD_VERSION = "nvfp4kit", 1


def make_config(scheme: Scheme, layout: Layout) -> Json:
    return layout.make_config(scheme) | ({RECORD: scheme.record} if scheme.record else {})


def write_config(
    folder: Path, settings: Json, scheme: Scheme | None,
    layout: Layout = DEFAULT_LAYOUT, config: Json | None = None,
) -> None:  # fmt: skip
    """config.json, from the source's `settings`. Without a scheme it is that of a dense model.

    `config` is a `quantization_config` in this layout, to write in place of our own.
    """
    settings = _without_origin(settings)
    if scheme:
        settings["quantization_config"] = config or make_config(scheme, layout)
        for name, content in layout.side_configs(scheme).items():
            write_json(folder / name, content)
    write_json(folder / CONFIG, settings)


def _without_origin(settings: Json) -> Json:
    """At every level, without the source's path and its quantization."""
    return {
        key: _without_origin(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if key not in ("_name_or_path", "quantization_config")
    }


def stated_in(config: Json) -> Any:
    """The `quantization_config`, which some models keep with their language part, or None."""
    for place in (config, config.get("text_config")):
        if isinstance(place, dict) and place.get("quantization_config"):
            return place["quantization_config"]
    return None


def quantization_of(folder: Path, config: Json) -> Any:
    """ModelOpt's own file fills in what config.json lacks, which in older checkpoints is all."""
    found = stated_in(config)
    if found is not None and not isinstance(_layout(found), modelopt.ModelOpt):
        return found
    path = folder / modelopt.SIDE_FILE
    stated = _flat(read_json(path) if path.exists() else {}) | _flat(found or {})
    if not stated.get("quant_algo"):
        return found
    return {"quant_method": "modelopt", "ignore": stated.get("exclude_modules")} | stated


def _flat(config: Json) -> Json:
    return config["quantization"] if isinstance(config.get("quantization"), dict) else config


def _layout(quantization: Any) -> Layout | None:
    """ModelOpt's configs go by several methods, such as "modelopt_fp4" or their source's "fp8"."""
    if not isinstance(quantization, dict):
        return None
    method = str(quantization.get("quant_method"))
    by_modelopt = method.startswith("modelopt") or _flat(quantization).get("quant_algo")
    return LAYOUTS.get(method) or (LAYOUTS["modelopt"] if by_modelopt else None)


def layout_of(name: str, quantization: Any) -> Layout:
    """Refuses a config that does not describe NVFP4."""
    if not isinstance(quantization, dict):
        raise CheckpointError(f"{name} is not quantized. Run `nvfp4kit quantize` on it first.")
    check_rotations(name, quantization)
    layout = _layout(quantization)
    if layout and layout.describes_nvfp4(quantization):
        return layout
    kind = quantization.get("format") or quantization.get("quant_algo")
    found = " ".join(str(part) for part in (quantization.get("quant_method"), kind) if part)
    raise CheckpointError(f"{name} is stored as {found}, not as NVFP4")


def check_rotations(name: str, quantization: Json) -> None:
    """Refuses all but those that are folded into the weights, as SpinQuant's R1 and R2 are."""
    transforms = quantization.get("transform_config") or {"config_groups": {}}
    try:
        groups = transforms["config_groups"].values()
        places = {str(step["location"]) for group in groups for step in group["apply"]}
    except (TypeError, KeyError, AttributeError):
        raise CheckpointError(f"{name} has a transform_config that is not valid") from None
    if online := places - {"weight_input", "weight_output"}:
        raise CheckpointError(
            f"{name} needs rotations at run time (at {min(online)}), which are not supported"
        )


def make_record(
    recipe: Json, source: str | None, text: str | None, commit: str | None = None
) -> Json:
    """`source` is a hub id, since a local path means nothing elsewhere, and `commit` its revision.
    `text` is the SHA-256 of the calibration text."""
    record = {"version": RECORD_VERSION, "recipe": recipe, "source": source}
    record |= {"source_revision": commit} if commit else {}
    return record | ({"calibration_sha256": text} if text else {})


def record_of(quantization: Any) -> Json:
    record = quantization.get(RECORD) if isinstance(quantization, dict) else None
    return record if isinstance(record, dict) else {}
