"""The passes over text that a recipe asks for, in order. Each leaves its result in the store."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from nvfp4kit.calibration.fisher import measure_fisher
from nvfp4kit.calibration.model import OffloadedModel
from nvfp4kit.calibration.replay import WeightedRows
from nvfp4kit.calibration.rows import bundled_rows, first_tokens
from nvfp4kit.calibration.self_generated import generate_rows
from nvfp4kit.calibration.structure import Structure, find_structure
from nvfp4kit.checkpoint.store import Store, Tensors
from nvfp4kit.conversion.estimate import compute_dtype, uses_fisher
from nvfp4kit.conversion.plan import Plan
from nvfp4kit.conversion.report import Calibration, Distillation, Widened
from nvfp4kit.data.rows import read_corpus, token_rows
from nvfp4kit.distributed import ProcessGroup
from nvfp4kit.errors import CalibrationError, CheckpointError, InputError, first_line
from nvfp4kit.formats.spec import Format
from nvfp4kit.methods import distill, mixed_precision
from nvfp4kit.methods.kv_scales import measure_kv_scales
from nvfp4kit.methods.layerwise import count_fallbacks, quantize_layerwise
from nvfp4kit.methods.smoothing import smoothed_fisher, smoothing_scales
from nvfp4kit.models.source import check_tokens, is_causal, load_tokenizer, position_limit
from nvfp4kit.recipe.schema import BUNDLED, GPTQ_ROWS, ROW
from nvfp4kit.reporting.progress import Progress, counter

# Under a budget of bits: the most rows for a trial of GPTQ, and to measure sensitivity on.
TRIAL_ROWS, SENSITIVITY_ROWS = 64, 32
HELD_OUT_ROWS = 32


class CalibrationText(NamedTuple):
    name: str
    tokenizer: PreTrainedTokenizerBase
    shape: tuple[int, int]  # rows, and tokens in each
    rows: Tensor | None = None  # unless the model is to generate them
    digest: str | None = None


class Calibrated(NamedTuple):
    plan: Plan  # with the layers that were widened
    changed: Tensors  # by key, in place of what the source or the store has
    summary: Calibration


def read_calibration_text(plan: Plan, processes: ProcessGroup) -> CalibrationText:
    """Checks the text and the model, before any long work."""
    source, recipe = plan.source, plan.recipe
    if not is_causal(source.skeleton):
        raise CalibrationError(
            f"{source.name} is a {type(source.skeleton).__name__}, and only causal language models "
            "can be calibrated"
        )
    length = min(ROW, position_limit(source.config))
    least = 2 * processes.size if processes.size > 1 else 1
    try:
        tokenizer = load_tokenizer(source.folder, source.config)
        found = CalibrationText("text that the model wrote", tokenizer, (recipe.rows, length))
        if recipe.calibration:
            text = read_corpus(recipe.calibration, recipe.rows)
            if recipe.calibration == BUNDLED:
                rows = bundled_rows(text, tokenizer, length, recipe.rows * ROW, least)
            else:
                rows = token_rows(text, tokenizer, length, recipe.rows, recipe.seed)
            check_tokens(source, int(rows.max()))
            shape = len(rows), rows.shape[1]
            found = CalibrationText(text.name, tokenizer, shape, rows, text.digest)
    except CheckpointError as error:
        raise CalibrationError(str(error)) from error
    if (count := found.shape[0]) < least:
        raise InputError(f"{count} calibration row(s) are too few for {processes.size} processes")
    return found


@dataclass(frozen=True)
class _Context:
    """What every pass needs."""

    store: Store
    device: torch.device
    processes: ProcessGroup
    progress: Progress

    def model(self, plan: Plan, dtype: torch.dtype) -> OffloadedModel:
        return OffloadedModel(plan.source, plan.groups, self.device, dtype, self.processes)

    def remember(
        self, name: str, stage: str, total: int, run: Callable[[Callable[[int], None]], Tensors]
    ) -> Tensors:
        """A pass's result. It runs, given a counter of its progress, only if the store lacks it."""
        return self.store.remember(name, lambda: run(counter(self.progress, stage, total)))


def calibrate(
    plan: Plan, text: CalibrationText, store: Store, device: torch.device, processes: ProcessGroup,
    progress: Progress,
) -> Calibrated:  # fmt: skip
    """Groups that are quantized from the rows are left in the store."""
    try:
        with torch.inference_mode(False):
            return _calibrate(plan, text, _Context(store, device, processes, progress))
    except (torch.OutOfMemoryError, MemoryError) as error:
        reason = first_line(error).partition(". ")[0]
        raise CalibrationError(f"a block does not fit on {device}: {reason}") from error


