"""Decides, from headers alone, what each tensor becomes."""

import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

from nvfp4kit.checkpoint.layers import ONE_FLOAT, entries_of
from nvfp4kit.checkpoint.layout import FP8_CACHE, LayerScheme, Layout, Scheme
from nvfp4kit.checkpoint.naming import dense_experts, fused_as, natural, unknown_siblings
from nvfp4kit.checkpoint.quant_config import DEFAULT_LAYOUT
from nvfp4kit.checkpoint.shards import Entry
from nvfp4kit.conversion import eligibility
from nvfp4kit.errors import CheckpointError, RecipeError
from nvfp4kit.formats.spec import DENSE, FORMATS, KV_SCALES, NVFP4, Format
from nvfp4kit.models.layers import Group, Layer
from nvfp4kit.models.source import Source
from nvfp4kit.recipe.schema import Recipe

SKIPPED, SENSITIVE = "skipped by the recipe", "too sensitive to quantize"


@dataclass(frozen=True)
class Plan:
    source: Source
    recipe: Recipe
    layout: Layout
    ineligible: dict[str, str]  # why some linear layers cannot be quantized
    groups: list[Group]  # the others, each with its format
    pinned: set[str]  # the units whose format the recipe fixes

    def widened(self, formats: Mapping[str, Format]) -> "Plan":
        """With these formats, by unit."""
        groups = [x._replace(format=formats.get(x.unit, x.format)) for x in self.groups]
        return replace(self, groups=groups)

    @cached_property
    def quantized(self) -> list[Group]:
        return [group for group in self.groups if group.format is not DENSE]

    @cached_property
    def layers(self) -> dict[Layer, Format]:
        """Those that are quantized."""
        return {layer: group.format for group in self.quantized for layer in group.layers}

    @cached_property
    def dense(self) -> dict[str, str]:
        """Every stored key that is not quantized, and why."""
        reasons = dict(self.ineligible)
        quantized = {layer.name for layer in self.layers}
        for group in self.groups:
            reason = SKIPPED if group.unit in self.pinned else SENSITIVE
            reasons |= {layer.name: reason for layer in group.layers}
        return {
            key: reasons.get(name)
            or eligibility.kind_of(self.source.skeleton, self.source.match.targets.get(key))
            for key in sorted(self.source.shards.entries, key=natural)
            if (name := key.removesuffix(".weight")) not in quantized
        }

    @cached_property
    def kv_caches(self) -> dict[str, int]:
        """The attention modules that get scales for the KV cache, and their places in it."""
        wanted = self.recipe.kv_cache_scales
        return eligibility.attention_modules(self.source.skeleton, self.groups) if wanted else {}

    @cached_property
    def entries(self) -> dict[str, Entry]:
        """Of the output, in its order."""
        stored = self.source.shards.entries
        entries = dict[str, Entry]()
        quantized = {f"{layer.name}.weight": layer for layer in self.layers}
        for key in dict.fromkeys([*sorted(stored, key=natural), *quantized]):
            if layer := quantized.get(key):
                parts = entries_of(layer.shape, self.layers[layer], self.recipe.activations)
                entries |= {f"{layer.name}.{part}": entry for part, entry in parts.items()}
            else:
                entries[key] = stored[key]
        return entries | {f"{x}.{leaf}": ONE_FLOAT for x in self.kv_caches for leaf in KV_SCALES}

    @cached_property
    def scheme(self) -> Scheme:
        names = defaultdict[LayerScheme, list[str]](list)
        head = None
        for layer in self.source.match.linears:
            # A checkpoint may leave out the prefix that servers name its modules with.
            name = layer.module if layer.module.endswith(f".{layer.name}") else layer.name
            group = LayerScheme(format := self.layers.get(layer, DENSE))
            if self.recipe.activations and format is not DENSE:
                group = LayerScheme(format, "static" if format.needs_input_scale else "dynamic")
            names[group].append(name)
            head = name if layer == self.source.match.head and format is not DENSE else head
        stacks = dense_experts({key: self.source.shards.entries[key].shape for key in self.dense})
        ignored = names.pop(LayerScheme(DENSE), []) + stacks
        return Scheme(
            groups=dict(names),
            ignored=ignored,
            modules=module_names(self.source.match.linears),
            head=head,
            kv_cache=FP8_CACHE if self.kv_caches else None,
            kv_scales=bool(self.kv_caches),
        )

    def nbytes(self, group: Group, format: Format) -> int:
        """Without the few scales that a whole tensor shares."""
        if format is DENSE:
            return sum(self.source.shards.entries[layer.key].nbytes for layer in group.layers)
        parts = (entries_of(layer.shape, format, False) for layer in group.layers)
        return sum(entry.nbytes for own in parts for entry in own.values() if len(entry.shape) == 2)

    @property
    def weights(self) -> int:
        """How many could be quantized, those that the recipe skips included."""
        return sum(group.numel for group in self.groups)

    @cached_property
    def mean_bits(self) -> float:
        return 8 * sum(self.nbytes(group, group.format) for group in self.groups) / self.weights

    @property
    def spare_bytes(self) -> float:
        """What the recipe's `bits` leave for widening layers."""
        bits = self.recipe.bits
        return math.inf if bits is None else (bits - self.mean_bits) * self.weights / 8

    @property
    def costs(self) -> dict[str, Counter[Format]]:
        """The bytes of each unit that the recipe leaves free, in each format that it can have."""
        costs = defaultdict[str, Counter[Format]](Counter)
        for group, format in product(self.groups, FORMATS.values()):
            barred = eligibility.why_not_in(format, group.layers[0], self.recipe, self.layout)
            if not barred and group.unit not in self.pinned:
                costs[group.unit][format] += self.nbytes(group, format)
        return dict(costs)


