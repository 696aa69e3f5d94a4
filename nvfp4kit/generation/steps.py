"""Sends the one-token steps of transformers' own `generate` through the fused decoder.

Called module by module, a step spends its time in Python and not on the weights. The bits are
the same either way, so anything unusual just takes the ordinary forward pass.
"""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicCache, DynamicLayer
from transformers.modeling_outputs import CausalLMOutputWithPast

from nvfp4kit.generation.decoder import Decoder, fingerprint, is_fusable
from nvfp4kit.generation.graphs import Replayed
from nvfp4kit.invariance.forward import InvariantForward
from nvfp4kit.kernels.devices import on_device

# A takeover that lasted fewer steps than this cost more than it saved.
WORTHWHILE_STEPS = 4
_CACHE_NAMES = ("cache", "past_key_values")  # transformers renamed it
CACHE_FIELD = next(n for n in _CACHE_NAMES if n in CausalLMOutputWithPast.__dataclass_fields__)
_UNDERSTOOD = {
    "input_ids",
    "attention_mask",
    "position_ids",
    "use_cache",
    "return_dict",
    "logits_to_keep",
    *_CACHE_NAMES,
}
_EXTRA_OUTPUTS = "output_attentions", "output_hidden_states", "output_router_logits"


class _Stepper:
    """Takes over the storage of one DynamicCache, whose layers become views of a static one."""

    def __init__(self, model: PreTrainedModel, batch: int, length: int) -> None:
        self.capacity = -(-(length + length // 4 + 128) // 256) * 256
        self._decoder, self._graph = Decoder(model, batch, self.capacity), Replayed()
        self._halves = [half for layer in self._decoder.cache for half in layer]
        self._lent: list[Tensor] = []
        self.fingerprint = fingerprint(model)
        self.steps = 0

    def holds(self, held: list[Tensor]) -> bool:
        return len(held) == len(self._lent) and all(
            a is b for a, b in zip(held, self._lent, strict=True)
        )

    def adopt(self, held: list[Tensor]) -> None:
        for half, given in zip(self._halves, held, strict=True):
            half[:, :, : given.shape[2]] = given

    def step(
        self, layers: list[Any], length: int, ids: Tensor, positions: Tensor, padding: Tensor
    ) -> Tensor:
        self.steps += 1
        logits = self._graph(ids.device, self._logits, ids, positions, padding)
        self._lent = list(self._decoder.cache[..., : length + 1, :].flatten(0, 1))
        for layer, keys, values in zip(layers, self._lent[::2], self._lent[1::2], strict=True):
            layer.keys, layer.values = keys, values
        return logits[:, None].clone()

    def _logits(self, ids: Tensor, positions: Tensor, padding: Tensor) -> Tensor:
        return self._decoder.logits(*self._decoder.hidden(ids, positions, padding=padding))


# None marks a cache that is not worth taking over, as when beam search reorders it at each step.
_steppers: WeakKeyDictionary[Any, _Stepper | None] = WeakKeyDictionary()


def _fast_step(model: PreTrainedModel, inputs: dict[str, Any]) -> Any:
    """The forward pass's output, or None if this is not a plain step of decoding."""
    name = next((name for name in _CACHE_NAMES if inputs.get(name) is not None), None)
    cache: Any = inputs.get(name or "")
    ids = inputs.get("input_ids")
    if (
        type(cache) is not DynamicCache
        or ids is None
        or ids.shape[1:] != (1,)
        or not inputs.get("return_dict")
        or isinstance(inputs.get("logits_to_keep"), Tensor)
        or inputs.get("use_cache") is False
        or any(
            key not in _UNDERSTOOD and not (v is None or (v is False and key in _EXTRA_OUTPUTS))
            for key, v in inputs.items()
        )
        or cache.offloading
        or any(type(layer) is not DynamicLayer for layer in cache.layers)
        or not (length := cache.get_seq_length())
        or (
            placed := _placed(ids, inputs.get("attention_mask"), inputs.get("position_ids"), length)
        )
        is None
        or (stepper := _stepper_for(model, cache, len(ids), length)) is None
    ):
        return None
    logits = stepper.step(cache.layers, length, ids, *placed)
    return CausalLMOutputWithPast(logits=logits, **{CACHE_FIELD: cache})


def _placed(ids: Tensor, mask: Any, positions: Any, length: int) -> tuple[Tensor, Tensor] | None:
    """Each sequence's position and left padding, if the inputs say no more than that."""
    mask = ids.new_ones(len(ids), length + 1) if mask is None else mask
    if not isinstance(mask, Tensor) or mask.shape != (len(ids), length + 1):
        return None
    real = mask != 0
    own = real.sum(1, keepdim=True) - 1
    usual = (real[:, 1:] >= real[:, :-1]).all() & real[:, -1].all()
    if positions is not None:
        usual &= (positions == own).all()
    return (own, (length - own[:, 0]).int()) if usual else None


def _stepper_for(model: PreTrainedModel, cache: Any, batch: int, length: int) -> _Stepper | None:
    held = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
    if cache in _steppers:
        stepper = _steppers[cache]
        if stepper is None:
            return None
        intact = stepper.holds(held) and stepper.fingerprint.matches(model)
        if intact and length < stepper.capacity:
            return stepper
        if stepper.steps < WORTHWHILE_STEPS:
            _steppers[cache] = None
            return None
    usable = is_fusable(model) and len(held) == 2 * model.config.num_hidden_layers
    usable = usable and not any(getattr(model.config, name, False) for name in _EXTRA_OUTPUTS)
    _steppers[cache] = stepper = _Stepper(model, batch, length) if usable else None
    if stepper:
        stepper.adopt(held)
    return stepper


class _Forward(InvariantForward):
    def __call__(self, *args: Any, **inputs: Any) -> Any:
        model = self.module()
        if not (args or torch.compiler.is_compiling() or torch.is_grad_enabled()):
            device = model.device
            recording = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
            if not (recording or torch.is_autocast_enabled(device.type)):
                # The static cache outlives the call, so it must be usable outside inference mode.
                with on_device(device), torch.inference_mode(False), torch.no_grad():
                    if (output := _fast_step(model, inputs)) is not None:
                        return output
        return super().__call__(*args, **inputs)


def add_fast_steps(model: PreTrainedModel) -> None:
    if is_fusable(model):
        model.forward = _Forward(model, model.forward.on_change)
