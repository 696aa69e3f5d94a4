"""Generation through transformers' own steps, for a model that has no program.

transformers prepares the cache and the masks of a batch. We choose the tokens, and drop the rows
that have finished.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from math import inf
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache, DynamicCache, PreTrainedConfig, PreTrainedModel

from nvfp4kit.errors import InputError
from nvfp4kit.generation.program import is_near
from nvfp4kit.generation.requests import Request
from nvfp4kit.generation.sampling import Choice, Row
from nvfp4kit.generation.scheduler import MOST_ROWS
from nvfp4kit.generation.steps import forget_cache
from nvfp4kit.invariance.model import outside_guarantee
from nvfp4kit.invariance.probe import padding_token
from nvfp4kit.invariance.sparse import counts_padding
from nvfp4kit.models.source import position_limit
from nvfp4kit.runtime.attention import NAME


def cannot_fit(request: Request, needed: int, budget: int) -> InputError:
    return InputError(
        f"prompt {request.index}, with {request.prompt_length} tokens and up to "
        f"{request.settings.max_new_tokens} new ones, needs {needed:,} bytes of KV cache, and "
        f"there are {budget:,}. Lower max_new_tokens, or raise max_cache_bytes."
    )


def run(
    model: PreTrainedModel, requests: Sequence[Request], batch_size: int, budget: int,
    advance: Callable[[int], None],
) -> None:  # fmt: skip
    cache = _CacheShape(model)
    longest = max(requests, key=lambda request: request.end)
    if (needed := cache.row_bytes(longest.end - 1)) > budget:
        raise cannot_fit(longest, needed, budget)
    for request in requests:
        if request.settings.prompt_logprobs:
            _score_prompt(model, request)
        if request.images:  # Each family batches its pixels in another way.
            _generate(model, [request], False, advance)
    if texts := [request for request in requests if not request.images]:
        for batch in _batches(model, texts, cache, batch_size, budget):
            _generate(model, batch, cache.drops_rows, advance)


class _CacheShape:
    """What the config tells of the cache that transformers will make."""

    def __init__(self, model: PreTrainedModel) -> None:
        config = model.config.get_text_config(decoder=True)
        is_usual = model._supports_default_dynamic_cache()
        layers = DynamicCache(config=config).layers if is_usual else []
        # A family's own kind of layer may hold rows that `reorder_cache` does not know of.
        is_known = all(type(layer).__module__ == DynamicCache.__module__ for layer in layers)
        self.drops_rows = is_usual and is_known and not model.config.is_encoder_decoder
        self._sizes = [
            (2 * _key_width(own) * model.dtype.itemsize, getattr(layer, "sliding_window", inf))
            for layer, own in zip(layers, config.per_layer_config, strict=False)
            if hasattr(layer, "keys")
        ]

    def row_bytes(self, length: int) -> int:
        return sum(size * min(length, window) for size, window in self._sizes)


def _key_width(layer: PreTrainedConfig) -> int:
    heads = getattr(layer, "num_attention_heads", None) or 1
    width = getattr(layer, "head_dim", None) or layer.hidden_size // heads
    return (getattr(layer, "num_key_value_heads", None) or heads) * width


def _batches(
    model: PreTrainedModel, requests: Sequence[Request], cache: _CacheShape, batch_size: int,
    budget: int,
) -> Iterator[list[Request]]:  # fmt: skip
    """Prompts of like length, whose padded rows stay within the budget."""
    pads = len({request.prompt_length for request in requests}) == 1 or _ignores_padding(model)
    # A padded row may pass the model's limit, unless its own attention has a table of that size
    # or a finished row would run on.
    is_free = cache.drops_rows and model.config.get_text_config()._attn_implementation == NAME
    limit, steps, batch = inf if is_free else position_limit(model.config), 0, list[Request]()
    for request in sorted(requests, key=lambda request: (-request.prompt_length, request.end)):
        steps = max(steps, request.settings.max_new_tokens)
        length = (batch[0] if batch else request).prompt_length + steps
        if batch and (
            len(batch) == batch_size
            or (len(batch) + 1) * cache.row_bytes(length) > budget
            or length > limit
            or not (pads or batch[0].prompt_length == request.prompt_length)
        ):
            yield batch
            batch, steps = [], request.settings.max_new_tokens
        batch.append(request)
    yield batch


def _ignores_padding(model: PreTrainedModel) -> bool:
    """Layers outside the guarantee may read padding, or pool tokens at fixed places in the row."""
    if model.config.is_encoder_decoder or not outside_guarantee(model):
        return True
    if any(map(counts_padding, model.modules())):
        return False
    ids = torch.arange(15, device=model.device)[None]
    mask = (ids >= 3).long()
    positions = {"position_ids": (ids - 3).clamp(min=0)}
    positions = positions if "position_ids" in inspect.signature(model.forward).parameters else {}
    filled = ids.where(mask == 1, padding_token(model))
    padded = model(input_ids=filled, attention_mask=mask, **positions).logits[0, 3:]
    alone = model(input_ids=ids[:, 3:]).logits[0]
    return all(is_near(*pair, model.dtype) for pair in zip(padded, alone, strict=True))


def _score_prompt(model: PreTrainedModel, request: Request) -> None:
    if model.config.is_encoder_decoder:
        raise InputError("prompt_logprobs needs a decoder, and this model encodes its prompt")
    ids = torch.tensor([request.ids], device=model.device)
    logits = model(**{"input_ids": ids} | _image_inputs(model, request)).logits[0, :-1]
    for start in range(0, len(logits), MOST_ROWS):
        part = logits[start : start + MOST_ROWS]
        Choice(part, [Row(request, start + 1 + index) for index in range(len(part))]).deliver()


def _image_inputs(model: PreTrainedModel, request: Request) -> dict[str, Any]:
    return request.images.inputs(model.device, model.dtype) if request.images else {}


def _generate(
    model: PreTrainedModel, batch: list[Request], drops_rows: bool, advance: Callable[[int], None]
) -> None:
    prompts = [torch.tensor(request.ids) for request in batch]
    side = "right" if model.config.is_encoder_decoder else "left"  # An encoder counts its padding.
    ones = [torch.ones_like(prompt) for prompt in prompts]
    ids, mask = (
        pad_sequence(rows, True, filler, side).to(model.device)
        for rows, filler in ((prompts, padding_token(model)), (ones, 0))
    )

    def decode(
        model: Any, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any,
        generation_config: Any, **inputs: Any,
    ) -> None:  # fmt: skip
        ids, rows, limit = input_ids, batch, position_limit(model.config)
        before, output = _loose_tensors(model), model._prefill(ids, generation_config, inputs)
        # Some families, such as RecurrentGemma, keep their rows' state on their modules.
        may_drop = drops_rows and _loose_tensors(model).keys() <= before.keys()
        while True:
            logits = output.logits[:, -1].to(model.device, model.dtype).contiguous()
            choice = Choice(logits, [Row(each, len(each.ids)) for each in rows])
            ids = torch.cat([ids, choice.tokens[:, None].clamp(min=0)], 1)
            inputs = model._update_model_kwargs_for_generation(
                output, inputs, is_encoder_decoder=model.config.is_encoder_decoder
            )
            advance(choice.deliver())
            if not (live := [index for index, each in enumerate(rows) if not each.finished]):
                return
            # A batch of a new size is recorded anew for replay, so rows go a few at a time.
            if (
                may_drop
                and len(live) < len(rows)
                and (4 * len(live) <= 3 * len(rows) or ids.shape[1] > limit)
            ):
                kept, rows = ids.new_tensor(live), [rows[index] for index in live]
                ids, inputs = ids[kept], {name: _rows_of(x, kept) for name, x in inputs.items()}
            count = 1 if inputs["use_cache"] else None
            step = model.prepare_inputs_for_generation(ids, next_sequence_length=count, **inputs)
            output = model(**step, return_dict=True)

    # Everything that the checkpoint's own settings could add to the loop is switched off.
    kept = ("bos_token_id", "decoder_start_token_id", "transformers_version")
    off = {k: None for k in model.generation_config.to_diff_dict() if k not in kept and k[0] != "_"}
    plain = {"do_sample": False, "num_beams": 1, "use_cache": True, "pad_token_id": 0}
    steps = max(request.settings.max_new_tokens for request in batch)
    model.generate(
        **{"input_ids": ids, "attention_mask": mask} | _image_inputs(model, batch[0]),
        **off | plain | {"max_new_tokens": steps, "eos_token_id": None}, custom_generate=decode,
    )  # fmt: skip


def _loose_tensors(model: PreTrainedModel) -> dict[int, Tensor]:
    """Its attributes that are neither parameters nor buffers, by identity."""
    return {id(x): x for m in model.modules() for x in vars(m).values() if isinstance(x, Tensor)}


def _rows_of(value: Any, kept: Tensor) -> Any:
    """Of a cache, or of a mask or positions [..., batch, tokens]."""
    if isinstance(value, Cache):
        value.reorder_cache(kept)
        forget_cache(value)
    return value[..., kept, :] if isinstance(value, Tensor) and value.ndim > 1 else value
