"""Writes a comparison as JSON, as Markdown, and as one HTML page that needs nothing else.

Plots are SVG, and show entries by their ranks, so that no user's text is drawn.
"""

import base64
import io
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib import colormaps, rc_context
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from nvfp4kit.checkpoint.staging import replace_own_text
from nvfp4kit.comparison import result
from nvfp4kit.comparison.result import Comparison
from nvfp4kit.evaluation.scores import LayerScore
from nvfp4kit.reporting.markup import escaped, markdown_table

REPORTS = "report.json", "report.md", "report.html"
_STYLE = {
    "figure.figsize": (5, 3.4), "figure.constrained_layout.use": True, "font.size": 11,
    "axes.spines.top": False, "axes.spines.right": False, "axes.grid": True, "grid.alpha": 0.25,
    "svg.hashsalt": "nvfp4kit", "text.usetex": False,
}  # fmt: skip


def write_reports(comparison: Comparison, folder: Path) -> None:
    texts = comparison.model_dump_json(indent=1), markdown(comparison), html(comparison)
    for name, text in zip(REPORTS, texts, strict=True):
        replace_own_text(folder, name, text)


def markdown(comparison: Comparison) -> str:
    parts = [f"# NVFP4 recipes for {escaped(comparison.model)}"]
    parts += [markdown_table(result.ranking(comparison)), escaped(result.method(comparison))]
    if rows := result.tasks(comparison):
        parts += ["## Tasks", markdown_table(rows)]
    for entry in comparison.entries:
        layers = entry.scores.layer_table(result.WORST_LAYERS)
        parts += [f"## {escaped(entry.name)}", markdown_table(layers)]
        parts += ["The tokens that changed most:", markdown_table(result.changed_tokens(entry))]
    return "\n\n".join(parts)


@rc_context(_STYLE)
def html(comparison: Comparison) -> str:
    plots = {
        "Size against KL": _size_against_kl(comparison),
        "Error by layer": _by_block(comparison, "Error of the outputs, %", _mean_error),
        "Sensitivity by layer": _by_block(comparison, "Share of the sensitivity, %", _total_share),
    }
    templates = Environment(
        loader=PackageLoader("nvfp4kit.comparison", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    return templates.get_template("report.html.j2").render(
        comparison=comparison, tables=result, colour=colour, plots=plots
    )


def colour(rank: int) -> str:
    return to_hex(colormaps["tab10"]((rank - 1) % 10))


def _base64_svg(figure: Figure) -> str:
    svg = io.BytesIO()
    # Without a date, the same comparison gives the same page.
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return base64.b64encode(svg.getvalue()).decode()


def _size_against_kl(comparison: Comparison) -> str:
    in_gb = any(entry.disk_bytes > 2e9 for entry in comparison.entries)
    sizes = [entry.disk_bytes / (1e9 if in_gb else 1e6) for entry in comparison.entries]
    figure = Figure()
    axes = figure.add_subplot(
        xlabel=f"Size on disk, {'GB' if in_gb else 'MB'}",
        xlim=(0.9 * min(sizes), 1.1 * max(sizes)),
        ylabel="KL from FP32",
        yscale="log",
    )
    for rank, (entry, size) in enumerate(zip(comparison.entries, sizes, strict=True), 1):
        place = size, max(entry.scores.kl or 0, 1e-9)
        axes.errorbar(*place, entry.scores.kl_error, fmt="o", color=colour(rank), capsize=3)
        offset = (13 if rank % 2 else -13, 0)  # Neighbours' labels go to opposite sides.
        axes.annotate(
            str(rank), place, offset, textcoords="offset points", ha="center", va="center"
        )
    low, high = axes.get_ylim()
    steps = (1,) if high > 300 * low else (1, 2, 5) if high > 6 * low else range(1, 10)
    axes.yaxis.set_major_locator(LogLocator(subs=steps))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    return _base64_svg(figure)


def _mean_error(layers: list[LayerScore]) -> float:
    return fmean(layer.error for layer in layers)


def _total_share(layers: list[LayerScore]) -> float:
    return sum(layer.share for layer in layers)


def _by_block(
    comparison: Comparison, label: str, measure: Callable[[list[LayerScore]], float]
) -> str:
    """A line for each entry, through the `measure` of each transformer block's layers."""
    figure = Figure()
    axes = figure.add_subplot(xlabel="Block", ylabel=label)
    for rank, entry in enumerate(comparison.entries, 1):
        blocks = defaultdict(list)
        for layer in entry.scores.layers or ():
            if number := re.search(r"\.(\d+)\.", layer.name):
                blocks[int(number[1])].append(layer)
        numbers = sorted(blocks)
        axes.plot(numbers, [100 * measure(blocks[n]) for n in numbers], ".-", color=colour(rank))
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _base64_svg(figure)
