import json
from typing import Any

import click

import nvfp4kit
from nvfp4kit_cli import display, options


@click.command()
@click.argument("checkpoint", type=options.PATH)
@options.revision
@options.output(required=True, help="The folder to write.")
@options.layout(
    "dense", required=True, help="dense is an ordinary checkpoint of the decoded weights."
)
@options.overwrite
@options.as_json
def convert(checkpoint: str, output: str, as_json: bool, **settings: Any) -> None:
    """Write CHECKPOINT in another layout, without rounding again."""
    with display.progress_bar() as progress:
        nvfp4kit.convert(checkpoint, output, progress=progress, **settings)
    result = {"output": output, "layout": settings["layout"]}
    click.echo(json.dumps(result) if as_json else f"Wrote {output}")
