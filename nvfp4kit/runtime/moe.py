"""A mixture's experts, in place of transformers' stacked ones."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from nvfp4kit import kernels
from nvfp4kit.kernels.blocks import gated_silu
from nvfp4kit.kernels.dense import autocast
from nvfp4kit.kernels.moe import Stack, combine, grouped_matmul
from nvfp4kit.runtime.fingerprint import has_global_hooks, is_hooked, snapshot, still_equal
from nvfp4kit.runtime.linear import NVFP4Linear, Seal, end_to_end

_code = attrgetter("__call__", "forward", "matmul", "rounded", "round_inputs", "weight")
_OWN_CODE = _code(NVFP4Linear)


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


def _is_silu(act_fn: nn.Module) -> bool:
    kind = type(act_fn)
    unpatched = kind.forward.__module__ == kind.__module__ and not is_hooked(act_fn)
    return unpatched and getattr(act_fn, "name", "") == "silu"


def _stackable(experts: list[list[Any]]) -> bool:
    layers = list(chain.from_iterable(experts))
    return (
        all(type(x) is NVFP4Linear and x.bias is None and not is_hooked(x) for x in layers)
        and len({layer.rounds_inputs for layer in layers}) == 1
        and len({tuple(layer.out_features for layer in expert) for expert in experts}) == 1
    )


def _tensors(steps: Sequence[_Step]) -> list[Tensor]:
    return [x for step in steps for x in (*step.stack, step.input_scales) if x is not None]


def _addresses(steps: Sequence[_Step]) -> list[int]:
    return [x.data_ptr() for x in _tensors(steps)]


class NVFP4Experts(Experts):
    """Two grouped matmuls serve all experts. Each expert's NVFP4Linear holds a view of their
    weights. If one is replaced or hooked, as by an adapter, the experts run one by one instead."""

    _steps: tuple[_Step, _Step] | None = None
    _seal = Seal(())
    _sealed: list[Any] | None = None

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        compiling = torch.compiler.is_compiling() and self._steps
        run = self.grouped if compiling or self.is_grouped() else super().forward
        return run(hidden_states, top_k_index, top_k_weights)

    def grouped(self, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """The forward pass, for a caller that has asked `is_grouped`."""
        first, second = self._steps  # type: ignore[misc]
        inner = first(autocast(x), choices)
        if not (inner.requires_grad or torch.compiler.is_compiling()) and _is_silu(self.act_fn):
            inner = gated_silu(inner)
        else:
            gate, up = inner.chunk(2, 1)
            inner = self.act_fn(gate) * up
        return combine(second(inner, choices), weights).to(x.dtype)

    def is_grouped(self) -> bool:
        """Whether the grouped matmuls stand for the layers as they are. It may stack them."""
        if _code(NVFP4Linear) != _OWN_CODE or has_global_hooks():
            return False
        # Each call of the model asks this, and looking at thousands of layers would take 40 ms.
        if self._seal.intact and still_equal(self._sealed, self._marks()):
            return True
        experts = [self._layers(number) for number in range(self.num_experts)]
        if not _stackable(experts):
            return False
        steps = _stacked([x[:2] for x in experts]), _stacked([x[2:] for x in experts])
        if self._steps is None or _addresses(steps) != _addresses(self._steps):
            self._steps = steps
        del steps  # Its views would count in the marks.
        scales = self._steps[0].input_scales
        if scales is not None and not torch.equal(scales[:, 0], scales[:, 1]):
            return False
        self._seal = Seal(chain.from_iterable(experts))
        self._sealed = snapshot(self._marks())
        return True

    def _marks(self) -> list[Any]:
        """What a Seal cannot see: a replaced module, a write to the input scales, and a view that
        has left its stack, which the count of the memory's users tells."""
        stacks = _tensors(self._steps or ())
        users = [torch._C._storage_Use_Count(x.untyped_storage()._cdata) for x in stacks]
        layers = [child._modules for child in self._modules.values() if child is not None]
        return [users, layers, self._steps and self._steps[0].input_scales]

    def state_summary(self) -> list[Any] | None:
        """All that a Fingerprint needs in place of the layers, if they are grouped."""
        if not self.is_grouped():
            return None
        own = {name: x for name, x in vars(self).items() if not name.startswith("_seal")}
        return [own, type(self.act_fn).forward, vars(self.act_fn)]

    @property
    def addresses(self) -> list[int]:
        return _addresses(self._steps or ())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # The stacks would keep the weights on the device that they leave.
        self._steps = self._sealed = None
        return super()._apply(fn, recurse)
