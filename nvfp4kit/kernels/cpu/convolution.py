"""The short causal convolution. Each task takes its own channels of every sequence."""

from torch import Tensor

from nvfp4kit.kernels.cpu import simd
from nvfp4kit.kernels.cpu.activations import FUNCTIONS, activate
from nvfp4kit.kernels.cpu.lanes import LANES
from nvfp4kit.kernels.cpu.memory import output
from nvfp4kit.kernels.cpu.norms import operand
from nvfp4kit.kernels.cpu.scan import run_of
from nvfp4kit.kernels.cpu.threads import Kernel, address, helper, itemsize, share
from nvfp4kit.kernels.scan import Runs


@helper
def _input(inputs: tuple, token: int, at: int, end: int) -> simd.Vector:
    """Tokens before the run's first are in the state that ends at `past`, or else zeros."""
    x, stride, first, past, channels, kind = inputs
    if token >= first:
        return simd.load(x + token * stride * itemsize(kind), at, end, kind, 0.0)
    held = past + (token - first) * channels * itemsize(kind)
    return simd.load(held, at, end if past else at, kind, 0.0)


@Kernel
def _convolve(
    task: int, tasks: int, x: int, kind: int, stride: int, weight: int, weight_kind: int, bias: int,
    bias_kind: int, y: int, states: int, table: int, count: int, length: int, channels: int,
    taps: int, dilation: int, function: int,
) -> int:  # fmt: skip
    start, stop = share(task, tasks, channels)
    window, row = (taps - 1) * dilation + 1, channels * itemsize(kind)
    for index in range(count):
        first, end, checkpoint, read, written = run_of(table, index, length)
        past = states + (read + 1) * window * row if states and read >= 0 else 0
        inputs = x, stride, first, past, channels, kind
        for token in range(first, end):
            for at in range(start, stop, LANES):
                total = simd.load(bias, at, stop if bias else at, bias_kind, 0.0)
                for tap in range(taps):
                    own = weight + tap * channels * itemsize(weight_kind)
                    value = _input(inputs, token - (taps - 1 - tap) * dilation, at, stop)
                    total = simd.fma(value, simd.load(own, at, stop, weight_kind, 0.0), total)
                total = total if function < 0 else activate(total, function)
                simd.store(y + token * row, at, stop, kind, total)
        for place in range(window if states and checkpoint > first else 0):
            for at in range(start, stop, LANES):
                value = _input(inputs, checkpoint - window + place, at, stop)
                simd.store(states + (written * window + place) * row, at, stop, kind, value)
    return 1


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, name: str | None, dilation: int, count: int,
    states: Tensor | None, runs: Runs | None,
) -> Tensor:  # fmt: skip
    y = output(x, (len(x), weight.shape[1]))
    _convolve(
        y.numel() * len(weight), *operand(x), x.stride(0), *operand(weight), *operand(bias),
        *map(address, (y, states, runs and runs.table)), count, len(x) // count, y.shape[1],
        len(weight), dilation, FUNCTIONS[name] if name else -1,
    )  # fmt: skip
    return y
