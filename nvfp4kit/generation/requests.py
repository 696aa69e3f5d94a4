"""One completion in the making: its settings, its tokens so far, and its text."""

import math
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from nvfp4kit.errors import InputError
from nvfp4kit.generation.images import Images
from nvfp4kit.generation.text import TextStream

MOST_NEW_TOKENS = 1 << 20


@dataclass
class Completion:
    """What followed one prompt. A stop token or string ends `tokens`, but is not part of `text`."""

    text: str = ""
    tokens: list[int] = field(default_factory=list)
    finish_reason: Literal["stop", "length"] = "length"
    # These are None unless they were asked for.
    logits: Tensor | None = None  # [len(tokens), vocabulary]
    logprobs: list[float] | None = None  # of each of `tokens`
    top_logprobs: list[dict[int, float]] | None = None  # of the likeliest tokens at each place
    prompt_logprobs: list[float] | None = None  # of each token of the prompt but its first


@dataclass(frozen=True)
class Settings:
    max_new_tokens: int = 128
    temperature: float = 0.0  # 0 is greedy
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    stop_tokens: frozenset[int] = frozenset()
    stop: Sequence[str] = ()
    return_logits: bool = False
    logprobs: bool = False
    top_logprobs: int = 0
    prompt_logprobs: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.max_new_tokens + (self.top_k or 0), int):
            raise InputError("max_new_tokens and top_k must be whole numbers")
        rules = {
            "max_new_tokens": (
                1 <= self.max_new_tokens <= MOST_NEW_TOKENS,
                f"1 to {MOST_NEW_TOKENS}",
            ),
            "temperature": (0 <= self.temperature < math.inf, "0 or more"),
            "top_k": (self.top_k is None or self.top_k >= 1, "1 or more"),
            "top_p": (0 < self.top_p <= 1, "above 0 and at most 1"),
            "min_p": (0 <= self.min_p <= 1, "from 0 to 1"),
            "repetition_penalty": (0 < self.repetition_penalty < math.inf, "above 0"),
            "top_logprobs": (self.top_logprobs >= 0, "0 or more"),
            "stop": (all(self.stop), "strings that are not empty"),
        }
        for name, (holds, rule) in rules.items():
            if not holds:
                raise InputError(f"{name} must be {rule}, not {getattr(self, name)!r}")


class Request:
    def __init__(
        self, index: int, prompt: Sequence[int], settings: Settings, seed: Any,
        text: TextStream | None = None, stream: Callable[[str], Any] | None = None,
        images: Images | None = None,
    ) -> None:  # fmt: skip
        """`index` is that of its prompt, for messages. `seed` is whatever NumPy takes."""
        self.index, self.settings, self.images = index, settings, images
        self.ids = array("q", prompt)  # the prompt, then the tokens that have reached the host
        self.prompt_length = len(prompt)
        self.end = len(prompt) + settings.max_new_tokens  # the length at which it is cut off
        # The first token whose logits no step has been asked for. They are those of the one before.
        self.wanted = 1 if settings.prompt_logprobs else len(prompt)
        self.digest = images.digest if images else b""  # what its keys depend on, beside its tokens
        self.offset = 0  # of its text's positions from their places, after images
        self.finished = False
        self.on_finish: Callable[[Completion], Any] | None = None
        self.completion = Completion(
            logprobs=[] if settings.logprobs else None,
            top_logprobs=[] if settings.top_logprobs else None,
            prompt_logprobs=[] if settings.prompt_logprobs else None,
        )
        self._seed, self._text, self._stream = seed, text, stream
        self._draws = np.empty(0)
        self._logits: list[Tensor] = []
        self._held = ""  # text that may turn out to be the start of a stop string

    def draw(self, position: int) -> float:
        """The uniform draw for the token at `position`, which depends on the seed alone."""
        step = max(position - self.prompt_length, 0)
        if step >= len(self._draws):
            self._draws = np.random.default_rng(self._seed).random(2 * step + 256)
        return self._draws[step]

    def add(self, token: int, logits: Tensor | None = None) -> None:
        self.ids.append(token)
        self.completion.tokens.append(token)
        if logits is not None:
            self._logits.append(logits)
        if token in self.settings.stop_tokens:
            self.completion.finish_reason = "stop"
        elif self._text:
            self._write(self._text.add(token))
        if self.completion.finish_reason == "stop" or len(self.ids) == self.end:
            self._finish()

    def _write(self, piece: str, last: bool = False) -> None:
        if stops := self.settings.stop:
            text = self._held + piece
            if found := [text.index(stop) for stop in stops if stop in text]:
                self.completion.finish_reason = "stop"
                piece, self._held, self._text = text[: min(found)], "", None
            elif last:
                piece, self._held = text, ""
            else:
                open_ends = (
                    start
                    for start in range(len(text))
                    if any(stop.startswith(text[start:]) for stop in stops)
                )
                cut = next(open_ends, len(text))
                piece, self._held = text[:cut], text[cut:]
        self.completion.text += piece
        if piece and self._stream:
            try:
                self._stream(piece)
            except StopIteration:
                self.completion.finish_reason, self._text = "stop", None

    def _finish(self) -> None:
        self.finished = True
        if self._text:
            self._write(self._text.flush(), last=True)
        if self._logits:
            self.completion.logits, self._logits = torch.stack(self._logits), []
        if self.on_finish:
            self.on_finish(self.completion)
