import json
from typing import TYPE_CHECKING

import click

import nvfp4kit
from nvfp4kit.reporting.markup import size
from nvfp4kit_cli import display, options

if TYPE_CHECKING:
    from nvfp4kit.inspection.inspect import Summary

MOST_LINES = 12


@click.command()
@click.argument("checkpoint", type=options.PATH)
@options.revision
@click.option(
    "--check",
    is_flag=True,
    help="Also read the scales, and exit with 1 if a server could go wrong in silence.",
)
@options.as_json
def inspect(checkpoint: str, revision: str | None, check: bool, as_json: bool) -> None:
    """Describe CHECKPOINT, from any tool, by its headers."""
    summary = nvfp4kit.inspect(checkpoint, revision=revision, check=check)
    (display.show_json if as_json else _show)(summary)
    click.get_current_context().exit(1 if summary.problems else 0)


def _show(summary: "Summary") -> None:
    layers = f"{summary.nvfp4_layers:,} in NVFP4, {summary.fp8_layers:,} in FP8"
    total, quantized = map(size, (summary.total_bytes, summary.quantized_bytes))
    source = f", from {summary.source}" if summary.source else ""
    source += f"@{summary.source_revision}" if summary.source_revision else ""
    facts = [
        ("Checkpoint", summary.checkpoint),
        ("Model", summary.model_type + source),
        ("Layout", summary.layout),
        ("Recipe", json.dumps(summary.recipe) if summary.recipe else "not recorded"),
        ("Activations", "rounded (W4A4)" if summary.rounds_activations else "not rounded"),
        ("KV-cache scales", "yes" if summary.kv_cache_scales else "no"),
        ("Layers", f"{layers}, at {summary.bits_per_weight:.2f} bits a weight"),
        ("Size", f"{total}, of which {quantized} quantized"),
    ]
    display.table(facts, left=2)
    click.echo()
    rows = [(x.name, f"{x.tensors:,}", size(x.bytes)) for x in summary.dense[:MOST_LINES]]
    if rest := summary.dense[MOST_LINES:]:
        count, nbytes = sum(x.tensors for x in rest), sum(x.bytes for x in rest)
        rows.append(("others", f"{count:,}", size(nbytes)))
    display.table([("Dense", "Tensors", "Size"), *rows])
    if summary.problems is not None:
        click.echo()
        lines = [f"Problem: {problem}" for problem in summary.problems]
        click.echo(display.harmless("\n".join(lines) or "No problem found."))
