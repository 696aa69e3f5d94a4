"""Cuts a text into the windows that it is scored in."""

from collections.abc import Iterator
from itertools import groupby, islice, pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from nvfp4kit.data.text import Text, document_mark, leading_bos
from nvfp4kit.errors import InputError
from nvfp4kit.evaluation.scores import Bos

WINDOW, MOST_WINDOW_TOKENS = 1024, 1 << 28


class Window(NamedTuple):
    ids: Tensor
    scored: int  # how many of its last tokens are scored


def token_windows(
    text: Text,
    tokenizer: PreTrainedTokenizerBase,
    length: int,
    most: int | None,
    stride: int | None = None,
) -> list[Window]:
    """If the tokenizer starts texts with BOS, so does every window.

    Without a stride, windows of `length` tokens do not overlap, and the first token of each is only
    context. With one, the model reads `length` tokens and every token of the text is scored once.
    """
    start = leading_bos(tokenizer)
    room = length - len(start)
    ids = _leading_tokens(text.content, tokenizer, most and length + (most - 1) * (stride or room))
    if start and ids[:1] == start:
        ids = ids[1:]
    if stride:
        windows = _sliding(ids, tokenizer, length, stride, most)
    else:
        rows = (torch.tensor(start + ids[at : at + room]) for at in range(0, len(ids), room))
        windows = [Window(row, len(row) - 1) for row in rows if len(row) > 1][:most]
    if not windows:
        raise InputError(f"{text.name} is too short to score: it has {len(ids)} token(s)")
    return windows


def bos_placement(tokenizer: PreTrainedTokenizerBase, stride: int | None) -> Bos:
    """Where `token_windows` puts it."""
    if leading_bos(tokenizer):
        return "every window"
    return "start of text" if stride and document_mark(tokenizer) else "none"


def _sliding(
    ids: list[int], tokenizer: PreTrainedTokenizerBase, length: int, stride: int, most: int | None
) -> list[Window]:
    """As in lm-evaluation-harness, BOS or EOS precedes the text, and the last window is full."""
    whole = torch.tensor(document_mark(tokenizer) + ids)
    start = leading_bos(tokenizer)
    ends = [*range(length + 1, len(whole), stride), len(whole)][:most] if len(whole) > 1 else []
    if len(ends) * length > MOST_WINDOW_TOKENS:
        raise InputError(
            f"a stride of {stride} makes {len(ends):,} windows, which is over the limit of "
            f"{MOST_WINDOW_TOKENS:,} tokens in all. Score fewer windows."
        )
    windows = []
    for done, end in pairwise([1, *ends]):
        row = whole[max(end - length - 1, 0) : end]
        windows.append(Window(torch.cat([whole[:1], row[1:]]) if start else row, end - done))
    return windows


def _leading_tokens(
    content: str, tokenizer: PreTrainedTokenizerBase, wanted: int | None
) -> list[int]:
    """At least `wanted` tokens if there are that many, without reading far past them."""
    size = len(content) if wanted is None else 8 * wanted
    while True:
        ids = tokenizer(content[:size], add_special_tokens=False, verbose=False).input_ids
        # The margin keeps the word that the cut broke out of the windows.
        if wanted is None or size >= len(content) or len(ids) > wanted + 256:
            return ids
        size *= 2


def checked_length(
    name: str, limit: int, window: int | None, most: int | None, stride: int | None
) -> int:
    window = min(WINDOW, limit) if window is None else window
    if window < 2:
        raise InputError(f"a window needs at least 2 tokens, not {window}")
    if window > limit:
        raise InputError(f"a window of {window} tokens is over the {limit} that {name} takes")
    if most is not None and most < 1:
        raise InputError(f"at least 1 window must be scored, not {most}")
    if stride is not None and not 1 <= stride <= window:
        raise InputError(f"the stride must be from 1 to the window's {window} tokens, not {stride}")
    return window


def batches(windows: list[Window], tokens: int) -> Iterator[list[Window]]:
    """Windows of equal length together, so that nothing is padded."""
    for length, same in groupby(windows, lambda window: len(window.ids)):
        while batch := list(islice(same, max(tokens // length, 1))):
            yield batch
