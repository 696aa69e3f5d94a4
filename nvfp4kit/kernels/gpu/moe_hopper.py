"""The grouped NVFP4 GEMM for sm_90: the producer and the consumer of gemm_hopper.py, with one tile
for each program. TMA cannot gather, so the rows of a tile lie together in x."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from nvfp4kit.kernels.gpu import moe_tile
from nvfp4kit.kernels.gpu.decode_hopper import sum_part, zeros
from nvfp4kit.kernels.gpu.gemm_hopper import halves, stages
from nvfp4kit.kernels.gpu.hopper import advance, barriers, describe, load_tile
from nvfp4kit.kernels.gpu.launch import execute, launch
from nvfp4kit.kernels.gpu.tiles import STEP, Tile
from nvfp4kit.kernels.moe import Stack
from nvfp4kit.kernels.sizes import ceil_div

BK = gl.constexpr(STEP)


@gluon.jit
def _load(
    sources: gl.tuple, ring: gl.tuple, stage: gl.tensor, ready: gl.shared_memory_descriptor,
    expert: gl.tensor, tile_n: gl.tensor, row: gl.tensor, step: gl.tensor,
) -> None:  # fmt: skip
    X, Codes, Scales = sources
    mbarrier.expect(ready, X.block_type.nbytes + Codes.block_type.nbytes + Scales.block_type.nbytes)
    part, group = expert * Codes.block_shape[0], tile_n * Codes.block_shape[1]
    load_tile(Codes, [part, group, step * 256], ready, ring[1].index(stage))
    load_tile(Scales, [part, group, step * 32], ready, ring[2].index(stage))
    load_tile(X, [row, step * BK], ready, ring[0].index(stage))


@gluon.jit
def _feed(
    sources: gl.tuple, ring: gl.tuple, trial: gl.shared_memory_descriptor, plan: gl.tuple,
    work: gl.tuple,
) -> None:  # fmt: skip
    tile, tile_n, steps, _ = work
    zero, phase = gl.to_tensor(0), gl.to_tensor(1)
    # This load is thrown away. It fetches the descriptors while the kernel before still runs.
    _load(sources, ring, zero, trial, zero, tile_n, zero, zero)
    mbarrier.wait(trial, 0)
    execute("griddepcontrol.wait; griddepcontrol.launch_dependents;")
    expert, first, count = moe_tile.locate(plan, tile)
    stage, row = zero, first // plan[3]
    for step in range(gl.where(count > 0, steps, 0)):
        mbarrier.wait(ring[4].index(stage), phase)
        _load(sources, ring, stage, ring[3].index(stage), expert, tile_n, row, step)
        stage, phase = advance(stage, phase, ring[0])


@gluon.jit
def _multiply(
    ring: gl.tuple, plan: gl.tuple, vectors: gl.tuple, output: gl.tuple, work: gl.tuple,
    G: gl.constexpr, C: gl.constexpr,
) -> None:  # fmt: skip
    tile, tile_n, steps, N = work
    BM: gl.constexpr = ring[0].shape[1]
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, BM, 16])
    WIDE: gl.constexpr = gl.BlockedLayout([8, 1], [8, 4], [1, gl.num_warps()], [0, 1])
    execute("griddepcontrol.wait;")
    expert, first, count = moe_tile.locate(plan, tile)
    if count > 0:
        inside = gl.arange(0, C.BN, gl.SliceLayout(1, MMA))[:, None]
        rows = moe_tile.weight_rows(inside, tile_n, N, C.BN, G.GLU)
        scale, bias = moe_tile.scale_and_bias(vectors, expert, rows, N, True)
        zero = gl.to_tensor(0)
        totals = sum_part(ring, zero, zero, steps, zeros(ring, MMA, C.BN), C.B, True, False)[0]
        y = (totals[0] * scale + bias).to(ring[0].dtype)
        if G.GLU:
            y, up = halves(y)
        else:
            y = gl.convert_layout(y, MMA if BM <= 16 else WIDE)
            up = y
        columns = gl.arange(0, y.shape[0], gl.SliceLayout(1, y.type.layout))[:, None]
        places = gl.arange(0, BM, gl.SliceLayout(0, y.type.layout))[None, :]
        moe_tile.store(
            output, moe_tile.gated(y, up, G), moe_tile.pairs_at(plan, first, count, places),
            places < count, tile_n * y.shape[0] + columns, N // 2 if G.GLU else N,
        )  # fmt: skip


@gluon.jit(do_not_specialize=["steps"])
def _kernel(
    X: tma.tensor_descriptor, Codes: tma.tensor_descriptor, Scales: tma.tensor_descriptor,
    plan: gl.tuple, vectors: gl.tuple, output: gl.tuple, N: gl.tensor,
    steps: gl.tensor, G: gl.constexpr, C: gl.constexpr, ARCH: gl.constexpr,
) -> None:  # fmt: skip
    tiles_n, sources = gl.cdiv(N, C.BN), (X, Codes, Scales)
    work = gl.program_id(0) // tiles_n, gl.program_id(0) % tiles_n, steps, N
    full, empty = barriers(C.STAGES, 1), barriers(C.STAGES, 1)
    ring = stages(X, C), stages(Codes, C), stages(Scales, C), full, empty
    gl.warp_specialize(
        [
            (_multiply, (ring, plan, vectors, output, work, G, C)),
            (_feed, (sources, ring, barriers(1, 1).index(0), plan, work)),
        ],
        [1],
        [24],
    )


@dataclass(frozen=True, eq=False)
class _Constants:
    BN: gl.constexpr
    B: gl.constexpr
    STAGES: gl.constexpr


@cache
def _constants(tile: Tile) -> _Constants:
    return _Constants(*map(gl.constexpr, (tile.columns, tile.blocks, tile.stages)))


def multiply(
    x: Tensor, stack: Stack, tiles: int, tile: Tile, gate: Any, *arguments: tuple[Any, ...]
) -> None:  # fmt: skip
    """`arguments` are the tuples of moe_tile.py."""
    parts, n = 1 + gate.GLU.value, stack.outputs
    stored: Any = stack[:2]
    box = parts, tile.columns // 16 // parts
    sources = (
        describe(words.unflatten(0, (parts * stack.experts, -1)), [*box, width])
        for words, width in zip(stored, (256, 32), strict=True)
    )
    launch(
        _kernel, (tiles * ceil_div(n, tile.columns),), x.device,
        describe(x, [tile.rows, STEP]), *sources, *arguments, n, ceil_div(x.shape[1], STEP),
        G=gate, C=_constants(tile),
        num_warps=tile.warps, maxnreg=tile.registers,
    )  # fmt: skip
