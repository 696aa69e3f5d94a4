import json
from typing import Any

import click

from nvfp4kit_cli import display, options


@click.command()
@click.argument("checkpoint", type=options.PATH)
@click.argument("prompt")
@options.revision
@click.option("--max-new-tokens", type=int, default=128, show_default=True, metavar="N")
@click.option("--chat", is_flag=True, help="Send PROMPT through the model's chat template.")
@click.option(
    "--temperature",
    type=float,
    help="Above 0, sample.  [default: 1 with --top-k or --top-p, else greedy]",
)
@click.option("--top-k", type=int, metavar="K", help="Sample from the K likeliest tokens.")
@click.option(
    "--top-p", type=float, metavar="P", help="Sample from the likeliest that add up to P."
)
@click.option(
    "--min-p", type=float, metavar="P", help="Leave out tokens under P times the likeliest."
)
@click.option("--repetition-penalty", type=float, default=1.0, metavar="X", help="1 is none.")
@click.option("--stop", multiple=True, metavar="TEXT", help="Stop at TEXT. Repeat it for several.")
@click.option("--draft", metavar="ngram|CHECKPOINT", help="Decode speculatively, to the same text.")
@click.option("--seed", type=int, default=0, show_default=True)
@options.weight_only
@options.kv_cache
@options.device
@options.dtype()
@options.as_json
def generate(
    checkpoint: str,
    prompt: str,
    revision: str | None,
    device: str | None,
    dtype: str | None,
    quantize_activations: bool,
    kv_cache: Any,
    as_json: bool,
    **settings: Any,
) -> None:
    """Continue PROMPT with CHECKPOINT, and stream the text."""
    import nvfp4kit

    model = nvfp4kit.load(
        checkpoint,
        device,
        dtype,
        revision=revision,
        quantize_activations=quantize_activations,
        kv_cache=kv_cache,
    )
    if settings["draft"] not in (None, "ngram"):
        settings["draft"] = nvfp4kit.load(settings["draft"], device, dtype)
    if as_json:
        with display.progress_bar() as progress:
            found = nvfp4kit.generate(model, prompt, progress=progress, **settings)
        click.echo(
            json.dumps({key: getattr(found, key) for key in ("text", "tokens", "finish_reason")})
        )
    else:
        nvfp4kit.generate(model, prompt, stream=_show, **settings)
        click.echo()


def _show(_: int, text: str) -> None:
    click.echo(display.harmless(text), nl=False, color=True)
