"""Text for calibration and scoring: from a file, the package or a data set on the hub."""

import hashlib
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import resources
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from nvfp4kit.arguments import StrPath
from nvfp4kit.data.files import MOST_BYTES, holds_records, read_file, read_records
from nvfp4kit.data.records import KEYS, Document, Exchange, Illustrated, document_of
from nvfp4kit.data.requests import document_with_images, is_image
from nvfp4kit.errors import InputError, first_line
from nvfp4kit.recipe.schema import BUNDLED, HUB_PREFIX, WIKITEXT, is_file, public_name

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PACKAGE = resources.files("nvfp4kit.data")
_MOST_RECORDS = 1 << 18
_IMAGE_CHARACTERS = 1 << 14  # what a record with images counts for, since it holds their pixels
_Reader = Callable[[Any, str], Document]
_LIKE_A_RECORD = re.compile(rf'\s*(\[\s*)?\{{(.*,)?\s*"({"|".join(KEYS)})"\s*:', re.IGNORECASE)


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
    def has_images(self) -> bool:
        return any(isinstance(document, Illustrated) for document in self.documents)

    @property
    def content(self) -> str:
        texts = [x.plain if isinstance(x, Exchange) else x for x in self.documents]
        if not all(isinstance(text, str) for text in texts):
            raise InputError(f"{self.name} holds chat messages, and only plain text can be scored")
        return "\n\n".join(map(str, texts))

    @property
    def digest(self) -> str:
        """Images count by what they hold, and not by where they are."""
        documents = [
            [x | {"content": list(map(_by_content, x["content"]))} for x in document]
            if isinstance(document, Illustrated)
            else document
            for document in self.documents
        ]
        stated = json.dumps(documents, sort_keys=True, default=str)
        return hashlib.sha256(stated.encode()).hexdigest()


def _by_content(part: dict[str, Any]) -> dict[str, Any]:
    def stamp(source: Any) -> Any:
        if hasattr(source, "tobytes"):
            return hashlib.sha256(source.tobytes()).hexdigest()
        with suppress(OSError, TypeError, ValueError):
            if Path(source).is_file():
                with Path(source).open("rb") as file:
                    return hashlib.file_digest(file, "sha256").hexdigest()
        return source

    return {k: x if k == "type" else stamp(x) for k, x in part.items()} if is_image(part) else part


def _has_text(document: Document) -> bool:
    if isinstance(document, str):
        return bool(document.strip())
    if isinstance(document, Illustrated):
        return True
    return any(turn["content"].strip() or turn.get("tool_calls") for turn in document)


def bundled_text(extended: bool = False) -> Text:
    """Extended, it is three times as long."""
    files = ["calibration.yaml", "mixing.yaml"][: 1 + extended]
    documents = [x for name in files for x in yaml.safe_load((_PACKAGE / name).read_bytes())]
    return Text("the bundled text", documents)


def read_text(path: StrPath | None, characters: int = MOST_BYTES, images: bool = False) -> Text:
    """A file of text or of records, or for None the built-in sample.

    A name in WIKITEXT, or `hub:NAME[@REVISION][:CONFIG[:SPLIT]]`, is a data set, of which about
    `characters` are read. With `images` a record may hold some, by paths from the file's folder.
    """
    if path is None:
        return Text("built-in sample", [(_PACKAGE / "sample.txt").read_text(encoding="utf-8")])
    if path == BUNDLED:
        return bundled_text()
    folder = Path(path).expanduser().parent if is_file(path) else Path()
    read: _Reader = partial(document_with_images, folder=folder) if images else document_of
    if not is_file(path):
        return _data_set(str(path), characters, read)
    name = public_name(path)
    if holds_records(path):
        return Text.of(name, [read(x, place) for place, x in read_records(path, KEYS)])
    content = read_file(path)
    if _LIKE_A_RECORD.match(content[:4096]):
        raise InputError(f"{path} looks like JSON. Save it with a record a line, as .jsonl.")
    return Text.of(name, [content])


def _data_set(given: str, characters: int, read: _Reader) -> Text:
    if split := WIKITEXT.get(given.lower()):
        rows = _hub_records(given, "Salesforce/wikitext", "wikitext-2-raw-v1", split, MOST_BYTES)
        # The test text is joined as papers on quantization join it, and the other line by line.
        if split == "test":
            return Text.of(given.lower(), ["\n\n".join(map(str, rows))])
        return Text.of(given.lower(), ["".join(str(row) or " \n" for row in rows)])
    name, config, split, *_ = [*given.removeprefix(HUB_PREFIX).split(":"), "", ""]
    records = _hub_records(given, name, config or None, split or "train", characters, read)
    return Text.of(public_name(given), records)


def _hub_records(
    given: str, name: str, config: str | None, split: str, room: int,
    read: _Reader = document_of,
) -> list[Document]:  # fmt: skip
    try:
        import datasets
    except ModuleNotFoundError:
        raise InputError(f"{given} needs an extra: pip install 'nvfp4kit[datasets]'") from None
    documents = []
    name, revision = (name, "") if Path(name).exists() else name.partition("@")[::2]
    try:
        records = datasets.load_dataset(
            name, config, split=split, revision=revision or None, streaming=True
        )
        for number, record in enumerate(islice(records, _MOST_RECORDS), 1):
            documents.append(document := read(record, f"record {number} of {given}"))
            room -= _IMAGE_CHARACTERS if isinstance(document, Illustrated) else len(str(document))
            if room < 0:
                break
    except InputError:
        raise
    except Exception as error:  # The library raises its own, the hub client's and OS errors.
        raise InputError(f"cannot read the data set {given}: {first_line(error)}") from error
    return documents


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
