"""Scales with which a server keeps its KV cache in FP8."""

from collections import defaultdict

import torch
from torch import Tensor

from nvfp4kit.calibration.batches import count_for
from nvfp4kit.calibration.model import OffloadedModel, Rows, check_finite
from nvfp4kit.checkpoint.store import Tensors
from nvfp4kit.formats.grids import E4M3
from nvfp4kit.formats.spec import KV_SCALES
from nvfp4kit.generation.steps import CACHE_FIELD
from nvfp4kit.models.outputs import on_device

# FP8 loses nothing to a larger scale until it runs out of range, so this leaves some room.
ROWS, HEADROOM = 32, 2.0


@torch.no_grad()
def measure_kv_scales(model: OffloadedModel, rows: Rows, modules: dict[str, int]) -> Tensors:
    """From the largest key, after its rotation, and the largest value in the source."""
    seen = defaultdict[str, list[Tensor]](list)
    rows = rows[: count_for(ROWS, rows) * model.processes.size]
    if isinstance(rows, Tensor):
        batches = [{"input_ids": ids} for ids in model.batches(rows, 1024, 4096)]
    else:
        batches = list(model.processes.share(rows))
    with model.running(model.source_linear):
        for batch in batches:
            inputs = on_device(batch, model.device, model.dtype)
            cache = model.model.base_model(**inputs, use_cache=True)[CACHE_FIELD]
            for name, index in modules.items():
                # Layers past the cache's end share the keys of earlier ones.
                layer = cache.layers[min(index, len(cache.layers) - 1)]
                for leaf, x in zip(KV_SCALES, (layer.keys, layer.values), strict=True):
                    top = x.abs().amax().float()
                    check_finite(name, top)
                    seen[f"{name}.{leaf}"].append(top)
    scales = Tensors()
    for key, tops in seen.items():
        largest = model.processes.join(torch.stack(tops)).amax(0, keepdim=True)
        scales[key] = (largest * HEADROOM / E4M3.top).clamp(min=2.0**-14)
    return scales
