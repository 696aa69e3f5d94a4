"""The INT8 matmul on `wgmma`, for layers and experts on sm_90.

As in gemm_hopper.py, programs are persistent, a producer warp fills a ring by TMA, and each
consumer decodes 64 rows of the weight into its registers. At the end of each group of x's columns
it changes the scale of its sums, by Horner's rule.

`work` is (tiles of x, tiles of the weight, steps, steps in a part of K, whole jobs, jobs, M, N).
The jobs after the whole ones are halves, for one consumer. They fill a last wave that is short.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from nvfp4kit.kernels.gpu import int8, moe_tile
from nvfp4kit.kernels.gpu.gemm_hopper import halves, stages
from nvfp4kit.kernels.gpu.hopper import advance, barriers, load_tile, seen_as, threads
from nvfp4kit.kernels.gpu.int8 import BK, as_tile, decode, row_factor
from nvfp4kit.kernels.gpu.launch import execute, prefetch, touch
from nvfp4kit.kernels.gpu.split_k import store_units


@gluon.jit
def _place(job: gl.tensor, work: gl.tuple, C: gl.constexpr) -> tuple:
    """A job's tile of x, its first consumer's tile of the weight, and its part of K."""
    tiles, tiles_n, whole, part = work[0], work[1], work[4], job * 0
    extra = gl.maximum(job - whole, 0) if C.CONSUMERS == 2 else 0
    job -= extra - extra // 2
    if C.PARTIAL:
        part, job = job // (tiles * tiles_n), job % (tiles * tiles_n)
    # Bands of eight tiles keep the x that running programs share small enough for L2.
    band, inside = job // (8 * tiles_n) * 8, job % (8 * tiles_n)
    height = gl.minimum(tiles - band, 8)
    return band + inside % height, inside // height * C.CONSUMERS + extra % 2, part


@gluon.jit
def _span(part: gl.tensor, count: gl.tensor, work: gl.tuple) -> tuple:
    return part * work[3], gl.where(count > 0, gl.minimum((part + 1) * work[3], work[2]), 0)


@gluon.jit
def _load(
    sources: gl.tuple, rings: gl.tuple, stage: gl.tensor, ready: gl.shared_memory_descriptor,
    corner: gl.tuple, step: gl.tensor, line: gl.tensor,
) -> None:  # fmt: skip
    """A step that ends a group brings that `line` of x's scales, and the units."""
    X, Codes, Scales, Lines = sources
    expert, tile_n, row = corner
    OWN: gl.constexpr = len(rings) * (Codes.block_type.nbytes + Scales.block_type.nbytes)
    MORE: gl.constexpr = 0 if line is None else 2 * Lines.block_type.nbytes
    mbarrier.expect(ready, X.block_type.nbytes + OWN + MORE)
    for i in gl.static_range(len(rings)):
        part, group = expert * Codes.block_shape[0], (tile_n + i) * Codes.block_shape[1]
        load_tile(Codes, [part, group, step * 256], ready, rings[i][1].index(stage))
        load_tile(Scales, [part, group, step * 32], ready, rings[i][2].index(stage))
    load_tile(X, [row, step * BK], ready, rings[0][0].index(stage))
    if line is not None:
        load_tile(Lines, [line, row], ready, rings[0][5].index(2 * stage))
        load_tile(Lines, [0, row], ready, rings[0][5].index(2 * stage + 1))


@gluon.jit
def _feed(
    sources: gl.tuple, rings: gl.tuple, plan: gl.tuple, work: gl.tuple, C: gl.constexpr
) -> None:
    xs, full, empty = rings[0][0], rings[0][3], rings[0][4]
    stage, phase = gl.to_tensor(0), gl.to_tensor(1)
    # This load is thrown away. It fetches the descriptors while the kernel before still runs.
    corner = stage, _place(gl.program_id(0), work, C)[1], stage
    _load(sources, rings, stage, full.index(C.STAGES), corner, stage, stage)
    mbarrier.wait(full.index(C.STAGES), 0)
    for job in range(gl.program_id(0), work[5], gl.num_programs(0)):
        tile, tile_n, part = _place(job, work, C)
        execute("griddepcontrol.wait; griddepcontrol.launch_dependents;")
        expert, _, count = int8.locate(plan, tile, work[6], C.BM)
        start, end = _span(part, count, work)
        own = expert, tile_n, tile * C.BM
        for step in range(start, end):
            mbarrier.wait(empty.index(stage), phase)
            if (step + 1) % C.RUN == 0 or step == end - 1:
                line = step // C.RUN * 2 + 1 + (step == end - 1)
                _load(sources, rings, stage, full.index(stage), own, step, line)
            else:
                _load(sources, rings, stage, full.index(stage), own, step, None)
            stage, phase = advance(stage, phase, xs)


