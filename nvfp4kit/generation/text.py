"""Prompts to tokens, and tokens back to text as they arrive."""

import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from jinja2 import TemplateError
from tokenizers.decoders import DecodeStream
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from nvfp4kit.checkpoint.folder import locate
from nvfp4kit.data.records import IMAGE_PARTS
from nvfp4kit.errors import CheckpointError, InputError, NVFP4KitError, first_line
from nvfp4kit.generation.images import Images, load_processor, read_image, source_of
from nvfp4kit.models.source import load_tokenizer

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | Tensor | np.ndarray
Content = list[dict[str, Any]] | None  # a message's parts, each with a "text" or an "image"
REPLACEMENT = "\ufffd"  # what the bytes of an unfinished character decode to
_tokenizers: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
_processors: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
_TAKEN = (
    'generate takes parts of "type" "text" and "image". For other input, use the model\'s '
    "processor and `model.generate`."
)


def tokenizer_of(model: PreTrainedModel, required: bool) -> PreTrainedTokenizerBase | None:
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


def as_python(value: Any) -> Any:
    """Tensors, arrays and their scalars as lists and numbers."""
    return value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value


def split_prompts(prompts: Any) -> tuple[list[Any], bool]:
    """Each prompt as a string or a list, and whether just one was given, outside any list."""
    prompts = _string_or_list(prompts)
    first = as_python(prompts[0]) if prompts else []
    if isinstance(prompts, str) or isinstance(first, Mapping | int | float):
        return [prompts], True
    return [_string_or_list(prompt) for prompt in prompts], False


def _string_or_list(given: Any) -> Any:
    value = as_python(given)
    if not isinstance(value, Sequence) or isinstance(value, bytes | bytearray):
        raise InputError(f"prompts must be text, messages or token ids, not {type(given).__name__}")
    return value if isinstance(value, str) else list(value)


def is_text(prompt: str | list[Any]) -> bool:
    return isinstance(prompt, str) or (len(prompt) > 0 and isinstance(prompt[0], Mapping))


def processor_of(model: PreTrainedModel) -> Any:
    """The processor saved with a vision-language model."""
    if model not in _processors:
        if model.config.get_text_config() is model.config and not model.config.sub_configs:
            raise InputError(f"a message holds 'image', but {type(model).__name__} takes only text")
        if not (folder := getattr(model, "checkpoint_folder", None) or model.name_or_path):
            raise CheckpointError("this model came from no folder, so pass its processor")
        _processors[model] = load_processor(Path(locate(folder)), model.config)
    return _processors[model]


def encode(
    prompt: Any, tokenizer: PreTrainedTokenizerBase, chat: bool, vocabulary: int,
    processor: Callable[[], Any], placeholder: int | None = None,
) -> tuple[Tensor, Images | None]:  # fmt: skip
    """`processor` is only called for images, or for a chat template that the tokenizer lacks.
    `placeholder` is the token in whose places the model puts an image."""
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}] if chat else _plain(prompt, tokenizer)
    if is_text(prompt):
        contents = list(map(_content_of, prompt))
        if any("image" in part for parts in contents for part in parts or ()):
            process = partial(_process, prompt, contents, processor())
            images = Images(process, placeholder)
            return torch.tensor(images.ids, device="cpu"), images
        template = tokenizer
        if not tokenizer.chat_template:
            with suppress(NVFP4KitError):
                template = processor()
        prompt = _plain(_templated(prompt, contents, template), tokenizer, special=False)
    if not prompt:
        raise InputError("the prompt is empty")
    if set(map(type, prompt)) != {int}:
        prompt = list(map(as_python, prompt))
    if set(map(type, prompt)) != {int} or min(prompt) < 0 or max(prompt) >= vocabulary:
        raise InputError(
            f"token ids must be a flat run of whole numbers from 0 to {vocabulary - 1}"
        )
    return torch.tensor(prompt, device="cpu"), None


def _plain(text: str, tokenizer: PreTrainedTokenizerBase, special: bool = True) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the prompt is not valid Unicode at character {error.start}") from error
    return tokenizer(text, add_special_tokens=special, verbose=False).input_ids


