from typing import TYPE_CHECKING, Any

import click

import nvfp4kit
from nvfp4kit.reporting import markup
from nvfp4kit_cli import display, options

if TYPE_CHECKING:
    from nvfp4kit.evaluation.scores import Scores

WORST_LAYERS = 20


@click.command("eval")
@click.argument("checkpoint", type=options.PATH)
@options.revision
@click.option(
    "--reference",
    type=options.PATH,
    metavar="MODEL",
    help="The original model.  [default: the hub model that it was made from]",
)
@options.scoring
@click.option("--layers", is_flag=True, help="Add each layer's error and sensitivity.")
@click.option(
    "--answers", type=int, metavar="N",
    help="Count the tokens that N greedy answers share with the original's before they part.",
)  # fmt: skip
@click.option(
    "--prompts", type=options.PATH, metavar="FILE",
    help="JSONL requests to answer.  [default: pieces of the text]",
)  # fmt: skip
@options.weight_only
@options.activations
@options.kv_cache
@options.device
@options.dtype("float32")
@options.as_json
def evaluate(checkpoint: str, as_json: bool, **settings: Any) -> None:
    """Measure the perplexity of CHECKPOINT, its KL from the FP32 model, and its memory."""
    with display.progress_bar() as progress:
        scores = nvfp4kit.evaluate(checkpoint, progress=progress, **settings)
    (display.show_json if as_json else _show)(scores)
    if scores.reference is None:
        click.echo("Pass --reference MODEL to compare with the original.", err=True)


def _show(scores: "Scores") -> None:
    from nvfp4kit.evaluation.scores import task_table

    display.show_scores(scores)
    if scores.kl_added is not None:
        added = markup.figure(scores.kl_added, 4, scores.kl_added_error)
        click.echo(f"\nKL added by INT8 activations: {added}")
    if len(scores.kl_by_position or ()) > 1:
        click.echo()
        display.table(scores.position_table)
    if scores.shared_tokens:
        click.echo()
        display.paragraph(scores.shared_tokens.in_words)
    if scores.memory:
        disk, resident, peak = map(markup.size, scores.memory.model_dump().values())
        click.echo(f"\nMemory: {disk} on disk, {resident} resident, {peak} at the peak of scoring.")
    if scores.layers:
        click.echo()
        display.table(scores.layer_table(WORST_LAYERS), left=2)
        if len(scores.layers) > WORST_LAYERS:
            click.echo(f"--json also gives the other {len(scores.layers) - WORST_LAYERS:,}.")
    if scores.tasks:
        click.echo()
        display.table(task_table({"NVFP4": scores}), left=2)
