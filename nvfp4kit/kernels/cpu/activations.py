"""Activations in which the last elements of a tensor round like all the others."""

from torch import Tensor

from nvfp4kit.kernels.cpu import simd
from nvfp4kit.kernels.cpu.lanes import LANES
from nvfp4kit.kernels.cpu.memory import output
from nvfp4kit.kernels.cpu.threads import KINDS, Kernel, helper, share

SIGMOID, SILU, GELU_TANH = range(3)
FUNCTIONS = {"sigmoid": SIGMOID, "silu": SILU, "gelu_tanh": GELU_TANH}


@helper
def sigmoid(x: simd.Vector) -> simd.Vector:
    small = simd.exp(0.0 - simd.absolute(x))
    return simd.where_less(x, 0.0, small, 1.0) / (small + 1.0)


@Kernel
def _elements(task: int, tasks: int, x: int, y: int, length: int, kind: int, function: int) -> int:
    first, last = share(task, tasks, length)
    for at in range(first, last, LANES):
        gate = value = simd.load(x, at, last, kind, 0.0)
        if function == GELU_TANH:
            # (1 + tanh(z)) / 2 is sigmoid(2z).
            gate = value * simd.fma(value * value, 0.0713548162726009, 1.5957691216057308)
        gate = sigmoid(gate)
        simd.store(y, at, last, kind, gate if function == SIGMOID else value * gate)
    return 1


def activation(x: Tensor, name: str) -> Tensor:
    x = x.contiguous()
    y = output(x, x.shape)
    _elements(2 * x.numel(), x.data_ptr(), y.data_ptr(), x.numel(), KINDS[x.dtype], FUNCTIONS[name])
    return y
