"""`inspect`: what a checkpoint is, from its config and headers. Only `check` imports torch."""

import os
import re
from collections import Counter, defaultdict
from typing import Any

from pydantic import BaseModel

from nvfp4kit.arguments import check_arguments
from nvfp4kit.checkpoint.contents import read_contents
from nvfp4kit.checkpoint.folder import locate, read_json
from nvfp4kit.checkpoint.headers import read_headers
from nvfp4kit.checkpoint.quant_config import quantization_of
from nvfp4kit.formats.spec import FP8, NVFP4


class DenseTensors(BaseModel):
    name: str  # with layer numbers as *
    tensors: int
    bytes: int


class Summary(BaseModel):
    checkpoint: str
    model_type: str
    layout: str
    recipe: dict[str, Any] | None  # only in our own checkpoints
    source: str | None
    rounds_activations: bool
    kv_cache_scales: bool
    nvfp4_layers: int
    fp8_layers: int
    bits_per_weight: float  # in those layers, with their scales
    quantized_bytes: int
    total_bytes: int
    dense: list[DenseTensors]
    problems: list[str] | None = None  # if it was checked


@check_arguments
def inspect(checkpoint: str | os.PathLike[str], *, check: bool = False) -> Summary:
    """Describe an NVFP4 checkpoint, from any tool, by its headers.

    `check` also reads its scales, and lists in `problems` what a server would load without
    complaint and then compute wrongly. A checkpoint that cannot be described raises.
    """
    name, folder = os.fspath(checkpoint), locate(checkpoint)
    settings, headers = read_json(folder / "config.json"), read_headers(folder)
    contents = read_contents(name, quantization_of(folder, settings), headers)
    scheme, record, dense = contents.scheme, contents.scheme.record or {}, defaultdict(list)
    for key in contents.others:
        dense[re.sub(r"(?<![^.])\d+(?![^.])", "*", key)].append(headers[key].nbytes)
    kept = [
        DenseTensors(name=k, tensors=len(sizes), bytes=sum(sizes)) for k, sizes in dense.items()
    ]
    nbytes = sum(headers[key].nbytes for layer in contents.layers for key in layer.keys.values())
    weights = sum(layer.shape[0] * layer.shape[1] for layer in contents.layers)
    counts = Counter(layer.format for layer in contents.layers)
    summary = Summary(
        checkpoint=name,
        model_type=str(settings.get("model_type")),
        layout=contents.layout.name,
        recipe=record["recipe"] if isinstance(record.get("recipe"), dict) else None,
        source=str(record["source"]) if record.get("source") else None,
        rounds_activations=scheme.rounds_inputs,
        kv_cache_scales=scheme.kv_scales,
        nvfp4_layers=counts[NVFP4],
        fp8_layers=counts[FP8],
        bits_per_weight=round(8 * nbytes / max(weights, 1), 3),
        quantized_bytes=nbytes,
        total_bytes=nbytes + sum(tensors.bytes for tensors in kept),
        dense=sorted(kept, key=lambda tensors: (-tensors.bytes, tensors.name)),
    )
    if check:
        from nvfp4kit.inspection.audit import find_problems

        summary.problems = find_problems(checkpoint)
    return summary
