"""Calibration text, from a file or the hub, to seeded rows of tokens."""

import random
from collections.abc import Iterator
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor

from nvfp4kit.data.text import MOST_BYTES, Document, Text, leading_bos, read_text
from nvfp4kit.errors import InputError, first_line
from nvfp4kit.recipe.schema import ROW

# Rows are drawn from this many times as much text as they hold, read in pieces of so many letters.
_SPREAD, _PIECE = 8, 1 << 16


def read_corpus(given: str, rows: int) -> Text:
    """Of a data set, only as much as the rows are drawn from."""
    return read_text(given, min(_SPREAD * rows * ROW * 4, MOST_BYTES))


def token_rows(text: Text, tokenizer: Any, length: int, count: int, seed: int) -> Tensor:
    """At most `count` rows from all over the text, with no padding. A short text gives one row."""
    chance, pieces = random.Random(seed), list(_pieces(text.documents))
    taken, held = dict[int, list[int]](), 0
    for index in chance.sample(range(len(pieces)), len(pieces)):
        taken[index] = _tokens(*pieces[index], tokenizer, text.name)
        if (held := held + len(taken[index])) >= _SPREAD * count * length:
            break
    ids, start = [token for i in sorted(taken) for token in taken[i]], leading_bos(tokenizer)
    if len(ids) < 2:
        raise InputError(f"{text.name} is too short to calibrate on: it has {len(ids)} token(s)")
    room = min(length - len(start), len(ids))
    places = range(0, len(ids) - room + 1, room)
    chosen = chance.sample(places, min(count, len(places)))
    return torch.tensor([start + ids[at : at + room] for at in chosen], device="cpu")


def _pieces(documents: list[Document]) -> Iterator[tuple[Document, bool]]:
    """Each with whether it ends one of several documents."""
    for document in documents:
        if not isinstance(document, str):
            yield document, False
            continue
        for at in range(0, len(document), _PIECE):
            yield document[at : at + _PIECE], at + _PIECE >= len(document) and len(documents) > 1


def _tokens(piece: Document, ends: bool, tokenizer: Any, name: str) -> list[int]:
    if not isinstance(piece, str):
        if not tokenizer.chat_template:
            raise InputError(f"{name} holds chat messages, but the model has no chat template")
        try:
            piece = str(tokenizer.apply_chat_template(piece, tokenize=False))
        except (TemplateError, TypeError, ValueError) as error:
            reason = first_line(error)
            raise InputError(f"the chat template refused messages of {name}: {reason}") from error
    ids = tokenizer(piece, add_special_tokens=False, verbose=False).input_ids
    return ids + ([tokenizer.eos_token_id] if ends and tokenizer.eos_token_id is not None else [])
