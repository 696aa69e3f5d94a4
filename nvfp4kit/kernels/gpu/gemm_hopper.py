"""The warp-specialized NVFP4 and FP8 matmul for sm_90, in Gluon.

It computes W @ x.T, so decoded weights are the tensor core's register operand and eight rows
of x fill a tile. A producer warp fills a ring of shared-memory stages by TMA, which pads every
edge with zeros. One or two consumers, each with columns of its own, decode half a stage while the
tensor cores multiply the half before it. Programs are persistent: loads for the next tile overlap
the output of this one.

A tile of 192 rows is three chunks of 64 that share each decoded operand, since Gluon's shapes are
powers of two. For a GLU the weight is seen as [2, N / 2, K], so a consumer has gate and up of its
outputs. FP8 inputs take the loop of fp8_hopper.py.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from nvfp4kit.kernels.dense import Epilogue
from nvfp4kit.kernels.gpu.activations import activate
from nvfp4kit.kernels.gpu.decode import decode, expand_scales, widen_fp8
from nvfp4kit.kernels.gpu.fp8_hopper import LINES, sum_fp8
from nvfp4kit.kernels.gpu.hopper import (
    advance,
    barriers,
    describe,
    load_tile,
    previous,
    sync,
    tile_of,
)
from nvfp4kit.kernels.gpu.launch import card, execute, launch, prefetch
from nvfp4kit.kernels.gpu.split_k import finish, touch_scale
from nvfp4kit.kernels.gpu.tiles import STEP, Tile, fp8_stages
from nvfp4kit.kernels.inputs import QuantizedInputs
from nvfp4kit.kernels.sizes import ceil_div

# How much of the weight to ask into L2 while the kernel before this one still runs.
PREFETCH_BYTES = 5 << 20


@gluon.constexpr_function
def _word_layout(groups: int, blocks: int, warps: int, scales: bool) -> gl.DistributedLinearLayout:
    """Gives each thread the words that decode to its own operand registers."""
    rows = [[1 << bit, 0] for bit in range(groups.bit_length() - 1)]
    split = warps.bit_length() - 1
    first, width = (8, 4 * blocks) if scales else (32, 32 * blocks)
    own = [[0, first << bit] for bit in range((width // first).bit_length() - 1)]
    quad = [[0, 0], [0, 0]] if scales else [[0, 8], [0, 16]]
    lanes = [*quad, [0, 1], [0, 2], [0, 4]]
    return gl.DistributedLinearLayout(own + rows[split:], lanes, rows[:split], [], [groups, width])


@gluon.jit
def _locate(job: gl.tensor, work: gl.tuple, BM: gl.constexpr, BN: gl.constexpr) -> tuple:
    """A job's first row, first column, part, and range of steps along K."""
    M, N, steps, job_steps = work[:4]
    tiles_m, tiles_n = gl.cdiv(M, BM), gl.cdiv(N, BN)
    part, tile = job // (tiles_m * tiles_n), job % (tiles_m * tiles_n)
    # Bands of eight row tiles keep the x that running programs share small enough for L2.
    band, inside = tile // (8 * tiles_n) * 8, tile % (8 * tiles_n)
    height = gl.minimum(tiles_m - band, 8)
    first = part * job_steps
    last = gl.minimum(first + job_steps, steps)
    # TMA is slow to pad, so the last tile backs up over rows that another writes the same bits to.
    row = gl.minimum(
        (band + inside % height) * BM, gl.maximum(M - BM, 0) if work[6] is None else work[6]
    )
    return row, inside // height * BN, part, first, last


