"""The result of scoring a checkpoint."""

from pydantic import BaseModel


class Scores(BaseModel):
    """Means over scored tokens. The reference's figures are None when there was no reference."""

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
    rounded_activations: bool = False  # W4A4, or else weights only
