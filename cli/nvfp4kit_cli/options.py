"""Options that several commands share."""

from typing import Any

import click

device = click.option("--device", help="cpu, cuda or cuda:N.  [default: the GPU if there is one]")
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def dtype(default: str | None = None) -> Any:
    return click.option(
        "--dtype",
        type=click.Choice(["float32", "bfloat16", "float16"], case_sensitive=False),
        default=default,
        help=f"The type of the activations.  [default: {default or 'as in config.json'}]",
    )
