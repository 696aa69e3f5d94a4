"""`quantize`: convert, and then score."""

import os
from contextlib import suppress
from pathlib import Path

import torch

from nvfp4kit.checkpoint.quant_config import LAYOUTS
from nvfp4kit.conversion.card import write_card
from nvfp4kit.conversion.job import Job
from nvfp4kit.conversion.report import Report
from nvfp4kit.distributed import local_rank, process_group
from nvfp4kit.errors import InputError, NVFP4KitError, first_line
from nvfp4kit.kernels.devices import choose_device, on_device
from nvfp4kit.models.source import Source
from nvfp4kit.models.views import open_dense
from nvfp4kit.recipe.schema import Recipe, read_recipe
from nvfp4kit.reporting.progress import Progress, silent


def quantize(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    recipe: Recipe | str | os.PathLike[str] = "fast",
    calibration: str | os.PathLike[str] | None = None,
    calibration_rows: int | None = None,
    bits: float | None = None,
    layout: str = "compressed-tensors",
    device: torch.device | str | None = None,
    evaluate: bool = True,
    dry_run: bool = False,
    overwrite: bool = False,
    distributed: bool = True,
    progress: Progress = silent,
) -> Report:
    """Convert a folder or hub model to a packed NVFP4 checkpoint in `output`.

    `output` defaults to `<name>-NVFP4` in the current folder, and appears only when it is whole.
    `calibration`, `calibration_rows` and `bits` replace those keys of the recipe. A run that reads
    text and is stopped goes on from where it was when it is repeated. With `evaluate`, the saved
    checkpoint is then scored against the source on the built-in text. If that cannot be done, the
    report says why.

    Under torchrun or accelerate launch every process must make the same call, and they divide the
    work. With `distributed=False` this process works alone.
    """
    given = None if calibration is None else os.fspath(calibration)
    recipe = read_recipe(recipe).changed(
        calibration=given, calibration_rows=calibration_rows, bits=bits
    )
    _check_layout(layout, recipe)
    rank, device = local_rank() if distributed else None, choose_device(device)
    if rank is not None and device.type == "cuda":
        device = choose_device(rank)
    with on_device(device), process_group(distributed, device) as processes:
        with processes.together():
            job = Job(
                open_dense(model), output, recipe, LAYOUTS[layout], overwrite, device, processes
            )
        report = job.report() if dry_run else job.run(progress if processes.is_main else silent)
    if evaluate and processes.is_main and not dry_run:
        _score(report, job.target, job.source, device, progress)
    return report


def _check_layout(layout: str, recipe: Recipe) -> None:
    if layout not in LAYOUTS:
        raise InputError(f"the layout must be {' or '.join(LAYOUTS)}, not {layout!r}")
    if layout == "modelopt" and (recipe.bits is not None or "fp8" in recipe.pin.values()):
        raise InputError("FP8 layers, from bits or pin, need the layout compressed-tensors")


def _score(
    report: Report, target: Path, source: Source, device: torch.device, progress: Progress
) -> None:
    from nvfp4kit.evaluation.quality import evaluate

    try:
        report.scores = evaluate(target, source.folder, device=device, progress=progress)
        report.scores.reference = source.name
    except (NVFP4KitError, torch.OutOfMemoryError) as error:
        report.not_scored = first_line(error).replace(str(source.folder), source.name)
    else:
        with suppress(OSError):  # The card that is there already is true, only shorter.
            write_card(target, source, report)
