"""Turns the arguments of a call to `from_pretrained` into a Source for our loader."""

import copy
import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.integrations.accelerate import check_and_set_device_map
from transformers.integrations.peft import maybe_load_adapters
from transformers.utils import cached_file

from nvfp4kit.checkpoint.folder import _NOT_DOWNLOADED, CONFIG, read_json
from nvfp4kit.checkpoint.headers import SINGLE, has_weights
from nvfp4kit.checkpoint.modelopt import SIDE_FILE
from nvfp4kit.checkpoint.quant_config import layout_of, quantization_of, stated_in
from nvfp4kit.checkpoint.shards import CPU, Entry
from nvfp4kit.errors import CheckpointError, InputError
from nvfp4kit.invariance.warning import InvarianceWarning
from nvfp4kit.kernels.devices import choose_device
from nvfp4kit.loading.device_map import spread
from nvfp4kit.loading.load import load_source
from nvfp4kit.models.layers import Renamer, match_layers
from nvfp4kit.models.source import Source

_HUB = "cache_dir", "force_download", "local_files_only", "token", "revision"
# These say how to read the files or which kernels to use, and we have one way for each.
_MOOT = (
    "_commit_hash", "_fast_init", "_from_auto", "_from_pipeline", "allow_all_kernels",
    "disable_mmap", "experts_implementation", "kernels_mode", "low_cpu_mem_usage", "name_or_path",
    "offload_buffers", "offload_folder", "offload_state_dict", "proxies", "quantization_config",
    "tqdm_class", "trust_remote_code", "use_safetensors", "weights_only",
)  # fmt: skip
_REFUSED = (
    "device_mesh", "distributed_config", "fusion_config", "kernel_config", "key_mapping", "tp_plan",
    "tp_size", "use_kernels", "variant",
)  # fmt: skip


def load_if_packed(cls: Any, name: Any, args: tuple[Any, ...], given: dict[str, Any]) -> Any:
    """What `cls.from_pretrained` should return, or None if the call is left to transformers."""
    if given.pop("gguf_file", None) or given.pop("state_dict", None) is not None:
        return None
    if _asks_for_dense(given.get("quantization_config")):
        return None
    hub = {key: value for key in _HUB if (value := given.pop(key, None)) is not None}
    subfolder = given.pop("subfolder", None) or ""
    adapter_options = given.pop("adapter_kwargs", None) or {}
    try:
        adapter, base, adapter_options = maybe_load_adapters(
            os.fspath(name), hub | {"subfolder": subfolder}, **adapter_options
        )
        own = hub if base == os.fspath(name) else hub | {"revision": None}
        folder = _packed_folder(base, subfolder, own)
    except (OSError, ValueError, KeyError, CheckpointError):  # transformers says what is wrong.
        return None
    if folder is None:
        return None
    if not Path(base).is_dir():
        _download(base, folder, subfolder, own)
    adapter_name = given.pop("adapter_name", "default")
    wants_info = given.pop("output_loading_info", False)
    source = replace(Source.open(folder, with_adapter=False), name=base)
    model, info = _load(cls, source, args, given)
    if adapter is not None:
        model.load_adapter(adapter, adapter_name, adapter_kwargs=hub | adapter_options)
    return (model, info) if wants_info else model


def _asks_for_dense(config: Any) -> bool:
    settings = config if isinstance(config, dict) else getattr(config, "__dict__", {})
    return bool(settings.get("dequantize")) or settings.get("run_compressed") is False


def _packed_folder(name: str, subfolder: str, hub: dict[str, Any]) -> Path | None:
    """The folder of its config, if that says NVFP4."""
    options = hub | {"subfolder": subfolder, "_raise_exceptions_for_missing_entries": False}
    if (path := cached_file(name, CONFIG, **options)) is None:
        return None
    folder, settings = Path(path).parent, read_json(Path(path))
    if stated_in(settings) is None:
        cached_file(name, SIDE_FILE, **options)
    layout_of(name, quantization_of(folder, settings))
    return folder


def _download(name: str, folder: Path, subfolder: str, hub: dict[str, Any]) -> None:
    """The rest of the snapshot that the config is from."""
    parts = Path(subfolder).parts
    prefix, commit = "".join(f"{part}/" for part in parts), folder.parts[-1 - len(parts)]
    skipped = [prefix + pattern for pattern in _NOT_DOWNLOADED]
    options: Any = hub | {"revision": commit, "ignore_patterns": skipped}
    try:
        snapshot_download(name, allow_patterns=f"{prefix}*", **options)
    except Exception:  # Offline, the hub client also misses files that a model can do without.
        if not has_weights(folder, SINGLE):
            raise


