"""Reads text from a file, JSON Lines or the hub."""

import hashlib
import json
import os
import re
import reprlib
from dataclasses import dataclass
from importlib import resources
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from nvfp4kit.arguments import StrPath
from nvfp4kit.errors import InputError, first_line
from nvfp4kit.recipe.schema import BUNDLED, HUB_PREFIX, WIKITEXT, is_file, public_name

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MOST_BYTES = 64 << 20
_PACKAGE = resources.files("nvfp4kit.data")
_MOST_RECORDS = 1 << 18
_RECORDS = (".jsonl", ".ndjson")
_LIKE_A_RECORD = re.compile(r'\s*\{(.*,)?\s*"(text|messages|conversations)"\s*:', re.IGNORECASE)
_TEXT_PARTS = ("text", "input_text", "output_text")
_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}  # ShareGPT's
Message = dict[str, Any]
Document = str | list[Message]


@dataclass(frozen=True)
class Text:
    name: str
    documents: list[Document]

    @classmethod
    def of(cls, name: str, documents: list[Document]) -> "Text":
        kept = list(filter(_has_text, documents))
        if not kept:
            raise InputError(f"{name} holds no text")
        return cls(name, kept)

    @property
    def content(self) -> str:
        if not all(isinstance(document, str) for document in self.documents):
            raise InputError(f"{self.name} holds chat messages, and only plain text can be scored")
        return "\n\n".join(map(str, self.documents))

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.documents, sort_keys=True).encode()).hexdigest()


def _has_text(document: Document) -> bool:
    if isinstance(document, str):
        return bool(document.strip())
    return any(turn["content"].strip() or turn.get("tool_calls") for turn in document)


def read_text(path: StrPath | None, characters: int = MOST_BYTES) -> Text:
    """A UTF-8 file, with or without a BOM and with any line ends. None is the built-in sample.

    A .jsonl or .ndjson file holds a record on each line, with `text` or `messages`. A name in
    WIKITEXT, or `hub:NAME[:CONFIG[:SPLIT]]`, is a data set, of which about `characters` are read.
    """
    if path is None:
        return Text("built-in sample", [(_PACKAGE / "sample.txt").read_text(encoding="utf-8")])
    if path == BUNDLED:
        return Text(
            "the bundled text", yaml.safe_load((_PACKAGE / "calibration.yaml").read_bytes())
        )
    if not is_file(path):
        return _data_set(str(path), characters)
    content = _decoded(path)
    name = public_name(path)
    if not name.lower().endswith(_RECORDS):
        if name.lower().endswith(".json") or _LIKE_A_RECORD.match(content[:4096]):
            raise InputError(f"{path} looks like JSON. Save it with a record a line, as .jsonl.")
        return Text.of(name, [content])
    lines = enumerate(content.split("\n"), 1)
    return Text.of(name, [_record(x, f"{path}, line {n}") for n, x in lines if x.strip()])


def _data_set(given: str, characters: int) -> Text:
    if split := WIKITEXT.get(given.lower()):
        rows = _hub_records(given, "Salesforce/wikitext", "wikitext-2-raw-v1", split, MOST_BYTES)
        # The test text is joined as papers on quantization join it, and the other line by line.
        if split == "test":
            return Text.of(given.lower(), ["\n\n".join(map(str, rows))])
        return Text.of(given.lower(), ["".join(str(row) or " \n" for row in rows)])
    name, config, split, *_ = [*given.removeprefix(HUB_PREFIX).split(":"), "", ""]
    return Text.of(
        public_name(given), _hub_records(given, name, config or None, split or "train", characters)
    )


