"""`compare`: converts with each recipe, and scores each checkpoint against one reference pass."""

import hashlib
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from nvfp4kit import __version__
from nvfp4kit.checkpoint.store import Tensors
from nvfp4kit.comparison.render import write_reports
from nvfp4kit.comparison.request import as_list, contenders, read_request
from nvfp4kit.comparison.result import ChangedToken, Comparison, Entry
from nvfp4kit.comparison.work_directory import Given, Maker, claimed, digest, fresh_store
from nvfp4kit.data.text import read_text
from nvfp4kit.errors import check_arguments
from nvfp4kit.evaluation.quality import Scorer
from nvfp4kit.evaluation.scores import Scores
from nvfp4kit.evaluation.statistics import differ
from nvfp4kit.evaluation.tasks import split_tasks, task_facts
from nvfp4kit.evaluation.tokens import Tally
from nvfp4kit.inspection.inspect import inspect
from nvfp4kit.models.source import Source
from nvfp4kit.models.views import open_dense
from nvfp4kit.recipe.schema import Recipe
from nvfp4kit.reporting.progress import Progress, silent

CHANGED_TOKENS, CONTEXT_TOKENS = 10, 12


@check_arguments
def compare(
    model: Given,
    output: Given,
    *,
    recipes: Sequence[Recipe | Given | dict[str, Any]] | Recipe | Given | dict[str, Any] = (),
    checkpoints: Sequence[Given] | Given = (),
    calibration: Given | None = None,
    calibration_rows: int | None = None,
    data: Given | None = None,
    window: int | None = None,
    windows: int | None = None,
    stride: int | None = None,
    tasks: str | Sequence[Given] = (),
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | str = torch.float32,
    progress: Progress = silent,
) -> Comparison:
    """Rank recipes, and checkpoints from any tool, by their KL from `model` in FP32.

    `model` may instead be an evaluation recipe, whose keys the other arguments then replace.
    `output` gets each recipe's checkpoint, and report.json, report.md and report.html. A second
    call does only the work that is not there yet.
    """
    request = read_request(model, {
        "recipes": as_list(recipes), "checkpoints": [os.fspath(x) for x in as_list(checkpoints)],
        "calibration": calibration and os.fspath(calibration), "calibration_rows": calibration_rows,
        "data": data and os.fspath(data), "window": window, "windows": windows, "stride": stride,
        "tasks": split_tasks(tasks),
    })  # fmt: skip
    field, original, text = contenders(request), open_dense(request.model), read_text(request.data)
    cuts, folder = (request.window, request.windows, request.stride), Path(output).expanduser()
    scorer = Scorer(original, original, text, cuts, True, request.tasks, device, dtype)
    tokens = hashlib.sha256(torch.cat([window.ids for window in scorer.windows]).numpy().data)
    asked = [original.stamp, tokens.hexdigest(), text.name, cuts, scorer.device.type, __version__]
    with claimed(folder, original) as work:
        makers = {c.name: Maker(c, request.model, original, folder, scorer) for c in field}
        states, results = fresh_store(work / "reference", asked), fresh_store(work / "scores", None)
        entries, kls = [], {}
        for name, maker in makers.items():

            def named(stage: str, done: int, total: int, name: str = name) -> None:
                progress(f"{name}: {stage}", done, total)

            scorer.check(source := Source.open(maker.checkpoint(named)))
            key = digest([asked, source.stamp, str(scorer.dtype), task_facts(request.tasks)])
            if key not in results:
                results[key] = _packed(*scorer.score(source, True, states, named))
            scores, tally = _unpacked(results[key])
            entries.append(_entry(name, source, scores, tally, scorer))
            kls[name] = tally.kl
        entries.sort(key=lambda entry: entry.scores.kl or 0)
        for entry in entries:
            others = (other.name for other in entries if other is not entry)
            entry.within_noise_of = [
                x for x in others if not differ(kls[entry.name], kls[x], scorer.counts)
            ]
            entry.scores.reference = shown = original.hub_id or original.folder.resolve().name
        libraries = {"torch": torch.__version__, "transformers": transformers.__version__}
        comparison = Comparison(
            model=shown,
            fp32_bytes=sum(4 * entry.numel for entry in original.shards.entries.values()),
            entries=entries,
            versions={"nvfp4kit": __version__, **libraries},
        )
        write_reports(comparison, folder)
    return comparison


def _packed(scores: Scores, tally: Tally) -> Tensors:
    text = bytearray(scores.model_dump_json().encode())
    return tally._asdict() | {"scores": torch.frombuffer(text, dtype=torch.uint8)}


def _unpacked(tensors: Tensors) -> tuple[Scores, Tally]:
    return Scores.model_validate_json(tensors.pop("scores").numpy().tobytes()), Tally(**tensors)


def _entry(name: str, source: Source, scores: Scores, tally: Tally, scorer: Scorer) -> Entry:
    summary, changed, ends = inspect(source.folder), [], torch.tensor(scorer.counts).cumsum(0)
    for at in tally.kl.topk(min(CHANGED_TOKENS, len(tally.kl))).indices.tolist():
        number = int(torch.searchsorted(ends, at, right=True))
        window = scorer.windows[number].ids
        ids = window[: len(window) - int(ends[number]) + at + 1].tolist()
        changed.append(
            ChangedToken(
                context=scorer.tokenizer.decode(ids[-CONTEXT_TOKENS - 1 : -1]),
                token=scorer.tokenizer.decode(ids[-1:]),
                kl=tally.kl[at].item(),
                reference_probability=math.exp(-tally.reference_loss[at]),
                probability=math.exp(-tally.loss[at]),
            )
        )
    return Entry(
        name=name,
        recipe=summary.recipe,
        bits_per_weight=summary.bits_per_weight,
        scores=scores,
        changed_tokens=changed,
    )
