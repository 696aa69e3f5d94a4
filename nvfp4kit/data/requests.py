"""Files of requests for `nvfp4kit generate`: a prompt and its own settings in each record."""

import difflib
import os
import re
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from nvfp4kit.data.files import Records
from nvfp4kit.data.records import (
    IMAGE_PARTS,
    Document,
    Illustrated,
    Message,
    as_message,
    document_of,
    fields_of,
    take_turns,
)
from nvfp4kit.errors import InputError, RecipeError
from nvfp4kit.recipe.files import validated

MOST_REQUESTS = 1 << 18  # counting each sample
RESULT_KEYS = (
    "text", "tokens", "finish_reason", "logprobs", "top_logprobs", "prompt_logprobs", "samples",
)  # fmt: skip
_PROMPTS = ("prompt", "text")
_OPENAI_NAMES = {"max_tokens": "max_new_tokens", "max_completion_tokens": "max_new_tokens"}
# Other engines' settings. To copy one to the result, like any other key, would be to ignore it.
_UNSUPPORTED = (
    "frequency_penalty", "presence_penalty", "logit_bias", "tools", "response_format", "best_of",
    "min_tokens", "ignore_eos", "stop_token_ids", "do_sample", "num_beams", "adapter",
    "video", "videos", "audio", "audios",
)  # fmt: skip


class _Settings(BaseModel):
    """`generate` checks their ranges."""

    max_new_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    n: int | None = None
    chat: bool | None = None
    stop: list[str] | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    prompt_logprobs: bool | None = None


class Request(NamedTuple):
    place: str  # in its file, for messages
    prompt: str | list[Any]
    settings: dict[str, Any]  # those that it sets
    extras: dict[str, Any]  # its other keys, with an `id`
    images: list[Path]  # the files that the prompt names


def read_requests(records: Records, name: str, folder: Path) -> list[Request]:
    """Paths of images start from `folder`."""
    first = enumerate(islice(records, MOST_REQUESTS + 1))
    requests = [_request(record, place, index, folder) for index, (place, record) in first]
    if not requests:
        raise InputError(f"{name} holds no request")
    if sum(max(request.settings.get("n", 1), 1) for request in requests) > MOST_REQUESTS:
        raise InputError(f"{name} asks for over {MOST_REQUESTS:,} completions. Split it.")
    return requests


def _request(record: Any, place: str, index: int, folder: Path) -> Request:
    if not isinstance(record, dict):
        raise InputError(f'{place} must be an object, such as {{"prompt": "Hello"}}')
    fields = fields_of(record)
    if isinstance(fields.get("body"), dict):  # OpenAI's batch files
        fields |= fields_of(fields.pop("body"))
    prompt = take_turns(fields) or next((fields.pop(x) for x in _PROMPTS if x in fields), None)
    if not (prompt and isinstance(prompt, str | list)):
        raise InputError(f"{place} needs a `prompt`, or a list of `messages`")
    images = _take_images(fields)
    if isinstance(prompt, str) and (images or fields.get("system")):
        prompt = [{"role": "user", "content": prompt}]
    files: list[Path] = []
    if isinstance(prompt, list) and not isinstance(prompt[0], int):
        fields["messages"] = prompt
        turns = enumerate(take_turns(fields), 1)
        prompt = [as_message(turn, f"{place}, message {n},") for n, turn in turns]
        prompt = [_located(turn, folder, files) for turn in with_images(prompt, images, place)]
    settings = _take_settings(fields, place)
    spelt = {key.strip().lower(): key for key in record if key.strip().lower() != "id"}
    extras = {spelt.get(key, key): x for key, x in fields.items() if key not in RESULT_KEYS}
    return Request(place, prompt, settings, {"id": index} | extras, files)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _take_images(fields: dict[str, Any]) -> list[Any]:
    return [x for key in ("image", "images") for x in _listed(fields.pop(key, None) or [])]


