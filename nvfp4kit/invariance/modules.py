"""Batch-invariant replacements for a model's dense layers, norms and activations.

Norms and activations are recognized by what they compute on a probe, since each model family
has classes of its own.
"""

import copy
import inspect
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2CLS
from transformers.pytorch_utils import Conv1D

from nvfp4kit import kernels
from nvfp4kit.kernels.activations import TWINS, activation
from nvfp4kit.kernels.gated_norm import gated_norm, gated_norm_torch

_ACTIVATIONS = {nn.GELU, *(c[0] if isinstance(c, tuple) else c for c in ACT2CLS.values())}


class DenseLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return kernels.linear(input.to(self.weight.dtype), self.weight, self.bias)


class DenseConv1D(Conv1D):
    def forward(self, x: Tensor) -> Tensor:
        return kernels.linear(x.to(self.weight.dtype), self.weight.T, self.bias)


class LayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        return kernels.layer_norm(input, self.weight, self.bias, self.eps)


class RMSNorm(nn.Module):
    """Scales by `offset + weight`."""

    def __init__(self, weight: nn.Parameter | None, eps: float, offset: float) -> None:
        super().__init__()
        self.weight, self.eps, self.offset = weight, eps, offset

    def forward(self, hidden_states: Tensor) -> Tensor:
        return kernels.rms_norm(hidden_states, self.weight, self.eps, offset=self.offset)

    def extra_repr(self) -> str:
        return f"eps={self.eps}, offset={self.offset}"


class GatedRMSNorm(nn.Module):
    """The norm after a recurrence. Its layer may read `variance_epsilon`."""

    def __init__(
        self, weight: nn.Parameter, eps: float, group: int, activation: str, gate_first: bool
    ) -> None:
        super().__init__()
        self.weight, self.variance_epsilon = weight, eps
        self.group, self.activation, self.gate_first = group, activation, gate_first

    def forward(self, hidden_states: Tensor, gate: Tensor) -> Tensor:
        rest = self.variance_epsilon, self.group, self.activation, self.gate_first
        return gated_norm(hidden_states, gate, self.weight, *rest)

    def extra_repr(self) -> str:
        return f"group={self.group}, {self.activation}, gate_first={self.gate_first}"


class Activation(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, x: Tensor) -> Tensor:
        return activation(x, self.name)

    def extra_repr(self) -> str:
        return self.name


def invariant_replacement(module: nn.Module) -> nn.Module | None:
    """A module that computes the same with the same parameters, or None if we have none."""
    if type(module) is nn.Linear:
        return _sharing(DenseLinear(module.in_features, module.out_features, device="meta"), module)
    if type(module) is Conv1D:
        with torch.device("meta"):
            return _sharing(DenseConv1D(module.nf, module.nx), module)
    if type(module) in _ACTIVATIONS and not list(module.parameters()):
        return _activation(module)
    return invariant_norm(module) or _gated_norm(module)


def _sharing(new: Any, old: nn.Module) -> nn.Module:
    new.weight, new.bias = getattr(old, "weight", None), getattr(old, "bias", None)
    return new


def _activation(module: nn.Module) -> nn.Module | None:
    probe = torch.linspace(-20, 20, 401, dtype=torch.float64, device="cpu")
    found = module(probe.clone())
    for name, twin in TWINS.items():
        if found.shape == probe.shape and found.allclose(twin(probe), 0, 1e-7):
            return Activation(name)
    return None


def _norm_probe(module: Any, inputs: int) -> tuple[Any, float, list[Tensor]] | None:
    """If the module may be a norm of the last axis with so many inputs: a copy with random
    parameters, its eps, and inputs for it."""
    if "Norm" not in type(module).__name__:
        return None
    parameters = dict(module.named_parameters())
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    shapes = {parameter.shape for parameter in parameters.values()}
    shape, *other_shapes = shapes or [getattr(module, "normalized_shape", (64,))]
    if (
        not isinstance(eps, float)
        or not set(parameters) <= {"weight", "bias"}
        or list(module.buffers())
        or len(inspect.signature(module.forward).parameters) != inputs
        or other_shapes
        or len(shape) != 1
    ):
        return None
    probed = copy.deepcopy(module).to("cpu", torch.float32).requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    given = list(torch.randn(inputs, 2, 3, *shape, generator=generator, device="cpu"))
    # Small enough that eps matters, and off centre so that subtracting the mean does.
    given[0] = (given[0] + 1) * eps**0.5
    for parameter in probed.parameters():
        parameter.normal_(generator=generator)
    try:
        return (probed, eps, given) if probed(*given).shape == given[0].shape else None
    except (RuntimeError, ValueError):  # It normalizes some other axis.
        return None


def invariant_norm(module: Any) -> nn.Module | None:
    """Our LayerNorm or RMSNorm with the module's parameters, if it is one of those."""
    if not (probe := _norm_probe(module, 1)):
        return None
    probed, eps, (x,) = probe
    wanted, (weight, bias) = probed(x), map(probed._parameters.get, ("weight", "bias"))
    # The torch twins spare us compiling a kernel for the sake of a probe.
    if wanted.allclose(kernels.layer_norm_torch(x, weight, bias, eps), 1e-4, 1e-4):
        return _sharing(LayerNorm(x.shape[-1], eps, device="meta"), module)
    for offset in (0.0, 1.0):
        found = kernels.rms_norm_torch(x, weight, eps, offset=offset)
        if bias is None and wanted.allclose(found, 1e-4, 1e-4):
            return RMSNorm(module._parameters.get("weight"), eps, offset)
    return None


def _gated_norm(module: Any) -> nn.Module | None:
    probe = _norm_probe(module, 2)
    if not probe or [name for name, _ in module.named_parameters()] != ["weight"]:
        return None
    probed, eps, (x, gate) = probe
    wanted, spoiled = probed(x, gate), x.clone()
    spoiled[0, 0, 0] = torch.nan
    group = int(probed(spoiled, gate).isnan().sum())
    for form in product([group], ("silu", "sigmoid"), (False, True)):
        fits = group and x.shape[-1] % group == 0
        if fits and wanted.allclose(
            gated_norm_torch(x, gate, probed.weight, eps, *form), 1e-4, 1e-4
        ):
            return GatedRMSNorm(module.weight, eps, *form)
    return None
