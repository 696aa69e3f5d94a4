"""Builds an output folder out of sight, and moves it into place only when it is whole.

An output's manifest has a fingerprint of each file that we wrote. Only a file that still matches it
is ever deleted. Any other stays, under a new name if it is in the way.
"""

import json
import os
import re
import shutil
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from nvfp4kit.checkpoint.folder import CONFIG, MANIFEST, fingerprint, read_json, replace_text
from nvfp4kit.checkpoint.headers import INDEX, PICKLE, SINGLE, has_weights, weight_map
from nvfp4kit.checkpoint.modelopt import SIDE_FILE
from nvfp4kit.checkpoint.quant_config import record_of, stated_in
from nvfp4kit.checkpoint.side_files import side_files
from nvfp4kit.distributed import ProcessGroup
from nvfp4kit.errors import CheckpointError, OutputError

KEPT = "kept"
# Loaders prefer these to the files beside them, so a stale one would change the model.
_SHADOWING = (SINGLE, INDEX, SIDE_FILE)
_PLAIN_PATH = re.compile(r"([^./][^/]*/)*[^./][^/]*")  # relative, and with no hidden part
Move = tuple[Path, Path]


def check_output(output: Path, sources: Iterable[Path], overwrite: bool, nbytes: int) -> None:
    """Refuse an output that may not or cannot be written.

    `sources` is the source's folder and then its files, which may be links into another.
    """
    try:
        _check_replaceable(output, [path.resolve() for path in sources], overwrite)
        parent = _existing_parent(output)
        if not parent.is_dir():
            raise OutputError(f"cannot write {output}: {parent} is not a folder")
        if not os.access(parent, os.W_OK | os.X_OK):
            raise OutputError(f"cannot write {output}: {parent} is not writable")
    except OSError as error:
        raise OutputError(f"cannot write {output}: {error.strerror}") from error
    free = free_disk(output)
    if 0 < free < nbytes:  # Some file systems report no size at all.
        raise OutputError(
            f"{output} needs {nbytes / 1e6:,.0f} MB, but {free / 1e6:,.0f} MB are free"
        )


def free_disk(output: Path) -> int:
    """With the room that an unfinished run for this output has taken already."""
    try:
        kept = sum(
            path.stat().st_size for path in _work_folder(output).rglob("*") if path.is_file()
        )
        return shutil.disk_usage(_existing_parent(output)).free + kept
    except OSError:
        return 0


def _existing_parent(output: Path) -> Path:
    return next(path for path in output.parents if path.exists())


def _work_folder(output: Path) -> Path:
    return output.with_name(f".{output.name}.partial")


def _check_replaceable(output: Path, sources: list[Path], overwrite: bool) -> None:
    if not output.exists():
        return
    if any(path.is_relative_to(output) for path in sources) or output.is_relative_to(sources[0]):
        raise OutputError(f"{output} is, holds or lies inside the source. Choose another output.")
    if not output.is_dir():
        raise OutputError(f"{output} already exists and is not a folder")
    if Path.cwd().is_relative_to(output):
        raise OutputError(f"{output} is or holds the current folder. Choose another output.")
    if not any(output.iterdir()):
        return
    if not overwrite:
        raise OutputError(f"{output} already exists. Pass --overwrite to replace it.")
    if (has_weights(output, SINGLE) or has_weights(output, PICKLE)) and not _manifest(output):
        raise OutputError(
            f"{output} holds a model that nvfp4kit did not write, so --overwrite will not replace "
            "it. Choose another output."
        )


def _manifest(folder: Path) -> dict[str, str]:
    """Fingerprints by name. Version 0.2.0 wrote none, so there our record in config.json vouches
    for the weights and the configs, and the side files count as changed."""
    with suppress(CheckpointError):
        listed = read_json(folder / MANIFEST).items()
        return {name: was for name, was in listed if _PLAIN_PATH.fullmatch(name)}
    with suppress(CheckpointError):
        if record_of(stated_in(read_json(folder / CONFIG))):
            names = {CONFIG, *_SHADOWING, *weight_map(folder, SINGLE).values()}
            sure = {name: fingerprint(folder / name) for name in names if (folder / name).is_file()}
            return {path.relative_to(folder).as_posix(): "" for path in side_files(folder)} | sure
    return {}


def _write_manifest(folder: Path, fingerprints: dict[str, str]) -> None:
    replace_text(folder / MANIFEST, json.dumps(fingerprints, indent=2, sort_keys=True))


def _matches(folder: Path, name: str, wanted: str | None) -> bool:
    path = folder.resolve() / name
    return path.is_file() and path.resolve() == path and fingerprint(path) == wanted


def changed_files(folder: Path) -> set[str]:
    """Those in the manifest that are gone, or no longer as we wrote them."""
    return {name for name, was in _manifest(folder).items() if not _matches(folder, name, was)}


def replace_own_text(folder: Path, name: str, text: str) -> None:
    """Write one more file of ours, or a new version of one, into a finished output."""
    if os.path.lexists(folder / name) and not _matches(folder, name, _manifest(folder).get(name)):
        _move([_backup(folder / name)])
    replace_text(folder / name, text)
    _write_manifest(folder, _manifest(folder) | {name: fingerprint(folder / name)})


