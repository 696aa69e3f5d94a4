"""Options that several commands share."""

from typing import Any

import click

device = click.option("--device", help="cpu, cuda or cuda:N.  [default: the GPU if there is one]")
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
overwrite = click.option("--overwrite", is_flag=True, help="Replace an earlier output.")
calibration = click.option(
    "--calibration",
    metavar="FILE",
    help="Text, JSON Lines or hub:NAME[:CONFIG[:SPLIT]].  [default: the model writes its own]",
)
calibration_rows = click.option(
    "--calibration-rows", type=int, metavar="N", help="Rows of 512 tokens.  [default: the recipe's]"
)
weight_only = click.option(
    "--weight-only",
    "quantize_activations",
    is_flag=True,
    callback=lambda _, __, given: not given,
    help="Do not round the activations of a W4A4 checkpoint.",
)


def dtype(default: str | None = None) -> Any:
    return click.option(
        "--dtype",
        type=click.Choice(["float32", "bfloat16", "float16"], case_sensitive=False),
        default=default,
        help=f"The type of the activations.  [default: {default or 'as in config.json'}]",
    )
