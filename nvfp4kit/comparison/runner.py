"""`compare`: converts with each recipe, and scores each checkpoint against one reference pass.

Finished work stays in the output's work directory, under a digest of all that it depends on.
"""

import hashlib
import json
import math
import os
from collections.abc import Sequence
from functools import partial
from itertools import permutations
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.types import Device

from nvfp4kit import __version__
from nvfp4kit.arguments import StrPath, check_arguments
from nvfp4kit.checkpoint.folder import CARD, read_json, replace_text
from nvfp4kit.checkpoint.hub import at_revision
from nvfp4kit.checkpoint.staging import changed_files, locked
from nvfp4kit.checkpoint.store import FACTS, Store, Tensors
from nvfp4kit.comparison.render import REPORTS, write_reports
from nvfp4kit.comparison.request import candidates, folder_name, read_request
from nvfp4kit.comparison.result import ChangedToken, Comparison, Entry
from nvfp4kit.conversion.pipeline import quantize
from nvfp4kit.data.rows import read_corpus
from nvfp4kit.data.text import read_text
from nvfp4kit.errors import OutputError
from nvfp4kit.evaluation.quality import Scorer
from nvfp4kit.evaluation.scores import Scores
from nvfp4kit.evaluation.tasks import TaskNames, split_tasks, task_digest
from nvfp4kit.evaluation.tokens import TokenScores, differ
from nvfp4kit.inspection.inspect import inspect
from nvfp4kit.models.source import Source
from nvfp4kit.models.views import open_dense
from nvfp4kit.recipe.schema import Recipe
from nvfp4kit.reporting.progress import Progress, silent

CHANGED_TOKENS, CONTEXT_TOKENS = 10, 12
WORK = ".work"
VERSIONS = {
    "nvfp4kit": __version__, "torch": torch.__version__, "transformers": transformers.__version__,
}  # fmt: skip
RecipeLike = Recipe | StrPath | dict[str, Any]


@check_arguments
def compare(
    model: StrPath,
    output: StrPath,
    *,
    revision: str | None = None,
    recipes: Sequence[RecipeLike] | RecipeLike = (),
    checkpoints: Sequence[StrPath] | StrPath = (),
    calibration: StrPath | None = None,
    calibration_rows: int | None = None,
    data: StrPath | None = None,
    window: int | None = None,
    windows: int | None = None,
    stride: int | None = None,
    tasks: TaskNames = (),
    device: Device = None,
    dtype: torch.dtype | str = torch.float32,
    progress: Progress = silent,
) -> Comparison:
    """Rank recipes, and checkpoints from any tool, by their KL from `model` in FP32.

    `model` may instead be an evaluation recipe, whose keys the other arguments then replace.
    `output` gets each recipe's checkpoint, and report.json, report.md and report.html. A second
    call does only the work that is not there yet.
    """
    request = read_request(model, {
        "recipes": _as_list(recipes), "checkpoints": [os.fspath(x) for x in _as_list(checkpoints)],
        "calibration": calibration and os.fspath(calibration), "calibration_rows": calibration_rows,
        "data": data and os.fspath(data), "window": window, "windows": windows, "stride": stride,
        "tasks": split_tasks(tasks), "revision": revision,
    })  # fmt: skip
    ranked = candidates(request)
    folder = Path(output).expanduser()
    original = open_dense(at_revision(request.model, request.revision))
    # A branch may move while the work goes on.
    pinned = at_revision(original.name, original.commit)
    text = read_text(request.data)
    scorer = Scorer(
        original, original, text, window=request.window, windows=request.windows,
        stride=request.stride, layers=True, tasks=request.tasks, device=device, dtype=dtype,
    )  # fmt: skip
    ids = hashlib.sha256(torch.cat([window.ids for window in scorer.windows]).numpy().data)
    # What a conversion depends on besides its recipe, and what the reference pass depends on.
    setting = [original.stamp, scorer.device.type, VERSIONS]
    scoring = [setting, ids.hexdigest(), text.name, request.window, request.windows, request.stride]
    model_name = original.hub_id or original.folder.resolve().name
    _check_folder(folder, original)
    with locked(folder / WORK, folder):
        states = _store(folder / WORK / "reference", scoring)
        results = _store(folder / WORK / "scores", None)
        # All are checked first, so that a mistake in the last does not wait for the others.
        conversions = {}
        for name, recipe, checkpoint in ranked:
            if recipe:
                target = folder / folder_name(name)
                conversions[name] = _Conversion(pinned, recipe, target, scorer.device, setting)
            else:
                scorer.check(Source.open(checkpoint))
        entries, kls = [], {}
        for name, recipe, checkpoint in ranked:
            named = _prefixed(progress, name)
            source = conversions[name].run(named) if recipe else Source.open(checkpoint)
            scorer.check(source)
            key = _digest([scoring, source.stamp, str(scorer.dtype), task_digest(request.tasks)])
            if key not in results:
                results[key] = _as_tensors(*scorer.score(source, True, states, named))
            scores, tokens = _from_tensors(results[key])
            scores.reference = model_name
            entries.append(_entry(name, source, scores, tokens, scorer))
            kls[name] = tokens.kl
        entries.sort(key=lambda entry: entry.scores.kl or 0)
        for entry, other in permutations(entries, 2):
            if not differ(kls[entry.name], kls[other.name], scorer.counts):
                entry.within_noise_of.append(other.name)
        fp32_bytes = sum(4 * entry.numel for entry in original.shards.entries.values())
        comparison = Comparison(
            model=model_name, fp32_bytes=fp32_bytes, entries=entries, versions=VERSIONS
        )
        write_reports(comparison, folder)
    return comparison


