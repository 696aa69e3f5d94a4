"""Writes a comparison as JSON, as Markdown, and as one HTML page that needs nothing else.

Plots are SVG, and show entries by their ranks, so that no user's text is drawn.
"""

import base64
import io
import re
from collections import defaultdict
from collections.abc import Callable
from importlib import resources
from pathlib import Path

from jinja2 import Environment, StrictUndefined
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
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
    "font.size": 11, "axes.spines.top": False, "axes.spines.right": False, "axes.grid": True,
    "grid.alpha": 0.25, "svg.hashsalt": "nvfp4kit", "text.usetex": False,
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
        parts += [f"## {escaped(entry.name)}", markdown_table(result.worst_layers(entry))]
        parts += ["The tokens that changed most:", markdown_table(result.changed_tokens(entry))]
    return "\n\n".join(parts)


def html(comparison: Comparison) -> str:
    drawn = {
        "Size against KL": size_against_kl(comparison),
        "Error by layer": by_layer(comparison, sensitivity=False),
        "Sensitivity by layer": by_layer(comparison, sensitivity=True),
    }
    page = (resources.files("nvfp4kit.comparison") / "report.html.j2").read_text(encoding="utf-8")
    template = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True
    ).from_string(page)
    return template.render(
        comparison=comparison,
        tables=result,
        colour=colour,
        plots={title: base64.b64encode(svg.encode()).decode() for title, svg in drawn.items()},
    )


def colour(rank: int) -> str:
    return to_hex(colormaps["tab10"]((rank - 1) % 10))


def _svg(draw: Callable[[Axes], None]) -> str:
    with rc_context(_STYLE):
        figure, text = Figure((5, 3.4), layout="constrained"), io.StringIO()
        draw(figure.subplots())
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"])
        )
    return text.getvalue()[text.getvalue().index("<svg") :]


def _logarithmic(axes: Axes, label: str) -> None:
    axes.set(yscale="log", ylabel=label)
    low, high = axes.get_ylim()
    steps = (1,) if high > 300 * low else (1, 2, 5) if high > 6 * low else tuple(range(1, 10))
    axes.yaxis.set_major_locator(LogLocator(subs=steps))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(NullFormatter())


def size_against_kl(comparison: Comparison) -> str:
    sizes = [e.scores.memory.disk_bytes if e.scores.memory else 0 for e in comparison.entries]
    unit, factor = ("GB", 1e9) if max(sizes) > 2e9 else ("MB", 1e6)

    def draw(axes: Axes) -> None:
        for rank, (entry, nbytes) in enumerate(zip(comparison.entries, sizes, strict=True), 1):
            place = nbytes / factor, max(entry.scores.kl or 0, 1e-9)
            axes.errorbar(*place, entry.scores.kl_error, fmt="o", color=colour(rank), capsize=3)
            side = 9 if rank % 2 else -9
            axes.annotate(
                str(rank),
                place,
                (side, 0),
                textcoords="offset points",
                ha="left" if side > 0 else "right",
                va="center",
            )
        axes.set(
            xlabel=f"Size on disk, {unit}",
            xlim=(0.9 * min(sizes) / factor, 1.1 * max(sizes) / factor),
        )
        _logarithmic(axes, "KL from FP32")

    return _svg(draw)


def _by_block(layers: list[LayerScore]) -> dict[int, list[LayerScore]]:
    blocks = defaultdict(list)
    for layer in layers:
        if number := re.search(r"\.(\d+)\.", layer.name):
            blocks[int(number[1])].append(layer)
    return dict(sorted(blocks.items()))


def by_layer(comparison: Comparison, sensitivity: bool) -> str:
    """For each block, its share of the `sensitivity`, or else the mean error of its layers."""

    def draw(axes: Axes) -> None:
        for rank, entry in enumerate(comparison.entries, 1):
            blocks = _by_block(entry.scores.layers or [])
            values = [
                100 * sum(x.share if sensitivity else x.error / len(own) for x in own)
                for own in blocks.values()
            ]
            axes.plot(list(blocks), values, ".-", color=colour(rank))
        axes.set(
            xlabel="Block",
            ylabel="Share of the sensitivity, %" if sensitivity else "Error of the outputs, %",
        )
        axes.set_ylim(bottom=0)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))

    return _svg(draw)
