"""Results go to standard output and progress to standard error. Both stay plain when piped."""

import re
import sys
import textwrap
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

import click

from nvfp4kit.reporting.markup import figure
from nvfp4kit.reporting.progress import Progress

if TYPE_CHECKING:
    from pydantic import BaseModel

    from nvfp4kit.bench.results import Benchmark
    from nvfp4kit.evaluation.scores import Scores

LOG_SECONDS = 30
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@contextmanager
def progress_bar() -> Iterator[Progress]:
    import rich.progress
    from rich.console import Console
    from rich.markup import escape

    bar = rich.progress.Progress(console=Console(stderr=True), transient=True)
    tasks: dict[str, rich.progress.TaskID] = {}

    def report(stage: str, done: int, total: int) -> None:
        if stage not in tasks:
            tasks[stage] = bar.add_task(escape(harmless(stage)))
            bar.start()
        bar.update(tasks[stage], completed=done, total=total, visible=done < total)

    try:
        yield report if sys.stderr.isatty() else _plain_lines()
    finally:
        if tasks:
            bar.stop()


def _plain_lines() -> Progress:
    """For a log: a line for every LOG_SECONDS that a stage goes on."""
    # For each stage: when it began, the work done by then, and when its last line was shown.
    stages: dict[str, tuple[float, int, float]] = {}

    def report(stage: str, done: int, total: int) -> None:
        now = time.monotonic()
        began, first, shown = stages.setdefault(stage, (now, done, now))
        if now - shown >= LOG_SECONDS and first < done < total:
            stages[stage] = began, first, now
            left = timedelta(seconds=round((now - began) * (total - done) / (done - first)))
            click.echo(f"{stage}: {done / total:.0%}, about {left} left", err=True)

    return report


def harmless(text: str) -> str:
    """A model or a checkpoint can say anything, and a terminal would obey its control codes."""
    return _CONTROLS.sub("\ufffd", text) if sys.stdout.isatty() else text


def table(rows: Sequence[Sequence[str]], left: int = 1) -> None:
    """The first row is the heading. The first `left` columns align left, and the rest right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for index, row in enumerate(rows):
        cells = [
            c.ljust(w) if i < left else c.rjust(w)
            for i, (c, w) in enumerate(zip(row, widths, strict=True))
        ]
        click.secho(harmless("  ".join(cells).rstrip()), bold=index == 0 or None)


def paragraph(text: str) -> None:
    click.echo(harmless(textwrap.fill(text, 100)))


def note(text: str) -> None:
    click.secho(_CONTROLS.sub("\ufffd", text), err=True, dim=True)


def show_json(result: "BaseModel") -> None:
    click.echo(result.model_dump_json(indent=2))


def show_scores(scores: "Scores") -> None:
    from nvfp4kit.evaluation.scores import FIRST_TOKEN, KL_COLUMNS

    rows = [["Model", "Perplexity", "KL from FP32", *KL_COLUMNS, "Top-1 agreement"]]
    ours = ["NVFP4", figure(scores.perplexity, 3, scores.perplexity_error)]
    kind = "rounded (W4A4)" if scores.rounded_activations else "weights only"
    kind = f"rounded to {scores.activations.upper()} (W4A8)" if scores.activations else kind
    notes = [f"{scores.conditions}, {kind}."]
    if scores.windows > 1:
        notes.append("± is one standard error.")
    if scores.kind != "language model":
        table([["Against FP32", "NVFP4"], *scores.output_table])
        paragraph(" ".join(notes))
        return
    if scores.kl is not None:
        rows.append(["FP32", figure(scores.reference_perplexity, 3), *[""] * 6])
        ours += scores.kl_cells
        notes.append(FIRST_TOKEN)
    if scores.kv_scales_ignored:
        notes.append("The checkpoint's KV-cache scales were not applied.")
    table([row[: len(ours)] for row in (*rows, ours)])
    paragraph(" ".join(notes))


def _figure(value: float) -> str:
    return f"{value:,.{2 if value < 10 else 1 if value < 1000 else 0}f}"


def show_benchmark(result: "Benchmark") -> None:
    """A ratio above 1 means that we do better than the peer."""
    rows = [("What", "Case", "nvfp4kit", "Of the limit", "Peers (our advantage)")]
    for timing in result.timings:
        power = 1 if timing.unit == "tokens/s" else -1
        peers = (
            f"{name} {_figure(value)} ({(timing.ours / value) ** power:.2f}x)"
            for name, value in timing.peers.items()
            if value
        )
        share = f"{timing.share_of_limit:.0%} {timing.limit}" if timing.limit else ""
        ours = f"{_figure(timing.ours)} {timing.unit}"
        rows.append((timing.name, timing.case, ours, share, ", ".join(peers)))
    table(rows, left=5)
    machine = result.machine
    click.echo(
        f"{machine.device}: moves {machine.bytes_per_second / 1e9:,.0f} GB/s, multiplies "
        f"{machine.flops_per_second / 1e12:,.2f} TFLOP/s."
    )
