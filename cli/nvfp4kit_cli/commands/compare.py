from typing import Any

import click

import nvfp4kit
from nvfp4kit_cli import display, options


@click.command()
@click.argument("model", type=options.PATH)
@options.revision
@options.output(
    metavar="DIR",
    default="comparison",
    show_default=True,
    help="The folder for the checkpoints and the reports.",
)
@options.recipe("recipes", multiple=True, help="A recipe to convert with. Repeat it for several.")
@click.option(
    "--checkpoint",
    "checkpoints",
    multiple=True,
    type=options.PATH,
    metavar="DIR",
    help="A finished checkpoint of MODEL, from any tool. Repeat it for several.",
)
@options.calibration
@options.calibration_rows
@options.scoring
@options.device
@options.dtype("float32")
@options.as_json
def compare(model: str, output: str, as_json: bool, **settings: Any) -> None:
    """Rank recipes and checkpoints by their KL from MODEL.

    MODEL may instead be an evaluation recipe, such as eval-quick, that states the whole comparison.
    """
    from nvfp4kit.comparison import result

    with display.progress_bar() as progress:
        comparison = nvfp4kit.compare(model, output, progress=progress, **settings)
    if as_json:
        return display.show_json(comparison)
    display.table(result.ranking(comparison))
    display.paragraph(result.method(comparison))
    if rows := result.tasks(comparison):
        click.echo()
        display.table(rows, left=2)
    click.echo(f"\nWrote report.json, report.md and report.html in {output}")
