"""Numbers a call's real tokens from 0, as `generate` does. transformers would count the padding.

With multi-axis RoPE (Qwen2-VL, arXiv 2409.12191) an image takes fewer positions than tokens, so the
text after it has an offset. transformers keeps that on the model, where the next conversation
finds it. Here it stays with the conversation's cache.
"""

import inspect
import re
import threading
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from nvfp4kit.invariance.method import Method
from nvfp4kit.invariance.probe import decoder_of, is_decoder

_outer = threading.local()
_MEDIA = re.compile("pixel_values|grid_thw|input_features|encoder_outputs")


def number_real_tokens(model: PreTrainedModel) -> None:
    if not is_decoder(model):
        return
    decoder, base = decoder_of(model), model.base_model
    takes_positions = "position_ids" in inspect.signature(decoder.forward).parameters
    if takes_positions:
        for module in decoder.modules():
            if hasattr(type(module), "create_position_ids_from_input_ids"):
                decoder.position_of_padding = module.padding_idx
                model._prepare_position_ids_for_generation = _no_positions
        decoder.register_forward_pre_hook(skip_padding, with_kwargs=True)
        if decoder is not base:
            base.register_forward_pre_hook(_note_mask, with_kwargs=True)
    if owner := _offset_owner(model):
        owner.register_forward_pre_hook(_continue_from_cache, with_kwargs=True)
        owner.register_forward_hook(_drop_offsets, always_call=True)
        decoder.register_forward_hook(_keep_offsets, with_kwargs=True)
        model._prepare_position_ids_for_generation = _GenerationPositions(model)


def _no_positions(*_: Any) -> None:
    """`model.generate` would count from 0, whatever the model counts from."""


def _offset_owner(model: PreTrainedModel) -> Any:
    return next((m for m in (model.base_model, model) if hasattr(m, "rope_deltas")), None)


def _note_mask(_: nn.Module, __: Any, kwargs: dict[str, Any]) -> None:
    """A multimodal model gives its decoder masks, and maybe positions, of its own making."""
    if not torch.compiler.is_compiling():
        _outer.mask = kwargs.get("attention_mask") if kwargs.get("position_ids") is None else None


def given_tokens(args: Any, kwargs: dict[str, Any]) -> Any:
    given = [*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")]
    return next((x for x in given if x is not None), None)


def counted(mask: Tensor, length: int) -> Tensor:
    return (mask.long().cumsum(1) - 1).clamp(min=0)[:, mask.shape[1] - length :]


def skip_padding(decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    mask: Any = args[1] if len(args) > 1 else kwargs.get("attention_mask")
    given = kwargs.get("position_ids")
    outer = None if torch.compiler.is_compiling() else vars(_outer).pop("mask", None)
    mask = mask if getattr(mask, "ndim", 0) == 2 else outer
    # One row of positions that the caller did not give is the outer model's plain count.
    is_plain = given is None or (outer is not None and given.shape[:-1] == (1,))
    if not is_plain or len(args) > 2 or (tokens := given_tokens(args, kwargs)) is None:
        return None
    if getattr(mask, "ndim", 0) != 2:
        # Some hybrids, such as Bamba, count from 0 whatever the cache holds.
        cache = cache_among(kwargs.values())
        layers = getattr(cache, "layers", ())
        if given is not None or not any(hasattr(layer, "conv_states") for layer in layers):
            return None
        positions = torch.arange(tokens.shape[1], device=tokens.device) + cache.get_seq_length()
        return args, kwargs | {"position_ids": positions[None]}
    positions = counted(mask, tokens.shape[1])
    if (pad := getattr(decoder, "position_of_padding", None)) is not None:
        # RoBERTa and its kin count from the padding token's id, and pass over that token.
        past = mask.shape[1] - tokens.shape[1]
        real = (mask[:, past:] != 0) & (tokens.is_floating_point() or tokens != pad)
        positions = (real.cumsum(1) + mask[:, :past].sum(1, keepdim=True)).long() * real + pad
    elif given is not None:  # It may start from 1.
        positions = positions + given[:, -1:] - (mask.shape[1] - 1)
    return args, kwargs | {"position_ids": positions}


def cache_among(values: Any) -> Any:
    return next((value for value in values if isinstance(value, Cache)), None)


def offsets_of(cache: Any) -> Tensor | None:
    """[batch, 1]: how far each sequence's next position is from its count of tokens."""
    return getattr(cache, "rope_offsets", None)


def _mask(kwargs: dict[str, Any], tokens: Tensor, length: int) -> Tensor:
    mask: Any = kwargs.get("attention_mask")
    is_given = getattr(mask, "ndim", 0) == 2
    return mask if is_given else tokens.new_ones(len(tokens), length, dtype=torch.long)


def _continue_from_cache(owner: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Give positions to every call for which the model would consult its own offsets."""
    cache, tokens = cache_among(kwargs.values()), given_tokens(args, kwargs)
    past = 0 if cache is None else cache.get_seq_length()
    given = {name: value for name, value in kwargs.items() if value is not None}
    has_media = any(map(_MEDIA.search, given))
    if "position_ids" in given or len(args) > 1 or tokens is None or (has_media and not past):
        return None
    mask = _mask(kwargs, tokens, past + tokens.shape[1])
    positions = counted(mask, tokens.shape[1])
    start: Tensor | int = 0
    if has_media and not tokens.is_floating_point():
        own = given | {"input_ids": tokens, "attention_mask": mask[:, past:]}
        positions, start = owner.get_rope_index(**own)[0], mask[:, :past].sum(1, keepdim=True)
    if past and (offsets := offsets_of(cache)) is not None:
        start = start + offsets.repeat_interleave(len(tokens) // len(offsets), 0)
    return args, kwargs | {"position_ids": (positions + start).clamp(min=0)}


def _keep_offsets(_: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    cache = cache_among(output.values() if isinstance(output, dict) else output)
    if cache is None or (positions := kwargs.get("position_ids")) is None:
        return
    if positions.ndim == 3:  # Of four axes, the first counts the tokens.
        positions = positions[-3:].amax(0)
    mask = _mask(kwargs, given_tokens(args, kwargs), cache.get_seq_length() or positions.shape[1])
    real = mask[:, -positions.shape[1] :] != 0
    offsets = positions.where(real, -1).amax(1, keepdim=True) + 1 - mask.sum(1, keepdim=True)
    before = offsets_of(cache)  # A row of padding alone tells nothing.
    is_alike = before is not None and before.shape == offsets.shape
    cache.rope_offsets = offsets.where(real.any(1, keepdim=True), before if is_alike else 0)


def _drop_offsets(owner: Any, *_: Any) -> None:
    owner.rope_deltas = None


class _GenerationPositions(Method):
    """Shows `model.generate` the offsets of the cache that it continues."""

    def __call__(self, inputs: Tensor, options: dict[str, Any]) -> Tensor:
        model = self.module()
        _offset_owner(model).rope_deltas = offsets_of(cache_among(options.values()))
        return type(model)._prepare_position_ids_for_generation(model, inputs, options)
