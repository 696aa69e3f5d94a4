"""Makes the layers that count, rank or pool tokens follow each row's own sequence.

As transformers writes them, they count the padding or take a length from the batch's longest row.
"""

import copy
import inspect
import re
from collections.abc import Callable
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode
from torch.utils._pytree import tree_map
from transformers import PreTrainedModel

from nvfp4kit.runtime import attention
from nvfp4kit.runtime.masks import Rows


def follow_own_sequences(model: PreTrainedModel) -> None:
    """Call it after any hook that numbers the tokens has been added."""
    config = model.config
    if config.get_text_config()._attn_implementation == attention.NAME and model.can_generate():
        decoder = model.base_model if config.get_text_config() is config else model.get_decoder()
        if not config.is_encoder_decoder and inspect.getfullargspec(_unwrapped(decoder)).varkw:
            decoder.register_forward_pre_hook(_describe_rows, with_kwargs=True)
    for module in model.modules():
        if re.search("dynamic|longrope", str(getattr(module, "rope_type", ""))):
            module.forward = _OwnLengthRope(module)
        if "Indexer" in type(module).__name__:
            module.register_forward_pre_hook(_start_stable_topk)
            module.register_forward_hook(_end_stable_topk, always_call=True)
        if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
            module.attn_temperature_tuning = attention.TemperatureTuning(module.config)


def _unwrapped(module: nn.Module) -> Callable[..., Any]:
    return inspect.unwrap(type(module).forward)


def _cache_in(kwargs: dict[str, Any]) -> Any:
    return next((x for x in map(kwargs.get, ("cache", "past_key_values")) if x is not None), None)


def _describe_rows(decoder: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tokens = [*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")]
    count = next((x.shape[1] for x in tokens if x is not None), None)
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


class _Forward:
    """A module's `forward`, set on the instance."""

    def __init__(self, module: nn.Module) -> None:
        self.module: Callable[[], Any] = ref(module)  # A cycle would keep a dropped model's memory.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module(),)


class _OwnLengthRope(_Forward):
    """LongRoPE (arXiv 2402.13753) and dynamic NTK scaling choose their frequencies by the highest
    position in the call. Here each row chooses by its own, and no call leaves state behind."""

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
        angles = type(rope).forward(scratch, *args, **kwargs)
        # This one is a constant, and making it again would copy from the host.
        vars(rope).update({k: x for k, x in vars(scratch).items() if k.endswith("long_inv_freq")})
        return angles


class _StableTopK(TorchFunctionMode):
    """Of equal scores, a sparse attention's indexer takes the earliest. torch's choice among them
    depends on the length of the row. Its ReLU makes many scores zero."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_stable_topk if func in (torch.topk, Tensor.topk) else func)(*args, **kwargs or {})


def _stable_topk(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    # Adding zero turns -0.0 into 0.0, which a GPU's radix sort would tell apart.
    ranked = (input + 0).sort(dim=dim, descending=largest, stable=True)
    return torch.return_types.topk([part.narrow(dim, 0, k) for part in ranked])


def _start_stable_topk(*_: Any) -> None:
    if not torch.compiler.is_compiling():
        _StableTopK().__enter__()


def _end_stable_topk(*_: Any) -> None:
    mode = None if torch.compiler.is_compiling() else _get_current_function_mode()
    if isinstance(mode, _StableTopK):
        mode.__exit__(None, None, None)
