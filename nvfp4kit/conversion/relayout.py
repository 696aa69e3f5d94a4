"""`convert`: the same weights in another layout, with nothing rounded again."""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from nvfp4kit.arguments import StrPath, check_arguments
from nvfp4kit.checkpoint import naming
from nvfp4kit.checkpoint.contents import canonical_key, read_contents
from nvfp4kit.checkpoint.folder import CARD, SOURCE_CARD
from nvfp4kit.checkpoint.hub import at_revision
from nvfp4kit.checkpoint.layers import ONE_FLOAT, from_parts, read_layer, read_parts
from nvfp4kit.checkpoint.layout import Layout, Scheme
from nvfp4kit.checkpoint.quant_config import DEFAULT_LAYOUT, LAYOUTS, write_config
from nvfp4kit.checkpoint.scaled_fp8 import Widened
from nvfp4kit.checkpoint.shards import CPU, Entry
from nvfp4kit.checkpoint.side_files import copy_side_files
from nvfp4kit.checkpoint.staging import check_output, staged
from nvfp4kit.checkpoint.writer import ShardWriter
from nvfp4kit.conversion.eligibility import attention_modules
from nvfp4kit.conversion.plan import module_names
from nvfp4kit.errors import CheckpointError, InputError
from nvfp4kit.formats.spec import DENSE, FP8, GLOBAL_SCALE, KV_SCALES, NVFP4, PRE_SCALE, SCALES
from nvfp4kit.models.layers import Group, Layer
from nvfp4kit.models.source import Source
from nvfp4kit.models.stacked import published_name, restack, stack_name
from nvfp4kit.reporting.progress import Progress, counter, silent

Pieces = Iterator[tuple[str, Tensor]]


class _Tensors(NamedTuple):
    entries: dict[str, Entry]  # of the quantized layers, by their new keys
    pieces: Pieces  # their values, read on demand
    copied: dict[str, str]  # the other tensors' stored keys, by their new ones


