"""Builds an output folder out of sight, and moves it into place only when it is whole."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from nvfp4kit.checkpoint.folder import read_json
from nvfp4kit.checkpoint.quant_config import stated_in
from nvfp4kit.distributed import ProcessGroup
from nvfp4kit.errors import CheckpointError, OutputError

KEPT = "kept"


def check_output(output: Path, sources: Iterable[Path], overwrite: bool, nbytes: int) -> None:
    """Refuse an output that may not or cannot be written.

    `sources` is the source's folder and then its files, which may be links into another.
    """
    try:
        _check_replaceable(output, [path.resolve() for path in sources], overwrite)
        parent = next(path for path in output.parents if path.exists())
        if not parent.is_dir():
            raise OutputError(f"cannot write {output}: {parent} is not a folder")
        if not os.access(parent, os.W_OK | os.X_OK):
            raise OutputError(f"cannot write {output}: {parent} is not writable")
    except OSError as error:
        raise OutputError(f"cannot write {output}: {error.strerror}") from error
    # Some file systems report no size at all.
    if 0 < (free := free_disk(output)) < nbytes:
        raise OutputError(
            f"{output} needs {nbytes / 1e6:,.0f} MB, but {free / 1e6:,.0f} MB are free"
        )


def free_disk(output: Path) -> int:
    """With the room that an unfinished run for this output has taken already."""
    try:
        kept = sum(
            path.stat().st_size for path in _work_folder(output).rglob("*") if path.is_file()
        )
        return shutil.disk_usage(next(path for path in output.parents if path.exists())).free + kept
    except OSError:
        return 0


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
    precious = any(p.is_dir() or p.suffix in (".safetensors", ".bin") for p in output.iterdir())
    if precious and not _is_quantized(output):
        raise OutputError(
            f"{output} holds folders or weights and is not a quantized checkpoint, so "
            "--overwrite will not delete it"
        )


def _is_quantized(folder: Path) -> bool:
    try:
        return bool(stated_in(read_json(folder / "config.json")))
    except CheckpointError:
        return False


@contextmanager
def staged(output: Path, overwrite: bool) -> Iterator[Path]:
    """Yields an empty folder, which becomes `output` if the block ends without an error.

    Pieces in the folder KEPT beside it outlast a block that fails.
    """
    work = _work_folder(output)
    new, old, spent = work / "new", work / "old", work / "spent"
    try:
        work.mkdir(parents=True, exist_ok=True)
        with FileLock(work / "lock", timeout=0):
            try:
                # A run that was killed between its two renames left the earlier output here.
                if old.exists() and not output.exists():
                    old.rename(output)
                for leftover in (new, old, spent):
                    shutil.rmtree(leftover, ignore_errors=True)
                new.mkdir()
                yield new
                _flush(new)
                if overwrite and output.exists():
                    output.rename(old)
                new.rename(output)
                if (work / KEPT).exists():  # At one stroke, so that a kill leaves no part of it.
                    (work / KEPT).rename(spent)
            finally:
                if old.exists() and not output.exists():
                    old.rename(output)
                resumable = any((work / KEPT).glob("*.safetensors"))
                shutil.rmtree(new if resumable else work, ignore_errors=True)
    except Timeout:
        raise OutputError(f"another run is writing {output}") from None
    except OSError as error:
        culprit = error.filename and not Path(error.filename).is_relative_to(work)
        detail = f"{error.strerror} ({error.filename})" if culprit else error.strerror
        raise OutputError(f"cannot write {output}: {detail}") from error


@contextmanager
def staged_together(output: Path, overwrite: bool, processes: ProcessGroup) -> Iterator[Path]:
    """The leader stages the folder. The others must see the same file system."""
    with ExitStack() as stack:
        with processes.together():
            if processes.is_main:
                stack.enter_context(staged(output, overwrite))
        with processes.together():
            if not (folder := _work_folder(output) / "new").is_dir():
                raise OutputError(f"{output.parent} is not shared by all the processes")
        try:
            yield folder
        except OSError as error:
            if processes.is_main:
                raise
            raise OutputError(f"cannot write {output}: {error.strerror}") from error
        with processes.together():
            stack.close()


def _flush(folder: Path) -> None:
    """Without this, a power cut could leave the final name on files with no data in them."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
