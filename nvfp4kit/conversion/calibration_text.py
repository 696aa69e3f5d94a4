"""Reads and checks what a recipe calibrates on: rows of tokens, or a model's own batches."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedTokenizerBase

from nvfp4kit.calibration.batches import (
    batches_of,
    digest_of,
    own_batches,
    takes_images,
    total_tokens,
)
from nvfp4kit.calibration.model import Rows
from nvfp4kit.calibration.rows import bundled_rows, mixed_rows
from nvfp4kit.conversion.plan import Plan
from nvfp4kit.data.rows import corpus_of, read_corpus, token_rows
from nvfp4kit.data.text import Text, bundled_text
from nvfp4kit.distributed import ProcessGroup
from nvfp4kit.errors import CalibrationError, CheckpointError, InputError
from nvfp4kit.models.outputs import Batch
from nvfp4kit.models.source import check_tokens, is_causal, load_tokenizer, position_limit
from nvfp4kit.recipe.schema import BUNDLED, ROW, rows_of_length

LONGEST_ROW, MIXED_PASSES = 2048, 3
SPARE_POSITIONS = 2  # Some tables, such as OPT's, start at an offset.


class CalibrationText(NamedTuple):
    name: str
    tokenizer: PreTrainedTokenizerBase | None  # for a causal language model that has one
    shape: tuple[int, int]  # rows, and tokens in each
    rows: Rows | None = None  # unless the model is to generate them
    digest: str | None = None


def read_calibration_text(
    plan: Plan, processes: ProcessGroup, given: Iterable[Any] | None = None
) -> CalibrationText:
    """Checks the text and the model, before any long work. `given` holds the caller's own batches
    or strings, which replace the recipe's text."""
    if plan.kv_caches and not is_causal(plan.source.skeleton):
        raise InputError("kv_cache_scales is set, but that is for causal language models")
    least = 2 * processes.size if processes.size > 1 else 1
    try:
        found = _read(plan, least) if given is None else _take(plan, given, least)
    except CheckpointError as error:
        raise CalibrationError(str(error)) from error
    if isinstance(found.rows, list):
        if len(found.rows) < processes.size:
            raise CalibrationError(f"{found.name} is too short for {processes.size} processes")
    elif (count := found.shape[0]) < least:
        raise InputError(f"{count} calibration row(s) are too few for {processes.size} processes")
    return found


def _take(plan: Plan, given: Iterable[Any], least: int) -> CalibrationText:
    source, recipe, items = plan.source, plan.recipe, iter(given)
    first = list(islice(items, 1))
    if first and isinstance(first[0], str):
        return _read(plan, least, corpus_of(chain(first, items), recipe.rows))
    batches = own_batches(chain(first, items), source.skeleton, recipe.rows * ROW)
    return _as_batches(plan, "the caller's batches", batches, digest_of(batches))


def _read(plan: Plan, least: int, text: Text | None = None) -> CalibrationText:
    source, recipe = plan.source, plan.recipe
    causal = is_causal(source.skeleton)
    # Only a causal language model can write its own text.
    name = recipe.calibration or (None if causal else BUNDLED)
    if name and not text:
        text = read_corpus(name, recipe.rows, takes_images(source))
    if text and (text.has_images or not causal):
        # Such models are mostly small, so they can afford all of the bundled text.
        whole = name == BUNDLED and not recipe.calibration_rows
        tokens = None if whole else recipe.rows * ROW
        batches = batches_of(source, text, tokens, recipe.seed, varied=name == BUNDLED)
        return _as_batches(plan, text.name, batches, text.digest)
    length = _row_length(plan)
    count = max(rows_of_length(recipe.rows, length), min(recipe.rows, least))
    tokenizer = load_tokenizer(source.folder, source.config)
    if not text:
        return CalibrationText("text that the model wrote", tokenizer, (count, length))
    if name == BUNDLED:
        rows = bundled_rows(text, tokenizer, length, max(recipe.rows * ROW, count * length), least)
    else:
        rows = token_rows(text, tokenizer, length, count, recipe.seed)
    title = text.name
    if recipe.mix_bundled and name != BUNDLED:
        # Distillation must not train on a copy of a row that it holds out.
        passes, varied = 1 if recipe.distills else MIXED_PASSES, bundled_text(not recipe.distills)
        own, rows = rows, mixed_rows(rows, varied, tokenizer, passes, count)
        title += "" if rows.equal(own) else ", mixed with the bundled text"
    check_tokens(source, int(rows.max()))
    return CalibrationText(title, tokenizer, (len(rows), rows.shape[1]), rows, text.digest)


def _row_length(plan: Plan) -> int:
    """A learned position embedding moves the inputs' outliers from one position to the next.
    Weights and input scales then fit only the positions that they saw, so rows cover them all."""
    limit, model = position_limit(plan.source.config), plan.source.skeleton
    tables = (x for x in model.modules() if isinstance(x, nn.Embedding))
    sizes = [x.num_embeddings for x in tables if x is not model.get_input_embeddings()]
    is_learned = any(limit <= size <= limit + SPARE_POSITIONS for size in sizes)
    return min(LONGEST_ROW if is_learned else ROW, limit)


def _as_batches(plan: Plan, name: str, batches: list[Batch], digest: str) -> CalibrationText:
    source, tokenizer = plan.source, None
    with suppress(CheckpointError):
        if is_causal(source.skeleton):
            tokenizer = load_tokenizer(source.folder, source.config)
    return CalibrationText(name, tokenizer, (1, total_tokens(batches)), batches, digest)
