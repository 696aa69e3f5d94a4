import os
from typing import TYPE_CHECKING, Any

import click

import nvfp4kit
from nvfp4kit.checkpoint.quant_config import DEFAULT_LAYOUT
from nvfp4kit.reporting.markup import duration, size
from nvfp4kit_cli import display, options

if TYPE_CHECKING:
    from nvfp4kit.conversion.report import Calibration, Report

LONG_SECONDS = 120


@click.command()
@click.argument("model", type=options.PATH)
@options.revision
@options.output(help="The folder to write.  [default: NAME-NVFP4]")
@options.recipe(
    default="auto",
    show_default=True,
    help="auto, fast, rtn, calibrated, best, w4a4, best-w4a4 or a YAML file.",
)
@options.calibration
@options.calibration_rows
@click.option(
    "--bits",
    type=float,
    metavar="B",
    help="Keep the most sensitive layers in FP8 or as they are, within a mean of B bits a weight. "
    "4.5 is strictly NVFP4.",
)
@options.layout(
    default=DEFAULT_LAYOUT.name, show_default=True, help="modelopt is what TensorRT-LLM reads."
)
@options.device
@click.option("--no-eval", is_flag=True, help="Do not measure perplexity and KL afterwards.")
@click.option(
    "--dry-run", is_flag=True, help="Check everything and print the sizes, but write nothing."
)
@options.overwrite
@options.as_json
def quantize(model: str, output: str | None, no_eval: bool, as_json: bool, **settings: Any) -> None:
    """Convert MODEL, a folder or a hub id, to a packed NVFP4 checkpoint."""
    with display.progress_bar() as progress:
        report = nvfp4kit.quantize(
            model, output, evaluate=not no_eval, progress=progress, announce=_announce, **settings
        )
    if os.environ.get("RANK", "0") == "0":  # Under a launcher, one process speaks for all.
        (display.show_json if as_json else _show)(report)


def _announce(report: "Report", err: bool = True) -> None:
    needs = report.needs
    if needs and needs.seconds:
        line = f"Expected time: about {duration(needs.seconds)} on {needs.device}."
        if needs.seconds > LONG_SECONDS:
            line += " --recipe fast is much quicker, and loses more quality."
        click.echo(line, err=err)
        if report.log:
            display.note(f"Log: {report.log}")


def _show(report: "Report") -> None:
    rows = [["Size", "FP32", "Source", "Packed", "vs FP32", "vs source"]]
    layers = f"{report.packed_layers:,} quantized layers"
    for name, sizes in ((layers, report.quantized_layers), ("Whole model", report.whole_model)):
        fp32, source, packed = sizes.fp32_bytes, sizes.source_bytes, sizes.packed_bytes
        ratios = f"{fp32 / packed:.2f}x", f"{source / packed:.2f}x"
        rows.append([name, size(fp32), size(source), size(packed), *ratios])
    display.table(rows)
    click.echo()
    dense = [
        (kept.reason, kept.tensors[0], f"{len(kept.tensors):,}", size(kept.bytes))
        for kept in report.left_dense
    ]
    display.table([("Left dense", "Such as", "Tensors", "Size"), *dense], left=2)
    click.echo()
    if report.fp8_layers or report.bits_per_weight > 4.5:
        fp8 = len(report.fp8_layers)
        click.echo(f"{report.bits_per_weight:.2f} bits a weight, with {fp8:,} layer(s) in FP8.\n")
    if report.recipe.bits and not report.written:
        click.echo(f"These sizes are before {report.recipe.bits:g} bits a weight are spent.\n")
    if not report.written and (needs := report.needs):
        click.echo(
            f"Needs about {size(needs.disk)} of disk ({size(needs.free_disk)} free) and "
            f"{size(needs.memory)} of memory on {needs.device} ({size(needs.free_memory)} free)."
        )
        _announce(report, err=False)
        click.echo()
    if report.merged_adapter:
        click.echo("Merged the LoRA adapter that lies beside the weights.\n")
    if report.not_calibrated:
        click.echo(f"Not calibrated, so rounded with the recipe fast: {report.not_calibrated}\n")
    if report.calibration:
        _show_calibration(report.calibration)
    if report.scores:
        display.show_scores(report.scores)
        click.echo()
    elif report.not_scored:
        click.echo(f"Not scored: {report.not_scored}\n")
    if report.left_behind:
        display.paragraph(f"Left behind, as no part of the model: {', '.join(report.left_behind)}")
    if report.log:
        click.echo(display.harmless(f"Log: {report.log}"))
    click.echo(f"Wrote {report.output}" if report.written else f"Would write {report.output}")


def _show_calibration(calibration: "Calibration") -> None:
    click.echo(
        f"Calibrated on {calibration.amount} of {calibration.data}, in {calibration.rows:,} row(s)."
    )
    for reason, count in calibration.fallbacks.items():
        click.echo(f"{count:,} layer(s) fell back: {reason}.")
    if experts := calibration.unreached_experts:
        rest = f", and {len(experts) - 8:,} more that --json lists" if len(experts) > 8 else ""
        display.paragraph(f"Experts that no token chose: {', '.join(experts[:8])}{rest}")
    if done := calibration.distillation:
        click.echo(
            f"Distillation kept step {done.chosen_step:,} of {done.steps:,}. KL on "
            f"{done.held_out_rows} held-out row(s) went from {done.kl_before:.4f} to "
            f"{done.kl_after:.4f}."
        )
    click.echo()
    if calibration.widened:
        rows = [
            (x.layers[0], x.format, f"{len(x.layers):,}", f"{x.first_token_kl:.2f}")
            for x in calibration.widened
        ]
        heading = "Massive activations", "Kept in", "Layers", "First-token KL in NVFP4"
        display.table([heading, *rows], left=2)
        click.echo()
