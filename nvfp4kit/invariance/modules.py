"""Batch-invariant replacements for a model's dense layers, norms and activations.

Norms and activations are recognized by what they compute on a probe, since each model family
has classes of its own.
"""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2CLS
from transformers.pytorch_utils import Conv1D

from nvfp4kit import kernels
from nvfp4kit.kernels.activations import TWINS, activation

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
    return invariant_norm(module)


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


def invariant_norm(module: Any) -> nn.Module | None:
    """Our LayerNorm or RMSNorm with the module's parameters, if it is one of those."""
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
        or len(inspect.signature(module.forward).parameters) != 1
        or other_shapes
        or len(shape) != 1
    ):
        return None
    probed = copy.deepcopy(module).to("cpu", torch.float32).requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    # Small enough that eps matters, and off centre so that subtracting the mean does.
    x = (torch.randn(2, 3, *shape, generator=generator, device="cpu") + 1) * eps**0.5
    random = {name: p.normal_(generator=generator) for name, p in probed.named_parameters()}
    weight, bias = random.get("weight"), random.get("bias")
    try:
        wanted = probed(x)
    except (RuntimeError, ValueError):  # It normalizes some other axis.
        return None
    if wanted.shape != x.shape:
        return None
    # The torch twins spare us compiling a kernel for the sake of a probe.
    if wanted.allclose(kernels.layer_norm_torch(x, weight, bias, eps), 1e-4, 1e-4):
        return _sharing(LayerNorm(shape[0], eps, device="meta"), module)
    for offset in (0.0, 1.0):
        found = kernels.rms_norm_torch(x, weight, eps, offset=offset)
        if bias is None and wanted.allclose(found, 1e-4, 1e-4):
            return RMSNorm(parameters.get("weight"), eps, offset)
    return None
