"""softmax and log_softmax along one axis, computed in FP32.

The order of a row's sum depends on its length and type alone. As in torch, -inf entries get no
weight, and a row of nothing else is NaN.
"""

from torch import Tensor

from nvfp4kit.kernels.ops import (
    as_number,
    as_rows,
    backward_of,
    body,
    check,
    library_op,
    like_input,
)


def softmax_torch(x: Tensor, dim: int = -1) -> Tensor:
    return x.float().softmax(dim).to(x.dtype)


def log_softmax_torch(x: Tensor, dim: int = -1) -> Tensor:
    return x.float().log_softmax(dim).to(x.dtype)


def _run(x: Tensor, dim: int, log: bool) -> Tensor:
    last = dim in (-1, max(x.ndim - 1, 0))
    moved = x if last else x.movedim(dim, -1)
    if not x.numel():
        return like_input(x)
    y = body("softmax", x).softmax(as_rows(moved), log)
    y = y if x.ndim == 2 else y.view(moved.shape)
    return y if last else y.movedim(-1, dim).contiguous()


@library_op(like_input, backward_of(softmax_torch))
def _softmax(x: Tensor, dim: int) -> Tensor:
    return _run(x, dim, False)


@library_op(like_input, backward_of(log_softmax_torch))
def _log_softmax(x: Tensor, dim: int) -> Tensor:
    return _run(x, dim, True)


def softmax(x: Tensor, dim: int = -1) -> Tensor:
    """`torch.softmax`, batch-invariant."""
    check("softmax", x)
    return _softmax(x, as_number("softmax", "dim", dim, int))


def log_softmax(x: Tensor, dim: int = -1) -> Tensor:
    """`torch.log_softmax`, batch-invariant."""
    check("log_softmax", x)
    return _log_softmax(x, as_number("log_softmax", "dim", dim, int))
