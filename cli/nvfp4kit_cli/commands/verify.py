from typing import Any

import click

from nvfp4kit_cli import display, options


@click.command()
@click.argument("checkpoint", type=options.PATH)
@options.revision
@click.option(
    "--tokens",
    type=int,
    default=48,
    show_default=True,
    metavar="N",
    help="The length of the test sequence.",
)
@options.activations
@options.kv_cache
@options.device
@options.dtype()
@options.as_json
def verify(checkpoint: str, as_json: bool, **settings: Any) -> None:
    """Check that the logits of CHECKPOINT never depend on the batch. Exits with 1 if they do."""
    import nvfp4kit

    with display.progress_bar() as progress:
        result = nvfp4kit.verify(checkpoint, progress=progress, **settings)
    if as_json:
        display.show_json(result)
    else:
        rows = [
            (c.name, "same bits" if c.passed else f"differs first at {c.first_difference}")
            for c in result.checks
        ]
        display.table([("Check", "Result"), *rows], left=2)
        click.echo(f"On {result.tokens} tokens; {result.dtype} on {result.device}.")
    click.get_current_context().exit(0 if result.passed else 1)
