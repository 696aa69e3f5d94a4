"""Writes a comparison as JSON, as Markdown, and as one HTML page that needs nothing else."""

import base64
from importlib import resources
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from nvfp4kit.checkpoint.folder import replace_text
from nvfp4kit.comparison import plots, tables
from nvfp4kit.comparison.result import Comparison
from nvfp4kit.reporting.markup import escaped, markdown_table

REPORTS = "report.json", "report.md", "report.html"


def write_reports(comparison: Comparison, folder: Path) -> None:
    texts = comparison.model_dump_json(indent=1), markdown(comparison), html(comparison)
    for name, text in zip(REPORTS, texts, strict=True):
        replace_text(folder / name, text)


def markdown(comparison: Comparison) -> str:
    parts = [f"# NVFP4 recipes for {escaped(comparison.model)}"]
    parts += [markdown_table(tables.ranking(comparison)), escaped(tables.method(comparison))]
    if rows := tables.tasks(comparison):
        parts += ["## Tasks", markdown_table(rows)]
    for entry in comparison.entries:
        parts += [f"## {escaped(entry.name)}", markdown_table(tables.worst_layers(entry))]
        parts += ["The tokens that changed most:", markdown_table(tables.changed_tokens(entry))]
    return "\n\n".join(parts)


def html(comparison: Comparison) -> str:
    drawn = {
        "Size against KL": plots.size_against_kl(comparison),
        "Error by layer": plots.by_layer(comparison, damage=False),
        "Damage by layer": plots.by_layer(comparison, damage=True),
    }
    page = (resources.files("nvfp4kit.comparison") / "report.html.j2").read_text(encoding="utf-8")
    template = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True
    ).from_string(page)
    return template.render(
        comparison=comparison,
        tables=tables,
        colour=plots.colour,
        plots={title: base64.b64encode(svg.encode()).decode() for title, svg in drawn.items()},
    )
