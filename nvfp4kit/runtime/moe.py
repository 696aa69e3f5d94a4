"""Mixture-of-experts (MoE) layers on our kernels: quantized experts and dense ones."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain, product
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from nvfp4kit import kernels
from nvfp4kit.kernels.activations import TWINS
from nvfp4kit.kernels.dense import autocast
from nvfp4kit.kernels.moe import (
    NO_GATE,
    Gate,
    Stack,
    combine,
    grouped_matmul,
    pairs_by_expert,
    with_input_scales,
)
from nvfp4kit.kernels.routing import top_k
from nvfp4kit.models.experts import Form, form_of
from nvfp4kit.runtime.fingerprint import has_global_hooks, has_own_forward, is_hooked
from nvfp4kit.runtime.linear import FP8Linear, NVFP4Linear, Seal, end_to_end, has_own_code
from nvfp4kit.runtime.routers import fused_router, with_stable_top_k

# Takes rows, one for each token or for each pair, and the choices. Gives each pair's output.
Outputs = Callable[[Tensor, Tensor], Tensor]


def mix(
    experts: Any, form: Form, outputs: Outputs, x: Tensor, choices: Tensor | None = None,
    weights: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """The forward pass of a block of experts, around their `outputs`."""
    if choices is None or weights is None:  # Each expert takes an equal run of the rows.
        x = x.reshape(-1, form.hidden)
        own = torch.arange(len(x), device=x.device) // (len(x) // form.experts)
        return outputs(x, own[:, None]).to(x.dtype)
    if form.weighs_inputs:
        x, weights = (x[:, None] * weights[..., None]).flatten(0, 1), torch.ones_like(weights)
    y = outputs(x, choices)
    if getattr(experts, "has_post_expert_norm", False):
        y = form.kind._apply_post_expert_norm(experts, y, choices.flatten())  # type: ignore[attr-defined]
    return combine(y, weights).to(x.dtype)


def _biases(experts: nn.Module, form: Form, apart: bool) -> list[Any]:
    """Of both stacks, as `Stack` takes them. With `apart`, the gate's comes before up's."""
    held: Any = experts._parameters
    first, down = (held.get(f"{name}_bias") for name in form.stacks)
    if first is not None:
        first = first.unflatten(1, (-1, 2)).mT if apart and form.interleaved else first[:, None]
    return [first, down if down is None else down[:, None]]


def _activated(experts: nn.Module, form: Form, y: Tensor) -> Tensor:
    """The model's own activation, of a product that has gate before up."""
    return form.activate(experts, form.joined(list(y.chunk(2, 1)), 1) if form.interleaved else y)


def _fused_gate(experts: nn.Module, form: Form) -> Gate:
    """The `Gate` that computes the experts' activation as it is now, or NO_GATE."""
    act = getattr(experts, "act_fn", None)
    if isinstance(act, nn.Module):
        name: Any = getattr(act, "name", None)
        if name not in TWINS or is_hooked(act) or not has_own_forward(act):
            return NO_GATE
        act = TWINS[name]
    settings = [
        x for x in vars(experts).items() if x[1] is None or type(x[1]) in (bool, int, float)
    ]
    return _probe_gate(form, form.activate, act, tuple(settings))


@lru_cache(maxsize=256)
def _probe_gate(form: Form, activate: Any, act: Any, settings: tuple[Any, ...]) -> Gate:
    """A limit and Swish's alpha are among the module's own settings."""
    steps = torch.linspace(-3, 10, 27, dtype=torch.float64, device="cpu").exp()
    line = torch.cat([-steps, steps])
    parts = list(torch.cartesian_prod(line, line).split(1, 1)) if form.gated else [line[:, None]]
    parts = [part.view(-1, 2) for part in parts]
    numbers = [0.0, *{float(x) for _, x in settings if x and 0 < x < 1000}]
    gates = [Gate(name, form.gated, limit) for limit, name in product(numbers, TWINS)]
    gates += [Gate("silu", True, *rest) for rest in product(numbers, numbers, (0.0, 1.0))]
    with suppress(AttributeError, TypeError, RuntimeError, IndexError):  # It needs more than this.
        wanted = activate(
            SimpleNamespace(**dict(settings) | {"act_fn": act}), form.joined(parts, 1)
        )
        for gate in gates:
            found = gate.twin(torch.cat(parts, 1)).to(wanted.dtype)
            if gate.glu == form.gated and found.allclose(wanted, 1e-5, 1e-7):
                return gate
    return NO_GATE


