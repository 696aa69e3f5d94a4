"""`convert`: the same weights in another layout, with nothing rounded again."""

import math
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from nvfp4kit.arguments import check_arguments
from nvfp4kit.checkpoint import naming
from nvfp4kit.checkpoint.contents import Contents, canonical_key
from nvfp4kit.checkpoint.folder import CARD, SOURCE_CARD
from nvfp4kit.checkpoint.layers import ONE_FLOAT, from_parts, read_layer, read_parts
from nvfp4kit.checkpoint.quant_config import DEFAULT_LAYOUT, LAYOUTS, write_config
from nvfp4kit.checkpoint.shards import CPU, Entry
from nvfp4kit.checkpoint.side_files import copy_side_files
from nvfp4kit.checkpoint.staging import check_output, staged
from nvfp4kit.checkpoint.writer import ShardWriter
from nvfp4kit.errors import InputError
from nvfp4kit.formats.spec import DENSE, GLOBAL_SCALE, KV_SCALES, NVFP4, SCALES
from nvfp4kit.models.layers import match_quantized
from nvfp4kit.models.source import Source
from nvfp4kit.models.stacked import STACKS, stacking_order
from nvfp4kit.reporting.progress import Progress, counter, silent

Pieces = Iterator[tuple[str, Tensor]]


@check_arguments
def convert(
    checkpoint: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    layout: str,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Path:
    """Write an NVFP4 checkpoint, from any tool, in another layout.

    "dense" is an ordinary checkpoint of the decoded weights: in BF16 if that is the model's type
    and holds them exactly, and otherwise in FP32.
    """
    if layout not in (names := [*LAYOUTS, DENSE.name]):
        raise InputError(f"the layout must be one of {', '.join(names)}, not {layout!r}")
    source = Source.open(checkpoint)
    contents = source.contents
    dense, kind = layout not in LAYOUTS, LAYOUTS.get(layout, DEFAULT_LAYOUT)
    if barred := [format.name.upper() for format in contents.scheme.wider.keys() - kind.formats]:
        raise InputError(
            f"{source.name} has {barred[0]} layers, which the layout {layout} cannot hold"
        )
    entries, pieces = (_decoded if dense else _packed)(source, contents)
    target, nbytes = Path(output).expanduser().resolve(), sum(e.nbytes for e in entries.values())
    check_output(target, source.paths, overwrite, nbytes)
    with staged(target, overwrite) as folder:
        writer, advance = ShardWriter(folder, entries, kind), counter(progress, "Writing", nbytes)
        for key, piece in pieces:
            writer.append(key, piece)
            advance(piece.nbytes)
        writer.check_complete()
        copy_side_files(source.folder, folder)
        if dense and contents.scheme.record:  # Our card speaks of packed weights.
            (folder / CARD).unlink(missing_ok=True)
            if (folder / SOURCE_CARD).exists():
                (folder / SOURCE_CARD).rename(folder / CARD)
        scheme = None if dense else contents.scheme
        config = contents.config_to_save() if kind is DEFAULT_LAYOUT else None
        write_config(folder, source.settings, scheme, kind, config)
    if left := source.left_behind:
        warnings.warn(f"left behind, as no part of the model: {', '.join(left)}", stacklevel=3)
    return target


def _copied(source: Source, keys: dict[str, str]) -> Pieces:
    return ((new, piece) for new, old in keys.items() for piece in source.shards.pieces(old))


def _packed(source: Source, contents: Contents) -> tuple[dict[str, Entry], Pieces]:
    stored, others = source.shards.entries, {canonical_key(k): k for k in contents.others}
    entries = {new: stored[old] for new, old in others.items()}
    for layer in contents.layers:
        for part, key in layer.keys.items():
            one = part in (GLOBAL_SCALE, NVFP4.input_scale)
            entries[f"{layer.name}.{part}"] = ONE_FLOAT if one else stored[key]

    def pieces() -> Pieces:
        for layer in contents.layers:
            parts = read_parts(source.shards, layer, CPU)
            from_parts(layer.name, layer.format, parts)  # which refuses a damaged one
            for part, tensor in parts.items():
                yield (key := f"{layer.name}.{part}"), tensor.to(entries[key].dtype)
        yield from _copied(source, others)

    return {key: entries[key] for key in sorted(entries, key=naming.natural)}, pieces()


def _decoded(source: Source, contents: Contents) -> tuple[dict[str, Entry], Pieces]:
    stored, by_name = source.shards.entries, {layer.name: layer for layer in contents.layers}
    shapes = {name: layer.shape for name, layer in by_name.items()}
    match = match_quantized(source.skeleton, stored, shapes, contents.others)
    layers = sorted((x for x in match.layers if x.name in by_name), key=stacking_order)
    others = {key: key for key in contents.others if not key.endswith(KV_SCALES)}
    dtype = torch.bfloat16 if _exact_in_bf16(source, contents) else torch.float32
    entries, keys = {key: stored[key] for key in others}, dict[str, str]()
    for layer in layers:
        key, shape = layer.key, layer.shape[::-1] if layer.transposed else layer.shape
        if layer.expert and not layer.expert.merged:  # transformers would not read it on its own
            leaf = next(leaf for leaf, roles in STACKS.items() if layer.expert.role in roles)
            key = f"{layer.module}.{leaf}"
            shape = tuple(source.skeleton.get_parameter(key).shape)
        keys[layer.name], entries[key] = key, Entry(dtype, shape)

    def pieces() -> Pieces:
        for layer in layers:
            weight = read_layer(source.shards, by_name[layer.name], CPU).weight
            decoded = weight.dequantize(dtype)
            yield keys[layer.name], decoded.T if layer.transposed else decoded
        yield from _copied(source, others)

    return {key: entries[key] for key in sorted(entries, key=naming.natural)}, pieces()


def _exact_in_bf16(source: Source, contents: Contents) -> bool:
    """Codes times block scales have few enough bits, so it turns on the other scales."""
    keys = (x.keys.get(GLOBAL_SCALE, x.keys[SCALES]) for x in contents.layers)
    scales = (value for key in keys for value in source.shards.read(key).unique().tolist())
    return source.dtype == torch.bfloat16 and all(math.frexp(x)[0] == 0.5 for x in scales)