def module_names(layers: list[Layer]) -> dict[str, str]:
    """For the layers that transformers renames on loading, its names by their stored ones."""
    return {x.name: x.module for x in layers if x.module not in ("", x.name) and not x.expert}


def make_plan(source: Source, recipe: Recipe, layout: Layout = DEFAULT_LAYOUT) -> Plan:
    linears, head = source.match.linears, source.match.head
    fused = defaultdict[tuple[str, str], list[Layer]](list)
    for layer in linears:
        fused[fused_as(layer.name)].append(layer)
    groups = [Group(layers, NVFP4) for layers in fused.values()]
    reasons = eligibility.ineligible_layers(source, groups, recipe.pack_head)
    if recipe.pack_head and (why := reasons.get(head.name) if head else "the model has none"):
        raise RecipeError(f"pack_head is set, but the head cannot be packed: {why}")
    groups = [group for group in groups if group.name not in reasons]
    pins = eligibility.pinned_formats(recipe, layout, linears, groups, reasons)
    plan = Plan(source, recipe, layout, reasons, groups, set(pins)).widened(pins)
    if NVFP4 not in plan.layers.values():
        causes = set(reasons.values())
        if pins:
            causes.add(SKIPPED)
        why = ", ".join(sorted(causes)) or "it has none"
        raise CheckpointError(f"no linear layer of {source.name} can be packed ({why})")
    if plan.spare_bytes < 0:
        raise RecipeError(
            f"the recipe asks for {recipe.bits:g} bits a weight, but the layers that it skips or "
            f"pins bring this model to {plan.mean_bits:.3f}. Allow more bits."
        )
    _warn_of_servers(plan)
    return plan


def _warn_of_servers(plan: Plan) -> None:
    if siblings := next(unknown_siblings({x.name: x.shape[1] for x in plan.layers}), None):
        warnings.warn(
            f"{', '.join(siblings)} may read one input, but are not a set of fused layers that "
            "nvfp4kit knows, so they do not share a tensor scale. A server that joins them would "
            "compute wrongly: check its log for a warning of unequal scales, or `skip` them.",
            stacklevel=3,
        )
    blocks = {layer.module for layer in plan.layers if layer.expert}
    if any(
        x.endswith("bias") and x.rpartition(".")[0] in blocks
        for x in plan.source.match.targets.values()
    ):
        warnings.warn(
            "these experts have biases, which vLLM's NVFP4 kernels lack, so vLLM will not load the "
            "result. nvfp4kit runs it.",
            stacklevel=3,
        )
