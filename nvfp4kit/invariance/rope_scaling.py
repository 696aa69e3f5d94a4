"""RoPE whose frequencies depend on the length of the sequence follows each row's own."""

import copy
import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map
from transformers import Cache, PreTrainedModel

from nvfp4kit.invariance.method import Method

_by_token = ContextVar("by_token", default=False)


def follow_own_lengths(model: PreTrainedModel) -> None:
    for module in model.modules():
        if re.search("dynamic|longrope", kind := str(getattr(module, "rope_type", ""))):
            module.forward = _OwnLengthRope(module)
            if kind == "longrope" and model.can_generate() and not model.config.is_encoder_decoder:
                model.prepare_inputs_for_generation = _RereadAtSwitch(model)


@contextmanager
def longrope_by_token() -> Iterator[None]:
    """Within the block each token counts as the last of its sequence, as it is in decoding."""
    before = _by_token.set(True)
    try:
        yield
    finally:
        _by_token.reset(before)


class _OwnLengthRope(Method):
    """LongRoPE (arXiv 2402.13753) and dynamic NTK scaling choose their frequencies by the highest
    position in the call. Here each row chooses by its own, and no call leaves state behind."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self._constants: dict[str, Tensor] = {}  # Making them again would copy from the host.

    def __call__(self, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and _by_token.get():
            return self._angles_by_token(x, position_ids, *args, **kwargs)
        angles = self._angles(x, position_ids, *args, **kwargs)
        if position_ids.shape[-2:-1] in ((), (1,)):
            return angles
        lengths = position_ids.transpose(0, -2).flatten(1).amax(1)[:, None, None] + 1
        for bound in self._bounds(lengths, *args, **kwargs):
            shorter = self._angles(x, position_ids.clamp(max=bound - 1), *args, **kwargs)
            angles = tree_map(lambda a, b, n=bound: a.where(lengths <= n, b), shorter, angles)
        return angles

    def _angles_by_token(self, x: Tensor, positions: Tensor, *args: Any, **kwargs: Any) -> Any:
        (switch,) = self._bounds(positions, *args, **kwargs)
        short = self._angles(x, positions.clamp(max=switch - 1), *args, **kwargs)
        with_long_row = torch.cat([positions, torch.full_like(positions, switch)])
        long = self._angles(x, with_long_row, *args, **kwargs)
        return tree_map(lambda a, b: a.where(positions[..., None] < switch, b[:1]), short, long)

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
