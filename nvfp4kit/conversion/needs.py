"""How much disk and memory a conversion will take, from its plan."""

from collections import Counter
from pathlib import Path

import torch
from pydantic import BaseModel

from nvfp4kit.checkpoint.staging import free_disk
from nvfp4kit.conversion.plan import Plan
from nvfp4kit.conversion.sizes import group_bytes, mean_bits
from nvfp4kit.errors import InputError
from nvfp4kit.formats.spec import (
    NVFP4,
)
from nvfp4kit.kernels.devices import free_bytes
from nvfp4kit.models.source import Source
from nvfp4kit.recipe.schema import GPTQ_ROWS, ROW, Recipe


class Needs(BaseModel):
    """Estimates in bytes. Memory is that of each process's device."""

    disk: int
    free_disk: int
    memory: int
    free_memory: int
    device: str


def estimate(
    source: Source, plan: Plan, recipe: Recipe, output: Path, device: torch.device, processes: int
) -> Needs:
    weights = sum(group.numel for group in plan.groups)
    extra = max((recipe.bits or 0) - mean_bits(plan, source), 0) * weights / 8
    # A run keeps its finished groups until it has written the output.
    kept = (
        sum(group_bytes(group, source) for group in plan.quantized) + extra
    ) * recipe.in_sequence
    kept += weights * (
        9 / 16 * (recipe.learns and bool(recipe.bits)) + 1.5 * (recipe.method == "distill")
    )
    return Needs(
        disk=int(sum(entry.nbytes for entry in plan.entries.values()) + extra + kept),
        free_disk=free_disk(output),
        memory=int(_memory(source, plan, recipe, device, processes)),
        free_memory=free_bytes(device),
        device=str(device),
    )


def _memory(
    source: Source, plan: Plan, recipe: Recipe, device: torch.device, processes: int
) -> float:
    largest, width = max(group.numel for group in plan.groups), 4 if device.type == "cpu" else 2
    if not recipe.needs_text:
        return largest * (8 if device.type == "cpu" else 16)
    config, inputs = source.config.get_text_config(), max(x.shape[1] for x in plan.layers)
    total = sum(entry.numel for entry in source.shards.entries.values())
    dense = total - sum(group.numel for group in plan.groups if not group.layers[0].tied_to)
    # The rows, for both models, wait at the widest layer with the residual stream beside them.
    tokens = 2 * min(recipe.rows, GPTQ_ROWS if recipe.method == "distill" else recipe.rows) * ROW
    chosen = getattr(config, "num_experts_per_tok", None) or 0
    widest = max(inputs, chosen * config.hidden_size) + 3 * config.hidden_size
    waiting = tokens / processes * widest * width * recipe.in_sequence
    waiting *= 2 if device.type == "cpu" else 1  # The heap there is left full of holes.
    # A backward pass keeps each block's input, and all that the block at hand computed.
    saved = (config.num_hidden_layers + 8) * config.hidden_size + 6 * inputs
    saved *= (2 if device.type == "cpu" else 32) * ROW * width
    units = Counter[str]()
    for group in plan.groups:
        units[group.unit] += group.numel
    saved += max(units.values()) * width
    needed = 4 * dense + max(waiting + 36 * largest + 16 * inputs**2 * recipe.learns, saved)
    if recipe.method != "distill":
        return needed
    trained = sum(group.numel for group in plan.groups if group.format is NVFP4)
    saved = 16 * ROW * config.hidden_size * width * (config.num_hidden_layers + 64)
    return max(needed, total * width + 6.5 * trained + saved + 8 * largest)


def check_memory(needs: Needs, name: str, recipe: Recipe) -> None:
    if needs.memory > needs.free_memory:
        advice = " Fewer calibration rows take less." if recipe.in_sequence else ""
        if recipe.method == "distill":
            advice = " The recipe calibrated holds only one block at a time."
        raise InputError(
            f"converting {name} with the method {recipe.method} needs about "
            f"{needs.memory / 1e9:,.1f} GB on {needs.device}, and "
            f"{needs.free_memory / 1e9:,.1f} GB are free.{advice}"
        )
