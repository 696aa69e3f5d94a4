"""Activations in which the last elements of a tensor round like all the others."""

from torch import Tensor

from nvfp4kit.kernels.cpu import simd
from nvfp4kit.kernels.cpu.lanes import LANES
from nvfp4kit.kernels.cpu.memory import output
from nvfp4kit.kernels.cpu.threads import KINDS, Kernel, address, helper, itemsize, share

SIGMOID, SILU, GELU_TANH, SOFTPLUS = range(4)
FUNCTIONS = {"sigmoid": SIGMOID, "silu": SILU, "gelu_tanh": GELU_TANH, "softplus": SOFTPLUS}


@helper
def _sigmoid(x: simd.Vector) -> simd.Vector:
    small = simd.exp(0.0 - simd.absolute(x))
    return simd.where_less(x, 0.0, small, 1.0) / (small + 1.0)


@helper
def activate(x: simd.Vector, function: int) -> simd.Vector:
    if function == SOFTPLUS:
        # log(1 + z) is 2 atanh(z / (2 + z)), whose series is short for z up to 1.
        small = simd.exp(0.0 - simd.absolute(x))
        ratio, series = small / (small + 2.0), simd.vector(0.0)
        for power in range(15, 0, -2):
            series = simd.fma(series, ratio * ratio, 2 / power)
        return simd.fma(series, ratio, simd.maximum(x, 0.0))
    if function == GELU_TANH:
        # (1 + tanh(z)) / 2 is sigmoid(2z).
        return x * _sigmoid(x * simd.fma(x * x, 0.0713548162726009, 1.5957691216057308))
    return _sigmoid(x) if function == SIGMOID else x * _sigmoid(x)


@Kernel
def _elements(
    task: int, tasks: int, x: int, up: int, y: int, rows: int, width: int, x_stride: int,
    up_stride: int, kind: int, function: int,
) -> int:  # fmt: skip
    first, last = share(task, tasks, rows * width)
    size = itemsize(kind)
    for row in range(first // width, -(-last // width)):
        end = min(last - row * width, width)
        for at in range(max(first - row * width, 0), end, LANES):
            value = activate(simd.load(x + row * x_stride * size, at, end, kind, 0.0), function)
            if up:
                factor = simd.load(up + row * up_stride * size, at, end, kind, 0.0)
                value = simd.rounded_to(value, kind) * factor
            simd.store(y + row * width * size, at, end, kind, value)
    return 1


def activation(x: Tensor, up: Tensor | None, name: str) -> Tensor:
    y, strides = output(x, x.shape), (x.stride(0), 0 if up is None else up.stride(0))
    addresses = map(address, (x, up, y))
    _elements(2 * x.numel(), *addresses, *x.shape, *strides, KINDS[x.dtype], FUNCTIONS[name])
    return y
