"""Activations whose bits do not depend on where in a tensor an element lies, and their GLUs.

On a CPU, torch computes the last few elements of each thread's share with scalar code that
rounds differently from its vector code. On a GPU these are ours so that a fused GLU has their bits.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from nvfp4kit.kernels.dense import SplitSum
from nvfp4kit.kernels.ops import as_rows, backward_of, body, check, library_op, like_input

TWINS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "softplus": F.softplus,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
    "sqrt_softplus": lambda x: F.softplus(x.double()).sqrt().to(x.dtype),  # Rounded only once.
}
# For CPUs. torch's erf, unlike its gelu, runs a tail through its vector code.
_FROM_TORCH: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": lambda x: (x * 0.5**0.5).erf_().add_(1).mul_(x).mul_(0.5),
    "relu2": TWINS["relu2"],
    "sqrt_softplus": lambda x: _run(x, None, "softplus").sqrt_(),
}


def activation_torch(x: Tensor, name: str) -> Tensor:
    return TWINS[name](x)


def gated_activation_torch(gate: Tensor, up: Tensor, name: str) -> Tensor:
    return activation_torch(gate, name) * up


def _run(x: Tensor, up: Tensor | None, name: str) -> Tensor:
    if not x.numel():
        return like_input(x)
    if x.is_cpu and name in _FROM_TORCH:
        y = _FROM_TORCH[name](x.float().contiguous()).to(x.dtype)
        return y if up is None else y.mul_(up)
    if up is None:
        return (
            body("activations", x).activation(x.contiguous().view(1, -1), None, name).view(x.shape)
        )
    rows = (t if t.stride(1) == 1 else t.contiguous() for t in map(as_rows, (x, up)))
    return body("activations", x).activation(*rows, name).view(x.shape)


@library_op(like_input, backward_of(activation_torch))
def _activation(x: Tensor, name: str) -> Tensor:
    return _run(x, None, name)


@library_op(like_input, backward_of(gated_activation_torch))
def _gated_activation(gate: Tensor, up: Tensor, name: str) -> Tensor:
    return _run(gate, up, name)


def activation(x: Tensor, name: str) -> Tensor:
    """The function of that name in `TWINS`, batch-invariant."""
    check(name, x)
    return _activation(x, name)


def activation_of_rows(x: Tensor | SplitSum, name: str) -> Tensor:
    if isinstance(x, Tensor):
        return _run(x, None, name)
    return body("activations", x.parts).activation(x, None, name)


def gated_activation(gate: Tensor, up: Tensor, name: str) -> Tensor:
    """`activation(gate, name) * up` in one kernel, as in SwiGLU and GeGLU (Shazeer, 2020). The two
    have one shape and type, and may be halves of one tensor."""
    return _gated_activation(gate, up, name)
