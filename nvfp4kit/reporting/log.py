"""A plain log of each run, written as it goes, so that it outlasts an error or a kill.

Logs lie in the user's state folder. An output is published, and must have the same bytes however
often its run was stopped, so it holds none.
"""

import hashlib
import logging
import os
import platform
import re
import threading
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch

from nvfp4kit.errors import NVFP4KitError
from nvfp4kit.reporting.markup import size
from nvfp4kit.reporting.progress import Progress

SAMPLE_SECONDS, REPORT_SECONDS = 0.1, 30
_PACKAGES = "nvfp4kit", "torch", "transformers", "triton", "numba"
# A hub token, and an address's credentials and query: logs get attached to bug reports.
_SECRET = re.compile(r"\bhf_\w{30,}|(?<=://)[^/\s]+(?=@)|(?<=[?&])[\w-]+=[^&\s]+")
_CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def log_path(output: Path, rank: int = 0) -> Path:
    """The same for every run that writes this output."""
    state = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "nvfp4kit")
    folder = Path(os.environ.get("NVFP4KIT_LOG_DIR") or state).expanduser().resolve()
    digest = hashlib.sha256(os.fsencode(output)).hexdigest()[:8]
    return folder / f"{output.name[:50]}-{digest}{f'.rank{rank}' if rank else ''}.log"


@dataclass
class _Span:
    name: str
    share: float = 0
    peaks: tuple[int, int] = 0, 0  # resident, and reserved on the GPU
    began: float = field(default_factory=time.monotonic)

    def __str__(self) -> str:
        resident, reserved = map(size, self.peaks)
        memory = f"peak memory {resident}" + (f", and {reserved} on the GPU" * bool(self.peaks[1]))
        return f"{time.monotonic() - self.began:,.1f} s, {memory}"


class RunLog:
    """Without a path it writes nothing."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self.run = _Span("")
        self._stage: _Span | None = None
        self._gpu: torch.device | None = None
        self._process = psutil.Process()

    def write(self, text: str) -> None:
        if not self.path:
            return
        if len(home := os.path.expanduser("~")) > 1:  # noqa: PTH111 (Path's own can raise)
            text = re.sub(rf"(?<![\w/.]){re.escape(home)}(?![\w.-])", "~", text)
        text = _CONTROLS.sub(" ", _SECRET.sub("***", text)).strip().replace("\n", "\n    ")
        # A full disk must not end the run that is being logged.
        with suppress(OSError), self.path.open("a", encoding="utf-8", errors="replace") as file:
            file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n")

    def uses(self, device: torch.device, processes: int) -> None:
        name = f"{torch.get_num_threads()} thread(s), {size(psutil.virtual_memory().total)}"
        if device.type == "cuda":
            self._gpu, card = device, torch.cuda.get_device_properties(device)
            name = f"{card.name}, {size(card.total_memory)}"
        self.write(f"Device: {device} ({name}), {processes} process(es)")

    def watching(self, progress: Progress) -> Progress:
        """`progress`, with its stages logged."""

        def report(stage: str, done: int, total: int) -> None:
            self.advance(stage, done, total)
            progress(stage, done, total)

        return report

    def advance(self, stage: str, done: int, total: int) -> None:
        if done < total and not (self._stage and self._stage.name == stage):
            self.end_stage("left")
            self._stage = _Span(stage)
            self.write(f"{stage}: began")
        if self._stage and self._stage.name == stage:
            self._stage.share = done / max(total, 1)
            if done >= total:
                self.end_stage("done")

    def end_stage(self, how: str) -> None:
        self.sample()
        if stage := self._stage:
            self._stage = None
            share = f" at {stage.share:.0%}" if stage.share < 1 else ""
            self.write(f"{stage.name}: {how}{share} after {stage}")

    def sample(self) -> None:
        """Resetting the counters of peak memory for each stage would spoil them for the caller."""
        reserved = torch.cuda.memory_reserved(self._gpu) if self._gpu else 0
        resident = self._process.memory_info().rss
        for span in filter(None, (self.run, self._stage)):
            span.peaks = max(span.peaks[0], resident), max(span.peaks[1], reserved)

    def watch(self, ended: threading.Event) -> None:
        reported = time.monotonic()
        while not ended.wait(SAMPLE_SECONDS):
            self.sample()
            if (stage := self._stage) and time.monotonic() - reported >= REPORT_SECONDS:
                reported = time.monotonic()
                self.write(f"{stage.name}: at {stage.share:.0%} after {stage}")


@contextmanager
def run_log(output: Path, title: str, rank: int = 0) -> Iterator[RunLog]:
    """Logs the block's warnings and how it ends, after those of earlier runs for this output."""
    log = RunLog(_created(output, rank))
    log.write(f"==== {title}")
    log.write(f"Versions: {', '.join(_versions())}")
    ended = threading.Event()
    watcher = threading.Thread(target=log.watch, args=[ended], daemon=True)
    watcher.start()
    try:
        with _warnings_to(log):
            yield log
    except BaseException as error:
        log.end_stage("stopped")
        expected = isinstance(error, NVFP4KitError)
        log.write(f"Error: {error if expected else traceback.format_exc()}")
        log.write(f"Failed after {log.run}")
        if log.path and not expected:
            error.add_note(f"The run's log is {log.path}")
        raise
    else:
        log.end_stage("left")
        log.write(f"Finished after {log.run}")
    finally:
        ended.set()
        watcher.join()
        log.path = None  # If runs overlap in threads, its hook for warnings may outlive it.


def _created(output: Path, rank: int) -> Path | None:
    try:
        if (path := log_path(output, rank)).is_relative_to(output):
            raise OSError(f"{path.parent} lies in the output")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
    except (OSError, RuntimeError) as error:  # The latter if the user has no home.
        warnings.warn(f"this run has no log ({error}). Set NVFP4KIT_LOG_DIR.", stacklevel=2)
        return None
    return path


def _versions() -> Iterator[str]:
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            yield f"{name} {metadata.version(name)}"
    yield f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"


@contextmanager
def _warnings_to(log: RunLog) -> Iterator[None]:
    """They are still shown wherever they were before."""
    logger, show = logging.getLogger("nvfp4kit"), warnings.showwarning

    def log_and_show(message: Any, *details: Any) -> None:
        log.write(f"Warning: {message}")
        show(message, *details)

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            log.write(f"Warning: {record.getMessage()}")
            if logger.handlers == [self] and not logging.root.handlers and logging.lastResort:
                logging.lastResort.handle(record)

    with ExitStack() as undo:
        logger.addHandler(handler := Handler(logging.WARNING))
        undo.callback(logger.removeHandler, handler)
        warnings.showwarning = log_and_show  # type: ignore[assignment]
        undo.callback(setattr, warnings, "showwarning", show)
        yield
