"""Options that several commands share."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import click
from click.shell_completion import CompletionItem

from nvfp4kit.checkpoint.quant_config import LAYOUTS

Command = Callable[..., None]
Decorator = Callable[[Command], Command]
# It checks nothing, since a hub id will do too, but shells complete it as a path.
PATH = click.Path(readable=False)

output = partial(click.option, "-o", "--output", type=PATH, metavar="OUT")
device = click.option("--device", help="cpu, cuda or cuda:N.  [default: the GPU if there is one]")
revision = click.option(
    "--revision", metavar="REV", help="A hub model's branch, tag or commit.  [default: main]"
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
overwrite = click.option("--overwrite", is_flag=True, help="Replace an earlier output.")
calibration = click.option(
    "--calibration",
    type=PATH,
    metavar="FILE",
    help="Text, JSONL, Parquet, bundled or hub:NAME[:CONFIG[:SPLIT]].  [default: the recipe's]",
)
calibration_rows = click.option(
    "--calibration-rows", type=int, metavar="N", help="Rows of 512 tokens.  [default: the recipe's]"
)
kv_cache = click.option(
    "--kv-cache",
    type=click.Choice(["fp8", "nvfp4"], case_sensitive=False),
    help="Quantize keys and values.  [default: the type of the activations]",
)
activations = click.option(
    "--activations",
    type=click.Choice(["int8"], case_sensitive=False),
    help="Run NVFP4 layers on eight-bit tensor cores: faster on many tokens, with more error.",
)
weight_only = click.option(
    "--weight-only",
    "quantize_activations",
    is_flag=True,
    callback=lambda _, __, given: not given,
    help="Do not round the activations of a W4A4 checkpoint.",
)


def together(*decorators: Decorator) -> Decorator:
    return lambda command: reduce(lambda inner, add: add(inner), reversed(decorators), command)


scoring = together(  # what to score on, and how
    click.option(
        "--data", type=PATH, metavar="FILE",
        help="Text, JSONL, Parquet or wikitext2.  [default: a built-in sample]",
    ),
    click.option(
        "--window", type=int, metavar="N", help="Tokens in a window.  [default: 1024]"
    ),
    click.option("--windows", type=int, metavar="N", help="Score only the first N windows."),
    click.option("--stride", type=int, metavar="N", help="Slide the window by N tokens."),
    click.option(
        "--tasks", multiple=True, metavar="NAME|FILE,...",
        help="Also run these tasks of lm-evaluation-harness.",
    ),
)  # fmt: skip


def complete_recipe(_: click.Context, __: click.Parameter, typed: str) -> list[CompletionItem]:
    from nvfp4kit.recipe.files import built_in

    names = [CompletionItem(name) for name in built_in(evaluations=False) if name.startswith(typed)]
    return names or [CompletionItem(typed, "file")]


recipe = partial(click.option, "--recipe", metavar="NAME|FILE", shell_complete=complete_recipe)


def layout(*more: str, **settings: Any) -> Decorator:
    choice = click.Choice([*LAYOUTS, *more], case_sensitive=False)
    return click.option("--layout", type=choice, **settings)


def dtype(default: str | None = None) -> Decorator:
    return click.option(
        "--dtype",
        type=click.Choice(["float32", "bfloat16", "float16"], case_sensitive=False),
        default=default,
        help=f"The type of the activations.  [default: {default or 'as in config.json'}]",
    )