def _hub_records(
    given: str, name: str, config: str | None, split: str, room: int
) -> list[Document]:
    try:
        import datasets
    except ModuleNotFoundError:
        raise InputError(f"{given} needs an extra: pip install 'nvfp4kit[datasets]'") from None
    documents = []
    try:
        records = datasets.load_dataset(name, config, split=split, streaming=True)
        for number, record in enumerate(islice(records, _MOST_RECORDS), 1):
            documents.append(_document_of(record, f"record {number} of {given}"))
            room -= len(str(documents[-1]))
            if room < 0:
                break
    except InputError:
        raise
    except Exception as error:  # The library raises its own, the hub client's and OS errors.
        raise InputError(f"cannot read the data set {given}: {first_line(error)}") from error
    return documents


def _record(line: str, place: str) -> Document:
    try:
        return _document_of(json.loads(line), place)
    except InputError:
        raise
    except UnicodeEncodeError as error:
        raise InputError(f"{place} holds half of a Unicode surrogate pair") from error
    except RecursionError as error:
        raise InputError(f"{place} is not valid JSON: it is nested too deeply") from error
    except ValueError as error:
        raise InputError(f"{place} is not valid JSON: {getattr(error, 'msg', error)}") from error


def _fields(record: Any) -> dict[str, Any]:
    return {key.strip().lower(): x for key, x in record.items()} if isinstance(record, dict) else {}


def _document_of(record: Any, place: str) -> Document:
    fields = _fields(record)
    turns = fields.get("messages") or fields.get("conversations")
    document: Document
    if isinstance(turns, list):
        _refuse_media(fields, place)
        if fields.get("system"):  # ShareGPT keeps the system prompt beside the turns.
            turns = [{"role": "system", "content": fields["system"]}, *turns]
        document = [_message(turn, f"{place}, message {n},") for n, turn in enumerate(turns, 1)]
    elif isinstance(fields.get("text"), str) and not turns:
        document = fields["text"]
    else:
        raise InputError(f"{place} needs `text`, or a list of `messages`")
    json.dumps(document, ensure_ascii=False, default=str).encode()  # Tokenizers need valid Unicode.
    return document


def _message(turn: Any, place: str) -> Message:
    """From OpenAI's layout or ShareGPT's, with its content as one string."""
    fields = {key: value for key, value in _fields(turn).items() if value is not None}
    role = fields.pop("role", None) or fields.pop("from", None)
    if not isinstance(role, str):
        raise InputError(f"{place} needs a `role`")
    _refuse_media(fields, place)
    content = fields.pop("content", fields.pop("value", "" if fields.get("tool_calls") else None))
    text = ""
    for part in content if isinstance(content, list) else [content]:
        kind = str(_fields(part).get("type", "text")).strip().lower()
        if kind not in _TEXT_PARTS:
            raise InputError(f"{place} has a part of type {kind!r}, and only text can be read")
        piece = _fields(part).get("text", part)
        if not isinstance(piece, str):
            raise InputError(f"{place} needs text as its `content`, not {reprlib.repr(part)}")
        text += piece
    role = role.strip().lower()
    return fields | {"role": _ROLES.get(role, role), "content": text}


def _refuse_media(fields: dict[str, Any], place: str) -> None:
    for key, value in fields.items():
        if key.removesuffix("s") in ("image", "video", "audio") and value:
            raise InputError(f"{place} has `{key}`, and only text can be read")


def _decoded(path: StrPath) -> str:
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            too_long = os.fstat(file.fileno()).st_size > MOST_BYTES
            content = "" if too_long else file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read the text {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 ({error.reason}). Save it as UTF-8.") from error
    if too_long or len(content) > MOST_BYTES:
        raise InputError(f"{path} is over the limit of {MOST_BYTES >> 20} MB. Use a part of it.")
    if "\0" in content:
        raise InputError(f"{path} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return content


def leading_bos(tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    """BOS, if the tokenizer starts texts with it."""
    bos = tokenizer.bos_token_id
    return [bos] if bos is not None and tokenizer("a").input_ids[0] == bos else []


def document_mark(tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    """What comes before a document: BOS, or else EOS, or nothing."""
    for token in (tokenizer.bos_token_id, tokenizer.eos_token_id):
        if token is not None:
            return [token]
    return []