@check_arguments
def convert(
    checkpoint: StrPath,
    output: StrPath,
    *,
    layout: str,
    revision: str | None = None,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Path:
    """Write an NVFP4 checkpoint, from any tool, in another layout.

    "dense" is an ordinary checkpoint of the decoded weights: in BF16 if that is the model's type
    and holds them exactly, and otherwise in FP32.
    """
    names = [*LAYOUTS, DENSE.name]
    if layout not in names:
        raise InputError(f"the layout must be one of {', '.join(names)}, not {layout!r}")
    source = Source.open(at_revision(checkpoint, revision))
    dense = layout == DENSE.name
    kind = LAYOUTS.get(layout, DEFAULT_LAYOUT)
    source = _widened(source, None if dense else kind)
    contents = source.contents
    # Its own config may say more than ours would, as of folded rotations.
    keeps_config = kind is contents.layout is DEFAULT_LAYOUT and not contents.widened
    if not (dense or keeps_config) and (barred := kind.cannot_hold(contents.scheme)):
        raise InputError(
            f"{source.name} has {barred}, which the layout {layout} cannot hold. The layout "
            f"{DENSE.name} holds any weights."
        )
    entries, pieces, copied = _decoded(source) if dense else _packed(source, kind)
    entries |= {new: source.shards.entries[old] for new, old in copied.items()}
    copies = ((new, piece) for new, old in copied.items() for piece in source.shards.pieces(old))
    nbytes = sum(entry.nbytes for entry in entries.values())
    target = Path(output).expanduser().resolve()
    check_output(target, source.paths, overwrite, nbytes)
    with staged(target, overwrite) as folder:
        in_order = {key: entries[key] for key in sorted(entries, key=naming.natural)}
        writer = ShardWriter(folder, in_order, kind)
        advance = counter(progress, "Writing", nbytes)
        for key, piece in chain(pieces, copies):
            writer.append(key, piece)
            advance(piece.nbytes)
        writer.check_complete()
        copy_side_files(source.folder, folder)
        if dense and contents.scheme.record:  # Our card speaks of packed weights.
            (folder / CARD).unlink(missing_ok=True)
            if (folder / SOURCE_CARD).exists():
                (folder / SOURCE_CARD).rename(folder / CARD)
        scheme = None if dense else _with_module_names(source)
        config = contents.quantization if keeps_config else None
        write_config(folder, source.settings, scheme, kind, config)
    if contents.widened and not dense:
        count = len(contents.widened)
        reason = f"their kind of scales is not written in the layout {layout}"
        warnings.warn(f"{count:,} FP8 layers are widened to dense ones: {reason}", stacklevel=3)
    if left := source.left_behind:
        warnings.warn(f"left behind, as no part of the model: {', '.join(left)}", stacklevel=3)
    return target


def _widened(source: Source, layout: Layout | None) -> Source:
    """With the FP8 layers that the layout cannot hold as dense ones. None is the dense layout."""
    contents = source.contents
    if layout and layout.cannot_hold(replace(contents.scheme, kv_cache=None)):
        contents = read_contents(source.name, source.quantization, source.shards.headers, False)
    if not contents.widened:
        return source
    dtype = source.dtype if layout or _exact_in_bf16(source) else torch.float32
    viewed = replace(source, shards=Widened(source.shards, contents, dtype))
    vars(viewed).update(contents=contents)
    return viewed


def _with_module_names(source: Source) -> Scheme:
    with suppress(CheckpointError):  # A change of layout needs no model that transformers knows.
        return replace(source.contents.scheme, modules=module_names(source.packed_match.layers))
    return source.contents.scheme


def _kv_scale_keys(source: Source) -> list[str]:
    with suppress(CheckpointError, InputError):  # The model is unknown, or its cache is not plain.
        model = source.skeleton
        decoder = set(model.get_decoder().modules())
        layers = (x for x in source.packed_match.layers if model.get_submodule(x.module) in decoder)
        owners = attention_modules(model, [Group([x], DENSE) for x in layers if x.module])
        return [f"{owner}.{leaf}" for owner in owners for leaf in KV_SCALES]
    return []


def _packed(source: Source, layout: Layout) -> _Tensors:
    contents = source.contents
    entries = {}
    for layer in contents.layers:
        for part, key in layer.keys.items():
            entry = source.shards.entries[key]
            if part in (GLOBAL_SCALE, NVFP4.input_scale):
                entry = ONE_FLOAT
            elif layer.format is FP8 and part in (SCALES, FP8.input_scale):
                entry = Entry(torch.float32, layout.scale_shape(entry.numel))
            entries[f"{layer.name}.{part}"] = entry

    # With a KV cache declared and no scales, servers take 1 and transformers takes garbage.
    lacks_scales = contents.scheme.kv_cache and not contents.scheme.kv_scales
    ones = _kv_scale_keys(source) if lacks_scales and layout is DEFAULT_LAYOUT else []
    entries |= dict.fromkeys(ones, ONE_FLOAT)

    def pieces() -> Pieces:
        yield from ((key, torch.ones(1, dtype=torch.float32)) for key in ones)
        for layer in contents.layers:
            parts = read_parts(source.shards, layer, CPU)
            from_parts(layer.name, layer.format, parts)  # which refuses a damaged one
            for part, tensor in parts.items():
                key = f"{layer.name}.{part}"
                yield key, tensor.to(entries[key].dtype)

    return _Tensors(entries, pieces(), {canonical_key(key): key for key in contents.others})


def _decoded(source: Source) -> _Tensors:
    contents = source.contents
    by_name = {layer.name: layer for layer in contents.layers}
    model, match = source.skeleton, source.packed_match
    layers = [x for x in match.layers if x.name in by_name or stack_name(model, x)]
    dtype = torch.bfloat16 if _exact_in_bf16(source) else torch.float32
    entries = {}
    for layer in layers:
        if stack := stack_name(model, layer):
            entries[stack] = Entry(dtype, tuple(model.get_parameter(stack).shape))
        else:
            entries[layer.key] = Entry(
                dtype, layer.shape[::-1] if layer.transposed else layer.shape
            )
    # An expert's own bias joins a stack too.
    biases = {x: key for x in layers if x.expert and (key := f"{x.name}.bias") in match.targets}
    for key in biases.values():
        stack = match.targets[key]
        entries[stack] = source.shards.entries[key]._replace(shape=model.get_parameter(stack).shape)

    def decode(layer: Layer) -> Tensor:
        if layer.name not in by_name:  # a dense expert, which only has to join its stack
            return layer.read(source.shards, CPU).to(dtype)
        decoded = read_layer(source.shards, by_name[layer.name], CPU).weight.dequantize(dtype)
        return decoded.T if layer.transposed else decoded

    def pieces() -> Pieces:
        yield from ((layer.key, decode(layer)) for layer in layers if layer.key in entries)
        yield from restack(model, layers, decode)
        for stack, bias in restack(model, biases, lambda x: source.shards.read(biases[x])):
            yield f"{stack}_bias", bias

    joined = {*biases.values(), *(layer.key for layer in layers)}
    copied = {x: x for x in contents.others if not x.endswith(KV_SCALES) and x not in joined}
    stacks = {x: published_name(model, x) for x, entry in entries.items() if len(entry.shape) == 3}
    renamed = ((stacks.get(key, key), piece) for key, piece in pieces())
    return _Tensors({stacks.get(key, key): x for key, x in entries.items()}, renamed, copied)


def _exact_in_bf16(source: Source) -> bool:
    """Codes times block scales fit in BF16's mantissa, so the product is exact if the tensor scales
    (or FP8's row scales, and AWQ's factors) are powers of two."""
    layers = source.contents.layers
    keys = [x.keys.get(GLOBAL_SCALE, x.keys[SCALES]) for x in layers]
    keys += [x.keys[PRE_SCALE] for x in layers if PRE_SCALE in x.keys]
    scales = map(source.shards.read, [*keys, *source.contents.widened.values()])
    # Scales of one byte are exponents.
    mantissas = (x.float().frexp().mantissa for x in scales if x.itemsize > 1)
    return source.dtype == torch.bfloat16 and all((x == 0.5).all() for x in mantissas)
