"""A mixture's experts, in place of transformers' stacked ones."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain, repeat
from operator import contains, itemgetter
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from nvfp4kit import kernels
from nvfp4kit.kernels.blocks import gated_silu
from nvfp4kit.kernels.dense import autocast
from nvfp4kit.kernels.moe import Stack, combine, grouped_matmul
from nvfp4kit.runtime.linear import NVFP4Linear, end_to_end


class Experts(nn.Module):
    """Each expert is a gated MLP of any layers, under their stored names. They run one by one."""

    def __init__(
        self,
        experts: Sequence[Mapping[str, nn.Module]],
        names: Mapping[str, str],
        act_fn: nn.Module,
    ) -> None:
        """`names` gives the keys of each expert's "gate", "up" and "down" layer."""
        super().__init__()
        self.num_experts, self.act_fn = len(experts), act_fn
        self._names = [names[role] for role in ("gate", "up", "down")]
        for number, layers in enumerate(experts):
            self.add_module(str(number), nn.ModuleDict(layers))

    def _layers(self, number: int) -> list[Any]:
        held: Any = self._modules[str(number)]
        return [held._modules[name] for name in self._names]

    def expert(self, number: int, x: Tensor) -> Tensor:
        gate, up, down = self._layers(number)
        return down(self.act_fn(gate(x)) * up(x)).to(x.dtype)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        picked, order = top_k_index.flatten().sort(stable=True)
        counts = torch.bincount(picked, minlength=self.num_experts).tolist()
        routed = hidden_states[order // top_k_index.shape[1]].split(counts)
        outputs = [self.expert(number, x) if len(x) else x for number, x in enumerate(routed)]
        return combine(torch.cat(outputs)[order.argsort()], top_k_weights)


class _Step(NamedTuple):
    stack: Stack
    input_scales: Tensor | None  # [experts, parts], if inputs are rounded

    def __call__(self, x: Tensor, choices: Tensor) -> Tensor:
        if self.input_scales is not None:
            x = x.repeat_interleave(choices.numel() // max(len(x), 1), 0)
            x = kernels.round_to_nvfp4(x, self.input_scales[:, 0][choices.flatten()])
        return grouped_matmul(x, self.stack, choices)


def _stacked(experts: list[list[NVFP4Linear]]) -> _Step:
    layers, shape = [layer for expert in experts for layer in expert], (len(experts), -1)
    scales = end_to_end(layers, "global_scale").view(shape)
    stack = Stack(end_to_end(layers, "code_tiles"), end_to_end(layers, "scale_tiles"), scales)
    rounds = layers[0].rounds_inputs
    return _Step(stack, end_to_end(layers, "input_global_scale").view(shape) if rounds else None)


class NVFP4Experts(Experts):
    """Two grouped matmuls serve all experts. Each expert's NVFP4Linear holds a view of their
    weights. If one is replaced or hooked, as by an adapter, the experts run one by one instead."""

    _steps: tuple[_Step, _Step] | None = None

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        compiling = torch.compiler.is_compiling() and self._steps
        run = self.grouped if compiling or self.is_grouped() else super().forward
        return run(hidden_states, top_k_index, top_k_weights)

    def grouped(self, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """The forward pass, for a caller that has asked `is_grouped`."""
        first, second = self._steps  # type: ignore[misc]
        inner = first(autocast(x), choices)
        if getattr(self.act_fn, "name", "") == "silu" and not (
            inner.requires_grad or torch.compiler.is_compiling()
        ):
            inner = gated_silu(inner)
        else:
            gate, up = inner.chunk(2, 1)
            inner = self.act_fn(gate) * up
        return combine(second(inner, choices), weights).to(x.dtype)

    def is_grouped(self) -> bool:
        """Whether the grouped matmuls stand for the layers as they are. It may stack them."""
        # Each call of the model asks this of thousands of layers, so the loops are all in C.
        held = [child._modules for child in self._modules.values() if type(child) is nn.ModuleDict]
        layers = list(chain.from_iterable(map(dict.values, held)))
        states, first = list(map(vars, layers)), self._layers(0)[0]
        if (
            set(map(type, layers)) != {NVFP4Linear}
            or len(layers) != 3 * self.num_experts
            or any(map(itemgetter("_forward_hooks"), states))
            or any(map(itemgetter("_forward_pre_hooks"), states))
            or any(map(contains, states, repeat("forward")))
            or len(set(map(itemgetter("rounds_inputs"), states))) > 1
        ):
            return False
        known = (
            self._steps
            and self._steps[0].stack.code_tiles.data_ptr() == first.code_tiles.data_ptr()
        )
        if not (
            known
            and self._steps
            and (self._steps[0].input_scales is not None) == first.rounds_inputs
        ):
            experts = [self._layers(number) for number in range(self.num_experts)]
            self._steps = _stacked([x[:2] for x in experts]), _stacked([x[2:] for x in experts])
            scales = self._steps[0].input_scales
            self._shares_inputs = scales is None or torch.equal(scales[:, 0], scales[:, 1])
        return self._shares_inputs

    @property
    def addresses(self) -> list[int]:
        """Of what a graph of `grouped` would read."""
        held = [x for step in self._steps or () for x in (*step.stack, step.input_scales)]
        return [x.data_ptr() for x in held if x is not None]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._steps = None  # or they would keep the weights on the device that they leave
        return super()._apply(fn, recurse)
