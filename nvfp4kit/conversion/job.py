"""One conversion: every check that needs no weights, and then the work."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from nvfp4kit.checkpoint import quant_config
from nvfp4kit.checkpoint.folder import SOURCE_CARD, copy_side_files
from nvfp4kit.checkpoint.layout import Layout
from nvfp4kit.checkpoint.staging import KEPT, check_output, staged_together
from nvfp4kit.checkpoint.store import Store, Tensors
from nvfp4kit.conversion.card import write_card
from nvfp4kit.conversion.needs import check_memory, estimate
from nvfp4kit.conversion.plan import make_plan
from nvfp4kit.conversion.report import Report, describe
from nvfp4kit.conversion.stream import write_weights
from nvfp4kit.distributed import ProcessGroup
from nvfp4kit.models.source import Source
from nvfp4kit.recipe.schema import Recipe
from nvfp4kit.reporting.progress import Progress

if TYPE_CHECKING:
    from nvfp4kit.conversion.calibration import Calibrator


class Job:
    def __init__(
        self, source: Source, output: str | os.PathLike[str] | None, recipe: Recipe, layout: Layout,
        overwrite: bool, device: torch.device, processes: ProcessGroup,
    ) -> None:  # fmt: skip
        self.source, self._recipe, self._layout, self._overwrite = source, recipe, layout, overwrite
        self._device, self._processes, self._plan = device, processes, make_plan(source, recipe)
        name = Path(os.path.abspath(source.name)).name  # noqa: PTH100 (keeps links)
        self._output = f"{name}-NVFP4" if output is None else os.fspath(output)
        self.target = Path(self._output).expanduser().resolve()
        self._needs = estimate(source, self._plan, recipe, self.target, device, processes.size)
        inputs = source.paths + ([Path(recipe.calibration)] if recipe.calibration else [])
        check_output(self.target, inputs, overwrite, self._needs.disk)
        self._calibrator: Calibrator | None = None
        self._digest = None
        if recipe.needs_text:
            # The runtime takes a while to import, and a plain conversion needs none of it.
            from nvfp4kit.conversion import calibration

            self._calibrator = calibration.Calibrator(source, self._plan, recipe, device, processes)
            self._digest = self._calibrator.text.digest if self._calibrator.text else None
        check_memory(self._needs, source.name, recipe)

    def report(self) -> Report:
        report = describe(self._plan, self.source, self._output, self._recipe)
        report.needs = self._needs
        return report

    def run(self, progress: Progress) -> Report:
        processes, recipe, summary, changed = self._processes, self._recipe, None, Tensors()
        with staged_together(self.target, self._overwrite, processes) as folder:
            store = Store(folder.with_name(KEPT), processes)
            with processes.together():
                if processes.is_main:
                    store.open_for(self._facts(), self._overwrite, self.target)
            if self._calibrator:
                with torch.inference_mode(False):
                    self._plan, changed, summary = self._calibrator.run(store, progress)
            method: Any = store if recipe.in_sequence else recipe.method
            arguments = method, changed, folder, self._layout, self._device, processes, progress
            write_weights(self.source.shards, self._plan, *arguments)
            report = self.report()
            report.written, report.calibration = True, summary
            if processes.is_main:
                self._write_side_files(folder, report)
        return report

    def _facts(self) -> dict[str, Any]:
        """What a resumed run must share with the one that it takes up."""
        return {
            "source": self.source.stamp,
            "recipe": self._recipe.for_record(),
            "calibration text": self._digest,
            "device": self._device.type,
            "number of processes": self._processes.size,
        }

    def _write_side_files(self, folder: Path, report: Report) -> None:
        source, plan = self.source, self._plan
        copy_side_files(source.folder, folder, SOURCE_CARD)
        write_card(folder, source, report)
        record = quant_config.make_record(self._recipe.for_record(), source.hub_id, self._digest)
        settings = _untied(source.settings) if plan.unties_head else source.settings
        scheme = replace(plan.scheme, record=record)
        quant_config.write_config(folder, settings, scheme, self._layout)


def _untied(settings: dict[str, Any]) -> dict[str, Any]:
    nested = {key: _untied(x) for key, x in settings.items() if key == "text_config" and x}
    return settings | nested | {"tie_word_embeddings": False}
