"""What `compare` found. It is report.json, and every table and plot reads only this."""

from typing import Any

from pydantic import BaseModel

from nvfp4kit.evaluation.scores import Scores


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


class Comparison(BaseModel):
    version: int = 1
    model: str
    fp32_bytes: int
    entries: list[Entry]  # the least KL first
    versions: dict[str, str]
