"""`quantize`, as a line of stages: plan, read text, estimate, calibrate, write, score."""

import json
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from nvfp4kit.arguments import StrPath, check_arguments
from nvfp4kit.checkpoint.folder import CARD
from nvfp4kit.checkpoint.hub import at_revision, is_hub_id, split_revision
from nvfp4kit.checkpoint.quant_config import DEFAULT_LAYOUT, LAYOUTS
from nvfp4kit.checkpoint.staging import KEPT, check_output, replace_own_text, staged_together
from nvfp4kit.checkpoint.store import Store, Tensors
from nvfp4kit.conversion.card import model_card
from nvfp4kit.conversion.estimate import check_memory, estimate
from nvfp4kit.conversion.plan import Plan, make_plan
from nvfp4kit.conversion.report import Report, describe
from nvfp4kit.conversion.write import write_metadata, write_weights
from nvfp4kit.distributed import ProcessGroup, local_rank, process_group
from nvfp4kit.errors import CalibrationError, InputError, NVFP4KitError, first_line
from nvfp4kit.kernels.devices import choose_device, on_device
from nvfp4kit.models.source import Source
from nvfp4kit.models.unpacked import to_quantize
from nvfp4kit.models.views import dense_view
from nvfp4kit.recipe.schema import Recipe, read_recipe
from nvfp4kit.reporting.log import RunLog, run_log
from nvfp4kit.reporting.markup import size
from nvfp4kit.reporting.progress import Progress, silent

_T = TypeVar("_T")
# The name of a text, or else strings or the model's own batches.
CalibrationData = StrPath | Iterable[Mapping[str, Any] | torch.Tensor | np.ndarray | str]

# Raised when the pieces that an unfinished run keeps change their meaning.
WORK_VERSION = 5


class _Run(NamedTuple):
    """What the caller asked for, apart from the model."""

    recipe: Recipe
    output: str  # as the caller named it
    target: Path
    overwrite: bool
    dry_run: bool
    scores: bool
    device: torch.device
    processes: ProcessGroup
    progress: Progress
    announce: Callable[[Report], object] | None
    batches: Iterable[Any] | None
    log: RunLog


@check_arguments
def quantize(
    model: StrPath,
    output: StrPath | None = None,
    *,
    revision: str | None = None,
    recipe: Recipe | StrPath = "auto",
    calibration: CalibrationData | None = None,
    calibration_rows: int | None = None,
    bits: float | None = None,
    layout: str = DEFAULT_LAYOUT.name,
    device: torch.device | str | int | None = None,
    evaluate: bool = True,
    dry_run: bool = False,
    overwrite: bool = False,
    distributed: bool = True,
    progress: Progress = silent,
    announce: Callable[[Report], object] | None = None,
) -> Report:
    """Convert a folder or hub model to a packed NVFP4 checkpoint in `output`.

    `output` defaults to `<name>-NVFP4` in the current folder, and appears only when it is whole.
    `calibration`, `calibration_rows` and `bits` replace those keys of the recipe. `calibration` may
    also be an iterable of strings, or of the model's own batches. A run that reads text and is
    stopped goes on from where it was when it is repeated. With `evaluate`, the saved
    checkpoint is then scored against the source on the built-in text. If that cannot be done, the
    report says why. `announce` is given a dry run's report before the long work starts.
    The run is logged in the file `report.log`, in `NVFP4KIT_LOG_DIR` if that is set.

    Under torchrun or accelerate launch every process must make the same call, and they divide the
    work. With `distributed=False` this process works alone.
    """
    recipe = recipe_with(recipe, calibration, calibration_rows, bits)
    if layout not in LAYOUTS:
        raise InputError(f"the layout must be {' or '.join(LAYOUTS)}, not {layout!r}")
    name = split_revision(str(model))[0] if is_hub_id(model) else model
    name = Path(os.path.abspath(name)).name  # noqa: PTH100 (resolve would follow links)
    output = f"{name}-NVFP4" if output is None else os.fspath(output)
    target = Path(output).expanduser().resolve()
    rank = local_rank() if distributed else None
    number = 0 if rank is None else int(os.environ.get("RANK", rank))
    title = f"quantize {at_revision(model, revision)} to {target}, in the layout {layout}"
    with nullcontext(RunLog()) if dry_run else run_log(target, title, number) as log:
        log.write(f"Recipe: {json.dumps(recipe.for_record())}")
        device = choose_device(device)
        if device.type == "cuda" and rank is not None:
            device = choose_device(rank)
        with on_device(device), process_group(distributed, device) as processes:
            log.uses(device, processes.size)
            with processes.together():
                stored = Source.open(at_revision(model, revision))
                exact = dense_view(stored)
                source = to_quantize(stored, exact)
            if not processes.is_main:
                progress, announce = silent, None
            run = _Run(
                recipe, output, target, overwrite, dry_run, evaluate, device, processes,
                log.watching(progress), announce, batches_in(calibration), log,
            )  # fmt: skip
            report, reason = or_uncalibrated(
                recipe, lambda chosen: _convert(make_plan(source, chosen, LAYOUTS[layout]), run)
            )
            if reason:
                report.not_calibrated = reason
        if evaluate and report.written and processes.is_main:
            _score(report, exact, run)
        _log_result(report, log)
    return report


