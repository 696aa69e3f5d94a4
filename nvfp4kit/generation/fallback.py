"""Generation through transformers' own loop, for a model that has no program.

transformers keeps the cache and the masks of a fixed batch. The choice of tokens stays ours.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedConfig, PreTrainedModel

from nvfp4kit.errors import InputError
from nvfp4kit.generation.program import is_near
from nvfp4kit.generation.requests import Request
from nvfp4kit.generation.sampling import Choice, Row
from nvfp4kit.generation.scheduler import MOST_ROWS
from nvfp4kit.invariance.model import outside_guarantee
from nvfp4kit.models.source import position_limit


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
    for request in requests:
        if request.settings.prompt_logprobs:
            _score_prompt(model, request)
        if request.images:  # Each family batches its pixels in another way.
            _generate(model, [request], advance)
    if texts := [request for request in requests if not request.images]:
        for batch in _batches(model, texts, batch_size, budget):
            _generate(model, batch, advance)


def _batches(
    model: PreTrainedModel, requests: Sequence[Request], batch_size: int, budget: int
) -> Iterator[list[Request]]:
    """Prompts of like length, whose padded rows stay within the model's limit and the budget."""
    config, limit = model.config.get_text_config(), position_limit(model.config)
    token_bytes = 2 * sum(map(_key_width, config.per_layer_config)) * model.dtype.itemsize
    batch: list[Request] = []
    pads = len({request.prompt_length for request in requests}) == 1 or _ignores_padding(model)
    # LongRoPE switches its frequencies for a whole batch, once the longest row passes this length.
    rope = getattr(config, "rope_parameters", None) or {}
    switch = rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else 0
    # From here on, attention temperature tuning scales by a count that includes the padding.
    counted = config.floor_scale if getattr(config, "attn_temperature_tuning", False) else limit
    steps = 0
    for request in sorted(requests, key=lambda request: -request.prompt_length):
        steps = max(steps, request.settings.max_new_tokens)
        length = (batch[0] if batch else request).prompt_length + steps
        is_full = len(batch) == batch_size or (len(batch) + 1) * length * token_bytes > budget
        may_pad = pads and length <= counted and not request.prompt_length <= switch < length
        if batch and (
            is_full
            or length > limit
            or not (may_pad or batch[0].prompt_length == request.prompt_length)
        ):
            yield batch
            batch, steps = [], request.settings.max_new_tokens
        batch.append(request)
    yield batch


def _key_width(layer: PreTrainedConfig) -> int:
    heads = getattr(layer, "num_attention_heads", None) or 1
    width = getattr(layer, "head_dim", None) or layer.hidden_size // heads
    return (getattr(layer, "num_key_value_heads", None) or heads) * width


def _ignores_padding(model: PreTrainedModel) -> bool:
    """Layers outside the guarantee may read padding, or pool tokens at fixed places in the row."""
    if model.config.is_encoder_decoder or not outside_guarantee(model):
        return True
    ids = torch.arange(15, device=model.device)[None]
    mask = (ids >= 3).long()
    positions = {"position_ids": (ids - 3).clamp(min=0)}
    positions = positions if "position_ids" in inspect.signature(model.forward).parameters else {}
    padded = model(input_ids=ids, attention_mask=mask, **positions).logits[0, -1]
    return is_near(padded, model(input_ids=ids[:, 3:]).logits[0, -1], model.dtype)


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


def _generate(model: PreTrainedModel, batch: list[Request], advance: Callable[[int], None]) -> None:
    prompts = [torch.tensor(request.ids) for request in batch]
    ids, mask = (
        pad_sequence(rows, batch_first=True, padding_side="left").to(model.device)
        for rows in (prompts, [torch.ones_like(prompt) for prompt in prompts])
    )

    def choose(_: Tensor, scores: Tensor) -> Tensor:
        choice = Choice(scores.to(model.dtype), [Row(each, len(each.ids)) for each in batch])
        advance(choice.deliver())
        return torch.full_like(scores, -torch.inf).scatter(1, choice.tokens[:, None].clamp(0), 0.0)

    def stop(ids: Tensor, _: Any, **__: Any) -> Tensor:
        return ids.new_full((len(ids),), all(each.finished for each in batch), dtype=torch.bool)

    # Everything that the checkpoint's own settings could add to the loop is switched off.
    kept = ("bos_token_id", "decoder_start_token_id", "transformers_version")
    off = {k: None for k in model.generation_config.to_diff_dict() if k not in kept and k[0] != "_"}
    plain = {"do_sample": False, "num_beams": 1, "use_cache": True, "pad_token_id": 0}
    steps = max(request.settings.max_new_tokens for request in batch)
    inputs = {"input_ids": ids, "attention_mask": mask} | _image_inputs(model, batch[0])
    model.generate(
        **inputs, logits_processor=[choose], stopping_criteria=[stop],
        **off | plain | {"max_new_tokens": steps, "eos_token_id": None},
    )  # fmt: skip
