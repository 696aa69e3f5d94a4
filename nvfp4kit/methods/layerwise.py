"""Quantizes each group as the replay reaches it, and keeps the result for a resumed run."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nvfp4kit.calibration.model import OffloadedModel, check_finite
from nvfp4kit.calibration.replay import (
    FakeQuantized,
    Inputs,
    Rounding,
    WeightedRows,
    input_rounding,
    parts_of,
    replay,
)
from nvfp4kit.calibration.structure import Structure
from nvfp4kit.checkpoint.store import Store, Tensors
from nvfp4kit.distributed import ProcessGroup
from nvfp4kit.errors import CalibrationError
from nvfp4kit.formats.grids import E2M1, E4M3
from nvfp4kit.formats.spec import DENSE
from nvfp4kit.methods.rtn import casts_exactly, largest_weight, search_scales
from nvfp4kit.models.layers import Group
from nvfp4kit.recipe.schema import Recipe

# A group's result has a key that starts so for each fallback that it took.
FALLBACK = "fallback/"
UNREACHED = "never reached by text, so rounded without data"
SELDOM = "an expert seldom chosen, so calibrated on other tokens too"
# Other keys mark an expert that the router gave no token, and weights that lost nothing.
NEVER_CHOSEN, EXACT = "never chosen", "exact"
INPUT_HEADROOM = 4


class GroupData(NamedTuple):
    """What a method that fits weights to text is given."""

    batches: list[Inputs]
    output_fisher: Tensor | None  # [2, heads, width, width], in attention
    rounds_inputs: bool
    round_inputs: Rounding
    corrects_drift: bool  # whether to make up for the errors of earlier layers
    processes: ProcessGroup
    largest: float  # of the weights that share its tensor scale


def quantize_layerwise(
    model: OffloadedModel, recipe: Recipe, data: Sequence[WeightedRows], structure: Structure,
    store: Store, advance: Callable[[int], None], corrects_drift: bool = True,
) -> None:  # fmt: skip
    """Leaves each group that is not dense in the store, under its name. One whose layers read
    different inputs is fitted in parts, which still share their scales."""
    groups = [
        part._replace(format=group.format)
        for group in model.groups
        for part in structure.apart.get(group.name, [group])
    ]
    parts_store = store.within("parts")

    def store_of(group: Group) -> Store:
        return parts_store if model.group_of[group.name].name in structure.apart else store

    def quantize(group: Group, weights: list[Tensor], batches: list[Inputs]) -> Tensors:
        whole = model.group_of[group.name]
        every = weights if whole == group else list(map(model.read, whole.layers))

        def without_data(method: Callable[[Group, list[Tensor]], Tensors]) -> Tensors:
            own = tuple(f"{layer.name}." for layer in group.layers)
            return {key: x for key, x in method(whole, every).items() if key.startswith(own)}

        made = Tensors()
        scale = None
        if recipe.activations and group.format.needs_input_scale:
            scale = _input_scale(group, batches, model.processes).to(model.device)
            made = {f"{layer.name}.{group.format.input_scale}": scale for layer in group.layers}
        routed = sum(len(x.weights) - x.borrowed for x in batches)
        if group.layers[0].expert and not any(model.processes.gather(routed)):
            made[NEVER_CHOSEN] = torch.tensor(1)
        if casts_exactly(whole, every):
            return made | without_data(search_scales) | {EXACT: torch.tensor(1)}
        if not batches:
            made[FALLBACK + UNREACHED] = torch.tensor(1)
        elif sum(x.borrowed for x in batches) > routed:
            made[FALLBACK + SELDOM] = torch.tensor(1)
        if not recipe.learns:
            return made | without_data(recipe.quantizer)
        if not batches:
            return made | without_data(search_scales)
        heads = [data[0].fisher.get(f"outputs/{layer.name}") for layer in group.layers]
        known = [x.to(model.device) for x in heads if x is not None]
        fisher = torch.cat(known, 1) if len(known) == len(heads) else None
        rounding = input_rounding(group.format, scale, recipe.activations)
        given = GroupData(
            batches, fisher, recipe.activations, rounding, corrects_drift, model.processes,
            largest_weight(whole, every),
        )  # fmt: skip
        return made | recipe.quantizer(group, weights, given)

    def solve(group: Group, batches: list[Inputs]) -> dict[str, tuple[Tensor, FakeQuantized]]:
        if len(set(model.processes.gather(group.name))) > 1:
            raise CalibrationError(f"each row takes its own way to {group.name}. Use one process.")
        weights = [model.read(layer) for layer in group.layers]
        found, kept = {}, store_of(group)
        if group.name in kept:
            made = kept[group.name]
        elif group.format is DENSE:
            made = {}
        else:
            made = quantize(group, weights, [x for x in batches if len(x.weights)])
            kept[group.name] = made
            advance(group.numel)
        for layer, weight in zip(group.layers, weights, strict=True):
            source = weight.to(model.dtype)
            fake = FakeQuantized(source)
            if parts := parts_of(layer, made, model.device):
                fake = FakeQuantized.of(parts, group.format, model.dtype, recipe.activations)
            found[layer.name] = source, fake
        return found

    with store.scratch_file() as scratch:
        replay(model, data, structure.writers, solve, groups, scratch)
    for group in groups:
        if group.format is not DENSE and group.name not in store_of(group):
            solve(group, [])
    for name, parts in structure.apart.items():
        if (format := model.group_of[name].format) is not DENSE:
            made = {key: x for part in parts for key, x in parts_store[part.name].items()}
            keys = [key for key in made if key.endswith(f".{format.input_scale}")]
            store[name] = made | {key: min((made[x] for x in keys), key=float) for key in keys}


def _input_scale(group: Group, batches: list[Inputs], processes: ProcessGroup) -> Tensor:
    """The static tensor scale of W4A4: a power of two. It leaves room for inputs INPUT_HEADROOM
    times any seen, unless that would make the scales of ordinary blocks subnormal."""
    if not batches:
        return torch.tensor([16.0])  # which covers inputs up to 168
    tops = processes.join(torch.cat([x.quantized.abs().amax(1) for x in batches]).float())
    check_finite(group.name, tops)
    most = E2M1.top * E4M3.top / max(tops.max().item(), 2.0**-60)
    least = 64 * E2M1.top * E4M3.least_normal / max(tops.median().item(), 2.0**-60)
    wanted = min(most, max(most / INPUT_HEADROOM, least))
    return torch.tensor([2.0 ** math.floor(math.log2(wanted))])


def count_fallbacks(groups: list[Group], store: Store) -> dict[str, int]:
    """How many layers took each."""
    counts = Counter[str]()
    for group in groups:
        for key in store.starting_with(group.name, FALLBACK):
            counts[key.removeprefix(FALLBACK)] += len(group.layers)
    return dict(counts)


def unreached_experts(groups: list[Group], store: Store) -> list[str]:
    """The stored names of the experts that the router never chose."""
    unchosen = (
        x for x in groups if x.layers[0].expert and store.starting_with(x.name, NEVER_CHOSEN)
    )
    return list(dict.fromkeys(group.name.rpartition(".")[0] for group in unchosen))