def _calibrate(plan: Plan, text: CalibrationText, context: _Context) -> Calibrated:
    recipe, store = plan.recipe, context.store
    rows = fitted = _rows(plan, text, context)
    summary = Calibration(data=text.name, rows=len(rows), tokens=rows.numel())
    vocabulary = plan.source.config.get_text_config().vocab_size
    firsts = first_tokens(rows, text.tokenizer, vocabulary, recipe.seed)
    held = min(-(-len(rows) // 16), HELD_OUT_ROWS, len(rows) - 1) if recipe.distills else 0
    if recipe.distills:
        fitted = rows[held:][:GPTQ_ROWS]

    # Both probes need FP32: they look for small differences between large sums.
    model = context.model(plan, torch.float32)
    structure = find_structure(model, recipe.smooth) if recipe.learns else Structure([], {})
    widened, summary.widened = _protect_first_token(plan, model, firsts[::4], context)
    if (dtype := compute_dtype(context.device, rows.numel())) != model.dtype:
        del model
        model = context.model(plan, dtype)

    data = [WeightedRows(ids, {}) for ids in (fitted, firsts)]
    if uses_fisher(plan, fitted.numel()):
        data = [_weighted(plan, model, ids, context) for ids in (fitted, firsts)]
    if recipe.bits is not None and plan.spare_bytes:
        widened = _spend_bits(plan, dtype, widened, data, structure, context)
    model.regroup((plan := plan.widened(widened)).groups)

    changed = Tensors()
    if recipe.is_layerwise:
        changed = _quantize(plan, model, data, structure, context, store)
        summary.fallbacks = count_fallbacks(plan.quantized, store)
    if plan.kv_caches:
        changed |= store.remember("cache", partial(measure_kv_scales, model, rows, plan.kv_caches))
    if held:
        trained, summary.distillation = _distill(plan, model, rows[held:], rows[:held], context)
        changed |= trained
    elif recipe.distills:
        summary.fallbacks["no row to hold out, so not distilled"] = len(plan.layers)
    return Calibrated(plan, changed, summary)


def _rows(plan: Plan, text: CalibrationText, context: _Context) -> Tensor:
    def generate(advance: Callable[[int], None]) -> Tensors:
        model = plan.source, plan.groups, text.tokenizer
        where = context.device, context.processes
        return {"rows": generate_rows(*model, text.shape, plan.recipe.seed, *where, advance)}

    if text.rows is not None:
        return text.rows
    return context.remember("text", "Writing text", math.prod(text.shape), generate)["rows"]


def _protect_first_token(
    plan: Plan, model: OffloadedModel, firsts: Tensor, context: _Context
) -> tuple[dict[str, Format], list[Widened]]:
    if not plan.spare_bytes:
        return {}, []
    measure = partial(mixed_precision.unit_sensitivity, model, firsts, plan.recipe, None)
    kl = context.remember("first token", "Finding massive activations", len(firsts), measure)
    widened = mixed_precision.protect_first_token(
        plan.costs, kl, plan.spare_bytes, plan.recipe.learns
    )
    return widened, [
        Widened(
            layers=[x.name for group in plan.groups if group.unit == unit for x in group.layers],
            format=format.name,
            first_token_kl=float(kl[unit]),
        )
        for unit, format in widened.items()
    ]


def _weighted(plan: Plan, model: OffloadedModel, ids: Tensor, context: _Context) -> WeightedRows:
    what = "tokens" if ids.shape[1] > 1 else "first tokens"
    measure = partial(measure_fisher, model, ids, plan.recipe.seed)
    return WeightedRows(ids, context.remember(what, f"Weighing {what}", len(ids), measure))


def _quantize(
    plan: Plan, model: OffloadedModel, data: list[WeightedRows], structure: Structure,
    context: _Context, store: Store,
) -> Tensors:  # fmt: skip
    """Smooths the model, and quantizes its groups into the store. Returns the norms and biases
    that smoothing changed. Any store but the run's own is for a trial."""
    recipe, trial = plan.recipe, store is not context.store
    smooth = partial(smoothing_scales, model, structure.feeds, data[0].fisher, recipe.activations)
    scales = store.remember("smoothing", smooth)
    changed = model.rescale(scales)
    if left := sum(group.numel for group in plan.quantized if group.name not in store):
        advance = counter(context.progress, "Trying layers" if trial else "Calibrating", left)
        data = [WeightedRows(ids, smoothed_fisher(fisher, scales)) for ids, fisher in data]
        quantize_layerwise(model, recipe, data, structure.writers, store, advance, not trial)
    return changed


def _spend_bits(
    plan: Plan, dtype: torch.dtype, widened: dict[str, Format], data: list[WeightedRows],
    structure: Structure, context: _Context,
) -> dict[str, Format]:  # fmt: skip
    (rows, fisher), least = data[0], context.processes.size

    def measure() -> Tensors:
        """GPTQ helps some layers far more than others, so a trial of it gives the errors."""
        model, trial = context.model(plan, dtype), context.store.within("trial")
        if plan.recipe.learns:
            few = [WeightedRows(rows[: max(TRIAL_ROWS, least)], fisher), *data[1:]]
            _quantize(plan, model, few, structure, context, trial)
        scored = rows[-max(SENSITIVITY_ROWS, least) :]
        advance = counter(context.progress, "Measuring sensitivity", len(scored))
        return mixed_precision.unit_sensitivity(model, scored, plan.recipe, trial, advance)

    sensitivity = context.store.remember("sensitivity", measure)
    return mixed_precision.spend_bits(plan.costs, sensitivity, widened, plan.spare_bytes)


def _distill(
    plan: Plan, model: OffloadedModel, rows: Tensor, held_out: Tensor, context: _Context
) -> tuple[Tensors, Distillation]:
    steps = plan.recipe.steps or distill.default_steps(len(rows))

    def report(step: int) -> None:
        context.progress("Distilling", step, steps)

    train = partial(
        distill.distill, model, rows, held_out, steps, plan.recipe, context.store, report
    )
    trained = context.store.remember("distilled", train)
    return trained, Distillation(
        held_out_rows=len(held_out),
        steps=steps,
        chosen_step=int(trained.pop(distill.STEP)),
        kl_before=float(trained.pop(distill.BEFORE)),
        kl_after=float(trained.pop(distill.AFTER)),
    )
