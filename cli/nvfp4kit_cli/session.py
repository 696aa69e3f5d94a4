"""What `generate` and `chat` share: their options, the model, and why a completion ended."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import nvfp4kit
from nvfp4kit.data.files import MOST_BYTES, decode
from nvfp4kit_cli import display, options

if TYPE_CHECKING:
    from nvfp4kit.generation.requests import Completion

Settings = dict[str, Any]  # keywords of `nvfp4kit.generate`


def generating(max_new_tokens: int) -> options.Decorator:
    return options.together(
        options.revision,
        click.option(
            "--max-new-tokens", type=int, default=max_new_tokens, show_default=True, metavar="N"
        ),
        click.option("--system", metavar="TEXT", help="The chat's system prompt."),
        click.option(
            "--image", "images", multiple=True, type=click.Path(exists=True, dir_okay=False),
            help="An image for the first message. Repeat it for several.",
        ),
        click.option(
            "--temperature", type=float,
            help="Above 0, sample.  [default: 1 with --top-k, --top-p or --min-p, else greedy]",
        ),
        click.option("--top-k", type=int, metavar="K", help="Sample from the K likeliest tokens."),
        click.option(
            "--top-p", type=float, metavar="P", help="Sample from the likeliest that add up to P."
        ),
        click.option(
            "--min-p", type=float, metavar="P", help="Leave out tokens under P times the likeliest."
        ),
        click.option(
            "--repetition-penalty", type=float, default=1.0, metavar="X", help="1 is none."
        ),
        click.option(
            "--stop", multiple=True, metavar="TEXT", help="Stop at TEXT. Repeat it for several."
        ),
        click.option(
            "--draft", metavar="ngram|CHECKPOINT", help="Decode speculatively, to the same text."
        ),
        click.option("--seed", type=int, default=0, show_default=True),
        options.weight_only, options.activations, options.kv_cache,
        options.device, options.dtype(),
    )  # fmt: skip


@dataclass(frozen=True)
class Loader:
    checkpoint: str
    revision: str | None
    device: str | None
    dtype: str | None
    quantize_activations: bool
    activations: Any
    kv_cache: Any
    draft: str | None

    @classmethod
    def taken_from(cls, given: Settings) -> "Loader":
        return cls(**{field.name: given.pop(field.name) for field in fields(cls)})

    def load(self) -> tuple[Any, Any]:
        """The model, and the `draft` for `generate`."""
        model = nvfp4kit.load(
            self.checkpoint, self.device, self.dtype, revision=self.revision,
            quantize_activations=self.quantize_activations, kv_cache=self.kv_cache,
            activations=self.activations,
        )  # fmt: skip
        if self.draft is None or self.draft == "ngram":
            return model, self.draft
        return model, nvfp4kit.load(self.draft, self.device, self.dtype)


@contextmanager
def starting_up() -> Iterator[Callable[[], None]]:
    """Pauses the garbage collector until the result is called. Imports, loading and tracing make
    a million objects that stay, and its passes over them would take a sixth of the time."""
    paused = gc.isenabled()

    def started() -> None:
        nonlocal paused
        if paused:
            paused = False
            gc.freeze()  # With the next line, this moves them to the oldest generation, unvisited.
            gc.unfreeze()
            gc.enable()

    gc.disable()
    try:
        _import_model_list()
        yield started
    finally:
        started()


def _import_model_list() -> None:
    """`import transformers` reads the source of every model to list their names, and so does
    `import transformers.models`, in 0.3 s. It caches the first list, but under another path."""
    import transformers

    utils, models = transformers.utils.import_utils, Path(transformers.__file__).parent / "models"
    if scan := getattr(utils, "create_import_structure_from_path", None):
        same = {str(models / "__init__.py"): models}
        utils.create_import_structure_from_path = lambda path: scan(same.get(path, path))
        try:
            import_module("transformers.models")
        finally:
            utils.create_import_structure_from_path = scan


def standard_input(limit: int = MOST_BYTES) -> str:
    if sys.stdin is None:
        raise click.ClickException("standard input is closed")
    return decode(sys.stdin.buffer, "standard input", limit)


def show_text(text: str) -> None:
    click.echo(display.harmless(text), nl=False, color=True)


def why_it_stopped(model: Any, completion: "Completion", settings: Settings) -> str:
    from nvfp4kit.generation.text import tokenizer_of

    tokens, tokenizer = completion.tokens, tokenizer_of(model, required=True)
    assert tokenizer is not None
    if completion.finish_reason == "length" and len(tokens) == settings["max_new_tokens"]:
        reason = "that is the limit of --max-new-tokens"
    elif completion.finish_reason == "length":
        reason = "the model's context is full"
    elif found := [stop for stop in settings["stop"] if stop in tokenizer.decode(tokens)]:
        reason = f"it reached the stop string {found[0]!r}"
    else:
        reason = "the model ended its text"
    return f"Stopped after {len(tokens):,} token(s): {reason}."


def has_chat_template(model: Any) -> bool:
    from nvfp4kit.generation.text import tokenizer_of

    return bool(getattr(tokenizer_of(model, required=True), "chat_template", None))


def opening(system: str | None) -> list[dict[str, Any]]:
    return [{"role": "system", "content": system}] if system else []


def message(text: str, images: list[Path]) -> dict[str, Any]:
    """The user's turn."""
    parts = [*({"type": "image", "image": path} for path in images), {"type": "text", "text": text}]
    return {"role": "user", "content": parts if images else text}
