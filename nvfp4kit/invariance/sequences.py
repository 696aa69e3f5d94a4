"""Makes the layers that count, rank or pool tokens follow each row's own sequence.

As transformers writes them, they count the padding or take a length from the batch's longest row.
"""

import copy
import inspect
import re
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode
from torch.utils._pytree import tree_map
from transformers import Cache, PreTrainedModel

from nvfp4kit.runtime import attention
from nvfp4kit.runtime.masks import Rows
from nvfp4kit.runtime.routers import StableTopK

_noted = threading.local()  # a decoder's positions, on their way to its table


def follow_own_sequences(model: PreTrainedModel) -> None:
    """Call it after any hook that numbers the tokens has been added."""
    config, is_decoder = model.config, model.can_generate() and not model.config.is_encoder_decoder
    if is_decoder and config.get_text_config()._attn_implementation == attention.NAME:
        decoder = model.base_model if config.get_text_config() is config else model.get_decoder()
        if _arguments(decoder).varkw:
            decoder.register_forward_pre_hook(_describe_rows, with_kwargs=True)
    for module in model.modules():
        if re.search("dynamic|longrope", str(getattr(module, "rope_type", ""))):
            module.forward = _OwnLengthRope(module)
            if is_decoder and module.rope_type == "longrope":
                model.prepare_inputs_for_generation = _RereadAtSwitch(model)
        if "Indexer" in type(module).__name__:
            module.register_forward_pre_hook(_start_stable_topk)
            module.register_forward_hook(_end_stable_topk, always_call=True)
        if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
            module.attn_temperature_tuning = attention.TemperatureTuning(module.config)
        compressor, table = (getattr(module, x, None) for x in ("compressor", "embed_positions"))
        if compressor is not None and tuple(_arguments(compressor).args) == _RowByRow.ARGUMENTS:
            module.register_forward_pre_hook(_mark_padding, with_kwargs=True)
            compressor.forward = _RowByRow(compressor)
        is_added = (
            is_decoder and isinstance(table, nn.Embedding) and hasattr(module, "embed_tokens")
        )
        if is_added and "position_ids" in _arguments(table).args:
            module.register_forward_pre_hook(_note_positions, with_kwargs=True)
            table.register_forward_pre_hook(_look_up_noted, with_kwargs=True)
            table.register_forward_hook(_shape_like_noted)


def _arguments(module: Any) -> inspect.FullArgSpec:
    return inspect.getfullargspec(inspect.unwrap(type(module).forward))


