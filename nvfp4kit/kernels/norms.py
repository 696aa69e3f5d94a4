"""LayerNorm (Ba et al., 2016), RMSNorm (Zhang and Sennrich, 2019) and token mixing, by rows.

Statistics, weight and bias are applied in FP32 and the result is rounded once. A sum that comes
first, with a residual or with the transpose, is rounded to the input's type as `+` would round
it. The order of a row's sums depends on its length and type alone.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nvfp4kit.errors import InputError
from nvfp4kit.kernels.dense import SplitSum
from nvfp4kit.kernels.inputs import int8_inputs
from nvfp4kit.kernels.ops import (
    as_number,
    as_rows,
    backward_of,
    body,
    check,
    check_vector,
    library_op,
    like_input,
)


def _norm_torch(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, offset: float, center: bool
) -> Tensor:
    y = x.float() - x.float().mean(-1, keepdim=True) if center else x.float()
    y = y * (y.square().mean(-1, keepdim=True) + eps).rsqrt()
    y = y if weight is None else y * (weight.float() + offset)
    return (y if bias is None else y + bias.float()).to(x.dtype)


def _add_norm_torch(x: Tensor, residual: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    total = x + residual
    return _norm_torch(total, *rest), total


def layer_norm_torch(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
) -> Any:
    rest = (weight, bias, eps, 0.0, True)
    return _norm_torch(x, *rest) if residual is None else _add_norm_torch(x, residual, *rest)


def rms_norm_torch(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    residual: Tensor | None = None,
    offset: float = 0.0,
) -> Any:
    rest = (weight, None, eps, offset, False)
    return _norm_torch(x, *rest) if residual is None else _add_norm_torch(x, residual, *rest)


def token_mixing_torch(x: Tensor, gamma: Tensor, beta: Tensor, eps: float = 1e-7) -> Tensor:
    return layer_norm_torch(x + x.mT, gamma, beta, eps)


def _norm_for_gradients(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any
) -> Tensor:
    """torch's own RMSNorm has one kernel each way on a GPU, where the twin has a dozen."""
    eps, offset, center = rest
    if center or offset or weight is None or weight.dtype != x.dtype or not x.numel():
        return _norm_torch(x, weight, bias, *rest)
    return torch.ops.aten.rms_norm(x, weight.shape, weight, eps)


@library_op(like_input, backward_of(_norm_for_gradients))
def _norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, offset: float, center: bool
) -> Tensor:
    if not x.numel():
        return like_input(x)
    y, _ = body("norms", x).normalize(as_rows(x), None, weight, bias, eps, offset, center)
    return y if x.ndim == 2 else y.view(x.shape)


@library_op(lambda x, *_: (like_input(x), like_input(x)), backward_of(_add_norm_torch))
def _add_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    offset: float,
    center: bool,
) -> tuple[Tensor, Tensor]:
    if not x.numel():
        return like_input(x), like_input(x)
    rows = as_rows(x), as_rows(residual)
    y, total = body("norms", x).normalize(*rows, weight, bias, eps, offset, center)
    return y.view(x.shape), total.view(x.shape)


@library_op(like_input, backward_of(token_mixing_torch))
def _token_mixing(x: Tensor, gamma: Tensor, beta: Tensor, eps: float) -> Tensor:
    return body("mixing", x).token_mixing(x, gamma, beta, eps) if x.numel() else like_input(x)


def _checked_norm(
    name: str,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    offset: float,
) -> Any:
    check(name, x, residual, weight, bias)
    if not x.ndim:
        raise InputError(f"{name} needs at least one axis")
    check_vector(name, "weight", weight, x.shape[-1])
    check_vector(name, "bias", bias, x.shape[-1])
    eps, offset = as_number(name, "eps", eps), as_number(name, "offset", offset)
    rest = (weight, bias, eps, offset, name == "layer_norm")
    if residual is None:
        return _norm(x, *rest)
    if residual.shape != x.shape or residual.dtype != x.dtype:
        raise InputError(
            f"{name} needs a residual like x, {x.dtype} {list(x.shape)}, not {residual.dtype} "
            f"{list(residual.shape)}"
        )
    return _add_norm(x, residual, *rest)


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
) -> Any:
    """LayerNorm of x. With a residual, the pair (LayerNorm of x + residual, x + residual)."""
    return _checked_norm("layer_norm", x, residual, weight, bias, eps, 0.0)


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    residual: Tensor | None = None,
    offset: float = 0.0,
) -> Any:
    """RMSNorm of x, times `offset + weight`. With a residual, a pair as from `layer_norm`."""
    return _checked_norm("rms_norm", x, residual, weight, None, eps, offset)


class Norm(NamedTuple):
    """An RMSNorm, as the fused kernels take it."""

    weight: Tensor | None
    eps: float
    offset: float = 0.0

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Any:
        return rms_norm(x, self.weight, self.eps, residual=residual, offset=self.offset)


def norm_add_norm(
    x: Tensor | SplitSum, first: Norm | None, residual: Tensor, second: Norm,
    gain: Tensor | None = None, to_int8: bool = False,
) -> tuple[Any, Tensor]:  # fmt: skip
    """`second(first(x), residual)` for [rows, length], as in Gemma's blocks, in one GPU kernel.
    `gain` [1], of x's type, multiplies the sum. With `to_int8`, `int8_inputs` takes the norm."""
    if isinstance(x, Tensor) and (x.is_cpu or not (first or to_int8)):
        return norm_add_norm_unfused(x, first, residual, second, gain, to_int8)
    return body("norms", residual).norm_add_norm(x, first, residual, second, gain, to_int8)


def norm_add_norm_unfused(
    x: Tensor, first: Norm | None, residual: Tensor, second: Norm, gain: Tensor | None,
    to_int8: bool = False,
) -> tuple[Any, Tensor]:  # fmt: skip
    x = first(x) if first else x
    if gain is None:
        y, total = second(x, residual)
    else:
        y = second(total := (x + residual) * gain)
    return int8_inputs(y) if to_int8 else y, total


def token_mixing(x: Tensor, gamma: Tensor, beta: Tensor, eps: float = 1e-7) -> Tensor:
    """LayerNorm of `x + x.transpose(-1, -2)` for x of [B, S, S]. The sum is never stored."""
    check("token_mixing", x, gamma, beta)
    if x.ndim != 3 or x.shape[1] != x.shape[2]:
        raise InputError(f"token_mixing needs x of shape [B, S, S], not {list(x.shape)}")
    if gamma is None or beta is None:
        raise InputError("token_mixing takes tensors for gamma and beta, not None")
    check_vector("token_mixing", "gamma", gamma, x.shape[2])
    check_vector("token_mixing", "beta", beta, x.shape[2])
    return _token_mixing(x, gamma, beta, as_number("token_mixing", "eps", eps))


class TokenMixing(nn.Module):
    """`token_mixing` with a learned `gamma` and `beta`, for inputs of [B, size, size]."""

    def __init__(
        self,
        size: int,
        eps: float = 1e-7,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if (size := as_number("TokenMixing", "size", size, int)) < 0:
            raise InputError(f"TokenMixing's size must be 0 or more, not {size}")
        self.eps = as_number("TokenMixing", "eps", eps)
        self.gamma = nn.Parameter(torch.ones(size, device=device, dtype=dtype))
        self.beta = nn.Parameter(torch.zeros(size, device=device, dtype=dtype))

    def forward(self, x: Tensor) -> Tensor:
        return token_mixing(x, self.gamma, self.beta, self.eps)

    def extra_repr(self) -> str:
        return f"{len(self.gamma)}, eps={self.eps}"
