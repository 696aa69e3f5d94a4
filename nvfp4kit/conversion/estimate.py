"""How much disk, memory and time a conversion will take, from its plan."""

import math
import timeit
from collections import Counter
from pathlib import Path

import torch
from pydantic import BaseModel

from nvfp4kit.calibration.paging import BATCH_TOKENS, HEAP_GROWTH, pinned_room, replay_bytes
from nvfp4kit.calibration.products import matmul
from nvfp4kit.checkpoint.staging import free_disk
from nvfp4kit.conversion.plan import Plan
from nvfp4kit.distributed import ProcessGroup
from nvfp4kit.errors import CalibrationError, InputError
from nvfp4kit.formats.spec import NVFP4
from nvfp4kit.kernels.devices import free_bytes
from nvfp4kit.models.layers import hidden_size
from nvfp4kit.recipe.schema import GPTQ_ROWS, ROW, STEP_ROWS

# Up to this many tokens a GPU calibrates in FP32 too. It costs little, and BF16 rounds massive
# activations too coarsely for their cancellation to be fitted.
FP32_TOKENS = 16384
SCORED_TOKENS = 8000
# Measured: the share of a large matmul's speed that the passes reach, and the seconds that GPTQ
# and a data-free method spend on each weight and each group besides.
EFFICIENCY = {"cpu": 0.8, "cuda": 0.4}
GPTQ_SECONDS = {"cpu": (4e-8, 0.02), "cuda": (4e-9, 0.05)}
RTN_SECONDS = {"cpu": (5e-9, 0.0), "cuda": (4e-10, 0.0)}


class Needs(BaseModel):
    """Estimates. Sizes are in bytes, and memory is that of each process's device."""

    disk: int
    free_disk: int
    memory: int
    free_memory: int
    device: str
    seconds: float | None = None  # for a recipe that reads text, with any scoring


def compute_dtype(device: torch.device, tokens: int) -> torch.dtype:
    return torch.float32 if device.type == "cpu" or tokens <= FP32_TOKENS else torch.bfloat16


def uses_fisher(plan: Plan, tokens: int) -> bool:
    """Fisher weights lower the effective number of tokens. With fewer than eight for each hidden
    unit, that costs as much as they gain. Smoothing needs their pass in any case."""
    plenty = tokens > 8 * hidden_size(plan.source.config, plan.groups)
    return plan.recipe.learns and (plenty or plan.recipe.smooth)


def estimate(
    plan: Plan, text: tuple[int, int] | None, scores: bool, output: Path, device: torch.device,
    processes: ProcessGroup,
) -> Needs:  # fmt: skip
    """`text` is the shape of the calibration rows."""
    recipe, tokens = plan.recipe, math.prod(text or (0,))
    extra = plan.spare_bytes if recipe.bits else 0
    # A run keeps its finished groups, and those of a trial, until it has written the output.
    kept = (sum(plan.nbytes(x, x.format) for x in plan.quantized) + extra) * recipe.is_layerwise
    kept += plan.weights * (9 / 16 * (recipe.learns and extra > 0) + 1.5 * recipe.distills)
    free = free_bytes(device)
    written = sum(entry.nbytes for entry in plan.entries.values()) + extra
    # The file is gone before the output is written.
    paged = _paging_file(plan, tokens, device, free, processes.size) if recipe.is_layerwise else 0
    return Needs(
        disk=int(kept + max(written, paged)),
        free_disk=free_disk(output),
        memory=int(_memory(plan, tokens, device, free, processes.size)),
        free_memory=free,
        device=str(device),
        seconds=round(_seconds(plan, tokens, scores, device, processes.size), 1) if text else None,
    )


