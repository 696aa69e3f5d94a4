"""Text for calibration and scoring: from a file, the package or a data set on the hub."""

import hashlib
import json
import re
from dataclasses import dataclass
from importlib import resources
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from nvfp4kit.arguments import StrPath
from nvfp4kit.data.files import MOST_BYTES, holds_records, read_file, read_records
from nvfp4kit.data.records import KEYS, Document, Exchange, document_of
from nvfp4kit.errors import InputError, first_line
from nvfp4kit.recipe.schema import BUNDLED, HUB_PREFIX, WIKITEXT, is_file, public_name

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PACKAGE = resources.files("nvfp4kit.data")
_MOST_RECORDS = 1 << 18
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
    def content(self) -> str:
        texts = [x.plain if isinstance(x, Exchange) else x for x in self.documents]
        if not all(isinstance(text, str) for text in texts):
            raise InputError(f"{self.name} holds chat messages, and only plain text can be scored")
        return "\n\n".join(map(str, texts))

    @property
    def digest(self) -> str:
        return hashlib.sha256(
            json.dumps(self.documents, sort_keys=True, default=str).encode()
        ).hexdigest()


def _has_text(document: Document) -> bool:
    if isinstance(document, str):
        return bool(document.strip())
    return any(turn["content"].strip() or turn.get("tool_calls") for turn in document)


def read_text(path: StrPath | None, characters: int = MOST_BYTES) -> Text:
    """A file of text or of records, or for None the built-in sample.

    A name in WIKITEXT, or `hub:NAME[@REVISION][:CONFIG[:SPLIT]]`, is a data set, of which about
    `characters` are read.
    """
    if path is None:
        return Text("built-in sample", [(_PACKAGE / "sample.txt").read_text(encoding="utf-8")])
    if path == BUNDLED:
        return Text(
            "the bundled text", yaml.safe_load((_PACKAGE / "calibration.yaml").read_bytes())
        )
    if not is_file(path):
        return _data_set(str(path), characters)
    name = public_name(path)
    if holds_records(path):
        return Text.of(name, [document_of(x, place) for place, x in read_records(path, KEYS)])
    content = read_file(path)
    if _LIKE_A_RECORD.match(content[:4096]):
        raise InputError(f"{path} looks like JSON. Save it with a record a line, as .jsonl.")
    return Text.of(name, [content])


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
    name, revision = (name, "") if Path(name).exists() else name.partition("@")[::2]
    try:
        records = datasets.load_dataset(
            name, config, split=split, revision=revision or None, streaming=True
        )
        for number, record in enumerate(islice(records, _MOST_RECORDS), 1):
            documents.append(document_of(record, f"record {number} of {given}"))
            room -= len(str(documents[-1]))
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
