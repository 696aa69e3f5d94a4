from typing import Any

import click

from nvfp4kit_cli import display, options


@click.command()
@click.argument("model")
@click.option("-o", "--output", metavar="OUT", help="The folder to write.  [default: NAME-NVFP4]")
@click.option(
    "--recipe",
    metavar="NAME|FILE",
    default="fast",
    show_default=True,
    help="fast, rtn or a YAML file.",
)
@options.device
@click.option("--no-eval", is_flag=True, help="Do not measure perplexity and KL afterwards.")
@click.option(
    "--dry-run", is_flag=True, help="Check everything and print the sizes, but write nothing."
)
@click.option("--overwrite", is_flag=True, help="Replace an earlier output.")
@options.as_json
def quantize(model: str, output: str | None, no_eval: bool, as_json: bool, **settings: Any) -> None:
    """Convert MODEL, a folder or a hub id, to a packed NVFP4 checkpoint."""
    import nvfp4kit

    with display.progress_bar() as progress:
        report = nvfp4kit.quantize(
            model, output, evaluate=not no_eval, progress=progress, **settings
        )
    (display.show_json if as_json else _show)(report)


def _show(report: Any) -> None:
    rows: list[tuple[str, ...]] = [("Size", "FP32", "Source", "Packed", "vs FP32", "vs source")]
    layers = f"{report.packed_layers:,} quantized layers"
    for name, sizes in ((layers, report.quantized_layers), ("Whole model", report.whole_model)):
        fp32, source, packed = sizes.fp32_bytes, sizes.source_bytes, sizes.packed_bytes
        rows.append(
            (
                name,
                *map(display.size, (fp32, source, packed)),
                f"{fp32 / packed:.2f}x",
                f"{source / packed:.2f}x",
            )
        )
    display.table(rows)
    click.echo()
    dense = [
        (kept.reason, kept.tensors[0], f"{len(kept.tensors):,}", display.size(kept.bytes))
        for kept in report.left_dense
    ]
    display.table([("Left dense", "Such as", "Tensors", "Size"), *dense], left=2)
    click.echo()
    if report.scores:
        display.show_scores(report.scores)
        click.echo()
    elif report.not_scored:
        click.echo(f"Not scored: {report.not_scored}\n")
    click.echo(f"Wrote {report.output}" if report.written else f"Would write {report.output}")