@gluon.constexpr_function
def _quad_layout(groups: int, warps: int, width: int) -> gl.DistributedLinearLayout:
    """For [groups * 4, width]: thread t of quad g has words g, g + 8, ... of row (group, t)."""
    rows = [[4 << bit, 0] for bit in range(groups.bit_length() - 1)]
    split = warps.bit_length() - 1
    own = [[0, 8 << bit] for bit in range((width // 8).bit_length() - 1)]
    lanes = [[1, 0], [2, 0], [0, 1], [0, 2], [0, 4]]
    return gl.DistributedLinearLayout(
        own + rows[split:], lanes, rows[:split], [], [groups * 4, width]
    )


@gluon.jit
def _decode(ring: gl.tuple, stage: gl.tensor, phase: gl.tensor, factors: gl.tuple) -> tuple:
    mbarrier.wait(ring[3].index(stage), phase)
    pairs = seen_as(ring[2].index(stage), 8, 8, 1).load(factors[0].type.layout)
    # A row for each (group, t), in which run i of eight words reads as run i ^ t.
    stored = seen_as(ring[1].index(stage), 64, 8, 4)
    halves: gl.tuple = ()
    WORDS: gl.constexpr = _quad_layout(pairs.shape[0] // 4, gl.num_warps(), 32)
    for j in gl.static_range(2):
        words = stored.slice(32 * j, 32, dim=1).load(WORDS).reshape(pairs.shape[0], 4, 8)
        own = _beside(factors[0], words), _beside(factors[1], words)
        halves += (decode(words, _beside(pairs, words), own, j),)
    return halves


@gluon.jit
def _beside(x: gl.tensor, words: gl.tensor) -> gl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(1, words.type.layout), True)


@gluon.jit
def _line(ring: gl.tuple, index: gl.tensor, total: gl.tensor) -> gl.tensor:
    line = ring[5].index(index)
    line = line._reinterpret(gl.int32, [line.numel], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return line.slice(0, total.shape[1]).load(gl.SliceLayout(0, total.type.layout))[None, :]


@gluon.jit
def _start_step(ring: gl.tuple, stage: gl.tensor, decoded: gl.tuple, total: gl.tensor) -> gl.tensor:
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, total.type.layout, 4)
    for j in gl.static_range(2):
        tile = gl.convert_layout(as_tile(decoded[j]), OPERAND, True)
        x = ring[0].index(stage).slice(64 * j, 64, dim=1).permute((1, 0))
        total = hopper.warpgroup_mma(tile, x, total, is_async=True)
    return total


@gluon.jit
def _sum(
    ring: gl.tuple, stage: gl.tensor, phase: gl.tensor, span: gl.tuple, factors: gl.tuple,
    total: gl.tensor, C: gl.constexpr,
) -> tuple:  # fmt: skip
    """It stops at its last stage, which it does not hand back."""
    even, odd = _decode(ring, stage, phase, factors)
    for step in range(span[0] + 1, span[1]):
        running, done = _start_step(ring, stage, (even, odd), total), stage
        stage, phase = advance(stage, phase, ring[0])
        even, odd = _decode(ring, stage, phase, factors)
        # This passes at once. Its branch keeps ptxas from moving the next wait above the decoding.
        mbarrier.wait(ring[3].index(stage), phase)
        total = hopper.warpgroup_mma_wait(0, deps=[running])
        if step % C.RUN == 0:
            total *= _line(ring, 2 * done, total)
        mbarrier.arrive(ring[4].index(done))
    total = hopper.warpgroup_mma_wait(0, deps=[_start_step(ring, stage, (even, odd), total)])
    return total * _line(ring, 2 * stage, total), stage, phase


@gluon.jit
def _multiply(
    ring: gl.tuple, shared: gl.tuple, SECOND: gl.constexpr, G: gl.constexpr, C: gl.constexpr
) -> None:
    Steps, plan, vectors, output, work = shared
    # Triton has no INT8 instruction for 256 rows.
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, min(C.BM, 128), 32])
    WIDE: gl.constexpr = gl.BlockedLayout([8, 1], [8, 4], [1, 4], [0, 1])
    QUADS: gl.constexpr = _quad_layout(C.BN // 16, 4, 8)
    M, N, stage, phase = work[6], work[7], gl.to_tensor(0), gl.to_tensor(0)
    for job in range(gl.program_id(0), work[4 if SECOND else 5], gl.num_programs(0)):
        tile, tile_n, part = _place(job, work, C)
        tile_n += SECOND
        execute("griddepcontrol.wait;")
        expert, first, count = int8.locate(plan, tile, M, C.BM)
        if plan[4] is None or count > 0:
            Own, span = Steps + expert.to(gl.int64) * N, _span(part, count, work)
            factors: gl.tuple = ()
            for h in gl.static_range(2):
                inside = gl.arange(0, C.BN // 4, gl.SliceLayout(1, QUADS))[:, None] // 4 * 16
                inside += gl.arange(8 * h, 8 * h + 8, gl.SliceLayout(0, QUADS))[None, :]
                own = moe_tile.weight_rows(inside, tile_n, N, C.BN, G.GLU)
                factors += (row_factor(gl.load(Own + own)),)
            columns = gl.arange(0, C.BN, gl.SliceLayout(1, MMA))[:, None]
            rows = moe_tile.weight_rows(columns, tile_n, N, C.BN, G.GLU)
            scale, bias = moe_tile.scale_and_bias(vectors, expert, rows, N, True)
            row_steps, total = gl.load(Own + rows), gl.zeros([C.BN, C.BM], gl.int32, MMA)
            total, stage, phase = _sum(ring, stage, phase, span, factors, total, C)
            units = _line(ring, 2 * stage + 1, total).to(gl.float32, bitcast=True)
            if C.PARTIAL:
                places = gl.arange(0, C.BM, gl.SliceLayout(0, MMA))[None, :]
                out = output[0] + (part * M + first + places).to(gl.int64) * N + rows
                live = (places < count) & (tile_n * C.BN + columns < N)
                gl.store(out, total, live)
                store_units(out, units, live, span[1] == work[2], M, N)
                mbarrier.arrive(ring[4].index(stage))
            else:
                y = (total.to(gl.float32) * units * scale * row_steps + bias).to(C.DTYPE)
                mbarrier.arrive(ring[4].index(stage))
                if G.GLU:
                    y, up = halves(y)
                else:
                    y = gl.convert_layout(y, MMA if C.BM <= 16 else WIDE)
                    up = y
                int8.store_tile(y, up, output, plan, first, count, tile_n, N, G)
            stage, phase = advance(stage, phase, ring[0])
    if SECOND:  # It sits out a half job, but the producer still waits for it.
        for _ in range(gl.where(gl.program_id(0) < work[5] - work[4], work[2], 0)):
            mbarrier.wait(ring[3].index(stage), phase)
            mbarrier.arrive(ring[4].index(stage))
            stage, phase = advance(stage, phase, ring[0])


@gluon.jit
def _prefetch(
    weight: gl.tuple, Scale: gl.tensor, work: gl.tuple, K: gl.tensor, ahead: gl.tensor,
    G: gl.constexpr, C: gl.constexpr,
) -> None:  # fmt: skip
    """Ask L2 for the scales of a layer's first job, and so many of its steps. For each group of
    rows, a step has 1,024 bytes of codes and 128 of block scales."""
    tile, tile_n, part = _place(gl.program_id(0), work, C)
    each, N = threads(), work[7]
    groups = moe_tile.weight_rows(each % 4, tile_n + each // 4, gl.cdiv(N, 16), 4, G.GLU)
    groups, first = groups.to(gl.int64), part * work[3]
    columns = gl.minimum(ahead * BK, K - first * BK) * ((each < 4 * C.CONSUMERS) & (tile == 0))
    prefetch(weight[0] + groups * K * 2 + first * 256, columns * 8)
    prefetch(weight[1] + groups * gl.cdiv(K, 32) * 8 + first * 32, columns)
    if tile == 0 and part == 0:
        own = tile_n + each // C.BN % C.CONSUMERS
        touch(weight[2] + moe_tile.weight_rows(each % C.BN, own, N, C.BN, G.GLU))
    if gl.program_id(0) == 0:
        touch(Scale)


@gluon.jit(do_not_specialize=["tiles", "steps", "part_steps", "whole", "jobs", "M", "ahead"])
def kernel(
    X: tma.tensor_descriptor, Codes: tma.tensor_descriptor, Scales: tma.tensor_descriptor,
    Lines: tma.tensor_descriptor, weight: gl.tuple, plan: gl.tuple, vectors: gl.tuple,
    output: gl.tuple, tiles: gl.tensor, steps: gl.tensor, part_steps: gl.tensor, whole: gl.tensor,
    jobs: gl.tensor, M: gl.tensor, N: gl.tensor, K: gl.tensor, ahead: gl.tensor, G: gl.constexpr,
    C: gl.constexpr, ARCH: gl.constexpr,
) -> None:  # fmt: skip
    work = tiles, gl.cdiv(N, C.BN * C.CONSUMERS), steps, part_steps, whole, jobs, M, N
    if plan[4] is None:
        _prefetch(weight, vectors[0], work, K, ahead, G, C)
    # The last of the first barriers is for the load that is thrown away.
    xs, full, empty = stages(X, C), barriers(C.STAGES + 1, 1), barriers(C.STAGES, C.CONSUMERS)
    lines = gl.allocate_shared_memory(
        gl.int32, [2 * C.STAGES, 1, Lines.block_shape[1]], Lines.layout
    )
    rings: gl.tuple = ()
    for _ in gl.static_range(C.CONSUMERS):
        rings += ((xs, stages(Codes, C), stages(Scales, C), full, empty, lines),)
    sources, shared = (X, Codes, Scales, Lines), (weight[2], plan, vectors, output, work)
    if C.CONSUMERS == 1:
        gl.warp_specialize(
            [(_multiply, (rings[0], shared, 0, G, C)), (_feed, (sources, rings, plan, work, C))],
            [1],
            [24],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (rings[0], shared, 0, G, C)),
                (_multiply, (rings[1], shared, 1, G, C)),
                (_feed, (sources, rings, plan, work, C)),
            ],
            [4, 1],
            [240, 24],
        )
