"""The token rows that a recipe calibrates on, when its text is given or bundled."""

import random
from functools import partial

import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from nvfp4kit.data.rows import render_chat
from nvfp4kit.data.text import Document, Text, leading_bos
from nvfp4kit.models.source import Source

FIRST_TOKENS = 512
# Bundled rows take each eighth place at first. A text's own rows add less and less, so after so
# many places they take each third.
SPARSELY_MIXED_ROWS = 64
# Some chat templates add a system prompt of many hundred tokens, which would crowd out the rest.
_TEMPLATE_TOKENS = 64


def bundled_rows(
    text: Text, tokenizer: PreTrainedTokenizerBase, length: int, tokens: int, least_rows: int
) -> Tensor:
    """The first so many tokens, in rows of `length`, or shorter ones if those would be too few."""
    ids = list[int]()
    for document in text.documents:
        ids += document_tokens(document, tokenizer)
    start = leading_bos(tokenizer)
    ids = ids[:tokens]
    room = max(min(length - len(start), len(ids) // least_rows), 1)
    rows = [start + ids[at : at + room] for at in range(0, len(ids) - room + 1, room)]
    return torch.tensor(rows, dtype=torch.long, device="cpu")


def mixed_rows(
    rows: Tensor, text: Text, tokenizer: PreTrainedTokenizerBase, passes: int, most: int
) -> Tensor:
    """At most so many rows, some of them from `text` while that lasts. Each of the `passes` over
    it is cut in other places."""
    ids = [token for document in text.documents for token in document_tokens(document, tokenizer)]
    start, mixed = leading_bos(tokenizer), list[list[int]]()
    room = max(rows.shape[1] - len(start), 1)
    places = [
        at for n in range(passes) for at in range(n * room // passes, len(ids) - room + 1, room)
    ]
    for row in rows.tolist():
        mixed.append(row)
        if places and (len(mixed) + 1) % (8 if len(mixed) < SPARSELY_MIXED_ROWS else 3) == 0:
            at = places.pop(0)
            mixed.append(start + ids[at : at + room])
    return torch.tensor(mixed[:most], device="cpu")


def document_tokens(document: Document, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    encode = partial(tokenizer.encode, add_special_tokens=False, verbose=False)
    if isinstance(document, str):
        return encode(document + "\n")
    plain = encode("".join(f"{turn['role'].title()}: {turn['content']}\n\n" for turn in document))
    try:
        text = render_chat(tokenizer, document)
    except (TemplateError, TypeError, ValueError):  # It has no template, or one for other messages.
        return plain
    return encode(text)[-len(plain) - _TEMPLATE_TOKENS :]


def known_tokens(source: Source, tokenizer: PreTrainedTokenizerBase) -> int:
    """How many ids the tokenizer and the embedding both have. Either may have spare ones."""
    return min(len(tokenizer), source.config.get_text_config().vocab_size)


def first_tokens(rows: Tensor, tokenizer: PreTrainedTokenizerBase, known: int, seed: int) -> Tensor:
    """Rows of one token, [FIRST_TOKENS, 1]. Position 0 is the attention sink, where a model builds
    massive activations, and a row of text has only one such token.

    A model with BOS sees nothing else there. For any other, they are tokens of the rows, special
    tokens, and tokens from all over the vocabulary.
    """
    chosen = leading_bos(tokenizer) * FIRST_TOKENS
    if not chosen:
        generator = random.Random(seed)
        seen = rows.unique().tolist()
        chosen = [token for token in tokenizer.all_special_ids if token < known][:8]
        chosen += generator.sample(seen, min(len(seen), FIRST_TOKENS // 2))
        chosen += generator.choices(range(known), k=FIRST_TOKENS - len(chosen))
    return torch.tensor(chosen, device="cpu")[:, None]
