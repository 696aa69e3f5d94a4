"""Self-generated calibration, as in LLM-QAT (Liu et al., 2023): the source samples its own rows."""

import gc
import random
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import cycle

import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from nvfp4kit.calibration.rows import document_tokens, known_tokens
from nvfp4kit.checkpoint.layers import Quantized
from nvfp4kit.data.rows import read_corpus, render_chat
from nvfp4kit.data.text import document_mark, leading_bos
from nvfp4kit.distributed import ProcessGroup
from nvfp4kit.errors import InputError
from nvfp4kit.generation import engine
from nvfp4kit.generation.requests import Request, Settings
from nvfp4kit.invariance.model import no_invariance_warning
from nvfp4kit.kernels.devices import free_bytes, release_cached, total_bytes
from nvfp4kit.kernels.quantize import finite_largest, quantize_tensor
from nvfp4kit.loading.building import build, finish
from nvfp4kit.models.layers import Group
from nvfp4kit.models.source import Source
from nvfp4kit.recipe.schema import BUNDLED

SPLIT_EVERY = 7  # rows
OPENING_TOKENS = 8, 64  # the fewest and the most
# A larger model is packed on any GPU, so that it writes the same text on all that can hold it.
MOST_DENSE_BYTES = {"cuda": 4e9, "cpu": float("inf")}
_MARK = "\ue000"


def generate_rows(
    source: Source, groups: list[Group], tokenizer: PreTrainedTokenizerBase,
    shape: tuple[int, int], seed: int, device: torch.device, processes: ProcessGroup,
    advance: Callable[[int], None], given: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """[rows, tokens], which go on from passages of the `given` rows if there are any. The runtime
    is batch-invariant, so the size of a batch changes no token."""
    (count, length), model = shape, _sampling_model(source, groups, device)
    if given is None:
        prompts = _openings(tokenizer, source, count, seed)
    else:
        prompts = _passages(given, tokenizer, count, seed)
    prompts = [prompt[: max(length // 4, 1)] for prompt in prompts]
    requests = [
        Request(row, prompts[row], Settings(length - len(prompts[row]), 1.0), seed << 20 | row)
        for row in range(count)[processes.part(count)]
    ]
    advance(sum(map(len, prompts)))
    engine.run(model, requests, engine.Options(), lambda tokens: advance(tokens * processes.size))
    engine.free_cache(model)
    del model
    gc.collect()  # The next pass needs its memory, and a model may refer to itself.
    rows = processes.join(torch.tensor([request.ids for request in requests]))
    for row in rows[SPLIT_EVERY - 1 :: SPLIT_EVERY] if given is None else ():
        ids = _split_into_words(row.tolist(), tokenizer)[:length]
        row[: len(ids)] = torch.tensor(ids)
    return rows


def _split_into_words(ids: list[int], tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The same text with a space around each word and mark, as in corpora that a word tokenizer has
    been through. A model seldom writes so, and it splits into other tokens than plain text does."""
    words = re.findall(r"'?\w+|\S|\n", str(tokenizer.decode(ids, skip_special_tokens=True)))
    text = " ".join(words)
    return leading_bos(tokenizer) + tokenizer.encode(text, add_special_tokens=False, verbose=False)


def _sampling_model(source: Source, groups: list[Group], device: torch.device) -> PreTrainedModel:
    """The source itself. Where that would fill the device, it is rounded without data first."""
    entries = source.shards.entries
    layers = [x for group in groups for x in group.layers]
    dtype = source.dtype if device.type == "cpu" else torch.bfloat16
    needed: float = sum(entry.numel for entry in entries.values()) * dtype.itemsize
    free = free_bytes(device)
    if needed < min(MOST_DENSE_BYTES[device.type], 0.4 * total_bytes(device), 0.8 * free):
        layers = []
    layers = [layer for layer in layers if not layer.tied_to]
    needed -= sum(entries[layer.key].numel for layer in layers) * (dtype.itemsize - 9 / 16)
    if needed > 0.9 * free:
        raise InputError(
            f"{source.name} needs {needed / 1e9:,.1f} GB on {device} to write its own calibration "
            f"text, and {free / 1e9:,.1f} GB are free. Give some text with --calibration."
        )
    packed = {}
    for layer in layers:
        weight = layer.read(source.shards, device)
        finite_largest(layer.key, weight)  # which refuses NaN and infinities
        packed[layer.name] = Quantized(quantize_tensor(weight))
        del weight
        release_cached(device)  # or the next packed weight would pin this one's larger block
    dense = {
        key: source.shards.read(key) for key in entries if key.removesuffix(".weight") not in packed
    }
    with no_invariance_warning():
        model = build(source, packed, dense, dtype)
        packed.clear()  # Joining siblings copies them.
        return finish(model, device)


def _openings(
    tokenizer: PreTrainedTokenizerBase, source: Source, count: int, seed: int
) -> list[list[int]]:
    """Left to itself a model writes mostly prose, so three rows in four open as a document of the
    bundled text does, with code, maths, chat or another language. The rest start a document with a
    token drawn at random, or the user's turn of a chat, which leads to what that text lacks."""
    marks, chat = document_mark(tokenizer), _chat_opening(tokenizer)
    generator = random.Random(seed)
    known = known_tokens(source, tokenizer)
    documents = cycle(document_tokens(x, tokenizer) for x in read_corpus(BUNDLED, count).documents)
    openings = []
    for row in range(count):
        if row % 4 < 3:
            opening = marks + next(documents)[: generator.randint(*OPENING_TOKENS)]
        elif row % 8 == 3 and chat:
            opening = chat
        else:
            opening = [*marks, generator.randrange(known)]
        openings.append([token for token in opening if token < known])
    return openings


def _passages(
    rows: Tensor, tokenizer: PreTrainedTokenizerBase, count: int, seed: int
) -> list[list[int]]:
    generator, bos, size = random.Random(seed), leading_bos(tokenizer), OPENING_TOKENS[1]
    ids = rows[:, len(bos) :].flatten().tolist()
    starts = (generator.randrange(max(len(ids) - size, 1)) for _ in range(count))
    return [bos + ids[start : start + size] for start in starts]


def _chat_opening(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """All that the template puts before the user's first words."""
    with suppress(TemplateError, TypeError, ValueError):
        if tokenizer.chat_template:
            turn = [{"role": "user", "content": _MARK}]
            before = render_chat(tokenizer, turn).partition(_MARK)[0]
            return tokenizer(before, add_special_tokens=False).input_ids
    return []
