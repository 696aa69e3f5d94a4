"""`quantize`: plan, convert, publish and score."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import torch

from nvfp4kit.checkpoint import quant_config
from nvfp4kit.checkpoint.folder import copy_side_files, side_files
from nvfp4kit.checkpoint.naming import Layout
from nvfp4kit.checkpoint.staging import KEPT, check_output, staged_together
from nvfp4kit.checkpoint.store import Store, Tensors
from nvfp4kit.conversion.needs import check_memory, estimate
from nvfp4kit.conversion.plan import Plan, make_plan
from nvfp4kit.conversion.report import Report, describe
from nvfp4kit.conversion.stream import write_weights
from nvfp4kit.errors import InputError, NVFP4KitError, first_line
from nvfp4kit.kernels.devices import choose_device, on_device
from nvfp4kit.models.source import Source
from nvfp4kit.models.views import open_dense
from nvfp4kit.progress import Progress, silent
from nvfp4kit.recipe import Recipe, read_recipe
from nvfp4kit.team import Team, joined_team, local_rank

if TYPE_CHECKING:
    from nvfp4kit.conversion.calibration import Calibrator


def quantize(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    recipe: Recipe | str | os.PathLike[str] = "fast",
    calibration: str | os.PathLike[str] | None = None,
    calibration_rows: int | None = None,
    bits: float | None = None,
    layout: Layout = "compressed-tensors",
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
    rank = local_rank() if distributed else None
    device = choose_device(device)
    if rank is not None and device.type == "cuda":
        device = choose_device(rank)
    with on_device(device), joined_team(distributed, device) as team:
        with team.together():
            source = open_dense(model)
            plan = make_plan(source, recipe)
            if output is None:
                output = f"{Path(os.path.abspath(source.name)).name}-NVFP4"  # noqa: PTH100 (keeps links)
            target = Path(output).expanduser().resolve()
            needs = estimate(source, plan, recipe, target, device, team.size)
            inputs = [source.folder, *source.shards.files, *side_files(source.folder)]
            inputs += [Path(recipe.calibration)] if recipe.calibration else []
            check_output(target, inputs, overwrite, needs.disk)
            calibrator = _calibrator(source, plan, recipe, device, team)
            check_memory(needs, source.name, recipe)
        summary, progress = None, progress if team.leads else silent
        if not dry_run:
            with staged_together(target, overwrite, team) as folder, torch.inference_mode(False):
                store, text = Store(folder.with_name(KEPT), team), calibrator and calibrator.text
                digest = text.digest if text else None
                with team.together():
                    if team.leads:
                        facts = _facts(source, recipe, digest, device, team)
                        store.open_for(facts, overwrite, target)
                changed: Tensors = {}
                if calibrator:
                    plan, changed, summary = calibrator.run(store, progress)
                method: Any = store if recipe.in_sequence else recipe.method
                write_weights(
                    source.shards, plan, method, changed, folder, layout, device, team, progress
                )
                if team.leads:
                    _write_side_files(source, plan, recipe, digest, folder, layout)
    report = describe(plan, source, os.fspath(output), recipe)
    report.written, report.needs, report.calibration = not dry_run, needs, summary
    if evaluate and team.leads and not dry_run:
        _score(report, target, source, device, progress)
    return report


def _facts(
    source: Source, recipe: Recipe, digest: str | None, device: torch.device, team: Team
) -> dict[str, Any]:
    """What a resumed run must share with the one that it takes up."""
    files = [*source.shards.files, source.folder / "config.json"]
    return {
        "source": [[path.name, path.stat().st_size, path.stat().st_mtime_ns] for path in files],
        "recipe": recipe.for_record(),
        "calibration text": digest,
        "device": device.type,
        "number of processes": team.size,
    }


def _write_side_files(
    source: Source, plan: Plan, recipe: Recipe, digest: str | None, folder: Path,
    layout: Layout,
) -> None:  # fmt: skip
    copy_side_files(source.folder, folder)
    record = quant_config.make_record(recipe.for_record(), source.hub_id, digest)
    settings = _untied(source.settings) if plan.unties_head else source.settings
    quant_config.write_config(folder, settings, replace(plan.scheme, record=record), layout)


def _check_layout(layout: str, recipe: Recipe) -> None:
    if layout not in get_args(Layout):
        raise InputError(f"the layout must be {' or '.join(get_args(Layout))}, not {layout!r}")
    if layout == "modelopt" and (recipe.bits is not None or "fp8" in recipe.pin.values()):
        raise InputError("FP8 layers, from bits or pin, need the layout compressed-tensors")


def _calibrator(
    source: Source, plan: Plan, recipe: Recipe, device: torch.device, team: Team
) -> "Calibrator | None":
    if not recipe.needs_text:
        return None
    # Imported here, as the runtime takes a while to import and a plain conversion needs none of it.
    from nvfp4kit.conversion.calibration import Calibrator

    return Calibrator(source, plan, recipe, device, team)


def _untied(settings: dict[str, Any]) -> dict[str, Any]:
    nested = {key: _untied(x) for key, x in settings.items() if key == "text_config" and x}
    return settings | nested | {"tie_word_embeddings": False}


def _score(
    report: Report, target: Path, source: Source, device: torch.device, progress: Progress
) -> None:
    from nvfp4kit.evaluation.quality import evaluate

    try:
        report.scores = evaluate(target, source.folder, device=device, progress=progress)
        report.scores.reference = source.name
    except (NVFP4KitError, torch.OutOfMemoryError) as error:
        report.not_scored = first_line(error)
