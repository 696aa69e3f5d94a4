"""The passes over text that a recipe asks for, in order. Each leaves its result in the store."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from nvfp4kit.calibration.answers import lacks_answer, with_answers
from nvfp4kit.calibration.batches import count_for, total_tokens, usual_rows
from nvfp4kit.calibration.fisher import extended, measure_fisher, weighed_rows
from nvfp4kit.calibration.model import OffloadedModel, Rows
from nvfp4kit.calibration.replay import WeightedRows
from nvfp4kit.calibration.rows import first_tokens, known_tokens
from nvfp4kit.calibration.self_generated import generate_rows
from nvfp4kit.calibration.structure import Structure, find_structure
from nvfp4kit.checkpoint.store import Store, Tensors
from nvfp4kit.conversion.calibration_text import CalibrationText
from nvfp4kit.conversion.estimate import compute_dtype, uses_fisher
from nvfp4kit.conversion.plan import Plan
from nvfp4kit.conversion.report import Calibration, Distillation, Widened
from nvfp4kit.data.text import leading_bos
from nvfp4kit.distributed import ProcessGroup
from nvfp4kit.errors import CalibrationError, first_line
from nvfp4kit.formats.spec import Format
from nvfp4kit.methods import distill, learned_smoothing, mixed_precision, smoothing
from nvfp4kit.methods.gptq import FEW_TOKENS
from nvfp4kit.methods.input_scales import served_input_scales
from nvfp4kit.methods.kv_scales import measure_kv_scales
from nvfp4kit.methods.layerwise import count_fallbacks, quantize_layerwise, unreached_experts
from nvfp4kit.models.outputs import count_inputs, count_tokens
from nvfp4kit.models.source import is_causal
from nvfp4kit.recipe.schema import BUNDLED, GPTQ_ROWS
from nvfp4kit.reporting.progress import Progress, counter

# Under a budget of bits: the most rows for a trial of GPTQ, and to measure sensitivity on.
TRIAL_ROWS, SENSITIVITY_ROWS = 64, 32
HELD_OUT_ROWS = 32
NO_ROW = "no row to hold out, so not distilled"
NO_TEXT = "not a causal language model on plain text, so not distilled"


class Calibrated(NamedTuple):
    plan: Plan  # with the layers that were widened
    changed: Tensors  # by key, in place of what the source or the store has
    summary: Calibration


def _summary(name: str, rows: Rows) -> Calibration:
    if isinstance(rows, Tensor):
        return Calibration(data=name, rows=len(rows), tokens=rows.numel())
    count, tokens = (sum(map(measure, rows)) for measure in (count_inputs, count_tokens))
    return Calibration(data=name, rows=count, tokens=tokens)


@dataclass
class Calibrator:
    """Groups that are quantized from the rows are left in the store."""

    plan: Plan
    store: Store
    device: torch.device
    processes: ProcessGroup
    progress: Progress

    def run(self, text: CalibrationText) -> Calibrated:
        try:
            with torch.inference_mode(False):
                return self._run(text)
        except (torch.OutOfMemoryError, MemoryError) as error:
            reason = first_line(error).partition(". ")[0]
            raise CalibrationError(f"a block does not fit on {self.device}: {reason}") from error

    def _run(self, text: CalibrationText) -> Calibrated:
        plan, recipe = self.plan, self.plan.recipe
        rows = self._generate_rows(text, text.shape[0]) if text.rows is None else text.rows
        if isinstance(rows, list) and any(lacks_answer(plan.source.skeleton, x) for x in rows):
            advance = counter(self.progress, "Writing answers", len(rows))
            rows = with_answers(self._model(torch.float32), rows, advance)
        summary, firsts = _summary(text.name, rows), self._first_tokens(text, rows)
        training = self._training_text(text, rows)
        fitted = rows
        if training:
            fitted = torch.cat([training.rows, training.continued])[: count_for(GPTQ_ROWS, rows)]

        # Both probes need FP32: they look for small differences between large sums.
        model = self._model(torch.float32)
        structure = self._structure(model, rows)
        widened, summary.widened = self._protect_first_token(model, firsts)
        if (dtype := compute_dtype(self.device, total_tokens(rows))) != model.dtype:
            del model
            model = self._model(dtype)

        weighs = uses_fisher(plan, total_tokens(fitted))
        parts = [fitted] if firsts is None else [fitted, firsts]
        data = [WeightedRows(x, self._fisher(model, x) if weighs else {}) for x in parts]
        if recipe.bits is not None and plan.spare_bytes:
            measure = partial(self._sensitivity, dtype, data, structure)
            kl = self.store.remember("sensitivity", measure)
            widened = mixed_precision.spend_bits(plan.costs, kl, widened, plan.spare_bytes)
        plan = self.plan = plan.widened(widened)
        model.regroup(plan.groups)

        changed = Tensors()
        if recipe.is_layerwise:
            changed = self._quantize(model, data, structure, self.store)
            summary.fallbacks = count_fallbacks(plan.quantized, self.store)
            summary.unreached_experts = unreached_experts(plan.quantized, self.store)
        if recipe.activations:
            changed |= served_input_scales(plan.quantized, self.store)
        if recipe.calibration == BUNDLED:  # It is short by design.
            summary.fallbacks.pop(FEW_TOKENS, None)
        if plan.kv_caches:
            measure = partial(measure_kv_scales, model, rows, plan.kv_caches)
            changed |= self.store.remember("cache", measure)
        if training:
            trained, summary.distillation = self._distill(model, training)
            changed |= trained
        elif recipe.distills:
            summary.fallbacks[NO_ROW if isinstance(rows, Tensor) else NO_TEXT] = len(plan.layers)
        return Calibrated(plan, changed, summary)

    def _first_tokens(self, text: CalibrationText, rows: Rows) -> Tensor | None:
        if text.tokenizer is None:
            return None
        vocabulary = self.plan.source.config.get_text_config().vocab_size
        if not isinstance(rows, Tensor):
            ids = (x["input_ids"].flatten() for x in rows if "input_ids" in x)
            rows = torch.cat([torch.zeros(1, dtype=torch.long, device="cpu"), *ids])
            rows = rows[(rows >= 0) & (rows < vocabulary)]
        known = known_tokens(self.plan.source, text.tokenizer)
        return first_tokens(rows, text.tokenizer, known, self.plan.recipe.seed)

    def _structure(self, model: OffloadedModel, rows: Rows) -> Structure:
        recipe = self.plan.recipe
        # A few random tokens show a causal model's structure at less cost than an image would.
        if not isinstance(rows, Tensor) and not is_causal(model.model):
            return find_structure(model, recipe.learns and recipe.smooth, rows[0])
        return find_structure(model, recipe.smooth) if recipe.learns else Structure([], {})

    def _model(self, dtype: torch.dtype) -> OffloadedModel:
        plan = self.plan
        return OffloadedModel(plan.source, plan.groups, self.device, dtype, self.processes)

    def _pass(self, stage: str, total: int, run: Callable[..., Tensors]) -> Tensors:
        """Its result. It runs, given a counter of its progress, only if the store lacks that."""
        return self.store.remember(stage, lambda: run(counter(self.progress, stage, total)))

    def _generate_rows(
        self, text: CalibrationText, count: int, given: Tensor | None = None
    ) -> Tensor:
        shape = count, text.shape[1]

        def generate(advance: Callable[[int], None]) -> Tensors:
            assert text.tokenizer
            rows = generate_rows(
                self.plan.source, self.plan.groups, text.tokenizer, shape,
                self.plan.recipe.seed, self.device, self.processes, advance, given,
            )  # fmt: skip
            return {"rows": rows}

        return self._pass("Writing text", math.prod(shape), generate)["rows"]

    def _training_text(self, text: CalibrationText, rows: Rows) -> distill.TrainingText | None:
        recipe, tokenizer = self.plan.recipe, text.tokenizer
        if not (recipe.distills and tokenizer and isinstance(rows, Tensor) and len(rows) > 1):
            return None
        held = min(math.ceil(len(rows) / 16), count_for(HELD_OUT_ROWS, rows))
        held_out, rest = rows.tensor_split([held])
        count = count_for(recipe.continued_rows(usual_rows(rows)), rows)
        continued = (
            rest[:0] if count < self.processes.size else self._generate_rows(text, count, rest)
        )
        known = known_tokens(self.plan.source, tokenizer)
        bos = next(iter(leading_bos(tokenizer)), None)
        return distill.TrainingText(rest, continued, held_out, known, bos)

    def _protect_first_token(
        self, model: OffloadedModel, firsts: Tensor | None
    ) -> tuple[dict[str, Format], list[Widened]]:
        plan, recipe = self.plan, self.plan.recipe
        if firsts is None or not plan.spare_bytes:
            return {}, []
        firsts = firsts[::4]
        measure = partial(mixed_precision.unit_sensitivity, model, firsts, recipe, None)
        kl = self._pass("Finding massive activations", len(firsts), measure)
        widened = mixed_precision.protect_first_token(
            plan.costs, kl, plan.spare_bytes, recipe.learns
        )
        return widened, [
            Widened(
                layers=[name for name, group in model.group_of.items() if group.unit == unit],
                format=format.name,
                first_token_kl=float(kl[unit]),
            )
            for unit, format in widened.items()
        ]

    def _fisher(self, model: OffloadedModel, ids: Rows) -> Tensors:
        is_first = isinstance(ids, Tensor) and ids.shape[1] == 1
        stage = "Weighing first tokens" if is_first else "Weighing tokens"
        recipe, count = self.plan.recipe, len(ids)
        if isinstance(ids, Tensor) and not (is_first or recipe.yaqa):
            wanted = count_for(weighed_rows(usual_rows(ids), self.device), ids)
            count = min(max(wanted, self.processes.size), count)
        measure = partial(measure_fisher, model, ids[:count], recipe.seed, whole_layers=recipe.yaqa)
        fisher = self._pass(stage, count, measure)
        return extended(fisher, ids) if isinstance(ids, Tensor) and count < len(ids) else fisher

    def _quantize(
        self, model: OffloadedModel, data: list[WeightedRows], structure: Structure, store: Store
    ) -> Tensors:
        """Smooths the model, and quantizes its groups into the store. Returns the norms and biases
        that smoothing changed. Any store but the run's own is for a trial."""
        recipe = self.plan.recipe
        trial = store is not self.store
        scales = store.remember(
            "smoothing", partial(self._smooth, model, data[0], structure, trial)
        )
        changed = model.rescale(scales)
        if left := sum(group.numel for group in self.plan.quantized if group.name not in store):
            advance = counter(self.progress, "Trying layers" if trial else "Calibrating", left)
            data = [x._replace(fisher=smoothing.smoothed_fisher(x.fisher, scales)) for x in data]
            quantize_layerwise(model, recipe, data, structure, store, advance, not trial)
        return changed

    def _smooth(
        self, model: OffloadedModel, data: WeightedRows, structure: Structure, trial: bool
    ) -> Tensors:
        recipe, feeds = self.plan.recipe, smoothing.smoothable(model, structure.feeds)
        scales = [
            smoothing.scales_by_rule(model, x, data.fisher, recipe.activations) for x in feeds
        ]
        if feeds and recipe.activations and not trial:
            rows = data.ids[: count_for(learned_smoothing.ROWS, data.ids) * self.processes.size]
            advance = counter(self.progress, "Smoothing", len(rows))
            scales = learned_smoothing.learn_scales(
                model, feeds, scales, rows, recipe.seed, advance
            )
        return smoothing.smoothing_changes(model, feeds, scales)

    def _sensitivity(
        self, dtype: torch.dtype, data: list[WeightedRows], structure: Structure
    ) -> Tensors:
        """GPTQ helps some layers far more than others, so a trial of it gives the errors."""
        model = self._model(dtype)
        trial = self.store.within("trial")
        rows, fisher = data[0]
        least = self.processes.size
        if self.plan.recipe.learns:
            few = WeightedRows(rows[: max(count_for(TRIAL_ROWS, rows), least)], fisher)
            self._quantize(model, [few, *data[1:]], structure, trial)
        scored = rows[-max(count_for(SENSITIVITY_ROWS, rows), least) :]
        advance = counter(self.progress, "Measuring sensitivity", len(scored))
        return mixed_precision.unit_sensitivity(model, scored, self.plan.recipe, trial, advance)

    def _distill(
        self, model: OffloadedModel, text: distill.TrainingText
    ) -> tuple[Tensors, Distillation]:
        def train() -> Tensors:
            source, recipe = self._model(model.dtype), self.plan.recipe
            return distill.distill(model, source, text, recipe, self.store, self.progress)

        trained = self.store.remember("distilled", train)
        return trained, Distillation(
            held_out_rows=len(text.held_out),
            continued_rows=len(text.continued),
            steps=int(trained.pop(distill.STEPS)),
            chosen_step=int(trained.pop(distill.STEP)),
            kl_before=float(trained.pop(distill.BEFORE)),
            kl_after=float(trained.pop(distill.AFTER)),
        )
