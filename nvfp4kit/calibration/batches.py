"""Inputs other than a causal language model's rows of tokens, as batches for its forward pass:
passages for encoders and encoder-decoders, chats with images, and the caller's own batches."""

import hashlib
import random
from collections.abc import Iterable, Iterator, Mapping
from itertools import cycle
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from nvfp4kit.data.records import Document, Exchange, Illustrated
from nvfp4kit.data.requests import is_image
from nvfp4kit.data.text import Text
from nvfp4kit.errors import CheckpointError, InputError, first_line
from nvfp4kit.generation.images import load_processor, read_image, source_of
from nvfp4kit.models.outputs import Batch, count_inputs, count_tokens
from nvfp4kit.models.source import Source, check_tokens, load_tokenizer, position_limit
from nvfp4kit.recipe.schema import ROW, rows_of_length

# Encoders are given anything from a query to a page, so a long text is cut to these many
# characters in turn. A record of up to WHOLE characters is one input.
LENGTHS, WHOLE = (400, 80, 800, 200, 120, 300), 2000
BATCH_TOKENS, MOST_HELD_BYTES = 1024, 2 << 30
MASKED_EVERY = 7  # about the 15% that masked language models are trained on
Passage = tuple[str, str | None]  # an input, and what a decoder should make of it, if known


def takes_images(source: Source) -> bool:
    return "vision_config" in source.config.sub_configs


def batches_of(
    source: Source, text: Text, tokens: int | None, seed: int | None, inputs: int | None = None,
    varied: bool = False,
) -> list[Batch]:  # fmt: skip
    """Up to about so many tokens, and so many inputs. With a seed they are from all over the text,
    and else from its start. `varied` makes more of a short text for an encoder-decoder."""
    if (needed := source.skeleton.main_input_name) != "input_ids" and not text.has_images:
        raise CheckpointError(
            f"{source.name} reads {needed} and not text, so it needs its own batches, from Python"
        )
    items: list[Any] = list(text.documents if text.has_images else _passages(text.documents))[
        :inputs
    ]
    if varied and source.config.is_encoder_decoder:
        items += list(_variants(items, source))
    if seed is not None:
        random.Random(seed).shuffle(items)
    if text.has_images:
        processor = load_processor(source.folder, source.config)
        return _first((_with_images(x, processor, text.name) for x in items), tokens)
    tokenizer = load_tokenizer(source.folder, source.config)
    limit = min(ROW, _position_limit(source, tokenizer))
    rows = _first((_encoded(x, tokenizer, source.skeleton, limit) for x in items), tokens)
    if not rows:
        raise InputError(f"{text.name} holds no token")
    check_tokens(source, max(int(x.max()) for row in rows for x in row.values()))
    kinds = ([row for row in rows if len(row) == size] for size in (2, 1))
    return [batch for kind in kinds for batch in _padded(kind, source.config.get_text_config())]


def _position_limit(source: Source, tokenizer: PreTrainedTokenizerBase) -> int:
    # RoBERTa's family spends two of its positions on an offset.
    return min(position_limit(source.config) - 2, tokenizer.model_max_length)


def _passages(documents: list[Document]) -> Iterator[Passage]:
    """A decoder's target is a record's answer. For plain text it is by turns the passage itself,
    for which it must attend to the input as in translation, and the passage that follows."""
    lengths = cycle(LENGTHS)
    for document in documents:
        if not isinstance(document, str):
            turns = [turn["content"] for turn in document]
            yield "\n\n".join(turns[:-1] or turns), turns[-1]
            continue
        pieces, at = list[str](), 0
        while at < len(document):
            end = at + (next(lengths) if len(document) > WHOLE else WHOLE)
            end = max(document.find(" ", end, end + 32), end)
            pieces += filter(None, [document[at:end].strip()])
            at = end
        for number, piece in enumerate(pieces):
            yield piece, pieces[min(number + number % 2, len(pieces) - 1)]


