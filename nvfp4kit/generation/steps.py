"""Sends the one-token steps of transformers' own `generate` through the model's program.

Called module by module, a step spends its time in Python and not on the weights. The bits are
the same either way, so anything unusual just takes the ordinary forward pass.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import PreTrainedModel, cache_utils
from transformers.cache_utils import DynamicCache, DynamicLayer
from transformers.modeling_outputs import CausalLMOutputWithPast

from nvfp4kit.generation.graphs import Replayed
from nvfp4kit.generation.program import CACHE_NAMES, Program, attempt, program_of
from nvfp4kit.generation.static_states import StaticStates, can_take
from nvfp4kit.invariance.forward import InvariantForward
from nvfp4kit.invariance.positions import offsets_of
from nvfp4kit.invariance.rope_scaling import longrope_by_token
from nvfp4kit.kernels.attend import attend_to_cache
from nvfp4kit.kernels.devices import on_device
from nvfp4kit.kernels.paged import KVCache
from nvfp4kit.models.source import is_causal

# A takeover that lasted fewer steps than this cost more than it saved.
WORTHWHILE_STEPS = 4
CACHE_FIELD = next(n for n in CACHE_NAMES if n in CausalLMOutputWithPast.__dataclass_fields__)
_EXTRA_OUTPUTS = "output_attentions", "output_hidden_states", "output_router_logits"
_UNDERSTOOD = {
    "input_ids", "attention_mask", "position_ids", "use_cache", "return_dict", "logits_to_keep",
    "mm_token_type_ids", "image_grid_thw", *CACHE_NAMES, *_EXTRA_OUTPUTS,
}  # fmt: skip
_PLAIN_LAYERS = {
    getattr(cache_utils, name, None) for name in (
        "DynamicLayer", "DynamicSlidingWindowLayer", "LinearAttentionLayer",
        "LinearAttentionAndFullAttentionLayer", "DummyLayer",
    )
}  # fmt: skip


class _StaticStep(NamedTuple):
    """A step over [batch, key heads, capacity, width], whose rows are padded on the left."""

    layers: Sequence[KVCache]
    slots: Tensor
    padding: Tensor
    ends: Tensor
    spans: dict[Any, Tensor]  # for each kind of window, once a layer has needed them

    def attention(self, q: Tensor, layer: KVCache, **options: Any) -> Tensor:
        kind = window, chunked = options.pop("window"), options.pop("chunked")
        if kind not in self.spans:
            first = self.padding
            if chunked:
                first = first + (self.ends - 1 - first) // window * window
            elif window:
                first = first.maximum(self.ends - window)
            self.spans[kind] = torch.stack([first, self.ends, first * 0], 1)[:, None]
        rest = layer.keys, layer.values, self.spans[kind], self.padding
        return attend_to_cache(q[:, :, None], *rest, **options)[:, 0]


def _with_keys(cache: DynamicCache) -> list[Any]:
    return [layer for layer in cache.layers if isinstance(layer, DynamicLayer)]


def _halves(layers: list[Any]) -> list[Tensor]:
    return [half for layer in layers for half in (layer.keys, layer.values)]


class _Stepper:
    """Takes over the storage of one DynamicCache, whose layers become views of a static one."""

    def __init__(
        self, usual: Program, program: Program, cache: DynamicCache, batch: int, length: int
    ) -> None:
        """It runs `program`, for as long as the model's is still the `usual` one."""
        self._usual, self.program, self.steps, layers = usual, program, 0, _with_keys(cache)
        self._states = (
            StaticStates(cache, program.places, program.states) if program.states else None
        )
        self.capacity = -(-(length + length // 4 + 128) // 256) * 256
        self._layers: list[KVCache] = []
        for layer in layers:
            halves = []
            for given in (layer.keys, layer.values):
                _, heads, kept, width = given.shape
                halves.append(given.new_zeros(batch, heads, self.capacity, width))
                halves[-1][:, :, length - kept : length] = given
            self._layers.append(KVCache(*halves))
        self._inputs = torch.zeros(4, batch, dtype=torch.long, device=program.device)
        self._rows = torch.arange(batch, device=program.device)
        self._graph = Replayed(program.device)
        self._lent = _halves(layers)

    def serves(self, cache: DynamicCache, length: int) -> bool:
        """Whether the cache is as the last step left it, and there is room for another."""
        untouched = list(map(id, _halves(_with_keys(cache)))) == list(map(id, self._lent))
        untouched &= not self._states or self._states.are_in(cache)
        return untouched and length < min(self.capacity, self.program.reach)

    def step(
        self, model: PreTrainedModel, cache: DynamicCache, length: int, ids: Tensor,
        positions: Tensor,
    ) -> Tensor | None:  # fmt: skip
        """The logits, or None if the model has changed. Finding that out takes a good part of a
        step's time, so it is done while the GPU replays the step."""
        is_replayed, layers = self._graph.is_recorded, _with_keys(cache)
        if not is_replayed and program_of(model) is not self._usual:
            return None
        offsets = offsets_of(cache)
        shifted = positions if offsets is None else positions + offsets[:, 0]
        torch.stack([ids[:, 0], positions, length - positions, shifted], out=self._inputs)
        logits, views = self._graph(self._logits)[:, None].clone(), []
        for layer, static in zip(layers, self._layers, strict=True):
            first = max(length + 2 - layer.sliding_window, 0) if layer.is_sliding else 0
            views.append([half.narrow(2, first, length + 1 - first) for half in static[:2]])
        if is_replayed and program_of(model) is not self._usual:
            return None
        for layer, (keys, values) in zip(layers, views, strict=True):
            layer.keys, layer.values = keys, values
            if layer.is_sliding:
                layer.cumulative_length = length + 1
        self._lent = _halves(layers)
        if self._states:
            self._states.advance(cache)
        self.steps += 1
        return logits

    def _logits(self) -> Tensor:
        ids, positions, padding, shifted = self._inputs
        places = positions + padding
        slots = self._rows * self.capacity + places
        cache = _StaticStep(self._layers, slots, padding.int(), (places + 1).int(), {})
        return self.program(
            ids, shifted, self._rows, cache, self._states.step if self._states else None
        )


# None marks a cache that is not worth taking over, as when beam search reorders it at each step.
_steppers: WeakKeyDictionary[Any, _Stepper | None] = WeakKeyDictionary()


def _fast_step(model: PreTrainedModel, inputs: dict[str, Any]) -> Any:
    """The forward pass's output, or None if this is not a plain step of decoding."""
    cache: Any = next((inputs[n] for n in CACHE_NAMES if inputs.get(n) is not None), None)
    ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
    if (
        type(cache) is not DynamicCache
        or ids is None
        or ids.shape[1:] != (1,)
        or not inputs.get("return_dict")
        or isinstance(inputs.get("logits_to_keep"), Tensor)
        or inputs.get("use_cache") is False
        or any(inputs.get(name) or getattr(model.config, name, False) for name in _EXTRA_OUTPUTS)
        or any(inputs[name] is not None for name in inputs.keys() - _UNDERSTOOD)
        or cache.offloading
        or torch.is_autocast_enabled(ids.device.type)
        or not all(map(_is_plain, cache.layers))
        or not (length := _length(cache, mask))
        or (stepper := _stepper_for(model, cache, len(ids), length)) is None
        or (positions := _positions(ids, mask, inputs, length, offsets_of(cache))) is None
    ):
        return None
    if (logits := stepper.step(model, cache, length, ids, positions)) is None:
        del _steppers[cache]
        return None
    output = stepper.program.output_type
    name = next(name for name in CACHE_NAMES if name in output.__dataclass_fields__)
    return output(logits=logits, **{name: cache})


def _is_plain(layer: Any) -> bool:
    return type(layer) in _PLAIN_LAYERS and not getattr(layer, "record_past", False)


def _length(cache: DynamicCache, mask: Any) -> int:
    """The tokens in the cache, or 0 if a layer has none. Without attention any number serves."""
    if layers := _with_keys(cache):
        return all(layer.is_initialized for layer in layers) and layers[0].get_seq_length()
    has_states = any(any(getattr(x, "has_previous_state", {}).values()) for x in cache.layers)
    return has_states and (mask.shape[-1] - 1 if isinstance(mask, Tensor) else 1)


def _positions(ids: Tensor, mask: Any, inputs: Any, length: int, offsets: Any) -> Tensor | None:
    """Each sequence's count of tokens so far, if the inputs say no more than how it is padded on
    the left and what the cache knows of RoPE's `offsets`."""
    mask = ids.new_ones(len(ids), length + 1) if mask is None else mask
    if not isinstance(mask, Tensor) or mask.shape != (len(ids), length + 1):
        return None
    real = mask != 0
    own = real.sum(1, keepdim=True) - 1
    usual = (real[:, 1:] >= real[:, :-1]).all() & real[:, -1].all()
    if offsets is not None and offsets.shape != own.shape:
        return None
    if (positions := inputs.get("position_ids")) is not None:
        axes = positions[-3:] if positions.ndim == 3 else positions  # A fourth counts the tokens.
        usual &= (axes == (own if offsets is None else own + offsets)).all()
    if (types := inputs.get("mm_token_type_ids")) is not None:
        usual &= (types[:, -1] == 0).all()
    return own[:, 0] if usual else None


def _holds_what_is_read(cache: Any, program: Program) -> bool:
    """A cache takes its windows from the config, and may drop keys that the model's masks show."""
    layers = _with_keys(cache)
    kept = [layer.sliding_window if layer.is_sliding else program.reach for layer in layers]
    numbers = [index for index, layer in enumerate(cache.layers) if isinstance(layer, DynamicLayer)]
    alike = program.mirrors_cache and numbers == program.cache_layers
    alike = alike and can_take(cache, program.places, program.states)
    return alike and all(map(operator.le, program.windows, kept))


def _stepper_for(
    model: PreTrainedModel, cache: DynamicCache, batch: int, length: int
) -> _Stepper | None:
    if cache in _steppers:
        last = _steppers[cache]
        if last is None or last.serves(cache, length):
            return last
        if last.steps < WORTHWHILE_STEPS:
            _steppers[cache] = None
            return None
    usual, stepper = program_of(model), None
    program = _past_longropes_switch(model, usual) if usual and length >= usual.reach else usual
    if usual and program and length < program.reach and _holds_what_is_read(cache, program):
        stepper = _Stepper(usual, program, cache, batch, length)
    _steppers[cache] = stepper
    return stepper


def forget_cache(cache: Any) -> None:
    """After a change to it that will not come at every step, so that it is taken over again."""
    _steppers.pop(cache, None)


_long_programs: WeakKeyDictionary[Program, Program | None] = WeakKeyDictionary()


def _past_longropes_switch(model: PreTrainedModel, usual: Program) -> Program | None:
    """A program only for decoding: it would give a long prompt's early tokens the wrong angles."""
    if usual not in _long_programs:
        rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
        with longrope_by_token():
            _long_programs[usual] = attempt(model) if rope.get("rope_type") == "longrope" else None
    return _long_programs[usual]


class _Forward(InvariantForward):
    def __call__(self, *args: Any, **inputs: Any) -> Any:
        model = self.module()
        if not (args or torch.compiler.is_compiling() or torch.is_grad_enabled()):
            device = model.device
            if not (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
                # The static cache outlives the call, so it must be usable outside inference mode.
                with on_device(device), torch.inference_mode(False), torch.no_grad():
                    if (output := _fast_step(model, inputs)) is not None:
                        return output
        return super().__call__(*args, **inputs)


def add_fast_steps(model: PreTrainedModel) -> None:
    if is_causal(model):
        model.forward = _Forward(model, model.forward.on_change, model.forward.override)
