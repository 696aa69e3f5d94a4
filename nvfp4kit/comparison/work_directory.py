"""The output folder of a comparison, and the finished work in it that a second run can use."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from nvfp4kit.checkpoint.folder import read_json, write_json
from nvfp4kit.checkpoint.store import Store
from nvfp4kit.comparison.render import REPORTS
from nvfp4kit.comparison.request import Contender, folder_name
from nvfp4kit.conversion.pipeline import quantize
from nvfp4kit.data.rows import read_corpus
from nvfp4kit.errors import OutputError
from nvfp4kit.evaluation.quality import Scorer
from nvfp4kit.models.source import Source
from nvfp4kit.reporting.progress import Progress

WORK = ".work"
Given = str | os.PathLike[str]


@contextmanager
def claimed(folder: Path, original: Source) -> Iterator[Path]:
    """The folder for unfinished work. Its being there is what marks the reports as ours."""
    work = folder / WORK
    if folder.resolve().is_relative_to(original.folder.resolve()):
        raise OutputError(f"{folder} is or lies inside the source. Choose another output.")
    if not work.exists() and (theirs := [name for name in REPORTS if (folder / name).exists()]):
        raise OutputError(f"{folder} holds a {theirs[0]} from elsewhere. Choose another output.")
    try:
        work.mkdir(parents=True, exist_ok=True)
        with FileLock(work / "lock", timeout=0):
            yield work
    except Timeout:
        raise OutputError(f"another run is writing {folder}") from None
    except OSError as error:
        raise OutputError(f"cannot write {folder}: {error.strerror}") from error


def digest(facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]


def fresh_store(folder: Path, facts: Any) -> Store:
    store = Store(folder)
    store.open_for({"request": digest(facts)}, True, folder)
    return store


class Maker:
    """Making one checks a contender, so that a mistake in the last does not wait for the others."""

    def __init__(
        self, contender: Contender, model: str, original: Source, folder: Path, scorer: Scorer
    ) -> None:
        (name, self._recipe, self._given), self._model = contender, model
        if self._recipe is None:
            scorer.check(Source.open(self._given or ""))
            return
        recipe, self._device = self._recipe, scorer.device
        self._target = folder / folder_name(name)
        self._stamp = folder / WORK / f"{folder_name(name)}.json"
        text = recipe.calibration and read_corpus(recipe.calibration, recipe.rows).digest
        self._facts = digest([original.stamp, recipe.for_record(), text])
        self._before = read_json(self._stamp) if self._stamp.exists() else {}
        if self._target.exists() and not self._before:
            raise OutputError(f"{self._target} is from elsewhere. Rename it, or the recipe {name}.")
        if not self._is_done:
            self._quantize(dry_run=True)

    @property
    def _is_done(self) -> bool:
        return self._before == {"done": self._facts} and self._target.exists()

    def _quantize(self, **options: Any) -> None:
        options |= {"recipe": self._recipe, "device": self._device, "distributed": False}
        quantize(self._model, self._target, evaluate=False, overwrite=True, **options)

    def checkpoint(self, progress: Progress) -> Given:
        if self._given:
            return self._given
        if not self._is_done:
            write_json(self._stamp, {"done": None})
            self._quantize(progress=progress)
            write_json(self._stamp, {"done": self._facts})
        return self._target
