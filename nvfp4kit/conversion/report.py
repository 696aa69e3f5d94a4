"""What `quantize` tells its caller."""

from collections import defaultdict

from pydantic import BaseModel

from nvfp4kit.checkpoint.shards import Entry
from nvfp4kit.conversion.plan import Plan
from nvfp4kit.evaluation.scores import Scores
from nvfp4kit.recipe import Recipe
from nvfp4kit.tensor import packed_bytes


class Sizes(BaseModel):
    """Bytes of tensors, without headers and side files."""

    fp32_bytes: int
    source_bytes: int
    packed_bytes: int


class LeftDense(BaseModel):
    reason: str
    bytes: int
    tensors: list[str]


class Report(BaseModel):
    version: int = 1
    model: str
    output: str
    written: bool
    recipe: Recipe
    packed_layers: int
    quantized_layers: Sizes
    whole_model: Sizes
    left_dense: list[LeftDense]
    scores: Scores | None = None
    not_scored: str | None = None  # why not


def describe(
    plan: Plan, stored: dict[str, Entry], model: str, output: str, recipe: Recipe
) -> Report:
    layers = [layer for group in plan.groups for layer in group]
    by_reason = defaultdict(list)
    for key, reason in plan.dense.items():
        by_reason[reason].append(key)
    left = [
        LeftDense(reason=reason, bytes=sum(stored[key].nbytes for key in keys), tensors=keys)
        for reason, keys in by_reason.items()
    ]
    before = [stored[f"{layer.name}.weight"] for layer in layers]
    return Report(
        model=model,
        output=output,
        written=False,
        recipe=recipe,
        packed_layers=len(layers),
        quantized_layers=_sizes(before, sum(packed_bytes(*layer.shape) for layer in layers)),
        whole_model=_sizes(list(stored.values()), sum(e.nbytes for e in plan.entries.values())),
        left_dense=sorted(left, key=lambda kept: -kept.bytes),
    )


def _sizes(entries: list[Entry], packed: int) -> Sizes:
    return Sizes(
        fp32_bytes=sum(4 * e.numel if e.dtype.is_floating_point else e.nbytes for e in entries),
        source_bytes=sum(e.nbytes for e in entries),
        packed_bytes=packed,
    )