def _backup(path: Path) -> Move:
    names = (path.with_name(f"{path.name}{f'.{n}' if n else ''}.bak") for n in count())
    backup = next(name for name in names if not os.path.lexists(name))
    message = f"{path} may hold changes of yours, so it is kept as {backup.name}"
    warnings.warn(message, stacklevel=2)
    return path, backup


@contextmanager
def staged(output: Path, overwrite: bool) -> Iterator[Path]:
    """Yields an empty folder, whose files become those of `output` if the block ends without error.

    Pieces in the folder KEPT beside it outlast a block that fails.
    """
    work = _work_folder(output)
    # The files being written, the whole output that they replace, and single files to delete.
    new, old, spent = work / "new", work / "old", work / "spent"

    def tidy() -> None:
        if old.exists() and not output.exists():  # A run was killed between its two renames.
            old.rename(output)
        for leftover in (new, old, spent):
            shutil.rmtree(leftover, ignore_errors=True)

    with locked(work, output):
        try:
            tidy()
            new.mkdir()
            spent.mkdir()
            yield new
            _seal(new)
            replaces = overwrite and output.exists()
            _move(_replacement(output, new, old, spent) if replaces else [(new, output)])
            if (work / KEPT).exists():  # In one rename, so that a kill leaves no part of it.
                (work / KEPT).rename(spent / KEPT)
        finally:
            tidy()
            if not any((work / KEPT).glob("*.safetensors")):
                shutil.rmtree(work / KEPT, ignore_errors=True)
                with suppress(OSError):  # Whatever else is in the folder is not ours.
                    (work / "lock").unlink()
                    work.rmdir()


@contextmanager
def locked(work: Path, output: Path) -> Iterator[None]:
    """Holds an output's work directory against other runs, and words the block's OS errors."""
    try:
        work.mkdir(parents=True, exist_ok=True)
        with FileLock(work / "lock", timeout=0):
            yield
    except Timeout:
        raise OutputError(f"another run is writing {output}") from None
    except OSError as error:
        culprit = error.filename and not Path(error.filename).is_relative_to(work)
        detail = f"{error.strerror} ({error.filename})" if culprit else error.strerror
        raise OutputError(f"cannot write {output}: {detail}") from error


def _replacement(output: Path, new: Path, old: Path, spent: Path) -> list[Move]:
    """The renames that put the new files in place of ours."""
    before, after = _manifest(output), _manifest(new)
    ours = {
        output / name
        for name in before | after
        if _matches(output, name, before.get(name)) or _matches(output, name, after.get(name))
    }
    known = {output / MANIFEST, *ours, *(parent for path in ours for parent in path.parents)}
    if all(path in known for path in output.rglob("*")):
        return [(output, old), (new, output)]
    # The user's files never leave the folder, so it changes file by file. config.json goes first
    # and comes last, so that a mix never loads, and the manifest always lists what is there.
    _write_manifest(output, before)
    doubtful = {output / name for name in (*before, *after, *_SHADOWING)} - ours
    folders = {parent for name in after for parent in Path(name).parents[:-1]}
    blocked = {output / x for x in folders if (output / x).is_symlink() or (output / x).is_file()}
    inside = {path for path in doubtful if path.parent.resolve() == path.parent}
    in_the_way = [x for x in inside | blocked if os.path.lexists(x)]
    leaving = [(path, spent / str(number)) for number, path in enumerate(ours)]
    leaving += map(_backup, sorted(in_the_way))
    leaving.sort(key=lambda move: move[0] != output / CONFIG)
    arriving = [MANIFEST, *sorted(after, key=lambda name: name == CONFIG)]
    leaving.append((output / MANIFEST, spent / MANIFEST))
    return leaving + [(new / name, output / name) for name in arriving]


def _move(moves: list[Move]) -> None:
    """All of them, or after an error none."""
    with ExitStack() as undo:
        for path, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            path.rename(target)
            undo.callback(target.rename, path)
        undo.pop_all()


@contextmanager
def staged_together(output: Path, overwrite: bool, processes: ProcessGroup) -> Iterator[Path]:
    """The main process stages the folder. The others must see the same file system."""
    with ExitStack() as stack:
        with processes.together():
            if processes.is_main:
                stack.enter_context(staged(output, overwrite))
        folder = _work_folder(output) / "new"
        with processes.together():
            if not folder.is_dir():
                raise OutputError(f"{output.parent} is not shared by all the processes")
        try:
            yield folder
        except OSError as error:
            if processes.is_main:
                raise
            raise OutputError(f"cannot write {output}: {error.strerror}") from error
        with processes.together():
            stack.close()


def _seal(folder: Path) -> None:
    """Write the manifest, and flush. A power cut could otherwise leave files with no data in them
    under the final name."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    _write_manifest(folder, {x.relative_to(folder).as_posix(): fingerprint(x) for x in files})
    for path in (*files, folder / MANIFEST):
        with path.open("r+b") as file:
            os.fsync(file.fileno())
