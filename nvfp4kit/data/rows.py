"""Calibration text, from a file or the hub, to seeded rows of tokens."""

import random
import re
from collections.abc import Iterable, Iterator
from datetime import date

import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from nvfp4kit.data.files import MOST_BYTES
from nvfp4kit.data.records import Document, Exchange, Message, document_of
from nvfp4kit.data.text import Text, leading_bos, read_text
from nvfp4kit.errors import InputError, first_line
from nvfp4kit.recipe.schema import ROW

_OVERSAMPLING = 8  # Rows are drawn from this many times as much text as they hold.
_PIECE = 1 << 16  # characters that are tokenized at once
_TODAY = date(2025, 1, 1)
_CLOCK = re.compile(r"""strftime_now(\(\s*(['"]).*?\2\s*\))""")


def _characters(rows: int) -> int:
    """As much text as the rows are drawn from, at 4 characters a token."""
    return min(_OVERSAMPLING * rows * ROW * 4, MOST_BYTES)


def read_corpus(given: str, rows: int, images: bool = False) -> Text:
    """Of a data set, only its start."""
    return read_text(given, _characters(rows), images)


def corpus_of(strings: Iterable[object], rows: int) -> Text:
    """The first of the caller's strings, each a document."""
    documents, room = [], _characters(rows)
    for number, string in enumerate(strings, 1):
        if not isinstance(string, str):
            raise InputError(f"calibration mixes strings with a {type(string).__name__}")
        documents.append(document_of({"text": string}, f"calibration string {number}"))
        if (room := room - len(string) - 1) < 0:
            break
    return Text.of("the caller's text", documents)


def token_rows(
    text: Text, tokenizer: PreTrainedTokenizerBase, length: int, count: int, seed: int
) -> Tensor:
    """At most `count` rows from all over the text, with no padding. A short text gives one row."""
    generator = random.Random(seed)
    documents = text.documents
    if not tokenizer.chat_template:
        documents = [x.plain if isinstance(x, Exchange) else x for x in documents]
    pieces = list(_pieces(documents))
    taken, held = {}, 0
    for index in generator.sample(range(len(pieces)), len(pieces)):
        taken[index] = _tokens(*pieces[index], tokenizer, text.name)
        held += len(taken[index])
        if held >= _OVERSAMPLING * count * length:
            break
    ids = [token for index in sorted(taken) for token in taken[index]]
    start = leading_bos(tokenizer)
    if len(ids) < 2:
        raise InputError(f"{text.name} is too short to calibrate on: it has {len(ids)} token(s)")
    room = min(length - len(start), len(ids))
    places = range(0, len(ids) - room + 1, room)
    chosen = generator.sample(places, min(count, len(places)))
    return torch.tensor([start + ids[at : at + room] for at in chosen], device="cpu")


def _pieces(documents: list[Document]) -> Iterator[tuple[Document, bool]]:
    """Each with whether it ends one of several documents."""
    for document in documents:
        if not isinstance(document, str):
            yield document, False
            continue
        for at in range(0, len(document), _PIECE):
            yield document[at : at + _PIECE], at + _PIECE >= len(document) and len(documents) > 1


def _tokens(
    piece: Document, ends: bool, tokenizer: PreTrainedTokenizerBase, name: str
) -> list[int]:
    text = piece if isinstance(piece, str) else chat_text(piece, tokenizer, name)
    ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    return ids + ([tokenizer.eos_token_id] if ends and tokenizer.eos_token_id is not None else [])


def render_chat(tokenizer: PreTrainedTokenizerBase, messages: list[Message]) -> str:
    """`apply_chat_template` on a fixed date. Some templates print today's, which would make each
    day's calibration differ. transformers passes no function to a template, so we edit its text.
    """
    template = _CLOCK.sub(lambda call: _TODAY.strftime(call[1]), tokenizer.get_chat_template())
    return str(tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False))


def chat_text(messages: list[Message], tokenizer: PreTrainedTokenizerBase, name: str) -> str:
    """Through the model's chat template. Templates skip in silence what they do not know, so a
    trial with a marker in each message first shows that none is lost."""
    if not tokenizer.chat_template:
        raise InputError(f"{name} holds chat messages, but the model has no chat template")

    def render(turns: list[Message], as_parts: bool) -> str:
        if as_parts:
            turns = [x | {"content": [{"type": "text", "text": x["content"]}]} for x in turns]
        return render_chat(tokenizer, turns)

    marked = [x | {"content": x["content"] and f"marker{n}."} for n, x in enumerate(messages)]
    reasons = []
    for as_parts in (False, True):  # The templates of some vision-language models need parts.
        try:
            trial = render(marked, as_parts)
            lost = [x["role"] for x in marked if x["content"] not in trial]
            if any("tool_calls" in x for x in marked):
                plain = [{key: x[key] for key in x.keys() - {"tool_calls"}} for x in marked]
                if render(plain, as_parts) == trial:
                    lost.append("tool_calls")
            # A template that takes only strings prints a list of parts as Python would.
            if not lost and not (as_parts and "'text': 'marker" in trial):
                return render(messages, as_parts)
            reasons += [f"it leaves out those with {what!r}" for what in lost]
        except (TemplateError, TypeError, ValueError) as error:
            reasons.append(first_line(error))
    raise InputError(f"the chat template refused messages of {name}: {reasons[0]}")
