"""Finds what makes a server load a checkpoint without complaint and answer badly."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase

import regex
import torch

from nvfp4kit.arguments import StrPath
from nvfp4kit.checkpoint import naming
from nvfp4kit.checkpoint.compressed_tensors import MIXED, CompressedTensors
from nvfp4kit.checkpoint.contents import Contents
from nvfp4kit.checkpoint.folder import Json
from nvfp4kit.checkpoint.headers import SINGLE
from nvfp4kit.checkpoint.layers import read_parts
from nvfp4kit.checkpoint.modelopt import ModelOpt, label_of
from nvfp4kit.checkpoint.shards import CPU
from nvfp4kit.errors import CheckpointError
from nvfp4kit.formats.spec import BLOCK, FP8, KV_SCALES, NVFP4_AWQ, PRE_SCALE, SCALES
from nvfp4kit.models.source import Source

Finding = tuple[str, str]  # what is wrong, and where


def find_problems(checkpoint: StrPath) -> list[str]:
    """A line for each kind of problem, with the first place that has it."""
    source = Source.open(checkpoint, with_adapter=False)
    places = defaultdict(list)
    for find in (_scales, _config, _against_model):
        for problem, place in find(source, source.contents):
            places[problem].append(place)
    return [
        f"{problem}: {min(found, key=naming.natural)}"
        + (f" and {len(found) - 1:,} more" if len(found) > 1 else "")
        for problem, found in places.items()
    ]


def _scales(source: Source, contents: Contents) -> Iterator[Finding]:
    fused: dict[tuple[str, str], dict[str, tuple]] = defaultdict(dict)
    for layer in contents.layers:
        scales = dict(list(layer.keys.items())[1:])  # all but the codes
        parts = read_parts(source.shards, layer._replace(keys=scales), CPU)
        for problem in layer.format.tensor_type.scale_problems(parts, layer.shape):
            yield problem, layer.name
        own = SCALES, PRE_SCALE
        shared = [x.float().flatten().tolist() for part, x in parts.items() if part not in own]
        if not all(len(x) == 1 and 0 < x[0] < float("inf") for x in shared):
            yield "a tensor or input scale that is not one finite number above 0", layer.name
        else:
            fused[naming.fused_as(layer.name)][layer.name] = layer.format, shared
    for siblings in fused.values():
        first, *others = siblings.values()
        if any(other[0] != first[0] for other in others):
            yield "siblings that servers join are in different formats", min(siblings)
        elif first[0].needs_input_scale and any(other != first for other in others):
            yield "siblings that servers join have unequal tensor or input scales", min(siblings)
    for key in contents.others:
        if key.endswith(KV_SCALES):
            scale = source.shards.read(key).float()
            if not (scale.isfinite() & (scale > 0)).all():
                yield "a KV-cache scale that is not finite and above 0", key
        elif key.endswith(".weight") and naming.fused_as(key.removesuffix(".weight")) in fused:
            yield "a dense layer that servers join with quantized ones", key


def _config(source: Source, contents: Contents) -> Iterator[Finding]:
    config = contents.quantization
    scheme = contents.scheme
    if isinstance(contents.layout, CompressedTensors):
        if config.get("quantization_status") != "compressed":
            yield "without this, transformers loads no packed weight", "quantization_status"
        if config.get("format") != MIXED:
            for format, names in scheme.wider.items():
                yield f"{format.name.upper()} layers that the config does not declare", names[0]
        groups = config.get("config_groups")
        if not isinstance(groups, dict):
            groups = {"config_groups": None}  # which is then reported as one bad group
        for name, group in groups.items():
            weights = group.get("weights") if isinstance(group, dict) else None
            wanted = {"strategy": "tensor_group", "group_size": BLOCK, "type": "float"}
            if not isinstance(weights, dict) or (
                weights.get("num_bits") == 4 and weights | wanted != weights
            ):
                yield "a group that does not describe NVFP4 in blocks of 16", name
    is_ignored = _ignore_rule(config)
    for layer in contents.layers:
        if layer.format is not FP8 and layer.layout is not contents.layout:
            yield "keys of another layout than the config's, which `convert` mends", layer.name
        if layer.format is NVFP4_AWQ:
            yield f"AWQ's {PRE_SCALE}, which vLLM does not apply", layer.name
        if isinstance(contents.layout, ModelOpt):
            label = label_of(config, layer.name)
            if layer.format.name.upper().partition("_")[0] not in label:
                yield "layers that the config does not declare in their format", layer.name
        if is_ignored(layer.name):
            yield "quantized layers that the config says to ignore", layer.name
    for key in contents.spare:
        yield "input scales in weight-only layers", key
    if scheme.kv_scales and not contents.layout.kv_cache(config):
        yield "KV-cache scales that the config does not declare", "kv_cache_scheme"
    if scheme.head and source.settings.get("tie_word_embeddings"):
        yield "a packed head that the config ties to the embedding", scheme.head
    if (source.folder / SINGLE).exists():
        for path in set(source.folder.glob("*.safetensors")) - set(source.shards.files):
            yield "a file that vLLM would read as weights", path.name


def _against_model(source: Source, contents: Contents) -> Iterator[Finding]:
    shapes = contents.shapes
    try:
        source.model_class  # noqa: B018 (only a model that transformers knows can be compared)
    except CheckpointError:
        return
    try:
        match = source.packed_match
    except CheckpointError as error:
        yield "config.json does not fit the tensors", str(error)
        return
    groups = contents.quantization.get("config_groups")
    listed = "quantized_layers" in contents.quantization
    if not listed and (not groups or "'Linear'" in str(groups)):
        is_ignored = _ignore_rule(contents.quantization)
        head = source.skeleton.get_output_embeddings()
        for layer in match.layers:
            module = layer.module and source.skeleton.get_submodule(layer.module)
            linear = layer.expert or (isinstance(module, torch.nn.Linear) and module is not head)
            named = is_ignored(layer.name) or is_ignored(layer.module)
            if linear and not (named or layer.name in shapes or layer.key in contents.widened):
                yield "dense layers that the config does not say to ignore", layer.name


def _ignore_rule(config: Json) -> Callable[[str], bool]:
    """Whether the config's `ignore` covers a layer: by name, by a glob, or by "re:" and a regex."""
    listed = config.get("ignore")
    names = set(map(str, listed)) if isinstance(listed, list) else set()
    regexes = [name.removeprefix("re:") for name in names if name.startswith("re:")]
    globs = [name for name in names if "*" in name or "[" in name]

    def is_ignored(name: str) -> bool:
        if name in names or any(fnmatchcase(name, glob) for glob in globs):
            return True
        try:
            return any(regex.match(pattern, name, timeout=1) for pattern in regexes)
        except (regex.error, TimeoutError) as error:
            message = f"`ignore` holds a pattern that cannot be matched: {error}"
            raise CheckpointError(message) from error

    return is_ignored
