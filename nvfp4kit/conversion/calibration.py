"""The passes over text that a recipe asks for, in order. Each leaves its result in the store."""

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nvfp4kit.checkpoint.store import Store, Tensors
from nvfp4kit.conversion.plan import Plan, make_plan
from nvfp4kit.conversion.report import Calibration
from nvfp4kit.conversion.sizes import spare_bytes, unit_costs
from nvfp4kit.corpus import ROW, read_corpus, token_rows
from nvfp4kit.errors import CheckpointError, InputError
from nvfp4kit.methods import budget, distill
from nvfp4kit.methods.cache_scales import measure_cache
from nvfp4kit.methods.folding import find_folds, fold_importance
from nvfp4kit.methods.hollow import Hollow
from nvfp4kit.methods.importance import measure_importance
from nvfp4kit.methods.own_text import write_rows
from nvfp4kit.methods.sequential import count_fallbacks, quantize_in_sequence
from nvfp4kit.methods.structure import Structure, find_structure
from nvfp4kit.models.source import Source, is_causal, load_tokenizer, position_limit
from nvfp4kit.progress import Progress, counter
from nvfp4kit.recipe import Recipe

DEFAULT_ROWS = {"rtn": 32, "search": 32, "gptq": 128, "distill": 2048}
# Before distillation, GPTQ takes at most this many of the rows.
GPTQ_ROWS, MOST_HELD_OUT = 256, 32
OWN_TEXT = "text that the model wrote"


class Calibrated(NamedTuple):
    plan: Plan
    changed: Tensors  # by key, in place of what the source or the store has
    summary: Calibration


class Calibrator:
    """Making one checks the text, the model and the memory, before any long work."""

    def __init__(self, source: Source, plan: Plan, recipe: Recipe, device: torch.device) -> None:
        self._source, self._plan, self._recipe, self._device = source, plan, recipe, device
        if not is_causal(source.skeleton):
            raise InputError(
                f"{source.name} is a {type(source.skeleton).__name__}, and only causal language "
                "models can be calibrated. Use the recipe fast."
            )
        if recipe.bits is not None:
            spare_bytes(plan, source, recipe.bits)
        self._tokenizer = load_tokenizer(source.folder, source.config)
        count = recipe.calibration_rows or DEFAULT_ROWS[recipe.method]
        self._shape = count, min(ROW, position_limit(source.config))
        self.text, self._given = None, None
        if recipe.calibration:
            self.text = read_corpus(recipe.calibration, count)
            self._given = token_rows(self.text, self._tokenizer, self._shape[1], count, recipe.seed)
            vocabulary, largest = source.config.get_text_config().vocab_size, int(self._given.max())
            if largest >= vocabulary:
                raise CheckpointError(
                    f"{source.name} has {vocabulary} tokens, but its tokenizer gives {largest}"
                )
        if recipe.method == "distill":
            distill.check_memory(source, plan.groups, count, device)

    @cached_property
    def facts(self) -> dict[str, Any]:
        """What a resumed run must share with the one that it takes up."""
        files = [*self._source.shards.files, self._source.folder / "config.json"]
        return {
            "source": [[x.name, x.stat().st_size, x.stat().st_mtime_ns] for x in files],
            "recipe": self._recipe.for_record(),
            "calibration text": self.text and self.text.digest,
            "device": self._device.type,
        }

    def run(self, store: Store, progress: Progress) -> Calibrated:
        source, plan, recipe, seed = self._source, self._plan, self._recipe, self._recipe.seed
        rows = self._rows(store, progress)
        summary = Calibration(
            data=self.text.name if self.text else OWN_TEXT, rows=len(rows), tokens=rows.numel()
        )
        if recipe.bits is not None:
            plan = make_plan(source, recipe, self._spend(rows, store, progress))
        held = min(-(-len(rows) // 16), MOST_HELD_OUT, len(rows) - 1) * (recipe.method == "distill")
        held_out, rows, structure = rows[:held], rows[held:], Structure([], {})
        if recipe.learns:
            structure = find_structure(Hollow(source, plan.groups, self._device, exact=True))
        hollow, changed = Hollow(source, plan.groups, self._device), dict[str, Tensor]()
        if recipe.learns or recipe.activations:
            fitted = rows[:GPTQ_ROWS] if recipe.method == "distill" else rows
            changed = self._quantize(hollow, fitted, structure, store, progress)
            summary.fallbacks = count_fallbacks(plan.quantized, store)
        if plan.caches:
            changed |= store.remember("cache", lambda: measure_cache(hollow, rows, plan.caches))
        if held:
            steps = recipe.steps or distill.default_steps(len(rows))
            changed |= store.remember("distilled", lambda: distill.distill(
                hollow, rows, held_out, steps, recipe.activations, seed, store,
                lambda step: progress("Distilling", step, steps),
            ))  # fmt: skip
            summary.held_out_rows, summary.steps = held, steps
            summary.kl_before, summary.kl_after, summary.chosen_step = (
                changed.pop(key).item() for key in (distill.BEFORE, distill.AFTER, distill.STEP)
            )
        elif recipe.method == "distill":
            summary.fallbacks["no row to hold out, so not distilled"] = len(plan.layers)
        return Calibrated(plan, changed, summary)

    def _rows(self, store: Store, progress: Progress) -> Tensor:
        def write() -> Tensors:
            advance = counter(progress, "Writing text", self._shape[0] * self._shape[1])
            arguments = self._tokenizer, self._shape, self._recipe.seed, self._device, advance
            return {"rows": write_rows(self._source, self._plan.groups, *arguments)}

        return store.remember("text", write)["rows"] if self._given is None else self._given

    def _spend(self, rows: Tensor, store: Store, progress: Progress) -> dict[str, Any]:
        def measure() -> Tensors:
            hollow = Hollow(self._source, self._plan.groups, self._device)
            advance = counter(progress, "Measuring sensitivity", len(rows[: budget.ROWS]))
            return budget.measure_sensitivity(
                hollow, rows, recipe.activations, recipe.seed, advance
            )

        recipe, costs = self._recipe, unit_costs(self._plan, self._source)
        spare = spare_bytes(self._plan, self._source, recipe.bits or 0)
        return budget.spend(costs, store.remember("sensitivity", measure), spare)

    def _quantize(
        self, hollow: Hollow, rows: Tensor, structure: Structure, store: Store, progress: Progress
    ) -> Tensors:
        """Returns the norms and biases that smoothing changed."""

        def weigh() -> Tensors:
            advance = counter(progress, "Weighing tokens", len(rows))
            return measure_importance(hollow, rows, recipe.seed, advance)

        recipe, feeds = self._recipe, structure.feeds if self._recipe.smooth else []
        importance = store.remember("importance", weigh) if recipe.learns else {}
        folds = store.remember(
            "folds", lambda: find_folds(hollow, feeds, importance, recipe.activations)
        )
        changed, importance = hollow.fold(folds), fold_importance(importance, folds)
        groups = {
            group.name: group for group in hollow.group_of.values() if group.format != "dense"
        }
        if left := sum(group.numel for name, group in groups.items() if name not in store):
            advance = counter(progress, "Calibrating", left)
            quantize_in_sequence(
                hollow, rows, importance, structure.writers, recipe, store, advance
            )
        return changed
