"""LayerNorm and RMSNorm of x, or of x + residual."""

import math

from torch import Tensor

from nvfp4kit.kernels.cpu import simd
from nvfp4kit.kernels.cpu.lanes import LANES
from nvfp4kit.kernels.cpu.memory import output
from nvfp4kit.kernels.cpu.threads import KINDS, Kernel, address, helper, itemsize, share

# Lanes add in FP32 for this many elements, and those sums add in FP64.
RUN = 512


@helper
def normalize_row(x: int, y: int, kind: int, length: int, recipe: tuple) -> None:
    weight, weight_kind, bias, bias_kind, eps, offset, center = recipe
    mean = squares = 0.0
    if center:
        for start in range(0, length, RUN):
            totals = simd.vector(0.0)
            for at in range(start, min(start + RUN, length), LANES):
                totals += simd.load(x, at, length, kind, 0.0)
            mean += simd.lane_sum(totals)
        mean /= length
    for start in range(0, length, RUN):
        totals = simd.vector(0.0)
        for at in range(start, min(start + RUN, length), LANES):
            centered = simd.load(x, at, length, kind, mean) - mean
            totals = simd.fma(centered, centered, totals)
        squares += simd.lane_sum(totals)
    factor = 1 / math.sqrt(squares / length + eps)
    for at in range(0, length, LANES):
        value = (simd.load(x, at, length, kind, 0.0) - mean) * factor
        scale = simd.vector(1.0)
        if weight:
            scale = simd.load(weight, at, length, weight_kind, 0.0) + offset
        if bias:
            value = simd.fma(value, scale, simd.load(bias, at, length, bias_kind, 0.0))
        else:
            value *= scale
        simd.store(y, at, length, kind, value)


@Kernel
def _rows(
    task: int, tasks: int, x: int, residual: int, y: int, total: int, count: int, length: int,
    kind: int, weight: int, weight_kind: int, bias: int, bias_kind: int, eps: float,
    offset: float, center: int,
) -> int:  # fmt: skip
    recipe = (weight, weight_kind, bias, bias_kind, eps, offset, center)
    first, last = share(task, tasks, count)
    for row in range(first, last):
        skip = row * length * itemsize(kind)
        if residual:
            for at in range(0, length, LANES):
                value = simd.load(x + skip, at, length, kind, 0.0)
                value += simd.load(residual + skip, at, length, kind, 0.0)
                simd.store(total + skip, at, length, kind, value)
        normalize_row((total if residual else x) + skip, y + skip, kind, length, recipe)
    return 1


def operand(x: Tensor | None) -> tuple[int, int]:
    return (0, 0) if x is None else (x.data_ptr(), KINDS[x.dtype])


def normalize(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    eps: float, offset: float, center: bool,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    x, (count, length) = x.contiguous(), x.shape
    residual, weight, bias = (t if t is None else t.contiguous() for t in (residual, weight, bias))
    y, total = output(x, x.shape), None if residual is None else output(x, x.shape)
    _rows(
        (count - 1) * length, x.data_ptr(), address(residual), y.data_ptr(), address(total),
        count, length, KINDS[x.dtype], *operand(weight), *operand(bias), eps, offset, int(center),
    )  # fmt: skip
    return y, total
