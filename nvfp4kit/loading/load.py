"""`load`: a packed checkpoint to an ordinary transformers model."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch

from nvfp4kit.checkpoint.layers import read_layer
from nvfp4kit.checkpoint.shards import CPU
from nvfp4kit.errors import InputError
from nvfp4kit.kernels.devices import choose_device
from nvfp4kit.models.source import Source

READERS = 4


def load(
    path: str | os.PathLike[str],
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | str | None = None,
    *,
    quantize_activations: bool = True,
    device_map: str | Mapping[str, Any] | None = None,
    max_memory: Mapping[int | str, int | str] | None = None,
) -> Any:
    """Load a packed checkpoint from a folder or the hub, with its weights still packed.

    `device` defaults to the GPU if there is one. `dtype` is the type of the activations and the
    dense tensors, and defaults to the one in config.json. A W4A4 checkpoint rounds each layer's
    input as a server would, unless `quantize_activations` is False. A token's logits have the same
    bits in any batch; a warning names the layers, if any, for which that cannot be promised.

    `device_map` and `max_memory`, in place of `device`, spread the model as in transformers.
    """
    if device_map is not None:
        if device is not None:
            raise InputError("give load a device or a device_map, not both")
        from nvfp4kit.loading.device_map import spread

        model = load_source(Source.open(path), CPU, dtype, quantize_activations)
        return spread(model, device_map, max_memory)
    return load_source(Source.open(path), choose_device(device), dtype, quantize_activations)


def load_source(
    source: Source, device: torch.device, dtype: torch.dtype | str | None,
    quantize_activations: bool = True,
) -> Any:  # fmt: skip
    contents = source.contents
    with ThreadPoolExecutor(READERS if device.type == "cuda" else 1) as pool:
        dense = pool.map(source.shards.read, contents.others)
        weights = pool.map(partial(read_layer, source.shards, device=device), contents.layers)
        # Importing transformers' models takes seconds, in which the weights can be read.
        from nvfp4kit.loading.building import build, finish

        model = build(
            source,
            {layer.name: weight for layer, weight in zip(contents.layers, weights, strict=True)},
            dict(zip(contents.others, dense, strict=True)),
            dtype,
            contents.rounded if quantize_activations else set(),
        )
    model.config.quantization_config = contents.config_to_save()
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # The readers may have used other streams than ours.
    return finish(model, device)
