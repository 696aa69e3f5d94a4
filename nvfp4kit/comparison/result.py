"""What `compare` found: report.json, and its tables for the terminal, Markdown and HTML."""

from typing import Any

from pydantic import BaseModel

from nvfp4kit.evaluation.scores import FIRST_TOKEN, KL_COLUMNS, Scores, task_table
from nvfp4kit.reporting.markup import Rows, figure, size

WORST_LAYERS = 5


class ChangedToken(BaseModel):
    context: str
    token: str
    kl: float
    reference_probability: float  # of this token, which is the one in the text
    probability: float


class Entry(BaseModel):
    name: str
    recipe: dict[str, Any] | None  # as its checkpoint records it
    bits_per_weight: float
    scores: Scores
    changed_tokens: list[ChangedToken]
    within_noise_of: list[str] = []  # the others whose KL does not differ at 95%

    @property
    def disk_bytes(self) -> int:
        assert self.scores.memory  # `compare` always measures it.
        return self.scores.memory.disk_bytes


class Comparison(BaseModel):
    version: int = 1
    model: str
    fp32_bytes: int
    entries: list[Entry]  # the least KL first
    versions: dict[str, str]


def ranking(comparison: Comparison) -> Rows:
    ranks = {entry.name: rank for rank, entry in enumerate(comparison.entries, 1)}
    rows = [["Name", "Size", "Bits", "KL", *KL_COLUMNS, "Top-1", "Perplexity", "Within noise of"]]
    for entry in comparison.entries:
        found = entry.scores
        rows.append([
            f"{ranks[entry.name]}. {entry.name}{' [W4A4]' if found.rounded_activations else ''}",
            size(entry.disk_bytes),
            f"{entry.bits_per_weight:.2f}",
            *found.kl_cells,
            figure(found.perplexity, 3, found.perplexity_error),
            ", ".join(str(ranks[name]) for name in entry.within_noise_of) or "none",
        ])  # fmt: skip
    perplexity = figure(comparison.entries[0].scores.reference_perplexity, 3)
    return [*rows, ["FP32", size(comparison.fp32_bytes), "32", *[""] * 6, perplexity, ""]]


def method(comparison: Comparison) -> str:
    entries = comparison.entries
    ignored = ", ".join(entry.name for entry in entries if entry.scores.kv_scales_ignored)
    return (
        f"{entries[0].scores.conditions}. KL is from FP32, in nats a token, and ± is one standard "
        f"error. {FIRST_TOKEN} Two KLs are within noise if their difference, paired over windows, "
        "is not significant at 95%."
    ) + (f" The KV-cache scales of {ignored} were not applied." if ignored else "")


def tasks(comparison: Comparison) -> Rows:
    """Empty if none were run."""
    return task_table({entry.name: entry.scores for entry in comparison.entries})


def changed_tokens(entry: Entry) -> Rows:
    rows = [["After", "Token", "KL", "Probability in FP32", "Probability here"]]
    for x in entry.changed_tokens:
        token = _visible(x.token).replace(" ", "·")
        chances = f"{x.reference_probability:.1%}", f"{x.probability:.1%}"
        rows.append([_visible(x.context), token, f"{x.kl:.2f}", *chances])
    return rows


def _visible(text: str) -> str:
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