def _variants(passages: list[Passage], source: Source) -> Iterator[Passage]:
    """The decoder goes on from the first half of each passage. The second half is left for the
    model to answer, after each of the config's task prefixes in turn."""
    tasks = source.settings.get("task_specific_params")
    tasks = tasks.values() if isinstance(tasks, dict) else ()
    stated = (task.get("prefix") for task in tasks if isinstance(task, dict))
    prefixes = cycle(["", *(prefix for prefix in stated if isinstance(prefix, str))])
    for text, _ in passages:
        if (middle := text.find(" ", len(text) // 2)) > 0:
            yield text[:middle], text[middle + 1 :]
            if source.skeleton.can_generate():
                yield next(prefixes) + text[middle + 1 :], None


def _encoded(
    passage: Passage, tokenizer: PreTrainedTokenizerBase, model: PreTrainedModel, limit: int
) -> Batch:
    options: dict[str, Any] = {"truncation": True, "max_length": limit, "return_tensors": "pt"}
    ids = tokenizer(passage[0], **options).input_ids.long()
    if passage[1] is None:
        return {"input_ids": ids}
    if model.config.is_encoder_decoder:
        labels = tokenizer(text_target=passage[1], **options).input_ids.long()
        return {"input_ids": ids, "decoder_input_ids": _decoder_inputs(model, labels)}
    if model.get_output_embeddings() is not None and tokenizer.mask_token_id is not None:
        ids[:, MASKED_EVERY // 2 : -1 : MASKED_EVERY] = tokenizer.mask_token_id
    return {"input_ids": ids}


def _decoder_inputs(model: PreTrainedModel, labels: Tensor) -> Tensor:
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        try:
            return model.prepare_decoder_input_ids_from_labels(labels)
        except (AttributeError, ValueError, TypeError):  # Its config has no start token.
            pass
    start = torch.full_like(labels[:, :1], start_token(model))
    return torch.cat([start, labels[:, :-1].clamp(min=0)], 1)


def start_token(model: PreTrainedModel) -> int:
    return getattr(model.config, "decoder_start_token_id", None) or 0


def _padded(rows: list[Batch], config: Any) -> Iterator[Batch]:
    """Rows of like length together."""
    rows = sorted(rows, key=count_tokens)
    pad = getattr(config, "pad_token_id", None) or 0
    while rows:
        count = min(max(BATCH_TOKENS // count_tokens(rows[-1]), 1), len(rows))
        taken, batch = [rows.pop() for _ in range(count)], Batch()
        for key in taken[0]:
            ids = [row[key][0] for row in taken]
            batch[key] = torch.nn.utils.rnn.pad_sequence(ids, True, pad)
            mask = torch.nn.utils.rnn.pad_sequence(list(map(torch.ones_like, ids)), True)
            batch[key.replace("input_ids", "attention_mask")] = mask
        yield batch


def _with_images(document: Document, processor: Any, name: str) -> Batch:
    """The processor gets decoded images only, so it has no URL to fetch."""

    def read(part: dict[str, Any]) -> dict[str, Any]:
        if is_image(part):
            return {"type": "image", "image": read_image(source_of(part))}
        return {"type": "text", "text": part["text"]}

    if isinstance(document, Exchange) and not processor.chat_template:
        document = document.plain
    if isinstance(document, str):
        options = {"truncation": True, "max_length": ROW, "return_tensors": "pt"}
        return {"input_ids": processor.tokenizer(document, **options).input_ids}
    if isinstance(document, Illustrated):
        turns = [turn | {"content": list(map(read, turn["content"]))} for turn in document]
    else:
        turns = [x | {"content": [{"type": "text", "text": x["content"]}]} for x in document]
    try:
        return dict(processor.apply_chat_template(
            turns, add_generation_prompt=turns[-1]["role"] != "assistant", tokenize=True,
            return_dict=True, return_tensors="pt",
        ))  # fmt: skip
    except Exception as error:  # Each processor fails in its own way.
        raise InputError(f"the processor refused a chat of {name}: {first_line(error)}") from error


def own_batches(given: Iterable[Any], model: PreTrainedModel, tokens: int) -> list[Batch]:
    """The first of the caller's batches, on the CPU. A bare tensor is the model's main input."""

    def checked(number: int, item: Any) -> Batch:
        item = {model.main_input_name: item} if isinstance(item, Tensor | np.ndarray) else item
        if not isinstance(item, Mapping):
            raise InputError(
                f"calibration batch {number} must be a dict of the model's keywords or a tensor, "
                f"not a {type(item).__name__}"
            )
        batch = tree_map_only(np.ndarray, torch.tensor, dict(item))
        batch = tree_map_only(Tensor, lambda x: x.detach().to("cpu", copy=True), batch)
        labels = batch.pop("labels", None)
        for key in ("return_dict", "use_cache", "label"):
            batch.pop(key, None)
        if model.config.is_encoder_decoder and isinstance(labels, Tensor) and labels.ndim == 2:
            batch.setdefault("decoder_input_ids", _decoder_inputs(model, labels))
            batch.setdefault("decoder_attention_mask", (labels != -100).long())
        texts = [x for key, x in batch.items() if key.endswith(("input_ids", "attention_mask"))]
        is_batch = any(isinstance(x, Tensor) and x.ndim > 1 for x in batch.values())
        if not is_batch or not all(isinstance(x, Tensor) and x.ndim > 1 for x in texts):
            raise InputError(
                f"calibration batch {number} needs tensors whose first dimension is the batch. "
                'Give the tokenizer or processor return_tensors="pt".'
            )
        return batch

    batches = _first((checked(*pair) for pair in enumerate(given, 1)), tokens)
    if not batches:
        raise InputError("calibration holds no batch")
    return batches


def _first(batches: Iterable[Batch], tokens: int | None) -> list[Batch]:
    """Until they hold so many tokens, or MOST_HELD_BYTES."""
    taken, count, held = [], 0, 0
    for batch in batches:
        if all(x.numel() for key, x in batch.items() if key.endswith("input_ids")):
            taken.append(batch)
            count += size_of(batch)
            held += sum(x.nbytes for x in tree_leaves(batch) if isinstance(x, Tensor))
        if (tokens and count >= tokens) or held > MOST_HELD_BYTES:
            break
    return taken


def size_of(batch: Batch) -> int:
    """Its tokens. An input that has none, such as an image, counts as a row of them."""
    return count_tokens(batch) or ROW * count_inputs(batch)


def total_tokens(rows: Tensor | list[Batch]) -> int:
    return rows.numel() if isinstance(rows, Tensor) else sum(map(size_of, rows))


def count_for(count: int, rows: Tensor | list[Batch]) -> int:
    """How many of these rows or batches take the place of `count` rows of ROW tokens."""
    return rows_of_length(count, rows.shape[1]) if isinstance(rows, Tensor) else count


def usual_rows(rows: Tensor) -> int:
    """The other way round."""
    return max(rows.numel() // ROW, len(rows))


def digest_of(batches: list[Batch]) -> str:
    digest = hashlib.sha256()
    for leaf in tree_leaves([sorted(batch.items()) for batch in batches]):
        if isinstance(leaf, Tensor):
            digest.update(leaf.contiguous().view(-1).view(torch.uint8).numpy().data)
            leaf = leaf.shape, leaf.dtype
        digest.update(repr(leaf).encode())
    return digest.hexdigest()


def twice(batch: Batch) -> Batch:
    """Each input, and then each again. A tensor that all the inputs share stays as it is."""
    count = count_inputs(batch)

    def doubled(x: Any) -> Any:
        if isinstance(x, Tensor) and x.ndim and not (len(x) == 1 < count and x.ndim < 3):
            return torch.cat([x, x])
        return x * 2 if isinstance(x, list) else x

    return {key: doubled(x) for key, x in batch.items()}


def shortened(batch: Batch, tokens: int) -> Batch:
    """A small batch that takes the same way through the model, for a probe of its structure."""
    if not all(isinstance(x, Tensor) and len(x) == count_inputs(batch) for x in batch.values()):
        return batch
    is_text = all(x.ndim == 2 and not x.is_floating_point() for x in batch.values())
    if not is_text:
        return {key: x[:1] for key, x in batch.items()}
    # A classifier may look for the last token, so that is kept.
    mask = batch.get("attention_mask")
    end = None if mask is None else int(mask[0].cumsum(0).argmax()) + 1
    return {key: x[:1, :end][:, -tokens:] for key, x in batch.items()}
