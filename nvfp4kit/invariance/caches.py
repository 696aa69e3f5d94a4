"""Gives a decoder a cache that holds every key which its masks let a token see."""

import inspect
from typing import Any

import torch
from torch import nn
from transformers import DynamicCache, PreTrainedModel

from nvfp4kit.invariance import probe
from nvfp4kit.invariance.positions import cache_among
from nvfp4kit.runtime import attention
from nvfp4kit.runtime.masks import Causal, without_masks


def keep_the_past(model: PreTrainedModel) -> None:
    """Call it before any hook that reads the cache is added."""
    config = model.config.get_text_config()
    if "cache" in inspect.signature(model.forward).parameters:
        model.register_forward_pre_hook(_rename_cache, with_kwargs=True)
    if not probe.is_decoder(model) or config._attn_implementation != attention.NAME:
        return
    window: Any = getattr(config, "sliding_window", None)
    is_implied = isinstance(window, int) and getattr(config, "layer_types", None) is None
    far = torch.tensor([window + 1 if is_implied else 1], device=model.device)
    sees_far = []

    def note(sees: Any) -> Causal:
        sees_far.append(bool(sees(0 * far, 0 * far, far, 0 * far).all()))
        return Causal()

    with without_masks(note):
        given = probe.first_block_inputs(model)
    if is_implied and given and sees_far and all(sees_far):
        # transformers would take the unused setting for a window, and drop the keys before it.
        config.layer_types = ["full_attention"] * config.num_hidden_layers
    if {given[name] is None for name in probe.CACHE_NAMES if name in given} == {True}:
        probe.decoder_of(model).register_forward_pre_hook(_start_cache, with_kwargs=True)


def _rename_cache(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """transformers renamed the argument. Some families ignore the old name, and so the past."""
    if "past_key_values" in kwargs and "cache" not in kwargs:
        kwargs["cache"] = kwargs.pop("past_key_values")
    return args, kwargs


def _start_cache(decoder: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """For a decoder that makes none when asked to, so that each step would start afresh."""
    wanted = kwargs.get("use_cache")
    if wanted is None:
        wanted = not decoder.training and getattr(decoder.config, "use_cache", False)
    if not wanted or cache_among([*args, *kwargs.values()]) is not None:
        return None
    return args, kwargs | {probe.cache_name(decoder): DynamicCache(config=decoder.config)}
