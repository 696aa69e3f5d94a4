"""Quantizes each group when the calibration rows reach it, and keeps it for a resumed run."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from nvfp4kit.calibration.hessian import Moments
from nvfp4kit.calibration.model import OffloadedModel, check_finite
from nvfp4kit.calibration.replay import Inputs, run_in_lockstep
from nvfp4kit.calibration.stored import FALLBACK, OFFSET_STEPS, OFFSETS, Decoded, decoded, parts_of
from nvfp4kit.checkpoint.store import Store, Tensors
from nvfp4kit.distributed import ProcessGroup
from nvfp4kit.errors import InputError
from nvfp4kit.formats.fp8 import FP8Tensor
from nvfp4kit.formats.grids import E2M1, E4M3, pack_e2m1
from nvfp4kit.formats.spec import (
    DENSE,
    FP8,
    NVFP4,
)
from nvfp4kit.methods import gptq
from nvfp4kit.methods.rtn import round_nearest, tensor_scale
from nvfp4kit.models.layers import Group
from nvfp4kit.recipe.schema import Recipe

UNREACHED = "never reached by text, so rounded without data"
SELDOM = "an expert seldom chosen, so calibrated on other tokens too"
HEADROOM = 4


@dataclass(frozen=True)
class Sequence:
    hollow: OffloadedModel
    recipe: Recipe
    importance: Tensors
    corrects: bool  # whether a layer makes up for the errors of earlier ones

    def run(
        self, rows: Tensor, writers: dict[str, str], store: Store, advance: Callable[[int], None]
    ) -> None:
        """Leaves each group that is not dense in the store, under its name."""
        hollow, activations = self.hollow, self.recipe.activations

        def solve(group: Group, inputs: list[Inputs]) -> dict[str, tuple[Tensor, Decoded]]:
            if len(set(hollow.processes.gather(group.name))) > 1:
                raise InputError(f"each row takes its own way to {group.name}. Use one process.")
            weights = [hollow.read(layer) for layer in group.layers]
            exact = {x.name: w.to(hollow.dtype) for x, w in zip(group.layers, weights, strict=True)}
            if group.format is DENSE:
                return {name: (weight, Decoded(weight)) for name, weight in exact.items()}
            if group.name in store:
                made = store[group.name]
            else:
                made = store[group.name] = self._quantize(group, weights, inputs)
                advance(group.numel)
            parts = {x.name: parts_of(x, made, hollow.device) for x in group.layers}
            return {n: (exact[n], decoded(parts[n], hollow.dtype, activations)) for n in exact}

        tokens = {g.unit: self.importance.get(f"tokens/{g.unit}") for g in hollow.groups}
        known = {unit: weights for unit, weights in tokens.items() if weights is not None}
        run_in_lockstep(hollow, rows, known, writers, solve)
        for group in hollow.groups:
            if group.format is not DENSE and group.name not in store:
                solve(group, [])

    def _quantize(self, group: Group, weights: list[Tensor], inputs: list[Inputs]) -> Tensors:
        recipe, inputs = self.recipe, [x for x in inputs if len(x.drifted)]
        made, fallbacks = dict[str, Tensor](), [] if inputs else [UNREACHED]
        rounding = Decoded(weights[0], None, recipe.activations)
        if recipe.activations and group.format is NVFP4:
            scale = _input_scale(group, inputs, self.hollow.processes).to(weights[0].device)
            rounding = Decoded(weights[0], scale)
            made = {f"{layer.name}.{NVFP4.input_scale}": scale for layer in group.layers}
        if recipe.learns and inputs:
            fitted, fallbacks = self._fit(group, weights, inputs, rounding)
            made |= fitted
        else:
            made |= round_nearest(group, weights, "rtn" if recipe.method == "rtn" else "search")
        if 2 * sum(x.borrowed for x in inputs) > sum(len(x.drifted) for x in inputs):
            fallbacks.append(SELDOM)
        return made | {FALLBACK + reason: torch.tensor(len(group.layers)) for reason in fallbacks}

    def _fit(
        self, group: Group, weights: list[Tensor], inputs: list[Inputs], rounding: Decoded
    ) -> tuple[Tensors, list[str]]:
        fp8, w = group.format is FP8, torch.cat([weight.float() for weight in weights])
        scale = w.new_tensor([tensor_scale(group, weights)])
        scale = FP8Tensor.range_scale(w, 0) if fp8 else scale
        moments = Moments(w.to(self.hollow.dtype), inputs[0].stream is not None, self.corrects)
        for x in inputs:
            moments.add(rounding.rounded(x.drifted), x.exact, x.weights, x.stream)
        moments.pool(self.hollow.processes)
        check_finite(group.name, moments.loudness)
        heads = [self.importance.get(f"outputs/{layer.name}") for layer in group.layers]
        known = [x for x in heads if x is not None]
        outputs = torch.cat(known, 1).to(w.device) if len(known) == len(heads) else None
        share = gptq.CORRECTION_FOR_ROUNDED_INPUTS if self.recipe.activations else gptq.CORRECTION
        (points, targets, scales), fallbacks = gptq.fit(
            w, scale, moments, outputs, fp8, share, self.hollow.processes
        )
        made, start = dict[str, Tensor](), 0
        for layer in group.layers:
            own = slice(start, start := start + layer.shape[0])
            if fp8:
                stored = points[own].to(torch.float8_e4m3fn), 1 / scale[own]
                parts = dict(zip(FP8.parts, stored, strict=True))
            else:
                packed = pack_e2m1(points[own]), scales[own].to(torch.float8_e4m3fn), scale
                parts = dict(zip(NVFP4.parts, packed, strict=True))
                if self.recipe.method == "distill" and self.corrects:
                    offsets = (targets[own] - points[own]).clamp(-1, 1) * OFFSET_STEPS
                    parts[OFFSETS] = offsets.to(torch.int8)
            made |= {f"{layer.name}.{part}": tensor for part, tensor in parts.items()}
        return made, fallbacks


def _input_scale(group: Group, inputs: list[Inputs], processes: ProcessGroup) -> Tensor:
    """A power of two. It leaves room for inputs HEADROOM times any seen, unless that would make
    the scales of ordinary blocks subnormal."""
    if not inputs:
        return torch.tensor([16.0])  # which covers inputs up to 168
    tops = processes.join(torch.cat([x.drifted.abs().amax(1) for x in inputs]).float())
    check_finite(group.name, tops)
    most = E2M1.top * E4M3.top / max(tops.max().item(), 2.0**-60)
    least = 64 * E2M1.top * E4M3.least_normal / max(tops.median().item(), 2.0**-60)
    return torch.tensor([2.0 ** math.floor(math.log2(min(most, max(most / HEADROOM, least))))])


def count_fallbacks(groups: list[Group], store: Store) -> dict[str, int]:
    """How many layers took each."""
    counts = Counter[str]()
    for group in groups:
        for key, count in store.starting_with(group.name, FALLBACK).items():
            counts[key.removeprefix(FALLBACK)] += int(count)
    return dict(counts)
