"""Activations whose bits do not depend on where in a tensor an element lies.

On a CPU, torch computes the last few elements of each thread's share with scalar code that
rounds differently from its vector code. On a GPU every element takes the same path already, and
only silu is ours, so that it has the bits of the fused `gated_silu`.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from nvfp4kit.kernels.ops import as_rows, backward_of, body, check, library_op, like_input

TWINS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


def activation_torch(x: Tensor, name: str) -> Tensor:
    return TWINS[name](x)


@library_op(like_input, backward_of(activation_torch))
def _activation(x: Tensor, name: str) -> Tensor:
    if x.is_cuda and name == "silu" and x.numel():
        return body("blocks", x).silu(as_rows(x.contiguous())).view(x.shape)
    if not (x.is_cpu and x.numel()):
        return activation_torch(x, name).contiguous()
    if name == "gelu":
        # torch's erf, unlike its gelu, runs a tail through its vector code.
        wide = x.float().contiguous()
        return (wide * 0.5**0.5).erf_().add_(1).mul_(wide).mul_(0.5).to(x.dtype)
    return body("activations", x).activation(x, name)


def activation(x: Tensor, name: str) -> Tensor:
    """The function of that name in `TWINS`, batch-invariant."""
    check(name, x)
    return _activation(x, name)
