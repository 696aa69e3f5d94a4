"""Makes the layers that count, rank or pool tokens follow each row's own sequence.

As transformers writes them, they count the padding or take a length from the batch's longest row.
"""

import inspect
import threading
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from nvfp4kit.invariance.positions import cache_among, counted, given_tokens
from nvfp4kit.invariance.probe import decoder_of
from nvfp4kit.invariance.rope_scaling import follow_own_lengths
from nvfp4kit.invariance.sparse import select_own_keys
from nvfp4kit.runtime import attention
from nvfp4kit.runtime.masks import Rows

_noted = threading.local()  # a decoder's positions, on their way to its table


def follow_own_sequences(model: PreTrainedModel) -> None:
    """Call it after any hook that numbers the tokens has been added."""
    follow_own_lengths(model)
    select_own_keys(model)
    config, is_decoder = model.config, model.can_generate() and not model.config.is_encoder_decoder
    if is_decoder and config.get_text_config()._attn_implementation == attention.NAME:
        decoder = decoder_of(model)
        if _arguments(decoder).varkw:
            decoder.register_forward_pre_hook(_describe_rows, with_kwargs=True)
    for module in model.modules():
        if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
            module.attn_temperature_tuning = attention.TemperatureTuning(module.config)
        table = getattr(module, "embed_positions", None)
        is_added = is_decoder and hasattr(module, "embed_tokens")
        if (
            is_added
            and isinstance(table, nn.Embedding)
            and "position_ids" in _arguments(table).args
        ):
            module.register_forward_pre_hook(_note_positions, with_kwargs=True)
            table.register_forward_pre_hook(_look_up_noted, with_kwargs=True)
            table.register_forward_hook(_shape_like_noted)


def _arguments(module: Any) -> inspect.FullArgSpec:
    return inspect.getfullargspec(inspect.unwrap(type(module).forward))


def _describe_rows(decoder: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tokens = given_tokens(args, kwargs)
    if tokens is None or len(args) > 2 or decoder.config._attn_implementation != attention.NAME:
        return None
    cache, count = cache_among(kwargs.values()), tokens.shape[1]
    if (layers := getattr(cache, "layers", ())) and not any(hasattr(x, "keys") for x in layers):
        return None  # It has no attention, and its cache no length.
    given = args[1] if len(args) > 1 else kwargs.get("attention_mask")
    real, positions = (
        x if getattr(x, "ndim", 0) == 2 else None for x in (given, kwargs.get("position_ids"))
    )
    total, in_window, sliding = count, count, getattr(cache, "is_sliding", ())
    if cache is not None:
        total = total + cache.get_seq_length()
        in_window = cache.get_mask_sizes(count, sliding.index(True))[0] if any(sliding) else None
    return args, kwargs | {"nvfp4kit_rows": Rows(real, positions, total, in_window)}


def _note_positions(decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    """BART's kind of decoder looks up one row of positions for the whole batch."""
    mask, tokens = kwargs.get("attention_mask"), given_tokens(args, kwargs)
    is_told = kwargs.get("position_ids") is not None and "position_ids" in _arguments(decoder).args
    _noted.positions = None
    if tokens is not None and mask is not None and mask.ndim == 2 and not is_told:
        _noted.positions = counted(mask, tokens.shape[1])


def _look_up_noted(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    positions = getattr(_noted, "positions", None)
    return None if positions is None else (args, kwargs | {"position_ids": positions.flatten()})


def _shape_like_noted(_: nn.Module, __: Any, rows: Tensor) -> Tensor:
    positions, _noted.positions = getattr(_noted, "positions", None), None
    return rows if positions is None else rows.reshape(*positions.shape, -1)
