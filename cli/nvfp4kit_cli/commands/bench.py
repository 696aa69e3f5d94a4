import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

from nvfp4kit.checkpoint.hub import at_revision
from nvfp4kit_cli import display, options

_output = click.option(
    "-o", "--output", type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Also write the result to this JSON file.",
)  # fmt: skip
_no_compile = click.option(
    "--no-compile", is_flag=True, help="Leave out torch.compile, which is slow to start."
)


@click.group()
def bench() -> None:
    """Time kernels, layers and whole models beside torch."""


def _run(work: Callable[..., Any], device: str | None, output: Path | None, as_json: bool) -> None:
    from nvfp4kit.kernels.devices import choose_device, on_device

    if output and not output.parent.is_dir():
        raise click.ClickException(f"cannot write {output}: {output.parent} is not a folder")
    chosen = choose_device(device)
    with display.progress_bar() as progress, on_device(chosen):
        result = work(device=chosen, progress=progress)
    (display.show_json if as_json else display.show_benchmark)(result)
    if output:
        try:
            output.write_text(result.model_dump_json(indent=1) + "\n", encoding="utf-8")
        except OSError as error:
            raise click.ClickException(f"cannot write {output}: {error.strerror}") from error


@bench.command()
@_no_compile
@options.device
@_output
@options.as_json
def kernels(no_compile: bool, **shared: Any) -> None:
    """Softmax, norms, reductions and attention."""
    from nvfp4kit.bench.kernels import bench_kernels

    _run(lambda **where: bench_kernels(compiled=not no_compile, **where), **shared)


@bench.command()
@click.argument("shapes", nargs=-1)
@click.option(
    "--rows", type=int, multiple=True, metavar="M", help="Rows of the input. Repeat it for several."
)
@click.option(
    "--activations", type=click.Choice(["int8", "nvfp4"]),
    help="Quantize the inputs too. On Blackwell, nvfp4 checks and times the FP4 tensor cores.",
)  # fmt: skip
@options.dtype("bfloat16")
@options.device
@_output
@options.as_json
def layers(
    shapes: tuple[str, ...], rows: tuple[int, ...], activations: str | None, dtype: str,
    **shared: Any,
) -> None:  # fmt: skip
    """The packed matmul.

    Each of SHAPES is NxK, or a named model such as llama-3.1-8b (the default).
    """
    from nvfp4kit.bench.layers import bench_layers
    from nvfp4kit.bench.shapes import layer_shapes
    from nvfp4kit.kernels.devices import choose_dtype

    sizes = []
    for shape in shapes or ("llama-3.1-8b",):
        given = re.fullmatch(r"(\d{1,9})x(\d{1,9})", shape.lower())
        sizes += [(int(given[1]), int(given[2]))] if given else layer_shapes(shape)
    work = partial(bench_layers, sizes, rows, dtype=choose_dtype(dtype), activations=activations)
    _run(work, **shared)


@bench.command()
@click.argument("model")
@options.revision
@click.option(
    "--batch",
    type=int,
    multiple=True,
    default=(1, 16),
    show_default=True,
    metavar="N",
    help="Sequences at once.",
)
@_no_compile
@options.device
@_output
@options.as_json
def model(
    model: str, revision: str | None, batch: tuple[int, ...], no_compile: bool, **shared: Any
) -> None:
    """Loading, prefill and generation.

    MODEL is a checkpoint, or a named shape such as llama-3.1-8b with random weights.
    """
    from nvfp4kit.bench.models import bench_model

    model = str(at_revision(model, revision))
    _run(
        lambda **where: bench_model(model, batches=batch, compiled=not no_compile, **where),
        **shared,
    )


@bench.command()
@click.argument("model")
@options.revision
@click.option(
    "--load", "names", multiple=True, metavar="NAME",
    help="one, many, offline, mixed, queue, top-p, prefill, samples, draft or long. Repeat it for "
    "several.",
)  # fmt: skip
@click.option(
    "--variant", type=click.Choice(["lora", "fp8"]),
    help="Add a rank-16 LoRA to q, v and down, or make attention and down_proj FP8.",
)  # fmt: skip
@options.activations
@options.kv_cache
@options.device
@_output
@options.as_json
def loads(
    model: str,
    revision: str | None,
    names: tuple[str, ...],
    variant: str | None,
    activations: Any,
    kv_cache: Any,
    **shared: Any,
) -> None:
    """The engine under loads of many requests.

    MODEL is a checkpoint, or a named shape with random weights. On a CPU the default is the load
    `one`, and on a GPU all but `offline` and `queue`.
    """
    from nvfp4kit.bench.loads import bench_loads

    model = str(at_revision(model, revision))
    _run(partial(bench_loads, model, names, variant, kv_cache, activations=activations), **shared)
