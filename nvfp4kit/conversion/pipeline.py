"""`quantize`: plan, convert, publish and score."""

import os
from pathlib import Path

import torch

from nvfp4kit.checkpoint import layout
from nvfp4kit.checkpoint.folder import copy_side_files, side_files, write_json
from nvfp4kit.checkpoint.staging import check_output, staged
from nvfp4kit.conversion.plan import make_plan
from nvfp4kit.conversion.report import Report, describe
from nvfp4kit.conversion.stream import write_weights
from nvfp4kit.errors import NVFP4KitError, first_line
from nvfp4kit.kernels.devices import choose_device
from nvfp4kit.models.source import Source
from nvfp4kit.progress import Progress, silent
from nvfp4kit.recipe import Recipe, read_recipe


def quantize(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    recipe: Recipe | str | os.PathLike[str] = "fast",
    device: torch.device | str | None = None,
    evaluate: bool = True,
    dry_run: bool = False,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Report:
    """Convert a folder or hub model to a packed NVFP4 checkpoint in `output`.

    `output` defaults to `<name>-NVFP4` in the current folder, and appears only when it is whole.
    With `evaluate`, the saved checkpoint is then scored against the source on the built-in text.
    If that cannot be done, the report says why.
    """
    recipe, device = read_recipe(recipe), choose_device(device)
    source = Source.open(model)
    plan = make_plan(source)
    if output is None:
        output = f"{Path(os.path.abspath(source.name)).name}-NVFP4"  # noqa: PTH100 (keeps links)
    report = describe(plan, source.shards.entries, source.name, os.fspath(output), recipe)
    target = Path(output).expanduser().resolve()
    inputs = [source.folder, *source.shards.files, *side_files(source.folder)]
    check_output(target, inputs, overwrite, report.whole_model.packed_bytes)
    if dry_run:
        return report

    with staged(target, overwrite) as folder:
        write_weights(source.shards, plan, recipe.method, folder, device, progress)
        copy_side_files(source.folder, folder)
        quantization = layout.make_config(plan.ignored, recipe.model_dump(), source.hub_id)
        settings = {key: value for key, value in source.settings.items() if key != "_name_or_path"}
        write_json(folder / "config.json", settings | {"quantization_config": quantization})
    report.written = True
    if evaluate:
        _score(report, target, source, device, progress)
    return report


def _score(
    report: Report, target: Path, source: Source, device: torch.device, progress: Progress
) -> None:
    # Imported here, as the runtime takes a while to import and a plain conversion needs none of it.
    from nvfp4kit.evaluation.quality import evaluate

    try:
        report.scores = evaluate(target, source.folder, device=device, progress=progress)
        report.scores.reference = source.name
    except (NVFP4KitError, torch.OutOfMemoryError) as error:
        report.not_scored = first_line(error)
