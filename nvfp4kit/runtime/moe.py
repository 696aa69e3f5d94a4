"""Mixture-of-experts (MoE) layers on our kernels: packed experts, dense ones, and routers."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from nvfp4kit import kernels
from nvfp4kit.kernels.activations import gated_activation
from nvfp4kit.kernels.dense import autocast
from nvfp4kit.kernels.moe import Stack, combine, grouped_matmul, route
from nvfp4kit.models.layers import is_standard_experts
from nvfp4kit.runtime.fingerprint import (
    has_global_hooks,
    has_own_forward,
    is_hooked,
)
from nvfp4kit.runtime.linear import NVFP4Linear, Seal, end_to_end, has_own_code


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
        self.num_experts = 0
        self.act_fn = act_fn
        self._names = [names[role] for role in ("gate", "up", "down")]
        for layers in experts:
            self.append(layers)

    def append(self, layers: Mapping[str, nn.Module]) -> None:
        self.add_module(str(self.num_experts), nn.ModuleDict(layers))
        self.num_experts += 1

    def _layers(self, number: int) -> list[Any]:
        held: Any = self._modules[str(number)]
        return [held._modules[name] for name in self._names]

    def expert(self, number: int, x: Tensor) -> Tensor:
        gate, up, down = self._layers(number)
        return down(self.act_fn(gate(x)) * up(x)).to(x.dtype)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return _one_by_one(self.expert, self.num_experts, hidden_states, top_k_index, top_k_weights)


def _one_by_one(
    expert: Callable[[int, Tensor], Tensor], count: int, x: Tensor, choices: Tensor, weights: Tensor
) -> Tensor:
    picked, order = choices.flatten().sort(stable=True)
    counts = torch.bincount(picked, minlength=count).tolist()
    routed = x[order // choices.shape[1]].split(counts)
    outputs = [expert(number, rows) if len(rows) else rows for number, rows in enumerate(routed)]
    return combine(torch.cat(outputs)[order.argsort()], weights)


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
    named = getattr(act_fn, "name", "") == "silu"
    return named and has_own_forward(act_fn) and not is_hooked(act_fn)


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
    _seal: Seal | None = None

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        compiling = torch.compiler.is_compiling() and self._seal is not None
        run = self.grouped if compiling or self.is_grouped() else super().forward
        return run(hidden_states, top_k_index, top_k_weights)

    def grouped(self, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """The forward pass, for a caller that has asked `is_grouped`."""
        first, second = self._steps  # type: ignore[misc]
        gate, up = first(autocast(x), choices).chunk(2, 1)
        fused = not torch.compiler.is_compiling() and _is_silu(self.act_fn)
        inner = gated_activation(gate, up, "silu") if fused else self.act_fn(gate) * up
        return combine(second(inner, choices), weights).to(x.dtype)

    def is_grouped(self) -> bool:
        """Whether the grouped matmuls stand for the layers as they are. It may stack them."""
        # Each call of the model asks this, and looking at thousands of layers would take 40 ms.
        usual = has_own_code() and not has_global_hooks()
        if usual and self._seal and self._seal.holds(self._marks()):
            return True
        self._seal = None
        experts = [self._layers(number) for number in range(self.num_experts)]
        if not (usual and _stackable(experts)):
            return False
        steps = _stacked([x[:2] for x in experts]), _stacked([x[2:] for x in experts])
        if self._steps is None or _addresses(steps) != _addresses(self._steps):
            self._steps = steps
        del steps  # Its views would count in the marks.
        scales = self._steps[0].input_scales
        if scales is not None and not torch.equal(scales[:, 0], scales[:, 1]):
            return False
        tables = [module._modules for module in (self, *self.children())]
        self._seal = Seal(chain.from_iterable(experts), tables, self._marks())
        return True

    def _marks(self) -> list[Any]:
        """These change with a write to the input scales, and when a layer's tensor leaves its
        stack, which lowers the count of that memory's users."""
        stacks = _tensors(self._steps or ())
        users = [torch._C._storage_Use_Count(x.untyped_storage()._cdata) for x in stacks]
        return [users, self._steps and self._steps[0].input_scales]

    def state_summary(self) -> list[Any] | None:
        """All that a Fingerprint needs in place of the layers, if they are grouped."""
        if not self.is_grouped():
            return None
        own = {name: x for name, x in vars(self).items() if name != "_seal"}
        act_fn = self.act_fn  # a module, or a plain function
        return [own, getattr(type(act_fn), "forward", None), getattr(act_fn, "__dict__", None)]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # The stacks would keep the weights on the device that they leave.
        self._steps = self._seal = None
        return super()._apply(fn, recurse)


def kernel_forward(module: nn.Module) -> Callable[..., Any] | None:
    """A batch-invariant `forward`, if the module is a usual router or block of dense experts."""
    if not has_own_forward(module):
        return None
    if hasattr(module, "gate_up_proj") and is_standard_experts(module):
        return _dense_experts
    return _fused_router(module) if "Router" in type(module).__name__ else None


def _dense_experts(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    def mlp(chosen: int | Tensor, x: Tensor) -> Tensor:
        inner = kernels.matmul(autocast(x), autocast(experts.gate_up_proj[chosen]).mT)
        down = autocast(experts.down_proj[chosen])
        return kernels.matmul(experts._apply_gate(inner), down.mT).to(x.dtype)

    count = len(experts.down_proj)
    if hidden_states.is_cpu or top_k_index.numel() > count:
        return _one_by_one(mlp, count, hidden_states, top_k_index, top_k_weights)
    # For a few tokens, gathering their experts' weights gives the same bits without a GPU sync.
    rows = hidden_states.repeat_interleave(top_k_index.shape[1], 0)
    return combine(mlp(top_k_index.flatten(), rows[:, None])[:, 0], top_k_weights)


def _route(normalized: bool, wide: bool, router: Any, hidden_states: Tensor) -> tuple[Tensor, ...]:
    logits = kernels.linear(hidden_states.reshape(-1, router.weight.shape[1]), router.weight)
    return logits, *route(logits, router.top_k, normalized, torch.float32 if wide else logits.dtype)


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def _fused_router(router: Any) -> Callable[..., Any] | None:
    """One kernel for softmax, top-k and normalization, if a probe shows that it does just that."""
    tensors = {name for name, _ in (*router.named_parameters(), *router.named_buffers())}
    if tensors != {"weight"} or not hasattr(router, "top_k"):
        return None
    generator, width = torch.Generator().manual_seed(0), router.weight.shape[1]
    random = partial(torch.randn, generator=generator, device="cpu", dtype=torch.float32)
    x, weight = random(32, width), random(router.weight.shape) / width**0.5

    def probe(dtype: torch.dtype) -> Any:
        twin = copy.copy(router)
        twin._parameters = router._parameters | {"weight": weight.to(dtype)}
        return type(router).forward(twin, x.to(dtype))

    try:
        found, shares, choices = probe(torch.float32)
        wide = probe(torch.bfloat16)[1].dtype != torch.bfloat16
    except (TypeError, ValueError):  # It takes or gives other things.
        return None
    logits = x @ weight.T
    wanted, picked = logits.softmax(1).topk(router.top_k)
    same_logits = found.shape == logits.shape and found.allclose(logits, 1e-4, 1e-4)
    if same_logits and torch.equal(choices, picked):
        for normalized in (False, True):
            if shares.allclose(wanted / wanted.sum(1, keepdim=True) if normalized else wanted):
                return partial(_route, normalized, wide)
    return None