def recipe_with(
    recipe: Recipe | StrPath, data: CalibrationData | None, rows: int | None, bits: float | None
) -> Recipe:
    text = None if data is None else "given in Python"
    if isinstance(data, str | os.PathLike):
        text = os.fspath(data)
    return read_recipe(recipe).changed(calibration=text, calibration_rows=rows, bits=bits)


def batches_in(data: CalibrationData | None) -> Iterable[Any] | None:
    if isinstance(data, str | os.PathLike):
        return None
    return [data] if isinstance(data, Mapping | torch.Tensor) else data


def or_uncalibrated(recipe: Recipe, convert: Callable[[Recipe], _T]) -> tuple[_T, str | None]:
    """The result of `convert`, and why it had to do without text, if it did."""
    try:
        return convert(recipe), None
    except CalibrationError as error:
        if not recipe.may_skip_calibration:
            raise CalibrationError(f"{error}. The recipe fast needs no calibration.") from error
        reason = str(error)
    # Outside the handler, whose traceback holds on to the failed attempt's memory.
    warnings.warn(f"using the recipe fast, because {reason}", stacklevel=4)
    return convert(recipe.without_text()), reason


def _convert(plan: Plan, run: _Run) -> Report:
    source = plan.source
    recipe = plan.recipe
    processes = run.processes
    text = None
    with processes.together():
        if recipe.needs_text:
            # This imports the runtime, which takes a while, and a data-free recipe needs none.
            from nvfp4kit.conversion.calibrate import Calibrator
            from nvfp4kit.conversion.calibration_text import read_calibration_text

            text = read_calibration_text(plan, processes, run.batches)
        needs = estimate(plan, text and text.shape, run.scores, run.target, run.device, processes)
        inputs = source.paths + ([Path(recipe.calibration)] if recipe.calibration else [])
        check_output(run.target, inputs, run.overwrite, needs.disk)
        check_memory(needs, plan)
    report = describe(plan, run.output, needs)
    report.log = log = str(run.log.path) if run.log.path else None
    run.log.write(f"Estimate: {needs.model_dump_json()}")
    if run.dry_run:
        return report
    if run.announce:
        run.announce(report)
    digest = text and text.digest
    with staged_together(run.target, run.overwrite, processes) as folder:
        store = _open_store(folder.with_name(KEPT), source, digest, run)
        changed, summary = Tensors(), None
        if text:
            calibrator = Calibrator(plan, store, run.device, processes, run.progress)
            plan, changed, summary = calibrator.run(text)
        write_weights(plan, folder, run.device, store, changed, processes, run.progress)
        report = describe(plan, run.output, needs)
        report.written, report.log = True, log
        report.calibration = summary
        if processes.is_main:
            write_metadata(plan, folder, report, digest)
    run.log.write(
        f"Wrote {size(report.whole_model.packed_bytes)}: {report.packed_layers:,} quantized layers "
        f"at {report.bits_per_weight:g} bits a weight"
    )
    return report


def _open_store(folder: Path, source: Source, digest: str | None, run: _Run) -> Store:
    """Finished pieces serve again only if all that they depend on is the same."""
    store = Store(folder, run.processes)
    facts = {
        "version of nvfp4kit": WORK_VERSION,
        "source": source.stamp,
        "recipe": run.recipe.for_record(),
        "calibration text": None if run.recipe.may_skip_calibration else digest,
        "device": run.device.type,
        "number of processes": run.processes.size,
    }
    with run.processes.together():
        if run.processes.is_main:
            store.open_for(facts, run.overwrite, run.target)
    if kept := len(list(folder.glob("*.safetensors"))):
        run.log.write(f"Resuming with {kept:,} finished piece(s)")
    return store


def _score(report: Report, source: Source, run: _Run) -> None:
    from nvfp4kit.evaluation.quality import evaluate_sources

    try:
        output = Source.open(run.target, with_adapter=False)
        report.scores = evaluate_sources(output, source, device=run.device, progress=run.progress)
    except (NVFP4KitError, torch.OutOfMemoryError) as error:
        report.not_scored = first_line(error)
    else:
        with suppress(OSError):  # The card that is there already is true, only shorter.
            replace_own_text(run.target, CARD, model_card(run.target, source, report))


def _log_result(report: Report, log: RunLog) -> None:
    if report.not_calibrated:
        log.write(f"Not calibrated: {report.not_calibrated}")
    if report.calibration:
        log.write(f"Calibration: {report.calibration.model_dump_json(exclude_defaults=True)}")
    if scores := report.scores:
        figures = {key: x for key, x in scores if isinstance(x, float)}
        log.write(f"Scores: {', '.join(f'{key} {x:.6g}' for key, x in figures.items())}")
    if report.not_scored:
        log.write(f"Not scored: {report.not_scored}")
