"""Tasks of lm-evaluation-harness, on a model that is loaded already."""

import hashlib
import math
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from pathlib import Path

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from nvfp4kit.arguments import StrPath
from nvfp4kit.checkpoint.store import Store
from nvfp4kit.errors import InputError, NVFP4KitError, first_line
from nvfp4kit.evaluation.scores import TaskScore
from nvfp4kit.recipe.files import is_yaml

BATCH = {"cpu": 1, "cuda": 8}
TaskNames = str | Sequence[StrPath]


def split_tasks(given: TaskNames) -> list[str]:
    listed = [given] if isinstance(given, str) else [os.fspath(item) for item in given]
    return [name.strip() for item in listed for name in item.split(",") if name.strip()]


def task_digest(names: list[str]) -> str:
    """Changes if a task does."""
    tasks = [Path(name).read_bytes() if is_yaml(name) else name for name in names]
    return hashlib.sha256(repr(tasks).encode()).hexdigest()


class Tasks:
    """Each is the name of one of the harness's tasks, or a task file. Making this checks them."""

    def __init__(self, given: TaskNames) -> None:
        try:
            from lm_eval.tasks import TaskManager
        except ModuleNotFoundError:
            raise InputError("tasks need an extra: pip install 'nvfp4kit[tasks]'") from None
        self._names = split_tasks(given)
        named = [name for name in self._names if not is_yaml(name)]
        self._manager = TaskManager(include_defaults=bool(named))
        for name in self._names:
            if not (name in self._manager.all_tasks if name in named else Path(name).is_file()):
                raise InputError(
                    f"{name} is neither a task of lm-evaluation-harness nor a task file"
                )

    def run(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[TaskScore]:
        from lm_eval import simple_evaluate
        from lm_eval.models.huggingface import HFLM

        try:
            with redirect_stdout(sys.stderr), torch.random.fork_rng([]):
                wrapped = HFLM(model, tokenizer=tokenizer, batch_size=BATCH[model.device.type])
                report = simple_evaluate(
                    wrapped, tasks=self._names, task_manager=self._manager, log_samples=False
                )
        except (NVFP4KitError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # Tasks fail in their own ways, and in those of their data sets.
            raise InputError(f"lm-evaluation-harness failed: {first_line(error)}") from error
        # The harness's keys are "METRIC,FILTER" and "METRIC_stderr,FILTER".
        return [
            TaskScore(
                task=task, metric=key.removesuffix(",none"), value=value,
                standard_error=_number(found.get(key.replace(",", "_stderr,", 1))),
            )
            for task, found in report["results"].items()
            for key, value in found.items()
            if "," in key and "_stderr," not in key and _number(value) is not None
        ]  # fmt: skip

    def add_reference(
        self,
        scores: list[TaskScore],
        load: Callable[[], PreTrainedModel],
        tokenizer: PreTrainedTokenizerBase,
        store: Store,
    ) -> None:
        def run() -> dict[str, torch.Tensor]:
            found = self.run(load(), tokenizer)
            return {
                f"{x.task}/{x.metric}": torch.tensor(x.value, dtype=torch.float64) for x in found
            }

        known = store.remember(f"tasks {task_digest(self._names)}", run)
        for score in scores:
            if (value := known.get(f"{score.task}/{score.metric}")) is not None:
                score.reference_value = value.item()


def _number(value: object) -> float | None:
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None
