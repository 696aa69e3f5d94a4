"""What layers take on disk, and how much of a budget of bits that leaves."""

from collections import Counter, defaultdict

from nvfp4kit.checkpoint.layers import entries_of
from nvfp4kit.conversion.plan import Plan
from nvfp4kit.conversion.reasons import why_not_fp8
from nvfp4kit.errors import RecipeError
from nvfp4kit.formats.spec import (
    DENSE,
    FORMATS,
    FP8,
    Format,
)
from nvfp4kit.models.layers import Group
from nvfp4kit.models.source import Source


def group_bytes(group: Group, source: Source) -> int:
    """Without the few scales that a whole tensor shares."""
    if group.format is DENSE:
        return sum(source.shards.entries[layer.key].nbytes for layer in group.layers)
    parts = (entries_of(layer.shape, group.format, False) for layer in group.layers)
    return sum(entry.nbytes for own in parts for entry in own.values() if len(entry.shape) == 2)


def mean_bits(plan: Plan, source: Source) -> float:
    """Over the layers that could be quantized, those that a recipe skips or pins included."""
    nbytes = sum(group_bytes(group, source) for group in plan.groups)
    return 8 * nbytes / sum(group.numel for group in plan.groups)


def spare_bytes(plan: Plan, source: Source, bits: float) -> float:
    if bits < (least := mean_bits(plan, source)):
        raise RecipeError(
            f"the recipe asks for {bits:g} bits a weight, but the layers that it skips or pins "
            f"bring this model to {least:.3f}. Allow more bits."
        )
    return (bits - least) * sum(group.numel for group in plan.groups) / 8


def unit_costs(plan: Plan, source: Source) -> dict[str, dict[Format, int]]:
    """The bytes of each unit that the recipe leaves free, in each format that it can have."""
    costs = defaultdict[str, Counter[Format]](Counter)
    for group in (group for group in plan.groups if group.unit not in plan.pinned):
        barred = why_not_fp8(group.layers[0], plan.scheme.rounds_inputs)
        for format in (format for format in FORMATS.values() if not (barred and format is FP8)):
            costs[group.unit][format] += group_bytes(group._replace(format=format), source)
    return dict(costs)
