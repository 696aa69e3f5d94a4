"""`load`: a packed checkpoint to an ordinary transformers model."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from nvfp4kit.arguments import check_arguments
from nvfp4kit.checkpoint.contents import StoredLayer
from nvfp4kit.checkpoint.headers import reading
from nvfp4kit.checkpoint.hub import at_revision
from nvfp4kit.checkpoint.layers import Quantized, read_layer
from nvfp4kit.checkpoint.naming import experts_of, natural
from nvfp4kit.checkpoint.scaled_fp8 import Widened
from nvfp4kit.checkpoint.shards import CPU, PIECE_BYTES, Shards
from nvfp4kit.errors import InputError
from nvfp4kit.formats.nvfp4 import NVFP4Tensor
from nvfp4kit.formats.spec import CODES, GLOBAL_SCALE, NVFP4, SCALES
from nvfp4kit.kernels.devices import choose_device
from nvfp4kit.models.source import Source
from nvfp4kit.runtime.collector import gc_paused

if TYPE_CHECKING:
    from transformers import PreTrainedModel

READERS = 4


@check_arguments
def load(
    path: str | os.PathLike[str],
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | str | None = None,
    *,
    revision: str | None = None,
    quantize_activations: bool = True,
    activations: Literal["int8"] | None = None,
    kv_cache: Literal["fp8", "nvfp4"] | None = None,
    device_map: str | int | torch.device | Mapping[str, Any] | None = None,
    max_memory: Mapping[int | str, int | str] | None = None,
) -> "PreTrainedModel":
    """Load a packed checkpoint from a folder or the hub, with its weights still packed.

    `device` defaults to the GPU if there is one. `dtype` is the type of the activations and the
    dense tensors, and defaults to the one in config.json. A W4A4 checkpoint rounds each layer's
    input as a server would, unless `quantize_activations` is False. A token's logits have the same
    bits in any batch; a warning names the layers, if any, for which that cannot be promised.

    `activations="int8"` runs NVFP4 layers on eight-bit tensor cores, for a little more error.
    `kv_cache` quantizes keys and values, in `generate` and in plain forward passes alike.
    `device_map` and `max_memory`, in place of `device`, spread the model as in transformers.
    The folder of a LoRA adapter gives a PeftModel: the checkpoint that it names, with it unmerged.
    """
    path = at_revision(path, revision)
    if device_map is not None and device is not None:
        raise InputError("give load a device or a device_map, not both")
    if device_map is None and max_memory is not None:
        raise InputError('max_memory needs a device_map, such as "auto"')
    source, device = Source.open(path), choose_device(device) if device_map is None else CPU
    model = load_source(replace(source, adapter=None), device, dtype, quantize_activations)
    if device_map is not None:
        from nvfp4kit.loading.device_map import spread

        model = spread(model, device_map, max_memory)
    if activations is not None:
        from nvfp4kit.runtime.activations import use_int8

        use_int8(model)
    if kv_cache is not None:
        from nvfp4kit.runtime.attention import quantize_kv_cache

        quantize_kv_cache(model, kv_cache)
    if source.adapter:
        from nvfp4kit.loading.adapters import with_adapter

        return with_adapter(model, source.adapter)
    return model


@gc_paused()
def load_source(
    source: Source, device: torch.device, dtype: torch.dtype | str | None,
    quantize_activations: bool = True, **options: Any,
) -> "PreTrainedModel":  # fmt: skip
    """`options` are for the model's constructor."""
    contents = source.contents
    with ThreadPoolExecutor(READERS if device.type == "cuda" else 1) as pool:
        dense = pool.map(Widened(source.shards, contents, torch.float32).read, contents.others)
        batches = _batches(source.shards, contents.layers)
        weights = pool.map(partial(_read_batch, source.shards, device), batches)
        # Importing transformers' models takes seconds, in which the weights can be read.
        from nvfp4kit.loading.building import build, finish

        model = build(
            source,
            dict(chain.from_iterable(map(dict.items, weights))),
            dict(zip(contents.others, dense, strict=True)),
            dtype,
            contents.rounded_layers if quantize_activations else set(),
            **options,
        )
    model.config.quantization_config = contents.config_to_save()
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # The readers may have used other streams than ours.
    return finish(model, device)


