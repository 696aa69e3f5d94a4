"""The command group, and the one place where errors become messages."""

import sys
import warnings
from typing import Any

import click

from nvfp4kit.errors import NVFP4KitError, first_line
from nvfp4kit_cli.commands.bench import bench
from nvfp4kit_cli.commands.chat import chat
from nvfp4kit_cli.commands.compare import compare
from nvfp4kit_cli.commands.convert import convert
from nvfp4kit_cli.commands.evaluate import evaluate
from nvfp4kit_cli.commands.generate import generate
from nvfp4kit_cli.commands.inspect import inspect
from nvfp4kit_cli.commands.quantize import quantize
from nvfp4kit_cli.commands.recipes import recipes
from nvfp4kit_cli.commands.verify import verify


def _show_warning(message: Any, *_: Any) -> None:
    click.echo(f"Warning: {first_line(message)}", err=True)


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = _show_warning  # type: ignore[assignment]
                return super().invoke(ctx)
        except NVFP4KitError as error:
            raise click.ClickException(" ".join(str(error).splitlines())) from error
        except (MemoryError, RuntimeError) as error:
            torch = sys.modules.get("torch")
            on_gpu = torch is not None and isinstance(error, torch.OutOfMemoryError)
            if not (on_gpu or isinstance(error, MemoryError) or "allocate memory" in str(error)):
                raise
            raise click.ClickException(f"out of memory: {first_line(error)}") from error


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="nvfp4kit")
def main() -> None:
    """Compress models to NVFP4 and run them, still packed, on batch-invariant kernels."""


for command in (
    quantize, evaluate, compare, recipes, generate, chat, verify, inspect, convert, bench,
):  # fmt: skip
    main.add_command(command)
