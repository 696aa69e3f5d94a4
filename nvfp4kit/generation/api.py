"""`generate`: prompts to text, where a prompt's text depends only on the prompt and its seed."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from nvfp4kit.errors import InputError, check_arguments
from nvfp4kit.generation import loop
from nvfp4kit.generation.sampling import Sampler, uniform_draws
from nvfp4kit.generation.text import (
    Prompt,
    TextStream,
    as_python,
    encode,
    is_text,
    split_prompts,
    tokenizer_of,
)
from nvfp4kit.models.source import position_limit

MOST_NEW_TOKENS = 1 << 20


@dataclass
class Completion:
    """What followed one prompt. A stop token ends `tokens`, but is not part of `text`."""

    text: str = ""
    tokens: list[int] = field(default_factory=list)
    finish_reason: Literal["stop", "length"] = "length"
    logits: Tensor | None = None  # [len(tokens), vocabulary], if asked for


class _Writer:
    """Collects one prompt's tokens."""

    def __init__(
        self, text: TextStream | None, stops: set[int], stream: Callable[[str], Any] | None
    ) -> None:
        self._text, self._stops, self._stream = text, stops, stream
        self._completion, self._logits = Completion(), list[Tensor]()

    def add(self, token: int, logits: Tensor | None) -> bool:
        """Returns whether the completion has ended."""
        completion = self._completion
        if completion.finish_reason == "length":
            completion.tokens.append(token)
            self._logits += [] if logits is None else [logits]
            if token in self._stops:
                completion.finish_reason = "stop"
            elif self._text:
                self._write(self._text.add(token))
        return completion.finish_reason == "stop"

    def _write(self, piece: str) -> None:
        self._completion.text += piece
        if piece and self._stream:
            self._stream(piece)

    def finish(self) -> Completion:
        self._write(self._text.flush() if self._text else "")
        self._completion.logits = torch.stack(self._logits) if self._logits else None
        return self._completion


@check_arguments
def generate(
    model: "PreTrainedModel",  # or a wrapper of one, such as PEFT's
    prompts: "Prompt | Sequence[Prompt]",
    *,
    tokenizer: PreTrainedTokenizerBase | None = None,
    max_new_tokens: int = 128,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | Sequence[int] | Tensor | np.ndarray = 0,
    chat: bool = False,
    stop_tokens: int | Iterable[Any] | None = None,
    stream: Callable[[int, str], Any] | None = None,
    return_logits: bool = False,
) -> Any:
    """Continue one prompt, giving a Completion, or a list of prompts, giving a list of them.

    A prompt is a string, a list of chat messages, or token ids. `chat` sends strings through the
    chat template too. `tokenizer` defaults to the checkpoint's; with token ids and none at hand,
    `text` stays empty. A `temperature` above 0 samples, with one `seed` for all or one each. It
    defaults to 1 if `top_k` or `top_p` is given, and otherwise to 0, which is greedy.
    `stop_tokens` replaces the model's end-of-text tokens, so `()` never stops early. `stream` is
    called with a prompt's index and each new piece of its text.
    """
    if not (hasattr(model, "generate") and hasattr(model, "config")):
        raise InputError(f"model must be a loaded language model, not {type(model).__name__}")
    if not 1 <= max_new_tokens <= MOST_NEW_TOKENS:
        raise InputError(f"max_new_tokens must be 1 to {MOST_NEW_TOKENS}, not {max_new_tokens}")
    if temperature is None:
        temperature = 0.0 if top_k is None and top_p is None else 1.0
    sampler = Sampler(temperature, top_k, 1.0 if top_p is None else top_p)
    given, single = split_prompts(prompts)
    if tokenizer is None:
        written = any(map(is_text, given))
        tokenizer = tokenizer_of(model, required=written or stream is not None)
    config = model.config.get_text_config()
    rows = [encode(prompt, tokenizer, chat, config.vocab_size) for prompt in given]
    seeds, stops = _seeds(seed, len(rows)), _stop_ids(model, tokenizer, stop_tokens)
    writers = [
        _Writer(
            None if tokenizer is None else TextStream(tokenizer, row),
            stops,
            stream and partial(stream, index),
        )
        for index, row in enumerate(rows)
    ]
    for steps, members in _by_room(rows, config, max_new_tokens).items():
        draws = uniform_draws([seeds[i] for i in members], steps)
        emit = partial(_emit, [writers[i] for i in members])
        job = loop.Job([rows[i] for i in members], steps, sampler, draws, return_logits, emit)
        loop.run(model, job)
    completions = [writer.finish() for writer in writers]
    return completions[0] if single else completions


def _emit(writers: list[_Writer], tokens: list[int], logits: Tensor | None) -> bool:
    rows = [None] * len(tokens) if logits is None else logits
    ended = [w.add(token, row) for w, token, row in zip(writers, tokens, rows, strict=True)]
    return all(ended)


def _by_room(rows: list[Tensor], config: PreTrainedConfig, wanted: int) -> dict[int, list[int]]:
    """The prompts, longest first, by how many tokens each can add before the model's limit."""
    limit, batches = position_limit(config), defaultdict(list)
    for index in sorted(range(len(rows)), key=lambda index: -len(rows[index])):
        if len(rows[index]) >= limit:
            raise InputError(
                f"a prompt of {len(rows[index])} tokens leaves no room in the model's {limit}"
            )
        batches[min(wanted, limit - len(rows[index]))].append(index)
    return batches


def _seeds(seed: Any, count: int) -> list[int]:
    seed = as_python(seed)
    seeds = list(map(as_python, seed)) if isinstance(seed, Sequence) else [seed] * count
    if len(seeds) != count or any(type(value) is not int or value < 0 for value in seeds):
        raise InputError(f"seed must be a number from 0 up, or {count} of them, not {seed}")
    return seeds


def _stop_ids(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, given: Any
) -> set[int]:
    if given is None:
        ends = model.generation_config.eos_token_id
        ends = [
            *(ends if isinstance(ends, list) else [ends]),
            getattr(tokenizer, "eos_token_id", None),
        ]
        return {end for end in ends if end is not None}
    stops, given = set(), as_python(given)
    for stop in map(as_python, [given] if isinstance(given, str | int | float) else given):
        if type(stop) not in (int, str):
            raise InputError(f"stop_tokens must be token ids or strings, not {stop!r}")
        ids = [stop]
        if isinstance(stop, str):
            reader: Any = tokenizer_of(model, required=True) if tokenizer is None else tokenizer
            ids = reader.encode(stop, add_special_tokens=False)
        if len(ids) != 1:
            raise InputError(f"a stop token must be one token, but {stop!r} is {len(ids)}")
        stops.add(int(ids[0]))
    return stops
