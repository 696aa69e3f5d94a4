"""The result of scoring a checkpoint."""

from typing import Literal

from pydantic import BaseModel

from nvfp4kit.reporting.markup import Rows, figure

KL_COLUMNS = "Median", "99th", "Worst", "First"
FIRST_TOKEN = "First is the worst KL of a prediction from a window's first token."
Bos = Literal["every window", "start of text", "none"]
_BOS_IN_WORDS = {
    "every window": ", each starting with BOS",
    "start of text": ", with BOS or EOS only before the text",
    "none": ", with no BOS",
    None: "",
}


class Memory(BaseModel):
    disk_bytes: int  # of the weight files
    resident_bytes: int  # of the tensors, as `load` holds them by default
    peak_bytes: int  # as its logits are made: allocated on a GPU, or the whole process's on a CPU


class LayerScore(BaseModel):
    name: str
    format: str
    error: float  # of its output on the source's inputs, relative to that output
    share: float  # its sensitivity, the KL that it costs alone, over the sum for all layers


class TaskScore(BaseModel):
    task: str
    metric: str
    value: float
    standard_error: float | None
    reference_value: float | None = None


class PositionScore(BaseModel):
    """Of the predictions that are made from positions `first` to `last` of a window."""

    first: int
    last: int
    tokens: int
    kl: float
    error: float | None


class SharedTokens(BaseModel):
    """The tokens that a greedy answer shares with the reference's before the two part."""

    prompts: str | None  # the name of their file, or None for pieces of the scored text
    most: int  # tokens in an answer
    mean: float
    error: float | None
    median: float
    identical: float  # the share of answers that never part
    each: list[int]

    @property
    def in_words(self) -> str:
        prompts = f"the prompts of {self.prompts}" if self.prompts else "pieces of the text"
        return (
            f"Greedy answers share {figure(self.mean, 1, self.error)} tokens with FP32's before "
            f"they part (median {self.median:g}), and {self.identical:.0%} never part. That is "
            f"over {len(self.each):,} answer(s) of up to {self.most} tokens, to {prompts}."
        )


class Scores(BaseModel):
    """Means over scored tokens. Figures that need a reference are None without one."""

    perplexity: float | None  # of a causal language model on plain text
    reference_perplexity: float | None
    kl: float | None  # KL(reference || checkpoint) over the whole vocabulary, in nats a token
    reference: str | None
    data: str
    window: int
    windows: int
    tokens: int
    dtype: str
    device: str
    reference_revision: str | None = None  # its commit, if it is from the hub
    stride: int | None = None
    rounded_activations: bool = False  # W4A4, or else weights only
    bos: Bos | None = None
    kv_scales_ignored: bool | None = None  # It has FP8 KV-cache scales, and ran without them.
    kv_cache: str | None = None  # the format that keys and values were rounded to
    activations: str | None = None  # "int8", if NVFP4 layers multiplied in that
    kl_added: float | None = None  # by those activations
    kl_added_error: float | None = None
    log_likelihood: float | None = None  # of all scored tokens, in nats
    # Standard errors, from the spread between windows. One window gives none.
    perplexity_error: float | None = None
    kl_error: float | None = None
    kl_median: float | None = None
    kl_p99: float | None = None
    kl_max: float | None = None
    # The worst, over windows, of the prediction from position 0, where massive activations arise.
    kl_first_token: float | None = None
    top1_agreement: float | None = None
    kl_by_position: list[PositionScore] | None = None
    shared_tokens: SharedTokens | None = None
    memory: Memory | None = None
    layers: list[LayerScore] | None = None
    tasks: list[TaskScore] | None = None
    # What was compared. But for `language model`, `windows` counts inputs and `window` is the
    # tokens of the longest.
    kind: Literal["language model", "decoder", "classifier", "embeddings"] = "language model"
    cosine: float | None = None  # between an input's embedding and the reference's
    cosine_error: float | None = None
    cosine_min: float | None = None
    neighbours: int | None = None  # how many of each input's nearest were compared
    neighbour_agreement: float | None = None  # the share of them that both models find

    @property
    def output_table(self) -> Rows:
        """Names and figures, for any kind but `language model`."""
        if self.kind != "embeddings":
            unit = "token" if self.kind == "decoder" else "class"
            return [
                [f"KL from FP32 of the {self.kind}", figure(self.kl, 5, self.kl_error)],
                ["KL of the worst prediction", figure(self.kl_max, 3)],
                [f"Same likeliest {unit}", f"{self.top1_agreement:.1%}"],
            ]
        rows = [
            ["Cosine with FP32's embedding", figure(self.cosine, 5, self.cosine_error)],
            ["Lowest cosine", figure(self.cosine_min, 5)],
        ]
        if self.neighbours:
            rows += [[f"Same {self.neighbours} nearest", f"{self.neighbour_agreement:.1%}"]]
        return rows

    @property
    def kl_cells(self) -> list[str]:
        """For a table: the mean KL, the KL_COLUMNS and the top-1 agreement."""
        tail = (figure(value, 3) for value in (self.kl_p99, self.kl_max, self.kl_first_token))
        mean = figure(self.kl, 4, self.kl_error)
        return [mean, figure(self.kl_median, 4), *tail, f"{self.top1_agreement:.1%}"]

    @property
    def position_table(self) -> Rows:
        rows = [
            [f"{x.first:,} to {x.last:,}", f"{x.tokens:,}", figure(x.kl, 4, x.error)]
            for x in self.kl_by_position or ()
        ]
        return [["Position", "Tokens", "KL from FP32"], *rows]

    def layer_table(self, most: int) -> Rows:
        """The most sensitive layers."""
        worst = sorted(self.layers or (), key=lambda layer: -layer.share)[:most]
        rows = [[x.name, x.format, f"{x.error:.1%}", f"{x.share:.1%}"] for x in worst]
        return [["Layer", "Format", "Error", "Sensitivity"], *rows]

    @property
    def conditions(self) -> str:
        """What was scored and how, as the start of a sentence."""
        cache = f" and an {self.kv_cache} KV cache" if self.kv_cache else ""
        if self.kind != "language model":
            return (
                f"On {self.windows:,} input(s) from {self.data}, with {self.tokens:,} tokens; "
                f"{self.dtype} activations{cache} on {self.device}"
            )
        moved = f" that move by {self.stride:,}" if self.stride else ""
        return (
            f"On {self.tokens:,} tokens of {self.data}, in {self.windows:,} window(s) of up to "
            f"{self.window:,}{moved}{_BOS_IN_WORDS[self.bos]}; "
            f"{self.dtype} activations{cache} on {self.device}"
        )


def task_table(models: dict[str, Scores]) -> Rows:
    """A column for each of the named models. It is empty if no task was run."""
    columns = [{(x.task, x.metric): x for x in scores.tasks or ()} for scores in models.values()]
    rows = []
    for key, first in columns[0].items():
        cells = (
            figure(x[key].value, 4, x[key].standard_error) if key in x else "-" for x in columns
        )
        rows.append([*key, figure(first.reference_value, 4), *cells])
    return [["Task", "Metric", "FP32", *models], *rows] if rows else []
