"""The INT8 matmul of a layer on sm_90, for up to 16 rows.

int8_steps.py has its arithmetic. A producer warp fills a ring by TMA, and another warp asks L2 for
the weight while x is still being quantized.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from nvfp4kit.kernels.gpu import int8_steps, moe_tile
from nvfp4kit.kernels.gpu.gemm_hopper import stages
from nvfp4kit.kernels.gpu.hopper import advance, barriers, load_tile, seen_as, sync, threads
from nvfp4kit.kernels.gpu.int8 import BK
from nvfp4kit.kernels.gpu.launch import execute, prefetch, prefetch_paced, touch


@gluon.jit
def _feed(sources: gl.tuple, ring: gl.tuple, turns: gl.tensor) -> None:
    X, Lines, Codes, Scales = sources
    xs, lines, codes, scales, full, empty = ring
    INPUTS: gl.constexpr = X.block_type.nbytes + Lines.block_type.nbytes
    stage, phase, group = gl.to_tensor(0), gl.to_tensor(1), gl.program_id(0) * Codes.block_shape[1]
    execute("griddepcontrol.wait; griddepcontrol.launch_dependents;")
    for turn in range(turns):
        ready = full.index(stage)
        mbarrier.wait(empty.index(stage), phase)
        mbarrier.expect(ready, INPUTS + Codes.block_type.nbytes + Scales.block_type.nbytes)
        load_tile(Codes, [0, group, turn * Codes.block_shape[2], 0], ready, codes.index(stage))
        load_tile(Scales, [0, group, turn * Scales.block_shape[2]], ready, scales.index(stage))
        load_tile(X, [0, turn * X.block_shape[1]], ready, xs.index(stage))
        load_tile(Lines, [turn * Lines.block_shape[0], 0], ready, lines.index(stage))
        stage, phase = advance(stage, phase, full)


@gluon.jit
def _prefetch(
    weight: gl.tuple, N: gl.tensor, K: gl.tensor, ahead: gl.tuple, G: gl.constexpr, C: gl.constexpr
) -> None:
    """So many columns of each row group in the programs that start first, in pieces of a size."""
    V: gl.constexpr = C.BN // 16
    columns, programs, piece = ahead
    each, tile_n = threads(), gl.program_id(0)
    groups = moe_tile.weight_rows(each % V, tile_n, gl.cdiv(N, 16), V, G.GLU).to(gl.int64)
    columns = gl.where((each < V) & (tile_n < programs), columns, 0)
    touch(weight[2] + groups * 16)
    prefetch(weight[1] + groups * gl.cdiv(K, 32) * 8, columns)
    prefetch_paced(weight[0] + groups * K * 2, columns * 8, piece)


@gluon.jit
def _multiply(
    ring: gl.tuple, turns: gl.tensor, shared: gl.tuple, G: gl.constexpr, C: gl.constexpr
) -> None:
    xs, lines, codes, scales, full, empty = ring
    Steps, Units, plan, vectors, output, M, N = shared
    stage, phase = gl.to_tensor(0), gl.to_tensor(0)
    place = stage, stage, M, gl.program_id(0), N
    execute("griddepcontrol.wait;")
    totals, factors, ending = int8_steps.begin(Steps, Units, plan, vectors, place, G, C)
    for _ in range(turns):
        mbarrier.wait(full.index(stage), phase)
        held = int8_steps.read(
            seen_as(xs.index(stage), xs.shape[2], 4, 1),
            seen_as(lines.index(stage), 32, 4, 1).slice(0, C.BM, dim=1),
            seen_as(codes.index(stage), 32, 4, 8),  # as TMA swizzles it
            seen_as(scales.index(stage), 32, 4, 1),
            C,
        )
        totals = int8_steps.add_step(totals, held, factors)
        sync()
        mbarrier.arrive(empty.index(stage))
        stage, phase = advance(stage, phase, full)
    int8_steps.finish(totals, ending, plan, output, place, G, C)


@gluon.jit(do_not_specialize=["M", "columns", "programs", "piece"])
def kernel(
    X: tma.tensor_descriptor, Lines: tma.tensor_descriptor, Codes: tma.tensor_descriptor,
    Scales: tma.tensor_descriptor, Units: gl.tensor, weight: gl.tuple, plan: gl.tuple,
    vectors: gl.tuple, output: gl.tuple, M: gl.tensor, N: gl.tensor, K: gl.tensor,
    columns: gl.tensor, programs: gl.tensor, piece: gl.tensor, G: gl.constexpr, C: gl.constexpr,
    ARCH: gl.constexpr,
) -> None:  # fmt: skip
    ring = stages(X, C), stages(Lines, C), stages(Codes, C), stages(Scales, C)
    ring += barriers(C.STAGES, 1), barriers(C.STAGES, 1)  # type: ignore[assignment]
    turns, shared = gl.cdiv(K, BK * gl.num_warps()), (weight[2], Units, plan, vectors, output, M, N)
    gl.warp_specialize(
        [
            (_multiply, (ring, turns, shared, G, C)),
            (_feed, ((X, Lines, Codes, Scales), ring, turns)),
            (_prefetch, (weight, N, K, (columns, programs, piece), G, C)),
        ],
        [1, 1],
        [24, 24],
    )