def _batches(shards: Shards, layers: list[StoredLayer]) -> Iterator[list[StoredLayer]]:
    """Small experts of one block and one shape go together, and other layers alone."""
    alike = defaultdict(list)
    for layer in layers:
        block = experts_of(layer.name)
        if block and layer.format is NVFP4 and layer.shape[0] % 16 == 0:
            parts = ((part, *shards.entries[key]) for part, key in layer.keys.items())
            alike[block, layer.layout, *parts].append(layer)
        else:
            yield [layer]
    for experts in alike.values():
        experts.sort(key=lambda layer: natural(layer.name))
        count = max(2 * PIECE_BYTES // max(shards.entries[experts[0].keys[CODES]].nbytes, 1), 1)
        yield from (experts[at : at + count] for at in range(0, len(experts), count))


def _read_batch(
    shards: Shards, device: torch.device, layers: list[StoredLayer]
) -> dict[str, Quantized]:
    if len(layers) > 1:
        with suppress(InputError):  # Reading them singly names the damaged one.
            return _read_experts(shards, device, layers)
    return {layer.name: read_layer(shards, layer, device) for layer in layers}


def _read_experts(
    shards: Shards, device: torch.device, layers: list[StoredLayer]
) -> dict[str, Quantized]:
    """As one tall weight, which is copied, checked and tiled once. For each of thousands of
    experts, the launches and syncs of those steps would take longer than the reading."""
    first = layers[0]
    count = len(layers)
    stored = {
        part: _read_joined(shards, [layer.keys[part] for layer in layers], device)
        for part in first.keys
    }
    codes, blocks = stored.pop(CODES), stored.pop(SCALES)
    inverted = first.layout.inverted
    scales = {part: 1 / x.float() if part in inverted else x.float() for part, x in stored.items()}
    numbers = torch.cat([x.flatten() for x in scales.values()])
    valid = len(numbers) == count * len(scales) and ((numbers > 0) & numbers.isfinite()).all()
    if not valid or blocks.ndim != 3:
        raise InputError("a scale is damaged")
    tall = NVFP4Tensor.from_packed(codes.flatten(0, 1), blocks.flatten(0, 1), numbers[0])
    code_tiles, scale_tiles = tall.code_tiles.chunk(count), tall.scale_tiles.chunk(count)
    split = {part: x.flatten().split(1) for part, x in scales.items()}
    multipliers = stored[GLOBAL_SCALE].flatten().tolist() if GLOBAL_SCALE in inverted else None
    found = {}
    for at, layer in enumerate(layers):
        own = {part: x[at] for part, x in split.items()}
        multiplier = multipliers[at] if multipliers else None
        weight = NVFP4Tensor(
            code_tiles[at], scale_tiles[at], own[GLOBAL_SCALE], layer.shape, multiplier
        )
        found[layer.name] = Quantized(weight, own.get(NVFP4.input_scale))
    return found


def _read_joined(shards: Shards, keys: list[str], device: torch.device) -> Tensor:
    """Tensors of one type and shape, stacked."""
    entry = shards.entries[keys[0]]
    pinned = device.type == "cuda"
    buffer = torch.empty(len(keys), entry.nbytes, dtype=torch.uint8, device=CPU, pin_memory=pinned)
    rows = zip((shards.headers[key] for key in keys), buffer.numpy(), strict=True)
    for path, run in groupby(rows, lambda row: row[0].path):
        with reading(path), path.open("rb") as file:
            for header, row in run:
                file.seek(header.offset)
                if file.readinto(row.data) != len(row):
                    raise OSError("it became shorter while it was being read")
    return buffer.to(device).view(entry.dtype).view(len(keys), *entry.shape)
