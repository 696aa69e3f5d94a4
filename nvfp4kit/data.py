"""Text to windows of tokens."""

import os
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nvfp4kit.errors import InputError

MOST_BYTES = 64 << 20
SAMPLE_NAME = "built-in sample"


@dataclass(frozen=True)
class Text:
    name: str
    content: str


def read_text(path: str | os.PathLike[str] | None) -> Text:
    """A UTF-8 file, with or without a BOM and with any line ends. None is the built-in sample."""
    if path is None:
        sample = resources.files("nvfp4kit") / "sample.txt"
        return Text(SAMPLE_NAME, sample.read_text(encoding="utf-8"))
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            too_long = os.fstat(file.fileno()).st_size > MOST_BYTES
            content = "" if too_long else file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read the text {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 ({error.reason}). Save it as UTF-8.") from error
    if too_long or len(content) > MOST_BYTES:
        raise InputError(f"{path} is over the limit of {MOST_BYTES >> 20} MB. Score a part of it.")
    if "\0" in content:
        raise InputError(f"{path} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    if not content.strip():
        raise InputError(f"{path} holds no text")
    return Text(Path(path).name, content)


def token_windows(text: Text, tokenizer: Any, length: int, most: int | None) -> list[Tensor]:
    """Windows of `length` tokens that do not overlap. The last may be shorter.

    If the tokenizer starts texts with BOS, so does every window. A window's first token is only
    context, and is never scored.
    """
    bos = tokenizer.bos_token_id
    adds_bos = bos is not None and tokenizer("a").input_ids[0] == bos
    start, room = [bos] if adds_bos else [], length - adds_bos
    ids = _leading_tokens(text.content, tokenizer, most and most * room)
    if adds_bos and ids[:1] == start:
        ids = ids[1:]
    windows = [torch.tensor(start + ids[at : at + room]) for at in range(0, len(ids), room)]
    windows = [window for window in windows if len(window) > 1][:most]
    if not windows:
        raise InputError(f"{text.name} is too short to score: it has {len(ids)} token(s)")
    return windows


def _leading_tokens(content: str, tokenizer: Any, wanted: int | None) -> list[int]:
    """At least `wanted` tokens if there are that many, without reading far past them."""
    size = len(content) if wanted is None else 8 * wanted
    while True:
        ids = tokenizer(content[:size], add_special_tokens=False, verbose=False).input_ids
        # The margin keeps the word that the cut broke out of the windows.
        if wanted is None or size >= len(content) or len(ids) > wanted + 256:
            return ids
        size *= 2