def _load(
    cls: Any, source: Source, args: tuple[Any, ...], given: dict[str, Any]
) -> tuple[PreTrainedModel, dict[str, Any]]:
    for key in _MOOT:
        given.pop(key, None)
    if refused := [key for key in _REFUSED if given.pop(key, None)] + ["model_args"] * bool(args):
        raise InputError(f"{source.name} is loaded packed, which cannot be done with {refused[0]}")
    old_name = given.pop("torch_dtype", None)
    dtype = given.pop("dtype", None) or old_name
    device_map = check_and_set_device_map(given.pop("device_map", None)) or {"": CPU}
    max_memory, generation = given.pop("max_memory", None), given.pop("generation_config", None)
    # The Auto classes pass it on in the config.
    attention = getattr(given.get("config"), "_attn_implementation", None)
    attention = given.pop("attn_implementation", attention)
    lenient = given.pop("ignore_mismatched_sizes", False)
    config, options = _config(cls, source, given.pop("config", None), given)
    source, info = _as_class(cls, source, config, options, lenient)
    if isinstance(device_map, dict) and device_map.keys() == {""}:
        model = load_source(source, choose_device(device_map[""]), dtype, **options)
    else:
        model = spread(load_source(source, CPU, dtype, **options), device_map, max_memory)
    # Other readers would take a new head for a packed one.
    stated = model.config.quantization_config
    new = [x.removesuffix(".weight") for x in sorted(info["missing_keys"]) if x.endswith(".weight")]
    model.config.quantization_config = stated | {"ignore": (stated.get("ignore") or []) + new}
    if generation is not None:
        model.generation_config = copy.deepcopy(generation)
    if attention == "eager":  # Any fused kernel that is asked for is served by ours.
        model.set_attn_implementation(attention)
        warnings.warn("eager attention is not batch-invariant", InvarianceWarning, stacklevel=4)
    return model, info


def _config(
    cls: Any, source: Source, config: Any, given: dict[str, Any]
) -> tuple[PreTrainedConfig, dict[str, Any]]:
    """As if the model were dense, and the keywords that are left for the model's constructor."""
    if not isinstance(config, PreTrainedConfig):
        path = source.folder if config is None else config
        config, given = cls.config_class.from_pretrained(path, return_unused_kwargs=True, **given)
    config = copy.deepcopy(config)
    configs = [config]
    for each in configs:  # The list grows as the loop goes.
        vars(each).pop("quantization_config", None)
        # With these a checkpoint could have a kernel downloaded and run.
        each._attn_implementation = each._experts_implementation = None
        configs += [x for x in vars(each).values() if isinstance(x, PreTrainedConfig)]
    config.name_or_path = source.name
    return config, given


def _as_class(
    cls: Any, stored: Source, config: PreTrainedConfig, options: dict[str, Any], lenient: bool
) -> tuple[Source, dict[str, Any]]:
    """The checkpoint as `cls` sees it, which may have another head, or none. Also gives
    transformers' account of the keys."""
    with torch.device("meta"):
        skeleton = cls(copy.deepcopy(config), **options)
    contents, entries = stored.contents, stored.shards.entries
    packed = {f"{name}.weight": Entry(torch.uint8, x) for name, x in contents.shapes.items()}
    keys = {key: entries[key] for key in contents.others} | packed
    if lenient or cls.__name__ not in (config.architectures or [cls.__name__]):
        stored.packed_match  # noqa: B018 (It is whole, so what is missing below is new.)
        skeleton._keys_to_ignore_on_load_missing = [".*"]
    mismatched = set()
    if lenient:
        renamer = Renamer(skeleton)
        for key, entry in keys.items():
            target, converted = renamer.target(key)
            wanted = renamer.expected[target].shape if target and not converted else entry.shape
            if sorted(wanted) != sorted(entry.shape):
                mismatched.add((key, torch.Size(entry.shape), wanted))
        for key, *_ in mismatched:
            del keys[key]
    targets = match_layers(skeleton, keys, packed).targets
    source = replace(stored)
    vars(source).update(config=config, model_class=cls, skeleton=skeleton)
    vars(source)["contents"] = replace(
        contents,
        layers=[layer for layer in contents.layers if f"{layer.name}.weight" in targets],
        others=[key for key in contents.others if key in keys],
    )
    filled = {*targets.values(), *skeleton.all_tied_weights_keys}
    return source, {
        "missing_keys": {name for name, _ in skeleton.named_parameters()} - filled,
        "unexpected_keys": keys.keys() - targets.keys(),
        "mismatched_keys": mismatched,
        "error_msgs": [],
    }
