"""The consumer's loop for FP8 inputs on sm_90. gemm_hopper.py has the rest of the kernel."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from nvfp4kit.kernels.gpu.hopper import advance, tile_of

LINES = gl.constexpr(3)  # Room in each stage for lines of x's scales. The first holds the units.


@gluon.jit
def _fp8_step(ring: gl.tuple, stage: gl.tensor, phase: gl.tensor, total: gl.tensor) -> gl.tensor:
    mbarrier.wait(ring[3].index(stage), phase)
    w, x = tile_of(ring[1], stage), ring[0].index(stage).permute((1, 0))
    return hopper.warpgroup_mma_wait(0, deps=[hopper.warpgroup_mma(w, x, total, is_async=True)])


@gluon.jit
def sum_fp8(
    ring: gl.tuple, stage: gl.tensor, phase: gl.tensor, steps: gl.tensor, MMA: gl.constexpr,
    BN: gl.constexpr,
) -> tuple:  # fmt: skip
    BM: gl.constexpr = ring[0].shape[1]
    total = _fp8_step(ring, stage, phase, gl.zeros([BN, BM], gl.float32, MMA))
    for _ in range(steps - 1):
        mbarrier.arrive(ring[4].index(stage))
        stage, phase = advance(stage, phase, ring[0])
        total = _fp8_step(ring, stage, phase, total)
    line = ring[5].index(stage * LINES)
    line = line._reinterpret(gl.int32, [line.numel], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    units = line.slice(0, BM).load(gl.SliceLayout(0, MMA))[None, :].to(gl.float32, bitcast=True)
    mbarrier.arrive(ring[4].index(stage))
    stage, phase = advance(stage, phase, ring[0])
    return total * units, stage, phase
