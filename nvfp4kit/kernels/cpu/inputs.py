"""Rounds activations to NVFP4 or FP8 and back in one pass. A vector holds one block."""

from torch import Tensor

from nvfp4kit.kernels.cpu import simd
from nvfp4kit.kernels.cpu.grids import E2M1, E4M3, block_scale, to_grid
from nvfp4kit.kernels.cpu.lanes import FP32, LANES
from nvfp4kit.kernels.cpu.memory import output
from nvfp4kit.kernels.cpu.threads import KINDS, Kernel, address, itemsize, share


@Kernel
def _blocks(
    task: int, tasks: int, x: int, y: int, global_scales: int, size: int, run: int, kind: int
) -> int:
    """Each `run` of elements has a tensor scale."""
    first, last = share(task, tasks, size // LANES)
    for at in range(first * LANES, last * LANES, LANES):
        factor = simd.element(global_scales, at // run, FP32)
        block = simd.load(x, at, size, kind, 0.0) * factor
        scale = block_scale(block)
        simd.store(y, at, size, kind, to_grid(block, scale, E2M1) * scale / factor)
    return 1


@Kernel
def _rows(
    task: int, tasks: int, x: int, y: int, fixed: int, count: int, length: int, kind: int
) -> int:
    first, last = share(task, tasks, count)
    for row in range(first, last):
        skip, largest = row * length * itemsize(kind), simd.vector(0.0)
        if fixed:
            scale = simd.vector(simd.element(fixed, 0, FP32))
        else:
            for at in range(0, length, LANES):
                value = simd.load(x + skip, at, length, kind, 0.0)
                largest = simd.maximum(largest, simd.absolute(value))
            scale = simd.vector(simd.lane_max(largest)) / E4M3[0]
        for at in range(0, length, LANES):
            value = simd.load(x + skip, at, length, kind, 0.0)
            simd.store(y + skip, at, length, kind, to_grid(value, scale, E4M3) * scale)
    return 1


def round_to_nvfp4(x: Tensor, global_scale: Tensor) -> Tensor:
    y = output(x, x.shape)
    run = x.numel() // global_scale.numel()
    _blocks(x.numel(), *map(address, (x, y, global_scale)), x.numel(), run, KINDS[x.dtype])
    return y


def round_to_fp8(x: Tensor, scale: Tensor | None) -> Tensor:
    y = output(x, x.shape)
    _rows(x.numel(), *map(address, (x, y, scale)), *x.shape, KINDS[x.dtype])
    return y


fp4_inputs, fp8_inputs = round_to_nvfp4, round_to_fp8
