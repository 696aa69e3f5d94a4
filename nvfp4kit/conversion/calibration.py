"""The passes over text that a recipe asks for, in order. Each leaves its result in the store."""

from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from nvfp4kit.calibration.fisher import measure_importance
from nvfp4kit.calibration.model import OffloadedModel
from nvfp4kit.calibration.self_generated import write_rows
from nvfp4kit.calibration.structure import Structure, find_structure
from nvfp4kit.checkpoint.store import Store, Tensors
from nvfp4kit.conversion.plan import Plan, make_plan
from nvfp4kit.conversion.report import Calibration, Distillation
from nvfp4kit.conversion.sizes import spare_bytes, unit_costs
from nvfp4kit.data.rows import read_corpus, token_rows
from nvfp4kit.distributed import ProcessGroup
from nvfp4kit.errors import InputError
from nvfp4kit.methods import distill, mixed_precision
from nvfp4kit.methods.kv_scales import measure_cache
from nvfp4kit.methods.sequential import Sequence, count_fallbacks
from nvfp4kit.methods.smoothing import find_folds, fold_importance
from nvfp4kit.models.source import Source, check_tokens, is_causal, load_tokenizer, position_limit
from nvfp4kit.recipe.schema import GPTQ_ROWS, ROW, Recipe
from nvfp4kit.reporting.progress import Progress, counter

# The most rows for a trial of GPTQ under a budget of bits, and to hold out.
TRIAL_ROWS, HELD_OUT_ROWS = 64, 32
OWN_TEXT = "text that the model wrote"


class Calibrated(NamedTuple):
    plan: Plan
    changed: Tensors  # by key, in place of what the source or the store has
    summary: Calibration


class Calibrator:
    """Making one checks the text and the model, before any long work."""

    def __init__(
        self,
        source: Source,
        plan: Plan,
        recipe: Recipe,
        device: torch.device,
        processes: ProcessGroup,
    ) -> None:
        self._source, self._plan, self._recipe, self._device = source, plan, recipe, device
        if not is_causal(source.skeleton):
            raise InputError(
                f"{source.name} is a {type(source.skeleton).__name__}, and only causal language "
                "models can be calibrated. Use the recipe fast."
            )
        if recipe.bits is not None:
            spare_bytes(plan, source, recipe.bits)
        self._tokenizer = load_tokenizer(source.folder, source.config)
        count = recipe.rows
        self._shape = count, min(ROW, position_limit(source.config))
        self.text, self._given = None, None
        if recipe.calibration:
            self.text = read_corpus(recipe.calibration, count)
            self._given = token_rows(self.text, self._tokenizer, self._shape[1], count, recipe.seed)
            check_tokens(source, int(self._given.max()))
        if (
            processes.size > 1
            and (rows := count if self._given is None else len(self._given)) < 2 * processes.size
        ):
            raise InputError(
                f"{rows} calibration row(s) are too few for {processes.size} processes"
            )
        self._processes = processes

    def run(self, store: Store, progress: Progress) -> Calibrated:
        self._store, self._progress = store, progress
        plan, recipe = self._plan, self._recipe
        rows = store.remember("text", self._write)["rows"] if self._given is None else self._given
        name = self.text.name if self.text else OWN_TEXT
        summary = Calibration(data=name, rows=len(rows), tokens=rows.numel())
        held, self._fitted = 0, rows
        if recipe.method == "distill":
            held = min(-(-len(rows) // 16), HELD_OUT_ROWS, len(rows) - 1)
            self._fitted = rows[held:][:GPTQ_ROWS]
        if recipe.bits is not None:
            sensitivity = store.remember("sensitivity", self._measure_sensitivity)
            spare = spare_bytes(plan, self._source, recipe.bits)
            chosen = mixed_precision.spend(unit_costs(plan, self._source), sensitivity, spare)
            plan = make_plan(self._source, recipe, chosen)
        hollow, changed = self._quantized(plan, store, trial=False)
        if recipe.in_sequence:
            summary.fallbacks = count_fallbacks(plan.quantized, store)
        if plan.caches:
            changed |= store.remember("cache", partial(measure_cache, hollow, rows, plan.caches))
        if held:
            trained, summary.distillation = self._distill(hollow, rows[held:], rows[:held])
            changed |= trained
        elif recipe.method == "distill":
            summary.fallbacks["no row to hold out, so not distilled"] = len(plan.layers)
        return Calibrated(plan, changed, summary)

    def _write(self) -> Tensors:
        advance = counter(self._progress, "Writing text", self._shape[0] * self._shape[1])
        arguments = (
            self._tokenizer,
            self._shape,
            self._recipe.seed,
            self._device,
            self._processes,
            advance,
        )
        return {"rows": write_rows(self._source, self._plan.groups, *arguments)}

    @cached_property
    def _structure(self) -> Structure:
        if not self._recipe.learns:
            return Structure([], {})
        found = find_structure(
            OffloadedModel(self._source, self._plan.groups, self._device, exact=True)
        )
        return found if self._recipe.smooth else found._replace(feeds=[])

    def _quantized(self, plan: Plan, store: Store, trial: bool) -> tuple[OffloadedModel, Tensors]:
        """The model as smoothed, and the tensors that this changed. Groups that are quantized
        from the rows are left in the store."""
        recipe, (feeds, writers), rows = self._recipe, self._structure, self._fitted
        hollow = OffloadedModel(self._source, plan.groups, self._device, self._processes)
        if not (recipe.learns if trial else recipe.in_sequence):
            return hollow, {}

        def weigh() -> Tensors:
            advance = counter(self._progress, "Weighing tokens", len(rows))
            return measure_importance(hollow, rows, recipe.seed, advance)

        importance = self._store.remember("importance", weigh) if recipe.learns else {}
        fold = partial(find_folds, hollow, feeds, importance, recipe.activations)
        folds = store.remember("folds", fold)
        changed = hollow.fold(folds)
        if left := sum(group.numel for group in plan.quantized if group.name not in store):
            advance = counter(self._progress, "Trying layers" if trial else "Calibrating", left)
            sequence = Sequence(hollow, recipe, fold_importance(importance, folds), not trial)
            sequence.run(
                rows[: max(TRIAL_ROWS, self._processes.size)] if trial else rows,
                writers,
                store,
                advance,
            )
        return hollow, changed

    def _measure_sensitivity(self) -> Tensors:
        """GPTQ helps some layers far more than others, so a trial of it gives the errors."""
        recipe, rows, trial = (
            self._recipe,
            self._fitted[-max(mixed_precision.ROWS, self._processes.size) :],
            self._store.within("trial"),
        )
        hollow, _ = self._quantized(self._plan, trial, trial=True)
        advance = counter(self._progress, "Measuring sensitivity", len(rows))
        return mixed_precision.measure_sensitivity(hollow, rows, recipe, trial, advance)

    def _distill(
        self, hollow: OffloadedModel, rows: Tensor, held_out: Tensor
    ) -> tuple[Tensors, Distillation]:
        steps = self._recipe.steps or distill.default_steps(len(rows))

        def train() -> Tensors:
            arguments = hollow, rows, held_out, steps, self._recipe, self._store
            return distill.distill(*arguments, lambda at: self._progress("Distilling", at, steps))

        trained = self._store.remember("distilled", train)
        return trained, Distillation(
            held_out_rows=len(held_out),
            steps=steps,
            chosen_step=int(trained.pop(distill.STEP)),
            kl_before=float(trained.pop(distill.BEFORE)),
            kl_after=float(trained.pop(distill.AFTER)),
        )