def _as_list(items: Any) -> list[Any]:
    return list(items) if isinstance(items, Sequence) and not isinstance(items, str) else [items]


def _prefixed(progress: Progress, name: str) -> Progress:
    return lambda stage, done, total: progress(f"{name}: {stage}", done, total)


def _check_folder(folder: Path, original: Source) -> None:
    if folder.resolve().is_relative_to(original.folder.resolve()):
        raise OutputError(f"{folder} is or lies inside the source. Choose another output.")
    if (folder / WORK / "reference" / FACTS).exists():  # A comparison has been written here.
        return
    for pattern in (*REPORTS, f"{WORK}/*.json", f"{WORK}/reference/*", f"{WORK}/scores/*"):
        for path in folder.glob(pattern):
            name = path.relative_to(folder)
            raise OutputError(f"{folder} holds a {name} from elsewhere. Choose another output.")


def _digest(facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]


def _store(folder: Path, facts: Any) -> Store:
    """It is emptied if the facts have changed."""
    store = Store(folder)
    store.open_for({"request": _digest(facts)}, True, folder)
    return store


class _Conversion:
    """A recipe's checkpoint in the output folder. The constructor checks that it can be made."""

    def __init__(
        self, model: StrPath, recipe: Recipe, target: Path, device: torch.device, setting: Any
    ) -> None:
        self._target = target
        self._stamp = target.parent / WORK / f"{target.name}.json"
        self._quantize = partial(
            quantize, model, target, recipe=recipe, device=device, evaluate=False, overwrite=True,
            distributed=False,
        )  # fmt: skip
        text = recipe.calibration and read_corpus(recipe.calibration, recipe.rows).digest
        self._facts = {"done": _digest([setting, recipe.for_record(), text])}
        if target.exists() and not self._stamp.exists():
            raise OutputError(f"{target} is from elsewhere. Rename it, or its recipe.")
        made = target.exists() and read_json(self._stamp) == self._facts
        self._is_done = made and changed_files(target) <= {CARD}
        if not self._is_done:
            self._quantize(dry_run=True)

    def run(self, progress: Progress) -> Source:
        if not self._is_done:
            replace_text(self._stamp, json.dumps({"done": None}))
            self._quantize(progress=progress)
            replace_text(self._stamp, json.dumps(self._facts))
        return Source.open(self._target, with_adapter=False)


def _as_tensors(scores: Scores, tokens: TokenScores) -> Tensors:
    text = bytearray(scores.model_dump_json().encode())
    return tokens._asdict() | {"scores": torch.frombuffer(text, dtype=torch.uint8)}


def _from_tensors(tensors: Tensors) -> tuple[Scores, TokenScores]:
    scores = Scores.model_validate_json(tensors.pop("scores").numpy().tobytes())
    return scores, TokenScores(**tensors)


def _entry(name: str, source: Source, scores: Scores, tokens: TokenScores, scorer: Scorer) -> Entry:
    summary = inspect(source.folder)
    changed = []
    ends = torch.tensor(scorer.counts).cumsum(0)
    for at in tokens.kl.topk(min(CHANGED_TOKENS, len(tokens.kl))).indices.tolist():
        number = int(torch.searchsorted(ends, at, right=True))
        window = scorer.windows[number].ids
        ids = window[: len(window) - int(ends[number]) + at + 1].tolist()
        changed.append(
            ChangedToken(
                context=scorer.tokenizer.decode(ids[-CONTEXT_TOKENS - 1 : -1]),
                token=scorer.tokenizer.decode(ids[-1:]),
                kl=tokens.kl[at].item(),
                reference_probability=math.exp(-tokens.reference_loss[at]),
                probability=math.exp(-tokens.loss[at]),
            )
        )
    return Entry(
        name=name,
        recipe=summary.recipe,
        bits_per_weight=summary.bits_per_weight,
        scores=scores,
        changed_tokens=changed,
    )