def _take_settings(fields: dict[str, Any], place: str) -> dict[str, Any]:
    given = {}
    for key in list(fields):
        if (name := _OPENAI_NAMES.get(key, key)) in given:
            raise InputError(f"{place} sets {name} twice, under two names")
        if name in _Settings.model_fields:
            given[name] = _listed(fields.pop(key)) if name == "stop" else fields.pop(key)
        elif key in _UNSUPPORTED and (fields[key] or key == "do_sample"):
            raise InputError(f"{place} has `{key}`, which is not supported. Remove it.")
        elif near := _misspelt(key):
            raise InputError(f"{place} has the key {key!r}. Did you mean {near!r}?")
    try:
        return validated(_Settings, given, place).model_dump(exclude_none=True) if given else {}
    except RecipeError as error:
        raise InputError(str(error)) from None


@lru_cache(maxsize=1024)
def _misspelt(key: str) -> str | None:
    known = [*_Settings.model_fields, *_OPENAI_NAMES]
    near = difflib.get_close_matches(key[:64].replace("-", "_"), known, 1, cutoff=0.86)
    return near[0] if near else None


def with_images(messages: list[Message], images: list[Any], place: str) -> list[Message]:
    """They fill the parts that are only {"type": "image"}, or else start the first user's turn."""
    if not images:
        return messages
    # datasets stores an image as its bytes and its name.
    sources = [x.get("bytes") or x.get("path") if isinstance(x, dict) else x for x in images]
    turns = [turn | {"content": list(map(_part, _listed(turn["content"])))} for turn in messages]
    gaps = [part for turn in turns for part in turn["content"] if part == {"type": "image"}]
    if not gaps and (asked := next((turn for turn in turns if turn["role"] == "user"), None)):
        gaps = [{"type": "image"} for _ in sources]
        asked["content"][:0] = gaps
    if len(gaps) != len(sources):
        raise InputError(f"{place} has {len(sources)} image(s), and places for {len(gaps)}")
    for gap, source in zip(gaps, sources, strict=True):
        gap["image"] = source
    return turns


def document_with_images(record: Any, place: str, folder: Path) -> Document:
    """As `document_of`, but a record may hold images, as a request does. `text` is a caption."""
    fields = fields_of(record)
    images = _take_images(fields)
    if isinstance(turns := take_turns(rest := dict(fields)), list):
        chat = [as_message(turn, f"{place}, message {n},") for n, turn in enumerate(turns, 1)]
    elif not images:
        return document_of(record, place)
    elif isinstance(caption := fields.get("text"), str):
        chat = [{"role": "user", "content": []}, {"role": "assistant", "content": caption}]
    elif "prompt" in fields and not fields.keys() & {"completion", "response"}:
        chat = [{"role": "user", "content": fields["prompt"]}]
    else:
        chat = list(document_of(fields, place))  # type: ignore[arg-type]
    chat = [x | {"content": list(map(_part, _listed(x["content"])))} for x in chat]
    chat = [_located(turn, folder, []) for turn in with_images(chat, images, place)]
    # What is left without the images must be a sound chat, with no video or sound in it.
    texts = [x | {"content": [p for p in x["content"] if not is_image(p)]} for x in chat]
    plain = document_of(rest | {"messages": texts}, place)
    return plain if texts == chat else Illustrated(chat)


def is_image(part: dict[str, Any]) -> bool:
    return part.get("type") in IMAGE_PARTS


def _part(part: Any) -> Any:
    return fields_of(part) if isinstance(part, dict) else {"type": "text", "text": part}


def _located(turn: Message, folder: Path, files: list[Path]) -> Message:
    if not isinstance(turn["content"], list):
        return turn
    parts = list(map(_part, turn["content"]))
    for part in parts:
        for key in ("image", "path", "url", "image_url"):
            if isinstance(name := part.get(key), str) and not re.match(r"data:|\w\w+://", name):
                files.append(folder / os.path.expanduser(name))  # noqa: PTH111 (it cannot raise)
                part[key] = str(files[-1].absolute())
    return turn | {"content": parts}
