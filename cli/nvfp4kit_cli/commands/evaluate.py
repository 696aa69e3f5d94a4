from typing import Any

import click

from nvfp4kit_cli import display, options


@click.command("eval")
@click.argument("checkpoint")
@click.option(
    "--reference",
    metavar="MODEL",
    help="The original model.  [default: the hub model that it was made from]",
)
@click.option("--data", metavar="FILE", help="UTF-8 text to score.  [default: a built-in sample]")
@click.option("--window", type=int, metavar="N", help="Tokens in a window.  [default: 1024]")
@click.option("--windows", type=int, metavar="N", help="Score only the first N windows.")
@options.weight_only
@options.device
@options.dtype("float32")
@options.as_json
def evaluate(checkpoint: str, as_json: bool, **settings: Any) -> None:
    """Measure the perplexity of CHECKPOINT, and its KL from the FP32 model."""
    import nvfp4kit

    with display.progress_bar() as progress:
        scores = nvfp4kit.evaluate(checkpoint, progress=progress, **settings)
    (display.show_json if as_json else display.show_scores)(scores)
    if scores.kl is None:
        click.echo("Pass --reference MODEL to compare with the original.", err=True)