def _new_tokens(args: Any, kwargs: dict[str, Any]) -> int | None:
    tokens = [*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")]
    return next((x.shape[1] for x in tokens if x is not None), None)


def _note_positions(decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    """BART's kind of decoder looks up one row of positions for the whole batch."""
    mask, count = kwargs.get("attention_mask"), _new_tokens(args, kwargs)
    is_told = kwargs.get("position_ids") is not None and "position_ids" in _arguments(decoder).args
    _noted.positions = None
    if count and mask is not None and mask.ndim == 2 and not is_told:
        _noted.positions = (mask.long().cumsum(1) - 1).clamp(min=0)[:, -count:]


def _look_up_noted(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    positions = getattr(_noted, "positions", None)
    return None if positions is None else (args, kwargs | {"position_ids": positions.flatten()})


def _shape_like_noted(_: nn.Module, __: Any, rows: Tensor) -> Tensor:
    positions, _noted.positions = getattr(_noted, "positions", None), None
    return rows if positions is None else rows.reshape(*positions.shape, -1)


def _cache_in(kwargs: dict[str, Any]) -> Any:
    return next((x for x in map(kwargs.get, ("cache", "past_key_values")) if x is not None), None)


def _describe_rows(decoder: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    count = _new_tokens(args, kwargs)
    if count is None or len(args) > 2 or decoder.config._attn_implementation != attention.NAME:
        return None
    cache, given = _cache_in(kwargs), args[1] if len(args) > 1 else kwargs.get("attention_mask")
    real, positions = (
        x if getattr(x, "ndim", 0) == 2 else None for x in (given, kwargs.get("position_ids"))
    )
    total, in_window, sliding = count, count, getattr(cache, "is_sliding", ())
    if cache is not None:
        total = total + cache.get_seq_length()
        in_window = cache.get_mask_sizes(count, sliding.index(True))[0] if any(sliding) else None
    return args, kwargs | {"nvfp4kit_rows": Rows(real, positions, total, in_window)}


class Method:
    """Set on a module, in the place of a method of its class."""

    def __init__(self, module: nn.Module) -> None:
        self.module: Callable[[], Any] = ref(module)  # A cycle would keep a dropped model's memory.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module(),)


class _OwnLengthRope(Method):
    """LongRoPE (arXiv 2402.13753) and dynamic NTK scaling choose their frequencies by the highest
    position in the call. Here each row chooses by its own, and no call leaves state behind."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self._constants: dict[str, Tensor] = {}  # Making them again would copy from the host.

    def __call__(self, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        angles = self._angles(x, position_ids, *args, **kwargs)
        if position_ids.shape[-2:-1] in ((), (1,)):
            return angles
        lengths = position_ids.transpose(0, -2).flatten(1).amax(1)[:, None, None] + 1
        for bound in self._bounds(lengths, *args, **kwargs):
            shorter = self._angles(x, position_ids.clamp(max=bound - 1), *args, **kwargs)
            angles = tree_map(lambda a, b, n=bound: a.where(lengths <= n, b), shorter, angles)
        return angles

    def _bounds(self, lengths: Tensor, layer_type: str | None = None) -> list[int]:
        """The lengths just past which the frequencies change, from the highest."""
        rope = self.module()
        settings = rope.config.rope_parameters
        settings = settings[layer_type] if layer_type else settings
        if settings["rope_type"] == "longrope":
            return [settings["original_max_position_embeddings"]]
        if "dynamic" not in settings["rope_type"]:
            return []
        return lengths.clamp(min=rope.original_max_seq_len).unique().tolist()[-2::-1]

    def _angles(self, *args: Any, **kwargs: Any) -> Any:
        rope = self.module()
        scratch = copy.copy(rope)
        scratch._buffers = {name: buffer.clone() for name, buffer in rope._buffers.items()}
        vars(scratch).update(self._constants)
        angles = type(rope).forward(scratch, *args, **kwargs)
        self._constants = {k: x for k, x in vars(scratch).items() if k.endswith("long_inv_freq")}
        return angles


class _RereadAtSwitch(Method):
    """LongRoPE's long frequencies hold for all of a sequence. So `model.generate` reads its rows
    again whenever one of them passes the switch, where transformers looks at the padded length."""

    @property
    def __signature__(self) -> inspect.Signature:
        model = self.module()
        return inspect.signature(type(model).prepare_inputs_for_generation.__get__(model))

    def __call__(self, input_ids: Tensor, **inputs: Any) -> Any:
        model, count = self.module(), inputs.get("next_sequence_length")
        switch = model.config.get_text_config().rope_parameters["original_max_position_embeddings"]
        if count and input_ids.shape[1] > max(switch, count):
            mask, lengths = inputs.get("attention_mask"), [input_ids.shape[1]]
            lengths += [] if mask is None or mask.ndim != 2 else mask.sum(1).tolist()
            if any(length - count <= switch < length for length in lengths):
                inputs = {k: x for k, x in inputs.items() if not isinstance(x, Cache)}
                inputs["next_sequence_length"] = None
        return type(model).prepare_inputs_for_generation(model, input_ids, **inputs)


def _mark_padding(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    rows, positions = kwargs.get("nvfp4kit_rows"), kwargs["position_ids"]
    if rows is None or rows.real is None:
        return None
    is_real = rows.real[:, -positions.shape[1] :] != 0
    return args, kwargs | {"position_ids": positions.where(is_real, -1)}


class _RowByRow(Method):
    """A KV compressor that is given no mask, as DeepSeek-V4's in older transformers, pools tokens
    at fixed places in the padded row. It gets each row's real tokens, and a cache for that row."""

    ARGUMENTS = (
        "self",
        "hidden_states",
        "q_residual",
        "position_ids",
        "past_key_values",
        "layer_idx",
    )

    def __call__(self, x: Tensor, q: Tensor, positions: Tensor, cache: Any, index: int) -> Any:
        module, found, caches = self.module(), [], [None] * len(x)
        if cache is not None:
            layer, config = cache.layers[index], module.rotary_emb.config
            if not hasattr(layer, "by_row"):
                layer.by_row = [SimpleNamespace(layers={index: type(layer)(config)}) for _ in x]
            caches = layer.by_row
        positions = positions.expand(x.shape[:2])
        for row, real in enumerate(positions >= 0):
            if real.any():
                own = (given[row, real][None] for given in (x, q, positions))
                found.append((row, real, *type(module).forward(module, *own, caches[row], index)))
        most = max((entries.shape[2] for _, _, entries, _ in found), default=0)
        pooled = x.new_zeros(len(x), 1, most, module.head_dim)
        added = x.new_full((len(x), 1, x.shape[1], most), -torch.inf)
        for row, real, entries, bias in found:
            pooled[row, :, : entries.shape[2]] = entries[0]
            added[row, 0, real, : entries.shape[2]] = 0 if bias is None else bias[0, 0].to(x.dtype)
        return pooled, added


def _start_stable_topk(*_: Any) -> None:
    """An indexer's ReLU ties many scores at zero, and torch's choice follows the row's length."""
    if not torch.compiler.is_compiling():
        StableTopK().__enter__()


def _end_stable_topk(*_: Any) -> None:
    mode = None if torch.compiler.is_compiling() else _get_current_function_mode()
    if isinstance(mode, StableTopK):
        mode.__exit__(None, None, None)
