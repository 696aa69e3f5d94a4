"""Sum, mean and product over the last axis. The result keeps the input's type.

Floats are combined in FP32, in an order that depends on the row's length and type alone.
Integers wrap.
"""

import torch
from torch import Tensor

from nvfp4kit.errors import InputError
from nvfp4kit.kernels.ops import FLOATS, as_rows, backward_of, body, check, library_op

NUMBERS = (*FLOATS, torch.int32, torch.int16, torch.int8)


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() else x


def row_sum_torch(x: Tensor) -> Tensor:
    return _widened(x).sum(-1).to(x.dtype)


def row_mean_torch(x: Tensor) -> Tensor:
    return x.float().mean(-1).to(x.dtype)


def row_prod_torch(x: Tensor) -> Tensor:
    return _widened(x).prod(-1).to(x.dtype)


def _one_per_row(x: Tensor) -> Tensor:
    return x.new_empty(x.shape[:-1])


def _run(x: Tensor, product: bool, divisor: float, if_empty: float) -> Tensor:
    if not x.numel():
        return x.new_full(x.shape[:-1], if_empty)
    y = body("reduce", x).reduce_rows(as_rows(x), product, divisor)
    return y if x.ndim == 2 else y.view(x.shape[:-1])


@library_op(_one_per_row, backward_of(row_sum_torch), linear=True)
def _row_sum(x: Tensor) -> Tensor:
    return _run(x, False, 1.0, 0)


@library_op(_one_per_row, backward_of(row_mean_torch), linear=True)
def _row_mean(x: Tensor) -> Tensor:
    return _run(x, False, float(x.shape[-1]), float("nan"))


@library_op(_one_per_row, backward_of(row_prod_torch))
def _row_prod(x: Tensor) -> Tensor:
    return _run(x, True, 1.0, 1)


def _checked(name: str, x: Tensor, types: tuple[torch.dtype, ...]) -> Tensor:
    check(name, x, types=types)
    if not x.ndim:
        raise InputError(f"{name} needs at least one axis")
    return x


def row_sum(x: Tensor) -> Tensor:
    """`x.sum(-1)` in x's type, batch-invariant."""
    return _row_sum(_checked("row_sum", x, NUMBERS))


def row_mean(x: Tensor) -> Tensor:
    """`x.mean(-1)`, batch-invariant."""
    return _row_mean(_checked("row_mean", x, FLOATS))


def row_prod(x: Tensor) -> Tensor:
    """`x.prod(-1)` in x's type, batch-invariant."""
    return _row_prod(_checked("row_prod", x, NUMBERS))