@gluon.jit
def _load_weights(
    Words: tma.tensor_descriptor, row: gl.tensor, step: gl.tensor,
    ready: gl.shared_memory_descriptor, target: gl.shared_memory_descriptor,
) -> None:  # fmt: skip
    if len(target.shape) == 3:
        load_tile(Words, [0, row // 2, step * target.shape[2]], ready, target)
    else:
        load_tile(Words, [row, step * target.shape[1]], ready, target)


@gluon.jit
def _load_stage(
    sources: gl.tuple, rings: gl.tuple, stage: gl.tensor, ready: gl.shared_memory_descriptor,
    row: gl.tensor, column: gl.tensor, step: gl.tensor, BN: gl.constexpr,
) -> None:  # fmt: skip
    X, Codes, Scales, Lines = sources
    BYTES: gl.constexpr = Codes.block_type.nbytes + (
        0 if Scales is None else Scales.block_type.nbytes
    )
    CHUNKS: gl.constexpr = rings[0][0].shape[0] // rings[0][3].shape[0]
    SHARED: gl.constexpr = CHUNKS * X.block_type.nbytes + (
        0 if Lines is None else Lines.block_type.nbytes
    )
    mbarrier.expect(ready, SHARED + len(rings) * BYTES)
    for i in gl.static_range(len(rings)):
        first = (column + i * BN) // (1 if Scales is None else 16)
        _load_weights(Codes, first, step, ready, rings[i][1].index(stage))
        if Scales is not None:
            _load_weights(Scales, first, step, ready, rings[i][2].index(stage))
    for i in gl.static_range(CHUNKS):
        corner = [row + i * X.block_shape[0], step * X.block_shape[1]]
        load_tile(X, corner, ready, rings[0][0].index(stage * CHUNKS + i))
    if Lines is not None:
        load_tile(Lines, [0, row], ready, rings[0][5].index(stage * LINES))


@gluon.jit
def _feed(
    sources: gl.tuple, rings: gl.tuple, trial: gl.shared_memory_descriptor, work: gl.tuple,
    C: gl.constexpr,
) -> None:  # fmt: skip
    full, empty = rings[0][3], rings[0][4]
    stage, phase = gl.to_tensor(0), gl.to_tensor(1)
    for job in range(gl.program_id(0), work[5], gl.num_programs(0)):
        row, column, _part, first, last = _locate(job, work, C.BM, C.BN * len(rings))
        if job == gl.program_id(0):
            # This load may see stale data and is thrown away. It fetches the descriptors while
            # the kernel before still runs. The other warps wait for real data, and so for that
            # kernel too. Only then may the next matmul start, or several would crowd in.
            _load_stage(sources, rings, stage, trial, row, column, first, C.BN)
            mbarrier.wait(trial, 0)
            execute("griddepcontrol.wait; griddepcontrol.launch_dependents;")
        for step in range(first, last):
            mbarrier.wait(empty.index(stage), phase)
            _load_stage(sources, rings, stage, full.index(stage), row, column, step, C.BN)
            stage, phase = advance(stage, phase, full)


@gluon.jit
def _read_words(ring: gl.tuple, stage: gl.tensor, B: gl.constexpr, BN: gl.constexpr) -> tuple:
    """The codes and the scales of each piece of B blocks."""
    WORDS: gl.constexpr = _word_layout(BN // 16, B, gl.num_warps(), False)
    PAIRS: gl.constexpr = _word_layout(BN // 16, B, gl.num_warps(), True)
    loaded: gl.tuple = ()
    for i in gl.static_range(ring[0].shape[2] // 16 // B):
        words = tile_of(ring[1], stage).slice(i * B * 32, B * 32, dim=1).load(WORDS)
        pairs = tile_of(ring[2], stage).slice(i * B * 4, B * 4, dim=1).load(PAIRS)
        loaded += ((words.reshape(BN // 16, B, 4, 8), pairs),)
    return loaded


@gluon.jit
def _zeros(ring: gl.tuple, MMA: gl.constexpr, BN: gl.constexpr) -> tuple:
    ROWS: gl.constexpr = ring[0].shape[1]
    totals: gl.tuple = ()
    for _ in gl.static_range(ring[0].shape[0] // ring[3].shape[0]):
        totals += (gl.zeros([BN, ROWS], gl.float32, MMA),)
    return totals


@gluon.jit
def _retire(totals: gl.tuple, LEFT: gl.constexpr) -> tuple:
    """Wait until at most LEFT pieces are still being multiplied."""
    if len(totals) == 1:
        return (hopper.warpgroup_mma_wait(LEFT, deps=[totals[0]]),)
    else:
        a, b, c = hopper.warpgroup_mma_wait(3 * LEFT, deps=[totals[0], totals[1], totals[2]])
        return a, b, c


@gluon.jit
def sum_part(
    ring: gl.tuple, stage: gl.tensor, phase: gl.tensor, steps: gl.tensor, MMA: gl.constexpr,
    B: gl.constexpr, BN: gl.constexpr, ALONE: gl.constexpr, PRELOAD: gl.constexpr,
) -> tuple:  # fmt: skip
    """The sums of each chunk of rows, and the ring's next stage and phase.

    With PRELOAD a step reads the next one's words. The last reads stale ones, which go unused.
    """
    xs, codes, _scales, full, empty = ring[:5]
    FP8: gl.constexpr = codes.dtype == gl.uint8
    PIECES: gl.constexpr = xs.shape[2] // 16 // B
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, MMA, 2)
    totals = _zeros(ring, MMA, BN)
    if PRELOAD:
        mbarrier.wait(full.index(stage), phase)
        loaded = _read_words(ring, stage, B, BN)
    for step in range(steps):
        if not PRELOAD:
            mbarrier.wait(full.index(stage), phase)
            if not FP8:
                loaded = _read_words(ring, stage, B, BN)
        following, its_phase = advance(stage, phase, full)
        # Each piece has registers of its own, and is decoded again only after the wait that
        # retires its last multiply. That is what keeps this loop free of races.
        for i in gl.static_range(PIECES):
            if FP8:
                raw = tile_of(codes, stage).slice(i * B * 16, B * 16, dim=1).load(OPERAND)
                tile = widen_fp8(raw, xs.dtype)
            else:
                pairs = expand_scales(loaded[i][1], xs.dtype)
                pairs = gl.convert_layout(pairs, gl.SliceLayout(2, loaded[i][0].type.layout), True)
                tile = gl.convert_layout(decode(loaded[i][0], pairs, xs.dtype), OPERAND, True)
            running: gl.tuple = ()
            for j in gl.static_range(len(totals)):
                x = xs.index(stage * len(totals) + j).slice(i * B * 16, B * 16, dim=1)
                x = x.permute((1, 0))
                running += (hopper.warpgroup_mma(tile, x, totals[j], is_async=True),)
            totals = running
            if PRELOAD and i == max(PIECES - 2, 0):
                mbarrier.wait(full.index(following), its_phase, pred=step < steps - 1)
                coming = _read_words(ring, following, B, BN)
            if ALONE:
                totals = _retire(totals, 1)
                if i == 0:
                    mbarrier.arrive(empty.index(previous(stage, full)), pred=step > 0)
        # The other consumer keeps the tensor cores busy. Were a multiply left in flight from one
        # step to the next, ptxas would serialize them all.
        if not ALONE:
            totals = _retire(totals, 0)
            mbarrier.arrive(empty.index(stage))
        if PRELOAD:
            loaded = coming
        stage, phase = following, its_phase
    if ALONE:
        totals = _retire(totals, 0)
        mbarrier.arrive(empty.index(previous(stage, full)))
    return totals, stage, phase


@gluon.jit
def _float_part(
    ring: gl.tuple, stage: gl.tensor, phase: gl.tensor, steps: gl.tensor, MMA: gl.constexpr,
    C: gl.constexpr,
) -> tuple:  # fmt: skip
    if ring[0].dtype.is_fp8():
        total, stage, phase = sum_fp8(ring, stage, phase, steps, MMA, C.BN)
        return (total,), stage, phase
    else:
        return sum_part(ring, stage, phase, steps, MMA, C.B, C.BN, C.CONSUMERS == 1, C.PRELOAD)


@gluon.jit
def _add_parts(
    ring: gl.tuple, stage: gl.tensor, phase: gl.tensor, steps: gl.tensor, part_steps: gl.tensor,
    MMA: gl.constexpr, C: gl.constexpr,
) -> tuple:  # fmt: skip
    totals = _zeros(ring, MMA, C.BN)
    for done in range(0, steps, part_steps):
        count = gl.minimum(part_steps, steps - done)
        part, stage, phase = _float_part(ring, stage, phase, count, MMA, C)
        added: gl.tuple = ()
        for i in gl.static_range(len(totals)):
            added += (totals[i] + part[i],)
        totals = added
    return totals, stage, phase


@gluon.jit
def _add_tall_parts(
    ring: gl.tuple, stage: gl.tensor, phase: gl.tensor, steps: gl.tensor, part_steps: gl.tensor,
    MMA: gl.constexpr, C: gl.constexpr,
) -> tuple:  # fmt: skip
    """For sums [64, 256], which would not fit the registers twice. Half of the total waits in the
    output's buffer, in the order in which threads hold it."""
    FLAT: gl.constexpr = gl.BlockedLayout([4], [32], [4], [0])
    parked = ring[6]._reinterpret(gl.float32, [8192], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    low, high = gl.zeros([8192], gl.float32, FLAT), gl.zeros([8192], gl.float32, FLAT)
    for done in range(0, steps, part_steps):
        if done > 0:
            _await_output()
            parked.store(high)
        count = gl.minimum(part_steps, steps - done)
        part, stage, phase = _float_part(ring, stage, phase, count, MMA, C)
        flat = part[0].reshape(4, 2, 8, 2, 16, 4, 2).permute(4, 0, 2, 5, 1, 6, 3).reshape(8192, 2)
        first, second = gl.split(flat)
        low += gl.convert_layout(first, FLAT, True)
        high = gl.convert_layout(second, FLAT, True)
        if done > 0:
            high += parked.load(FLAT)
    high += 0.0  # Every other total starts from zero, which turns -0 into 0.
    total = gl.join(low, high).reshape(16, 4, 8, 4, 2, 2, 2).permute(1, 4, 2, 6, 0, 3, 5)
    return (gl.convert_layout(total.reshape(64, 256), MMA, True),), stage, phase


@gluon.jit
def _await_output() -> None:
    """Until TMA has read the last tile from the output's buffer."""
    tma.store_wait(0)
    sync()


@gluon.jit
def _send(
    totals: gl.tuple, buffer: gl.shared_memory_descriptor, Out: tma.tensor_descriptor,
    row: gl.tensor, column: gl.tensor, N: gl.tensor, epilogue: gl.tuple,
) -> None:  # fmt: skip
    """Store a tile by TMA, which goes on under the next tile's multiplies."""
    own = column + gl.arange(0, buffer.shape[2], gl.SliceLayout(1, totals[0].type.layout))[:, None]
    _await_output()
    for i in gl.static_range(len(totals)):
        place = buffer.index(i).permute((1, 0))
        place.store(finish(totals[i], own, own < N, epilogue).to(Out.dtype))
    hopper.fence_async_shared()
    sync()
    for i in gl.static_range(len(totals)):
        tma.async_copy_shared_to_global(Out, [row + i * buffer.shape[1], column], buffer.index(i))


@gluon.jit
def halves(tile: gl.tensor) -> tuple:
    """The upper and the lower half of a tile's rows, in one layout."""
    HALF: gl.constexpr = tile.shape[0] // 2
    RUN: gl.constexpr = 8 if tile.shape[1] > 16 else 2
    LANES: gl.constexpr = min(HALF // RUN, 32)
    PAIRS: gl.constexpr = gl.BlockedLayout(
        [RUN, 1, 2], [LANES, 32 // LANES, 1], [1, gl.num_warps(), 1], [2, 0, 1]
    )
    pairs = tile.reshape(2, HALF, tile.shape[1]).permute(1, 2, 0)
    return gl.split(gl.convert_layout(pairs, PAIRS))


@gluon.jit
def _glu(
    total: gl.tensor,
    column: gl.tensor,
    N: gl.tensor,
    epilogue: gl.tuple,
    NAME: gl.constexpr,
    DTYPE: gl.constexpr,
) -> gl.tensor:
    """The outputs [BN / 2, BM] from `column` on, of a tile that has gate above up."""
    HALF: gl.constexpr = total.shape[0] // 2
    inside = gl.arange(0, 2 * HALF, gl.SliceLayout(1, total.type.layout))[:, None]
    own = column + inside % HALF
    total = finish(total, own + inside // HALF * N, own < N, epilogue).to(DTYPE)
    gate, up = halves(total)
    return activate(gate, NAME) * up


@gluon.jit
def _store(
    total: gl.tensor, Y: gl.tensor, place: gl.tuple, M: gl.tensor, N: gl.tensor,
    epilogue: gl.tuple, C: gl.constexpr,
) -> None:  # fmt: skip
    """Store a chunk from registers."""
    row, column, part = place
    BM: gl.constexpr = total.shape[1]
    MMA: gl.constexpr = total.type.layout
    WIDE: gl.constexpr = gl.BlockedLayout([8, 1], [8, 4], [1, gl.num_warps()], [0, 1])
    width = N if C.GLU is None else N // 2
    if C.GLU is not None:
        column //= 2
        y = _glu(total, column, width, epilogue, C.GLU, Y.dtype.element_ty)
    elif C.PARTIAL:
        y = total
    else:
        own = column + gl.arange(0, C.BN, gl.SliceLayout(1, MMA))[:, None]
        y = finish(total, own, own < N, epilogue).to(Y.dtype.element_ty)
        y = gl.convert_layout(y, MMA if BM <= 16 else WIDE)
    # Tells the compiler what it cannot see through `skip` and the halving: stores can be wide.
    columns = column // 8 * 8 + gl.arange(0, y.shape[0], gl.SliceLayout(1, y.type.layout))[:, None]
    rows = gl.arange(0, BM, gl.SliceLayout(0, y.type.layout))[None, :]
    out = Y + (part * M + row).to(gl.int64) * width + (rows * width + columns)
    live = (row + rows < M) & (columns < width)
    gl.store(out, y, live)


@gluon.jit
def _multiply(
    ring: gl.tuple, work: gl.tuple, output: gl.tuple, skip: gl.tensor,
    C: gl.constexpr,
) -> None:  # fmt: skip
    """Takes the BN columns of each job that follow its first `skip`."""
    M, N, _, _, part_steps, jobs = work[:6]
    Y, Out, epilogue = output
    ROWS: gl.constexpr = min(ring[0].shape[1], 256)
    DEPTH: gl.constexpr = 256 // ring[0].dtype.primitive_bitwidth
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, ROWS, DEPTH])
    stage, phase = gl.to_tensor(0), gl.to_tensor(0)
    for job in range(gl.program_id(0), jobs, gl.num_programs(0)):
        row, column, part, first, last = _locate(job, work, C.BM, C.BN * C.CONSUMERS)
        column += skip
        steps = last - first
        if not C.SERIAL:
            totals, stage, phase = _float_part(ring, stage, phase, steps, MMA, C)
        elif C.BM == 256:
            totals, stage, phase = _add_tall_parts(ring, stage, phase, steps, part_steps, MMA, C)
        else:
            totals, stage, phase = _add_parts(ring, stage, phase, steps, part_steps, MMA, C)
        if Out is not None:
            _send(totals, ring[6], Out, row, column, N, epilogue)
        else:
            for i in gl.static_range(len(totals)):
                place = row + i * ring[0].shape[1], column, part
                _store(totals[i], Y, place, M, N, epilogue, C)
    if Out is not None:
        tma.store_wait(0)


@gluon.jit
def _prefetch(
    Words: gl.tensor, source: tma.tensor_descriptor, column: gl.tensor, first: gl.tensor,
    steps: gl.tensor, C: gl.constexpr,
) -> None:  # fmt: skip
    """Ask L2 for some steps of each row group in a tile, or of each row of an FP8 weight."""
    HALVES: gl.constexpr = 1 if C.GLU is None else 2
    GROUPS: gl.constexpr = source.block_shape[HALVES - 1]
    WORDS: gl.constexpr = source.block_shape[HALVES]
    groups, width = source.shape[HALVES - 1], source.shape[HALVES]
    thread = gl.arange(0, 32 * gl.num_warps(), gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    group = column // C.BN * GROUPS + thread // HALVES
    live = (thread < HALVES * GROUPS * C.CONSUMERS) & (group < groups)
    size = gl.minimum(steps * WORDS, width - first * WORDS) * (source.dtype.primitive_bitwidth // 8)
    at = (thread % HALVES * groups + group).to(gl.int64) * width + first * WORDS
    prefetch(Words + at, gl.where(live, size, 0))


@gluon.constexpr_function
def _stacked(count: int, shape: list[int]) -> list[int]:
    return [count, *shape]


@gluon.jit
def stages(source: tma.tensor_descriptor, C: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(
        source.dtype, _stacked(C.STAGES, source.block_shape), source.layout
    )


@gluon.jit(do_not_specialize=["M", "steps", "job_steps", "part_steps", "jobs", "ahead"])
def _kernel(
    X: tma.tensor_descriptor, Codes: tma.tensor_descriptor, Scales: tma.tensor_descriptor,
    CodeWords: gl.tensor, ScaleWords: gl.tensor, Lines: tma.tensor_descriptor, Y: gl.tensor,
    Out: tma.tensor_descriptor, epilogue: gl.tuple, M: gl.tensor, N: gl.tensor,
    steps: gl.tensor, job_steps: gl.tensor, part_steps: gl.tensor, jobs: gl.tensor,
    ahead: gl.tensor, C: gl.constexpr, ARCH: gl.constexpr,
) -> None:  # fmt: skip
    """Without `Scales`, the codes are the bytes of an FP8 weight."""
    # Eight-bit inputs are padded already, so their last tile need not back up.
    work = (M, N, steps, job_steps, part_steps, jobs, None if Lines is None else M)
    sources = X, Codes, Scales, Lines
    _, column, _, first, _ = _locate(gl.program_id(0), work, C.BM, C.BN * C.CONSUMERS)
    _prefetch(CodeWords, Codes, column, first, ahead, C)
    if Scales is not None:
        _prefetch(ScaleWords, Scales, column, first, ahead, C)
    touch_scale(epilogue)
    CHUNKS: gl.constexpr = C.BM // X.block_shape[0]
    xs = gl.allocate_shared_memory(X.dtype, _stacked(C.STAGES * CHUNKS, X.block_shape), X.layout)
    full, empty = barriers(C.STAGES, 1), barriers(C.STAGES, C.CONSUMERS)
    lines = xs
    if Lines is not None:
        SHAPE: gl.constexpr = _stacked(C.STAGES * LINES, Lines.block_shape)
        lines = gl.allocate_shared_memory(Lines.dtype, SHAPE, Lines.layout)
    rings: gl.tuple = ()
    for _consumer in gl.static_range(C.CONSUMERS):
        codes = stages(Codes, C)
        buffer = xs
        if Out is not None:
            buffer = gl.allocate_shared_memory(
                Out.dtype, _stacked(CHUNKS, Out.block_shape), Out.layout
            )
        elif C.SERIAL and C.BM == 256:
            buffer = gl.allocate_shared_memory(X.dtype, [1, C.BM, C.BN], X.layout)
        scales = codes if Scales is None else stages(Scales, C)
        rings += ((xs, codes, scales, full, empty, lines, buffer),)
    trial, output = barriers(1, 1).index(0), (Y, Out, epilogue)
    if C.CONSUMERS == 1:
        gl.warp_specialize(
            [
                (_multiply, (rings[0], work, output, 0, C)),
                (_feed, (sources, rings, trial, work, C)),
            ],
            [1],
            [24],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (rings[0], work, output, 0, C)),
                (_multiply, (rings[1], work, output, C.BN, C)),
                (_feed, (sources, rings, trial, work, C)),
            ],
            [4, 1],
            [240, 24],
        )


@dataclass(frozen=True, eq=False)
class _Constants:
    PARTIAL: gl.constexpr  # a job is one part of K
    SERIAL: gl.constexpr  # a job adds up several
    GLU: gl.constexpr  # the name of its activation, or None
    CONSUMERS: gl.constexpr
    BN: gl.constexpr  # columns for each of those
    B: gl.constexpr
    STAGES: gl.constexpr
    BM: gl.constexpr
    PRELOAD: gl.constexpr


@cache
def _constants(tile: Tile, serial: bool, glu: str | None, fp8: bool, narrow: bool) -> _Constants:
    count = fp8_stages(tile, narrow) if fp8 else tile.stages
    values: tuple[int, ...] = tile.consumers, tile.columns // tile.consumers, tile.blocks, count
    values += tile.rows, tile.preload and not fp8
    return _Constants(*map(gl.constexpr, (tile.partial, serial, glu, *values)))


def multiply(
    x: Tensor | QuantizedInputs, stored: tuple[Tensor, ...], epilogue: Epilogue, out: Tensor,
    part_steps: int, tile: Tile, glu: str | None = None,
) -> None:  # fmt: skip
    """Fill `out`: the result [M, N], its FP32 parts if `tile.partial`, or its GLU [M, N / 2]."""
    (m, k), n = x.shape, out.shape[-1] * (2 if glu else 1)
    depth, fp8 = tile.depth, len(stored) == 1
    steps, part_steps = ceil_div(k, depth), part_steps * STEP // depth
    job_steps = part_steps if tile.partial else steps
    jobs = ceil_div(m, tile.rows) * ceil_div(n, tile.columns) * ceil_div(steps, job_steps)
    programs = min(jobs, card(x.device).processors * tile.resident)
    step_bytes = tile.columns * depth * (16 if fp8 else 9) // 16
    ahead = min(job_steps, PREFETCH_BYTES // (programs * step_bytes))

    def source(words: Tensor, columns: int, width: int) -> Any:
        height = tile.columns // tile.consumers // columns
        if glu:
            return describe(words.unflatten(0, (2, -1)), [2, height // 2, width])
        return describe(words, [height, width])

    weight: tuple[Any, ...]
    rows: Any = x
    lines = None
    if isinstance(x, QuantizedInputs):
        # A tile in shared memory starts on a multiple of 128 bytes.
        rows, lines = x.codes, describe(x.scales, [1, max(tile.rows, 32)])
        stored = (stored[0].view(torch.float8_e4m3fn),) if fp8 else stored
    if fp8:
        weight = source(stored[0], 1, STEP), None, stored[0], None
    else:
        weight = source(stored[0], 16, 2 * depth), source(stored[1], 16, depth // 4), *stored[:2]
    height = tile.rows & -tile.rows  # of a chunk
    # TMA needs each row of the output to start on a 16-byte boundary.
    staged = tile.staged and not (tile.partial or glu or n % 8)
    target = describe(out, [height, tile.columns // tile.consumers]) if staged else None
    launch(
        _kernel, (programs,), x.device,
        describe(rows, [height, depth]), *weight, lines, out, target, tuple(epilogue),
        m, n, steps, job_steps, part_steps, jobs, ahead,
        C=_constants(tile, job_steps > part_steps, glu, fp8, lines is not None),
        num_warps=tile.warps // tile.consumers, maxnreg=tile.registers,
    )  # fmt: skip
