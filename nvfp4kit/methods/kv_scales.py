"""Scales with which a server keeps its KV cache in FP8."""

import torch
from torch import Tensor

from nvfp4kit.calibration.model import OffloadedModel, check_finite
from nvfp4kit.checkpoint.store import Tensors
from nvfp4kit.formats.grids import E4M3
from nvfp4kit.formats.spec import (
    KV_SCALES,
)
from nvfp4kit.generation.steps import CACHE_FIELD

# FP8 loses nothing to a larger scale until it runs out of range, so this leaves some room.
ROWS, HEADROOM = 32, 2.0


@torch.no_grad()
def measure_kv_scales(model: OffloadedModel, rows: Tensor, modules: dict[str, int]) -> Tensors:
    """From the largest key, after its rotation, and the largest value in the source."""
    largest = dict[str, Tensor]()
    with model.running(model.source_linear):
        for ids in model.batches(rows[: ROWS * model.processes.size], 1024, 4096):
            cache = model.model.base_model(ids, use_cache=True)[CACHE_FIELD]
            for name, index in modules.items():
                # Layers past the cache's end share the keys of earlier ones.
                layer = cache.layers[min(index, len(cache.layers) - 1)]
                for leaf, x in zip(KV_SCALES, (layer.keys, layer.values), strict=True):
                    check_finite(name, top := x.abs().amax().float().reshape(1))
                    largest[f"{name}.{leaf}"] = largest.get(f"{name}.{leaf}", top).maximum(top)
    largest = {key: model.processes.join(top).amax(0, keepdim=True) for key, top in largest.items()}
    return {key: (top * HEADROOM / E4M3.top).clamp(min=2.0**-14) for key, top in largest.items()}
