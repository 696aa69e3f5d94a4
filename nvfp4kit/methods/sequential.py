"""Quantizes each group when the calibration rows reach it, and keeps it for a resumed run."""

import math
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from nvfp4kit.checkpoint import layout
from nvfp4kit.checkpoint.store import Store, Tensors
from nvfp4kit.fp8 import row_scales
from nvfp4kit.grids import E2M1, E4M3, encode
from nvfp4kit.methods import lockstep
from nvfp4kit.methods.gptq import fit
from nvfp4kit.methods.hollow import Hollow, check_finite
from nvfp4kit.methods.lockstep import Inputs, run_in_lockstep
from nvfp4kit.methods.moments import Moments
from nvfp4kit.methods.nearest import round_nearest, tensor_scale
from nvfp4kit.methods.stored import FALLBACK, OFFSET_STEPS, OFFSETS, Decoded, decoded, parts_of
from nvfp4kit.models.layers import Group
from nvfp4kit.recipe import Recipe

UNREACHED = "never reached by text, so rounded without data"
SELDOM = "an expert seldom chosen, so calibrated on other tokens too"
HEADROOM = 4


def quantize_in_sequence(
    hollow: Hollow, rows: Tensor, importance: Tensors, writers: dict[str, str], recipe: Recipe, store: Store,
    advance: Callable[[int], None],
) -> None:  # fmt: skip
    """Leaves each group that is not dense in the store, under its name."""

    def read(group: Group) -> list[Tensor]:
        return [hollow.read(layer) for layer in group.layers]

    def solve(group: Group, inputs: list[Inputs]) -> dict[str, tuple[Tensor, Decoded]]:
        weights = read(group)
        exact = {x.name: w.to(hollow.dtype) for x, w in zip(group.layers, weights, strict=True)}
        if group.format == "dense":
            return {name: (weight, Decoded(weight)) for name, weight in exact.items()}
        if group.name in store:
            made = store[group.name]
        else:
            made = store[group.name] = _quantize(group, weights, inputs, importance, recipe)
            advance(group.numel)
        parts = {x.name: parts_of(x, made, hollow.device) for x in group.layers}
        return {n: (exact[n], decoded(parts[n], hollow.dtype, recipe.activations)) for n in exact}

    tokens = {key[7:]: x for key, x in importance.items() if key.startswith("tokens/")}
    run_in_lockstep(hollow, rows, tokens, writers, solve)
    for group in hollow.groups:
        if group.format != "dense" and group.name not in store:
            store[group.name] = _quantize(group, read(group), [], importance, recipe)


def count_fallbacks(groups: list[Group], store: Store) -> dict[str, int]:
    """How many layers took each."""
    counts = Counter[str]()
    for group in groups:
        for key, count in store.starting_with(group.name, FALLBACK).items():
            counts[key.removeprefix(FALLBACK)] += int(count)
    return dict(counts)


def _quantize(
    group: Group, weights: list[Tensor], inputs: list[Inputs], importance: Tensors, recipe: Recipe
) -> Tensors:
    inputs = [x for x in inputs if len(x.drifted)]
    made, fallbacks = dict[str, Tensor](), [] if inputs else [UNREACHED]
    rounding = Decoded(weights[0], None, recipe.activations)
    if recipe.activations and group.format == "nvfp4":
        scale = _input_scale(group, inputs).to(weights[0].device)
        rounding = Decoded(weights[0], scale)
        made = {f"{layer.name}.{layout.INPUT_SCALE}": scale for layer in group.layers}
    if recipe.learns and inputs:
        fitted, fallbacks = _fit(group, weights, inputs, importance, rounding, recipe)
        made |= fitted
    else:
        made |= round_nearest(group, weights, "rtn" if recipe.method == "rtn" else "search")
    if 2 * sum(x.borrowed for x in inputs) > sum(len(x.drifted) for x in inputs):
        fallbacks.append(SELDOM)
    return made | {FALLBACK + reason: torch.tensor(len(group.layers)) for reason in fallbacks}


def _input_scale(group: Group, inputs: list[Inputs]) -> Tensor:
    """A power of two. It leaves room for inputs HEADROOM times any seen, unless that would make
    the scales of ordinary blocks subnormal."""
    if not inputs:
        return torch.tensor([16.0])  # which covers inputs up to 168
    tops = torch.cat([x.drifted.abs().amax(1) for x in inputs]).float()
    check_finite(group.name, tops)
    most = E2M1.top * E4M3.top / max(tops.max().item(), 2.0**-60)
    least = 64 * E2M1.top * E4M3.least_normal / max(tops.median().item(), 2.0**-60)
    return torch.tensor([2.0 ** math.floor(math.log2(min(most, max(most / HEADROOM, least))))])


def _fit(
    group: Group, weights: list[Tensor], inputs: list[Inputs], importance: Tensors,
    rounding: Decoded, recipe: Recipe,
) -> tuple[Tensors, list[str]]:  # fmt: skip
    fp8, w = group.format == "fp8", torch.cat([weight.float() for weight in weights])
    scale = w.new_tensor([tensor_scale(group, weights)], dtype=torch.float32)
    scale = 1 / row_scales(w) if fp8 else scale
    moments = Moments(w.to(inputs[0].drifted.dtype), inputs[0].stream is not None)
    for x in inputs:
        behind = None if x.stream is None else (x.stream[0] - x.stream[1]) * lockstep.RESIDUAL
        moments.add(rounding.rounded(x.drifted), x.exact, x.weights, behind)
    check_finite(group.name, moments.hessian().diagonal())
    heads = [importance.get(f"outputs/{layer.name}") for layer in group.layers]
    known = [x for x in heads if x is not None]
    outputs = torch.cat(known, 1).to(w.device) if len(known) == len(heads) else None
    (points, targets, scales), fallbacks = fit(w.float(), scale, moments, outputs, fp8)
    made, start = {}, 0
    for layer in group.layers:
        own = slice(start, start := start + layer.shape[0])
        if fp8:
            parts = {"weight": points[own].to(torch.float8_e4m3fn), layout.SCALES: 1 / scale[own]}
        else:
            stored = encode(points[own]), scales[own].to(torch.float8_e4m3fn), scale
            parts = dict(zip(layout.PARTS, stored, strict=True))
            if recipe.method == "distill":
                offsets = (targets[own] - points[own]).clamp(-1, 1) * OFFSET_STEPS
                parts[OFFSETS] = offsets.to(torch.int8)
        made |= {f"{layer.name}.{part}": tensor for part, tensor in parts.items()}
    return made, fallbacks