class Experts(nn.Module):
    """Each expert is an MLP of any layers, under their stored names. They run one by one."""

    def __init__(self, original: nn.Module, names: Mapping[str, str]) -> None:
        """It keeps all of transformers' module but the stacked weights: biases, the activation
        and its settings. `names` gives the keys of each expert's "gate", "up" and "down" layer."""
        super().__init__()
        vars(self).update(vars(original))
        self.form: Form = form_of(original)  # type: ignore[assignment]
        held = original._parameters.items()
        self._parameters = {name: x for name, x in held if name not in self.form.stacks}
        self._modules = dict(original._modules)
        self._others = tuple(self._modules)
        self.num_experts = 0
        self._names = [names[role] for role in self.form.roles]

    def append(self, layers: Mapping[str, nn.Module]) -> None:
        self.add_module(str(self.num_experts), nn.ModuleDict(layers))
        self.num_experts += 1

    def _layers(self, number: int) -> list[Any]:
        held: Any = self._modules[str(number)]
        return [held._modules[name] for name in self._names]

    def expert(self, number: int, x: Tensor) -> Tensor:
        *firsts, down = self._layers(number)
        biases = (b if b is None else b[number].flatten() for b in _biases(self, self.form, True))
        y = _plus(torch.cat([layer(x) for layer in firsts], 1), next(biases))
        return _plus(down(_activated(self, self.form, y)), next(biases)).to(x.dtype)

    def _one_by_one(self, x: Tensor, choices: Tensor) -> Tensor:
        if not (chosen := dict(pairs_by_expert(choices))):
            return x
        repeats = choices.numel() // len(x)
        outputs = [self.expert(number, x[pairs // repeats]) for number, pairs in chosen.items()]
        return torch.cat(outputs)[torch.cat(list(chosen.values())).argsort()]

    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor | None = None,
        top_k_weights: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        return mix(self, self.form, self._one_by_one, hidden_states, top_k_index, top_k_weights)


def _plus(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + bias.to(y.dtype)


class _Step(NamedTuple):
    stack: Stack
    rounds_inputs: bool
    input_scales: Tensor | None  # [experts, parts], or one if they are all equal

    def __call__(self, x: Tensor, choices: Tensor, bias: Tensor | None, gate: Gate) -> Tensor:
        stack = Stack(*self.stack[:3], bias, self.stack.row_steps)
        if self.rounds_inputs and stack.scale_tiles is None:
            stack = Stack(*stack[:5], self.input_scales, True)
        elif self.rounds_inputs:
            x = kernels.round_to_nvfp4(*with_input_scales(x, self.input_scales, choices))
        return grouped_matmul(x, stack, choices, gate)


def _stacked(experts: list[list[Any]]) -> _Step:
    layers, count = list(chain.from_iterable(experts)), len(experts)

    def scales(name: str) -> Tensor:
        for layer in layers:
            if not layer._buffers[name].ndim:
                layer._buffers[name] = layer._buffers[name][None]
        return end_to_end(layers, name).view(count, -1)

    if type(layers[0]) is NVFP4Linear:
        tiles = end_to_end(layers, "code_tiles"), end_to_end(layers, "scale_tiles")
        steps = end_to_end(layers, "row_steps") if "row_steps" in layers[0]._buffers else None
        stack = Stack(*tiles, scales("global_scale"), None, steps)
    else:
        stack = Stack(
            end_to_end(layers, "values").unflatten(0, (count, -1)), None, scales("scales")
        )
    name, rounds = layers[0]._type.format.input_scale, layers[0].rounds_inputs
    if not rounds or layers[0]._buffers[name] is None:
        return _Step(stack, rounds, None)
    inputs = scales(name)
    return _Step(stack, rounds, inputs[0, :1] if len(inputs.unique()) == 1 else inputs)


def _stackable(experts: list[list[Any]]) -> bool:
    """Whether the layers are plain ones of ours, and alike in each of the two products."""
    layers = list(chain.from_iterable(experts))
    if any(type(x) not in (NVFP4Linear, FP8Linear) or is_hooked(x) for x in layers):
        return False

    def traits(layer: Any) -> tuple[Any, ...]:
        held = ((x.numel(), x.dtype) for x in layer._buffers.values() if x is not None)
        return type(layer), layer.rounds_inputs, layer.out_features, *held

    products = (x for expert in experts for x in expert[:-1]), (x[-1] for x in experts)
    return all(x.bias is None for x in layers) and all(
        len(set(map(traits, own))) == 1 for own in products
    )


def _tensors(steps: Sequence[_Step]) -> list[Tensor]:
    return [x for step in steps for x in (*step.stack[:5], step.input_scales) if x is not None]


def _places(steps: Sequence[_Step]) -> list[Any]:
    return [*((x.data_ptr(), x.shape) for x in _tensors(steps)), *(x.rounds_inputs for x in steps)]


class NVFP4Experts(Experts):
    """Two grouped matmuls serve all experts, in NVFP4 or FP8. Each expert's layer holds a view of
    their weights. If one is replaced or hooked, as by an adapter, the experts run one by one."""

    _steps: tuple[_Step, _Step] | None = None
    _seal: Seal | None = None

    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor | None = None,
        top_k_weights: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        compiling = torch.compiler.is_compiling() and self._seal is not None
        outputs = self._grouped if compiling or self.is_grouped() else self._one_by_one
        return mix(self, self.form, outputs, hidden_states, top_k_index, top_k_weights)

    def _grouped(self, x: Tensor, choices: Tensor) -> Tensor:
        first, second = self._steps  # type: ignore[misc]
        biases = _biases(self, self.form, True)
        gate = NO_GATE if torch.compiler.is_compiling() else _fused_gate(self, self.form)
        y = first(autocast(x), choices, biases[0], gate)
        y = y if gate.name else _activated(self, self.form, y)
        return second(y, choices, biases[1], NO_GATE)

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
        steps = _stacked([x[:-1] for x in experts]), _stacked([x[-1:] for x in experts])
        if self._steps is None or _places(steps) != _places(self._steps):
            self._steps = steps
        del steps  # Its views would count in the marks.
        scales = self._steps[0].input_scales
        if scales is not None and not torch.equal(scales[..., 0], scales[..., -1]):
            return False
        tables = [module._modules for module in (self, *self.children())]
        self._seal = Seal(chain.from_iterable(experts), tables, self._marks())
        return True

    def _marks(self) -> list[Any]:
        """These change with a write to the input scales, and when a layer's tensor leaves its
        stack, which lowers the count of that memory's users."""
        steps = self._steps or ()
        users = [torch._C._storage_Use_Count(x.untyped_storage()._cdata) for x in _tensors(steps)]
        return [users, [step.input_scales for step in steps]]

    def state_summary(self) -> list[Any] | None:
        """All that a Fingerprint needs in place of the layers, if they are grouped."""
        if not self.is_grouped():
            return None
        own = {name: x for name, x in vars(self).items() if name != "_seal"}
        others = (x for name in self._others for x in getattr(self, name).modules())
        return [own, self.form.activate, *([type(x).forward, vars(x)] for x in others)]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # The stacks would keep the weights on the device that they leave.
        self._steps = self._seal = None
        return super()._apply(fn, recurse)


def kernel_forward(module: nn.Module) -> Callable[..., Any] | None:
    """A batch-invariant `forward`, if the module is a router, a block of dense experts, or an
    MoE block that would run every expert on every token."""
    if isinstance(module, Experts) or not has_own_forward(module):
        return None
    if form := form_of(module):
        return partial(_dense_experts, form)
    if "Router" in type(module).__name__:
        return fused_router(module) or with_stable_top_k
    return sparse_block(module)


def _dense_experts(
    form: Form, experts: Any, hidden_states: Tensor, top_k_index: Tensor | None = None,
    top_k_weights: Tensor | None = None,
) -> Tensor:  # fmt: skip
    weights = (autocast(getattr(experts, name)) for name in form.stacks)
    first, second = (
        Stack(w.mT if form.transposed else w, bias=bias)
        for w, bias in zip(weights, _biases(experts, form, False), strict=True)
    )
    unfused = form.interleaved or torch.compiler.is_compiling()
    gate = NO_GATE if unfused else _fused_gate(experts, form)

    def outputs(x: Tensor, choices: Tensor) -> Tensor:
        y = grouped_matmul(x.to(first.values.dtype), first, choices, gate)
        return grouped_matmul(y if gate.name else form.activate(experts, y), second, choices)

    return mix(experts, form, outputs, hidden_states, top_k_index, top_k_weights)


def _chosen_only(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    x = hidden_states.flatten(0, -2)
    scores, logits = block.router(x)
    weights, choices = top_k(scores, block.top_k)
    return block.experts(x, choices, weights) + block.shared_expert(x), logits


@torch.no_grad()
def sparse_block(block: Any) -> Callable[..., Any] | None:
    """A `forward` that runs only the chosen experts, if a probe with stand-in children shows that
    the block gives the others zeros. They have no biases, so they would put out zeros."""
    if block._modules.keys() != {"experts", "router", "shared_expert"}:
        return None
    form = form_of(block.experts)
    if not (form and form.weighs_inputs and hasattr(block, "top_k")):
        return None
    generator, twin = torch.Generator().manual_seed(0), copy.copy(block)
    x, scores, factors = (
        torch.rand(shape, generator=generator, device="cpu", dtype=torch.float32)
        for shape in ((2, form.hidden), (2, form.experts), (form.experts, 1, 1))
    )
    twin._modules = {
        "experts": lambda rows: (rows.view(form.experts, 2, -1) * factors).sin().flatten(0, 1),
        "router": lambda _: (scores, factors),
        "shared_expert": torch.cos,
    }
    wanted = (x * scores.T[..., None] * factors).sin().sum(0) + x.cos()
    with suppress(TypeError, ValueError, RuntimeError):  # It takes or gives other things.
        found, logits = type(block).forward(twin, x[None])
        if logits is factors and found.allclose(wanted, 1e-4):
            return _chosen_only
    return None