def _templated(messages: list[Any], contents: list[Content], template: Any) -> str:
    """Some templates take a message's content as a string and others as a list of parts. Given
    the wrong one they print its repr or leave it out, so the rendered text decides."""
    if not template.chat_template:
        raise InputError("this model has no chat template. Give it plain text.")
    texts = [parts and "".join(part.get("text", "") for part in parts) for parts in contents]
    reason = "it leaves out their text"
    for as_parts in (False, True):
        turns = _turns(messages, contents, as_parts)
        try:
            chat = template.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        except (TemplateError, TypeError) as error:
            reason = reason if as_parts else first_line(error)
            continue
        asked = [x for m, x in zip(messages, texts, strict=True) if x and m["role"] == "user"]
        if not asked or all(word in chat for word in re.findall(r"\w+", str(asked[-1]))[-3:]):
            return chat
    raise InputError(f"the chat template refused the messages: {reason}")


def _turns(messages: list[Any], contents: list[Content], as_parts: bool) -> list[dict[str, Any]]:
    turns = list(map(dict, messages))
    for turn, parts in zip(turns, contents, strict=True):
        if parts and any("image" in part for part in parts):
            turn["content"] = parts
        elif parts is not None:
            text = "".join(part["text"] for part in parts)
            turn["content"] = [{"type": "text", "text": text}] if as_parts else text
    return turns


def _process(messages: list[Any], contents: list[Content], processor: Any) -> dict[str, Any]:
    """The processor gets decoded images only, so it has no URL to fetch."""
    if not processor.chat_template:
        raise InputError("this model has no chat template to place an image with")
    read: list[Content] = [
        parts and [p | {"image": read_image(p["image"])} if "image" in p else p for p in parts]
        for parts in contents
    ]
    try:
        return dict(processor.apply_chat_template(
            _turns(messages, read, as_parts=True), add_generation_prompt=True, tokenize=True,
            return_dict=True, return_tensors="pt",
        ))  # fmt: skip
    except Exception as error:  # Each processor fails in its own way.
        raise InputError(f"the processor refused the messages: {first_line(error)}") from error


def _content_of(message: Any) -> Content:
    if not (isinstance(message, Mapping) and "role" in message):
        raise InputError(
            f'a message needs a "role" and a "content", unlike {reprlib.repr(message)}'
        )
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        return None
    for name, value in message.items():
        if re.match("image|video|audio", str(name)) and value is not None:
            raise InputError(f'a message holds {name!r} beside its "content". {_TAKEN}')
    return list(map(_part, content if isinstance(content, list | tuple) else [content]))


def _part(part: Any) -> dict[str, Any]:
    kind = part.get("type", "text") if isinstance(part, Mapping) else "text"
    if kind in IMAGE_PARTS:
        return {"type": "image", "image": source_of(part)}
    if kind not in ("text", "input_text"):
        raise InputError(f"a message holds {kind!r}. {_TAKEN}")
    if not isinstance(text := part.get("text") if isinstance(part, Mapping) else part, str):
        raise InputError(f"a message's content must be text, not {reprlib.repr(part)}")
    return {"type": "text", "text": text}


class TextStream:
    """The text of a prompt's continuation, in whole characters as its tokens arrive."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, prompt: Tensor) -> None:
        self._decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        # A token's leading space depends on the tokens before it. They must be whole characters,
        # since byte fallback garbles all of a run of bytes that begins inside one.
        tails = (prompt[-count:].tolist() for count in range(1, 9))
        whole = (ids for ids in tails if (text := self._decode(ids)) and REPLACEMENT not in text)
        self._restart(next(whole, []))

    def _restart(self, context: list[int]) -> None:
        self._context, self._held = context, list[int]()
        self._stream = DecodeStream(context, skip_special_tokens=False)

    def add(self, token: int) -> str:
        self._held.append(token)
        if self._backend is not None:
            # It raises a bare Exception if invalid bytes spoil the text that it has given out.
            with suppress(Exception):
                if text := self._stream.step(self._backend, token):
                    self._context, self._held = self._held, []
                return text or ""
        text = self.flush()
        if not text or text.endswith(REPLACEMENT):
            return ""
        self._restart(self._held)
        return text

    def flush(self) -> str:
        """What is held back, where a character that was cut off shows as U+FFFD."""
        before, whole = self._decode(self._context), self._decode(self._context + self._held)
        return whole.removeprefix(before) if whole.startswith(before) else self._decode(self._held)
