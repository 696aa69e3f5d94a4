"""The result of scoring a checkpoint."""

from pydantic import BaseModel


class Memory(BaseModel):
    disk_bytes: int  # of the weight files
    resident_bytes: int  # of the tensors, as `load` holds them by default
    peak_bytes: int  # as its logits are made: allocated on a GPU, or the whole process's on a CPU


class LayerDamage(BaseModel):
    name: str
    format: str
    error: float  # of its output on the source's inputs, relative to that output
    share: float  # of the KL that all layers would cost, each quantized alone


class TaskScore(BaseModel):
    task: str
    metric: str
    value: float
    standard_error: float | None
    reference_value: float | None = None


class Scores(BaseModel):
    """Means over scored tokens. Figures that need a reference are None without one."""

    perplexity: float
    reference_perplexity: float | None
    kl: float | None  # KL(reference || checkpoint) over the whole vocabulary, in nats a token
    reference: str | None
    data: str
    window: int
    windows: int
    tokens: int
    dtype: str
    device: str
    stride: int | None = None
    rounded_activations: bool = False  # W4A4, or else weights only
    log_likelihood: float | None = None  # of all scored tokens, in nats
    # Standard errors, from the spread between windows. One window gives none.
    perplexity_error: float | None = None
    kl_error: float | None = None
    kl_median: float | None = None
    kl_p99: float | None = None
    top1_agreement: float | None = None
    memory: Memory | None = None
    layers: list[LayerDamage] | None = None
    tasks: list[TaskScore] | None = None

    @property
    def conditions(self) -> str:
        """What was scored and how, as the start of a sentence."""
        moved = f" that move by {self.stride:,}" if self.stride else ""
        return (
            f"On {self.tokens:,} tokens of {self.data}, in {self.windows:,} window(s) of up to "
            f"{self.window:,}{moved}; {self.dtype} activations on {self.device}"
        )