def _fitted_tokens(plan: Plan, tokens: int) -> int:
    """Those that GPTQ sees. Before distillation, the model's continuations are among them."""
    if not plan.recipe.distills:
        return tokens
    return min(tokens + ROW * plan.recipe.continued_rows(tokens // ROW), GPTQ_ROWS * ROW)


def _dense_weights(plan: Plan) -> int:
    total = sum(entry.numel for entry in plan.source.shards.entries.values())
    return total - sum(group.numel for group in plan.groups if not group.layers[0].tied_to)


def _paging_file(plan: Plan, tokens: int, device: torch.device, free: int, processes: int) -> float:
    """Those of all the processes."""
    dtype, replayed = compute_dtype(device, tokens), _fitted_tokens(plan, tokens) / processes
    sizes = replay_bytes(plan.groups, plan.source.config, replayed, device, dtype)
    paged = sizes.paged_out(_dense_weights(plan) * dtype.itemsize, free, device)
    return max(processes * paged - pinned_room(device), 0)


def _memory(plan: Plan, tokens: int, device: torch.device, free: int, processes: int) -> float:
    recipe, on_cpu = plan.recipe, device.type == "cpu"
    largest, itemsize = max(x.numel for x in plan.groups), compute_dtype(device, tokens).itemsize
    if not tokens:
        return largest * (8 if on_cpu else 16)
    # These import the runtime, which takes a while, and a data-free recipe needs none.
    from nvfp4kit.calibration.fisher import BACKWARD_TOKENS, BLOCK_BYTES, WIDEST_BLOCK
    from nvfp4kit.calibration.model import CPU_ACTIVATION_BYTES

    config, inputs = plan.source.config.get_text_config(), max(x.shape[1] for x in plan.layers)
    hidden = hidden_size(config, plan.groups)
    blocks = getattr(config, "num_hidden_layers", None) or len(plan.groups) // 4
    # A backward pass keeps all that the block at hand computed, and on a CPU each block's input.
    batch = min(tokens, BACKWARD_TOKENS[device.type])
    saved: float = ((blocks * on_cpu + 12) * hidden + 7 * inputs) * batch * itemsize + 8 * largest
    if on_cpu:
        width = sum(sum(layer.shape) for layer in plan.layers)
        saved = max(saved, min(batch * width * itemsize, CPU_ACTIVATION_BYTES))
        saved *= 1.4  # with the holes in the heap
    if recipe.yaqa:
        saved += min(
            BLOCK_BYTES, 8 * sum(x.shape[0] * min(x.shape[0], WIDEST_BLOCK) for x in plan.layers)
        )
    dense = _dense_weights(plan)
    needed = max(4 * dense + 8 * largest, dense * itemsize + saved)
    if recipe.is_layerwise:
        replayed = _fitted_tokens(plan, tokens) / processes
        dtype = compute_dtype(device, tokens)
        sizes = replay_bytes(plan.groups, config, replayed, device, dtype)
        # Waiting batches stay on the device as far as there is room, and so never ask for more.
        room = sizes.room(free, device)
        held = HEAP_GROWTH * room if on_cpu else min(2 * sizes.wanted + dense * itemsize, room)
        one_batch = sizes.wanted * min(BATCH_TOKENS[device.type] / replayed, 1)
        needed = max(needed, sizes.working + max(held, one_batch))
    if not recipe.distills:
        return needed
    trained = sum(group.numel for group in plan.groups if group.format is NVFP4)
    saved = STEP_ROWS * ROW * hidden * itemsize * (blocks + 64)
    # The source's dense weights are held too, and a tied embedding has its optimizer.
    whole = (2 * dense + plan.weights) * itemsize
    whole += 14 * dense * bool(getattr(config, "tie_word_embeddings", False))
    return max(needed, whole + 2.4 * trained + saved + 8 * largest)


def _seconds(plan: Plan, tokens: int, scores: bool, device: torch.device, processes: int) -> float:
    from nvfp4kit.calibration.fisher import weighed_rows

    recipe, config = plan.recipe, plan.source.config.get_text_config()
    experts = Counter(x.unit for x in plan.groups if (e := x.layers[0].expert) and e.role == "down")
    top_k = getattr(config, "num_experts_per_tok", None) or 1
    # For each group: the share of the tokens that it sees, and its outputs and inputs.
    groups = [
        (top_k / experts.get(x.unit, top_k), x.numel // x.layers[0].shape[1], x.layers[0].shape[1])
        for x in plan.groups
    ]
    forward = 2 * (sum(share * n * k for share, n, k in groups) + _dense_weights(plan))
    fitted = _fitted_tokens(plan, tokens)
    weighed = fitted if recipe.yaqa else ROW * weighed_rows(fitted // ROW, device)
    passes = (
        2 * fitted
        + 3 * weighed * uses_fisher(plan, fitted)
        + 3 * tokens * (not recipe.calibration)
        + 2 * fitted * bool(recipe.bits and plan.spare_bytes)
    )
    if recipe.distills:
        continued = recipe.continued_rows(tokens // ROW)
        passes += ROW * (
            3 * continued + 4 * STEP_ROWS * recipe.steps_for(tokens // ROW + continued)
        )
    flops = forward * passes + sum(3 * fitted * share * k * k for share, _, k in groups)
    exact = sum(k**3 / 3 + 5 * n * k * k for _, n, k in groups) * recipe.learns
    exact += 2 * forward * SCORED_TOKENS * scores * processes
    per_weight, per_group = (GPTQ_SECONDS if recipe.learns else RTN_SECONDS)[device.type]
    matmuls = flops / _matmul_rate(device, compute_dtype(device, tokens))
    matmuls += exact / _matmul_rate(device, torch.float32)
    others = per_weight * plan.weights + per_group * len(groups)
    return (matmuls / EFFICIENCY[device.type] + others) / processes


def _matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Operations a second, as measured now."""
    # On a shared GPU one product would wait for a time slice ten times its own length.
    size, count = (768, 1) if device.type == "cpu" else (4096, 16)
    x = torch.ones(size, size, dtype=dtype, device=device)

    def run() -> None:
        for _ in range(count):
            y = matmul(x, x)
        y[0, 0].item()

    return 2 * size**3 * count / min(timeit.repeat(run, repeat=5, number=1))


def check_memory(needs: Needs, plan: Plan) -> None:
    if needs.memory > needs.free_memory:
        recipe = plan.recipe
        advice = ". Fewer calibration rows take less" * (recipe.is_layerwise and recipe.rows > 32)
        if recipe.distills:
            advice = ". The recipe calibrated holds only one block at a time"
        raise (CalibrationError if recipe.needs_text else InputError)(
            f"converting {plan.source.name} with the method {recipe.method} needs about "
            f"{needs.memory / 1e9:,.1f} GB on {needs.device}, and "
            f"{needs.free_memory / 1e9:,.1f} GB are free{advice}"
        )
