"""Prompts to tokens, and tokens back to text as they arrive."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jinja2 import TemplateError
from torch import Tensor

from nvfp4kit.checkpoint.folder import locate
from nvfp4kit.errors import CheckpointError, InputError, first_line
from nvfp4kit.models.source import load_tokenizer

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | Tensor
_tokenizers: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def tokenizer_of(model: Any, required: bool) -> Any:
    """The tokenizer saved with the model, or None if it has none and none is `required`."""
    if model not in _tokenizers:
        folder = getattr(model, "checkpoint_folder", None)
        try:
            if not (folder or (required and model.name_or_path)):
                raise CheckpointError("this model came from no folder, so pass its tokenizer")
            _tokenizers[model] = load_tokenizer(
                Path(folder or locate(model.name_or_path)), model.config
            )
        except CheckpointError:
            if required:
                raise
    return _tokenizers.get(model)


def is_one_prompt(prompts: Any) -> bool:
    if isinstance(prompts, Tensor):
        return prompts.ndim == 1
    if not isinstance(prompts, Sequence):
        raise InputError(
            f"prompts must be text, messages or token ids, not {type(prompts).__name__}"
        )
    return isinstance(prompts, str) or (
        len(prompts) > 0 and isinstance(prompts[0], Mapping | Integral)
    )


def encode(prompt: Any, tokenizer: Any, chat: bool, vocabulary: int) -> Tensor:
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}] if chat else _plain(prompt, tokenizer)
    if len(prompt) and isinstance(prompt[0], Mapping):
        prompt = _templated(prompt, tokenizer)
    ids = torch.as_tensor(prompt, device="cpu")
    if not len(ids):
        raise InputError("the prompt is empty")
    if ids.ndim != 1 or ids.is_floating_point() or ids.min() < 0 or ids.max() >= vocabulary:
        raise InputError(
            f"token ids must be a flat run of whole numbers from 0 to {vocabulary - 1}"
        )
    return ids.long()


def _plain(text: str, tokenizer: Any) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the prompt is not valid Unicode at character {error.start}") from error
    return tokenizer(text, verbose=False).input_ids


def _templated(messages: Any, tokenizer: Any) -> list[int]:
    if not tokenizer.chat_template:
        raise InputError("this model has no chat template. Give it plain text.")
    try:
        return tokenizer.apply_chat_template(
            list(messages), add_generation_prompt=True, return_dict=False
        )
    except (TemplateError, TypeError) as error:
        raise InputError(f"the chat template refused the messages: {first_line(error)}") from error


class Detokenizer:
    """A token's text can depend on the tokens before it, and a character can span several."""

    def __init__(self, tokenizer: Any, prompt: Tensor) -> None:
        self._tokenizer, self._context, self._held = tokenizer, prompt[-4:].tolist(), list[int]()

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def _pending(self) -> str:
        return self._decode(self._context + self._held)[len(self._decode(self._context)) :]

    def add(self, token: int) -> str:
        self._held.append(token)
        text = self._pending()
        if text.endswith("\ufffd") and len(self._held) < 16:
            return ""
        self._context, self._held = self._held, []
        return text

    def flush(self) -> str:
        return self._pending() if self._held else ""
