"""The model card: an output's README.md. It names no local path."""

import re
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from nvfp4kit.checkpoint.folder import SOURCE_CARD
from nvfp4kit.conversion.report import Report
from nvfp4kit.models.source import Source, is_causal
from nvfp4kit.reporting import markup

# What the source's metadata says of its terms and its use holds for this checkpoint too.
_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")
_MOST_HEADER_BYTES = 1 << 16


def model_card(folder: Path, source: Source, report: Report) -> str:
    """The source's own card must be in the folder already, as SOURCE_CARD, if it has one."""
    metadata = _inherited(folder / SOURCE_CARD) | {"library_name": "transformers"}
    if source.hub_id:
        metadata |= {"base_model": source.hub_id, "base_model_relation": "quantized"}
    header = yaml.safe_dump(metadata | {"tags": ["nvfp4", "nvfp4kit"]}, sort_keys=False)
    name = markup.escaped(source.hub_id or f"A {source.config.model_type} model")
    recipe = yaml.safe_dump(report.recipe.for_record(), sort_keys=False)
    parts = [
        f"---\n{header}---\n\n# {name} in NVFP4",
        f"Made with nvfp4kit. {_kind(report)}",
    ]
    if source.commit:
        parts.append(f"The source's revision is `{source.commit}`.")
    if (folder / SOURCE_CARD).exists():
        parts.append(
            f"The source's own card is [{SOURCE_CARD}]({SOURCE_CARD}), and its licence applies."
        )
    parts += [
        "## Recipe",
        textwrap.indent(recipe.rstrip(), "    "),
        *_changes(report),
        "## Size and quality",
        *_figures(report),
        "## Use",
        "`CHECKPOINT` is this folder, or its name on the hub.",
        '```python\nimport nvfp4kit\n\nmodel = nvfp4kit.load("CHECKPOINT")\n```',
    ]
    if is_causal(source.skeleton):
        parts.append("In vLLM:\n\n```sh\nvllm serve CHECKPOINT\n```")
    return "\n\n".join(parts)


def _inherited(card: Path) -> dict[str, Any]:
    """A card that cannot be read has nothing to pass on. It is kept all the same."""
    with suppress(OSError, ValueError, yaml.YAMLError, RecursionError):
        with card.open(encoding="utf-8-sig") as file:
            found = re.match(r"\s*---\n(.*?)\n---", file.read(_MOST_HEADER_BYTES), re.S)
        theirs = yaml.load(found[1], yaml.BaseLoader) if found else None
        if isinstance(theirs, dict):
            return {key: theirs[key] for key in _INHERITED if _is_plain(theirs.get(key))}
    return {}


def _is_plain(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return all(isinstance(item, str) for item in items)


def _kind(report: Report) -> str:
    fp8 = f", {len(report.fp8_layers):,} of them in FP8" if report.fp8_layers else ""
    inputs = "Activations are not."
    if report.recipe.activations:
        inputs = "Their inputs are rounded too (W4A4)."
    bits = f"{report.bits_per_weight:.2f} bits a weight"
    return f"{report.packed_layers:,} layers are quantized{fp8}, at {bits}. {inputs}"


def _changes(report: Report) -> Iterator[str]:
    if report.merged_adapter:
        yield "The LoRA adapter beside the source's weights was merged."
    if used := report.calibration:
        yield f"It was calibrated on {used.amount} of {markup.escaped(used.data)}."
        if names := ", ".join(f"{x.layers[0]} ({x.format})" for x in used.widened):
            yield (
                "These layers, and those fused with them, carry massive activations and are kept "
                f"wider: {markup.escaped(names)}."
            )
    if report.recipe.learns and report.recipe.smooth:
        yield "Smoothing rescaled its channels, so adapters trained on the source do not fit."


def _figures(report: Report) -> list[str]:
    whole, scores = report.whole_model, report.scores
    sizes = map(markup.size, (whole.packed_bytes, whole.source_bytes, whole.fp32_bytes))
    rows = [["", "This checkpoint", "Source", "FP32"], ["Tensors", *sizes]]
    if scores is None:
        return [markup.markdown_table(rows), "It has not been scored."]
    method = f"{scores.conditions}. That text is model-written. ± is one standard error."
    if scores.kind != "language model":
        return [markup.markdown_table(rows + [[*x, "", ""] for x in scores.output_table]), method]
    perplexity = markup.figure(scores.perplexity, 3, scores.perplexity_error)
    rows += [
        ["Perplexity", perplexity, "", markup.figure(scores.reference_perplexity, 3)],
        ["KL from FP32, nats a token", markup.figure(scores.kl, 4, scores.kl_error), "", ""],
        ["KL of the worst token", markup.figure(scores.kl_max, 3), "", ""],
        ["KL of the first token", markup.figure(scores.kl_first_token, 3), "", ""],
        ["Same likeliest token", f"{scores.top1_agreement:.1%}", "", ""],
    ]
    if scores.kv_scales_ignored:
        method += " The KV-cache scales were not applied."
    return [markup.markdown_table(rows), method]
