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
    return _norm(module) if "Norm" in type(module).__name__ else None


def _sharing(new: Any, old: Any) -> nn.Module:
    new.weight, new.bias = getattr(old, "weight", None), getattr(old, "bias", None)
    return new


def _activation(module: nn.Module) -> nn.Module | None:
    probe = torch.linspace(-20, 20, 401, dtype=torch.float64, device="cpu")
    found = module(probe.clone())
    same = (
        n
        for n, twin in TWINS.items()
        if found.shape == probe.shape and found.allclose(twin(probe), 0, 1e-7)
    )
    return Activation(name) if (name := next(same, None)) else None


def _norm(module: Any) -> nn.Module | None:
    parameters = dict(module.named_parameters())
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    shapes = {tuple(p.shape) for p in parameters.values()} or {
        tuple(getattr(module, "normalized_shape", (64,)))
    }
    if (
        not isinstance(eps, float)
        or not set(parameters) <= {"weight", "bias"}
        or list(module.buffers())
        or len(inspect.signature(module.forward).parameters) != 1
        or [len(shape) for shape in shapes] != [1]
    ):
        return None
    (size,) = shapes.pop()

    def candidates(like: Any) -> list[nn.Module]:
        weight = like._parameters.get("weight")
        with torch.device("meta"):
            centered = _sharing(LayerNorm(size, eps), like)
        plain = (
            [] if "bias" in parameters else [RMSNorm(weight, eps, offset) for offset in (0.0, 1.0)]
        )
        return [centered, *plain]

    probed, generator = (
        copy.deepcopy(module).to("cpu", torch.float32),
        torch.Generator().manual_seed(0),
    )
    # Small enough that eps matters, and off centre so that subtracting the mean does.
    x = (torch.randn(2, 3, size, generator=generator, device="cpu") + 1) * eps**0.5
    with torch.no_grad():
        for parameter in probed.parameters():
            parameter.normal_(generator=generator)
        try:
            wanted = probed(x)
        except (RuntimeError, ValueError):  # It normalizes some other axis.
            return None
        for trial, final in zip(candidates(probed), candidates(module), strict=True):
            if wanted.shape == x.shape and wanted.allclose(_by_torch(trial, x), 1e-4, 1e-4):
                return final
    return None


def _by_torch(norm: Any, x: Tensor) -> Tensor:
    """What a replacement computes, without compiling its kernel for the sake of a probe."""
    if isinstance(norm, LayerNorm):
        return kernels.layer_norm_torch(x, norm.weight, norm.bias, norm.eps)
    return kernels.rms_norm_torch(x, norm.weight, norm.eps, offset=norm.offset)
