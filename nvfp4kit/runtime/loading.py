"""`load`: a packed checkpoint to an ordinary transformers model."""

import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch

from nvfp4kit.checkpoint import layout
from nvfp4kit.checkpoint.shards import Shards
from nvfp4kit.errors import CheckpointError
from nvfp4kit.kernels.devices import choose_device
from nvfp4kit.models.source import Source
from nvfp4kit.tensor import NVFP4Tensor

READERS = 4


def load(
    path: str | os.PathLike[str],
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | str | None = None,
) -> Any:
    """Load a packed checkpoint from a folder or the hub, with its weights still packed.

    `device` defaults to the GPU if there is one. `dtype` is the type of the activations and the
    dense tensors, and defaults to the one in config.json. A token's logits have the same bits in
    any batch; a warning names the layers, if any, for which that cannot be promised.
    """
    return load_source(Source.open(path), choose_device(device), dtype)


def load_source(source: Source, device: torch.device, dtype: torch.dtype | str | None) -> Any:
    layout.check_readable(source.name, source.quantization)
    names, others = layout.sort_keys(source.shards.entries)
    if not names:
        raise CheckpointError(f"config.json of {source.name} says NVFP4, but no tensor is packed")
    if any(key.endswith(layout.INPUT_SCALE) for key in others):
        message = f"{source.name} also has input scales (W4A4), but runs here weight-only (W4A16)"
        warnings.warn(message, stacklevel=3)
    with ThreadPoolExecutor(READERS if device.type == "cuda" else 1) as pool:
        dense = pool.map(source.shards.read, others)
        weights = pool.map(partial(_read_weight, source.shards, device), names)
        # Importing transformers' models takes seconds, in which the weights can be read.
        from nvfp4kit.runtime.building import build, finish

        model = build(
            source,
            dict(zip(names, weights, strict=True)),
            dict(zip(others, dense, strict=True)),
            dtype,
        )
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # The readers may have used other streams than ours.
    return finish(model, device)


def _read_weight(shards: Shards, device: torch.device, name: str) -> NVFP4Tensor:
    return layout.from_stored(
        name, {part: shards.read(f"{name}.{part}", device) for part in layout.PARTS}
    )
