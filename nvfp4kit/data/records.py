"""The layouts that data sets keep text and chats in, each to a string or a list of messages."""

import difflib
import json
import reprlib
import unicodedata
from functools import lru_cache
from typing import Any

from nvfp4kit.errors import InputError

Message = dict[str, Any]
Document = str | list[Message]
_TURNS = ("messages", "conversations", "conversation")
# The keys of a question and its answer, with what joins them as plain text.
_PAIRS = {
    ("prompt", "completion"): "", ("prompt", "response"): "\n\n", ("question", "answer"): "\n\n",
    ("instruction", "output"): "\n\n", ("instruction", "response"): "\n\n",
}  # fmt: skip
_MEDIA = {kind + ending for kind in ("image", "video", "audio") for ending in ("", "s")}
_CONTEXT = ("input", "context")  # Alpaca and Dolly keep these beside an instruction.
KEYS = {"text", "system", *_TURNS, *_MEDIA, *_CONTEXT, *(key for pair in _PAIRS for key in pair)}
IMAGE_PARTS = ("image", "image_url", "input_image")
_TEXT_PARTS = ("text", "input_text", "output_text")
_JSON = json.JSONEncoder(ensure_ascii=False, default=str)
_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}  # ShareGPT's


class Exchange(list[Message]):
    """A prompt and its completion: a chat, or `plain` text where no chat template applies."""

    plain: str


class Illustrated(list[Message]):
    """A chat with images. Each message's content is a list of parts."""


def fields_of(record: Any) -> dict[str, Any]:
    """With keys in lower case, and without the nulls that a table fills its gaps with."""
    items = record.items() if isinstance(record, dict) else ()
    return {key.strip().lower(): value for key, value in items if value is not None}


def take_turns(fields: dict[str, Any]) -> Any:
    """Removes the record's chat and returns it, with a system prompt that is kept beside it."""
    turns = next((fields.pop(key) for key in _TURNS if fields.get(key)), None)
    return [*_system(fields), *turns] if isinstance(turns, list) else turns


def _system(fields: dict[str, Any]) -> list[Message]:
    return [{"role": "system", "content": text}] if (text := fields.pop("system", None)) else []


def as_message(turn: Any, place: str) -> Message:
    """From OpenAI's layout or ShareGPT's. Its content stays as it is."""
    fields = fields_of(turn)
    role = fields.pop("role", None) or fields.pop("from", None)
    if not isinstance(role, str):
        raise InputError(f"{place} needs a `role`")
    role = role.strip().lower()
    if near := _misspelt(role):  # A template would print it as it is, or drop the message.
        raise InputError(f"{place} has the role {role!r}. Did you mean {near!r}?")
    content = fields.pop("content", fields.pop("value", "" if fields.get("tool_calls") else None))
    return fields | {"role": _ROLES.get(role, role), "content": content}


@lru_cache(maxsize=256)
def _misspelt(role: str) -> str | None:
    plain = unicodedata.normalize("NFKC", role[:32])
    near = difflib.get_close_matches(plain, ("system", "user", "assistant", "human"), 1, 0.85)
    return near[0] if near and near[0] != role and not role[-1].isdigit() else None


def document_of(record: Any, place: str) -> Document:
    fields = fields_of(record)
    turns = take_turns(fields)
    pair = next((pair for pair in _PAIRS if all(key in fields for key in pair)), None)
    document: Document
    if isinstance(turns, list):
        document = _text_chat(turns, fields, place)
    elif isinstance(fields.get("text"), str) and not turns:
        document = fields["text"]
    elif pair and not turns:
        document = _exchange(fields, pair, place)
    elif isinstance(record, dict) and record.get("text", "") is None and not turns:
        document = ""  # as a table writes an empty text
    else:
        raise InputError(
            f"{place} needs `text`, a list of `messages`, or `prompt` and `completion`"
        )
    try:
        _JSON.encode(document).encode()
    except UnicodeEncodeError as error:  # Tokenizers need valid Unicode.
        raise InputError(f"{place} holds half of a Unicode surrogate pair") from error
    except RecursionError as error:
        raise InputError(f"{place} is nested too deeply") from error
    return document


def _exchange(fields: dict[str, Any], keys: tuple[str, str], place: str) -> list[Message]:
    """As in TRL, each side is a string or a list of messages."""
    asked, answered = (fields[key] for key in keys)
    if isinstance(asked, str) and keys[0] == "instruction":
        asked = "\n\n".join([asked, *(str(fields[key]) for key in _CONTEXT if fields.get(key))])
    turns = _system(fields)
    for role, side in (("user", asked), ("assistant", answered)):
        turns += side if isinstance(side, list) else [{"role": role, "content": side}]
    chat = _text_chat(turns, fields, place)
    if not (isinstance(asked, str) and isinstance(answered, str)):
        return chat
    exchange = Exchange(chat)
    exchange.plain = "\n\n".join(turn["content"] for turn in chat[:-1]) + _PAIRS[keys] + answered
    return exchange


def _text_chat(turns: list[Any], fields: dict[str, Any], place: str) -> list[Message]:
    _refuse_media(fields, place)
    return [_text_message(turn, f"{place}, message {n},") for n, turn in enumerate(turns, 1)]


def _text_message(turn: Any, place: str) -> Message:
    """With its content as one string."""
    message = as_message(turn, place)
    _refuse_media(message, place)
    content, text = message["content"], ""
    for part in content if isinstance(content, list) else [content]:
        kind = str(fields_of(part).get("type", "text")).strip().lower()
        if kind not in _TEXT_PARTS:
            raise InputError(f"{place} has a part of type {kind!r}, and only text can be read")
        piece = fields_of(part).get("text", part)
        if not isinstance(piece, str):
            raise InputError(f"{place} needs text as its `content`, not {reprlib.repr(part)}")
        text += piece
    return message | {"content": text}


def _refuse_media(fields: dict[str, Any], place: str) -> None:
    for key, value in fields.items():
        if key in _MEDIA and value:
            raise InputError(f"{place} has `{key}`, and only text can be read")
