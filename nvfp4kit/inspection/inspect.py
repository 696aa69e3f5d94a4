"""`inspect`: what a checkpoint is, from its config and headers. Only `check` imports torch."""

import math
import os
import re
from collections import Counter, defaultdict

from pydantic import BaseModel

from nvfp4kit.arguments import StrPath, check_arguments
from nvfp4kit.checkpoint.contents import read_contents
from nvfp4kit.checkpoint.folder import CONFIG, Json, locate, read_json
from nvfp4kit.checkpoint.headers import read_headers
from nvfp4kit.checkpoint.hub import at_revision
from nvfp4kit.checkpoint.quant_config import quantization_of
from nvfp4kit.formats.spec import FP8


class DenseTensors(BaseModel):
    name: str  # with layer numbers as *
    tensors: int
    bytes: int


class Summary(BaseModel):
    checkpoint: str
    model_type: str
    layout: str
    recipe: Json | None  # only in our own checkpoints
    source: str | None
    source_revision: str | None = None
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
def inspect(checkpoint: StrPath, *, revision: str | None = None, check: bool = False) -> Summary:
    """Describe an NVFP4 checkpoint, from any tool, by its headers.

    `check` also reads its scales, and lists in `problems` what a server would load without
    complaint and then compute wrongly. A checkpoint that cannot be described raises.
    """
    checkpoint = at_revision(checkpoint, revision)
    name = os.fspath(checkpoint)
    folder = locate(checkpoint)
    settings = read_json(folder / CONFIG)
    headers = read_headers(folder)
    contents = read_contents(name, quantization_of(folder, settings), headers)
    record = contents.scheme.record
    dense = defaultdict(list)
    for key in contents.others:
        dense[re.sub(r"(?<![^.])\d+(?![^.])", "*", key)].append(headers[key].nbytes)
    kept = [
        DenseTensors(name=k, tensors=len(sizes), bytes=sum(sizes)) for k, sizes in dense.items()
    ]
    nbytes = sum(headers[key].nbytes for layer in contents.layers for key in layer.keys.values())
    weights = sum(map(math.prod, contents.shapes.values()))
    counts = Counter(layer.format for layer in contents.layers)
    summary = Summary(
        checkpoint=name,
        model_type=str(settings.get("model_type")),
        layout=contents.layout.name,
        recipe=record["recipe"] if isinstance(record.get("recipe"), dict) else None,
        source=str(record["source"]) if record.get("source") else None,
        source_revision=str(record.get("source_revision") or "") or None,
        rounds_activations=contents.scheme.rounds_inputs,
        kv_cache_scales=contents.scheme.kv_scales,
        nvfp4_layers=counts.total() - counts[FP8],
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
