import json
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click

import nvfp4kit
from nvfp4kit.reporting.progress import silent
from nvfp4kit_cli import display, options, session

MOST_PROMPT_BYTES = 8 << 20  # Tokenizing takes about a hundred times as much memory.


@click.command()
@click.argument("checkpoint", type=options.PATH)
@click.argument("prompt", required=False)
@click.option("--chat", is_flag=True, help="Send PROMPT through the model's chat template.")
@click.option(
    "--requests", type=options.PATH, metavar="FILE", help="Run a JSONL file of requests, or -."
)
@options.output(help="The JSONL file of their results. A run that was stopped goes on.")
@options.overwrite
@session.generating(max_new_tokens=128)
@options.as_json
def generate(
    prompt: str | None, requests: str | None, output: str | None, overwrite: bool,
    system: str | None, images: tuple[str, ...], as_json: bool, **settings: Any,
) -> None:  # fmt: skip
    """Continue PROMPT with CHECKPOINT, and stream the text. A PROMPT of - is standard input."""
    if (prompt is None) == (requests is None):
        raise click.UsageError("Give either a PROMPT or --requests FILE.")
    if requests is None and (output or overwrite):
        raise click.UsageError("-o and --overwrite are for the results of --requests.")
    if requests is not None and (images or system):
        raise click.UsageError("With --requests, put `images` and `system` in the requests.")
    loader = session.Loader.taken_from(settings)
    if requests is not None:
        from nvfp4kit_cli.batch import run_requests

        return run_requests(loader, requests, output, overwrite, settings)
    assert prompt is not None
    if prompt == "-":
        # `echo` and editors end a text with a newline, which the same text as an argument lacks.
        prompt = session.standard_input(MOST_PROMPT_BYTES).removesuffix("\n")
    if system or images:
        chat = [*session.opening(system), session.message(prompt, list(map(Path, images)))]
        return _continue(loader, chat, settings, as_json)
    _continue(loader, prompt, settings, as_json)


def _continue(
    loader: session.Loader, prompt: Any, settings: session.Settings, as_json: bool
) -> None:
    with (
        session.starting_up() as started,
        display.progress_bar() if as_json else nullcontext(silent) as bar,
    ):

        def progress(stage: str, done: int, total: int) -> None:
            if done:
                started()
            bar(stage, done, total)

        model, draft = loader.load()
        stream = None if as_json else lambda _, text: session.show_text(text)
        found = nvfp4kit.generate(
            model, prompt, draft=draft, stream=stream, progress=progress, **settings
        )
    keys = "text", "tokens", "finish_reason"
    click.echo(json.dumps({key: getattr(found, key) for key in keys}) if as_json else "")
    notes = [] if as_json else [session.why_it_stopped(model, found, settings)]
    is_plain = isinstance(prompt, str) and not settings["chat"]
    if is_plain and not found.text.strip() and session.has_chat_template(model):
        notes.append("The model has a chat template, so it may need --chat.")
    if notes:
        display.note(" ".join(notes))
