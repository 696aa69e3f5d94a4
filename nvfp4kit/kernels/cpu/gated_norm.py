"""The gated RMSNorm, a group at a time."""

from torch import Tensor

from nvfp4kit.kernels.cpu import simd
from nvfp4kit.kernels.cpu.activations import FUNCTIONS, activate
from nvfp4kit.kernels.cpu.lanes import FP32, LANES
from nvfp4kit.kernels.cpu.memory import output
from nvfp4kit.kernels.cpu.norms import normalize_row, operand
from nvfp4kit.kernels.cpu.threads import Kernel, itemsize, release, scratch, share


@Kernel
def _groups(
    task: int, tasks: int, x: int, kind: int, gate: int, gate_kind: int, gate_stride: int,
    weight: int, weight_kind: int, period: int, y: int, rows: int, groups: int, length: int,
    eps: float, function: int, gate_first: int,
) -> int:  # fmt: skip
    array, values = scratch(2 * (length + LANES))
    factors = values + 4 * (length + LANES)
    first, last = share(task, tasks, rows * groups)
    for index in range(first, last):
        column, skip = index % groups * length, index * length * itemsize(kind)
        gates = gate + (index // groups * gate_stride + column) * itemsize(gate_kind)
        for at in range(0, length, LANES):
            value = simd.load(x + skip, at, length, kind, 0.0)
            factor = activate(simd.load(gates, at, length, gate_kind, 0.0), function)
            simd.put(values, at, value * factor if gate_first else value)
            simd.put(factors, at, simd.vector(1.0) if gate_first else factor)
        own = weight + column % period * itemsize(weight_kind)
        normalize_row(values, values, FP32, length, (own, weight_kind, 0, 0, eps, 0.0, 0))
        for at in range(0, length, LANES):
            simd.store(y + skip, at, length, kind, simd.get(values, at) * simd.get(factors, at))
    release(array)
    return 1


def normalize(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float, group: int, name: str, gate_first: bool
) -> Tensor:
    y = output(x, x.shape)
    _groups(
        2 * x.numel(), *operand(x), *operand(gate), gate.stride(0), *operand(weight), len(weight),
        y.data_ptr(), len(x), x.shape[1] // group, group, eps, FUNCTIONS[name], int(gate_first),
    )  # fmt: skip
    return y
