"""The warp-specialized NVFP4 and FP8 matmul for sm_90, in Gluon.

It computes W @ x.T, so decoded weights are the tensor core's register operand and eight rows
of x fill a tile. A producer warp fills a ring of shared-memory stages by TMA, which pads every
edge with zeros. One or two consumers, each with columns of its own, decode half a stage while the
tensor cores multiply the half before it. Programs are persistent: loads for the next tile overlap
the output of this one.

A tile of 192 rows is three chunks of 64 that share each decoded operand, since Gluon's shapes are
powers of two. For a GLU the weight is seen as [2, N / 2, K], so a consumer has gate and up of its
outputs. The consumers' loops are in decode_hopper.py, and for FP8 inputs in fp8_hopper.py.

A stacked tile adds up split-K's parts with no second kernel. With P parts, the weight is seen as
[N * P, K / P] in groups of 16 rows, and x as [M * P, K / P]. So each warp has one part of 16
outputs, and the rows of x that would be padding hold its other parts.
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
from nvfp4kit.kernels.gpu.decode_hopper import sum_few_rows, sum_part, zeros
from nvfp4kit.kernels.gpu.fp8_hopper import LINES, sum_fp8
from nvfp4kit.kernels.gpu.hopper import barriers, describe, load_tile, sync, threads
from nvfp4kit.kernels.gpu.launch import card, execute, launch, prefetch, prefetch_paced
from nvfp4kit.kernels.gpu.split_k import finish, touch_scale
from nvfp4kit.kernels.gpu.stream_k import READY, hand_on, locate, signal, take_over, turns, watch
from nvfp4kit.kernels.gpu.tiles import STEP, STREAM_STEPS, Tile, fp8_stages
from nvfp4kit.kernels.inputs import QuantizedInputs
from nvfp4kit.kernels.sizes import ceil_div

# How much of the weight to ask into L2 while the kernel before this one still runs: in one burst,
# or for few rows by a warp that goes on until the loads overtake it.
PREFETCH_BYTES, PACED_BYTES = 5 << 20, 23 << 20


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
    sources: gl.tuple, rings: gl.tuple, work: gl.tuple, OWN: gl.constexpr, C: gl.constexpr
) -> None:
    """One of FEEDERS warps, which load the stages in turn."""
    full, empty = rings[0][3], rings[0][4]
    stage, phase, skip = gl.to_tensor(OWN), gl.to_tensor(1), gl.to_tensor(OWN)
    for turn in range(turns(work)):
        row, column, _part, first, last = locate(turn, work, C.BM, C.BN * len(rings))
        if turn == 0:
            # The consumers wait for these loads, and so for the kernel before too. Only then may
            # the next matmul start, or several would crowd in.
            execute("griddepcontrol.wait; griddepcontrol.launch_dependents;")
        step = first + skip
        while step < last:
            mbarrier.wait(empty.index(stage), phase)
            _load_stage(sources, rings, stage, full.index(stage), row, column, step, C.BN)
            lap = stage + C.FEEDERS >= C.STAGES
            stage, phase = gl.where(lap, OWN, stage + C.FEEDERS), phase ^ lap
            step += C.FEEDERS
        skip = (skip + first - last) & (C.FEEDERS - 1)


@gluon.jit
def _prefetch(ahead: gl.tuple, sources: gl.tuple, work: gl.tuple, C: gl.constexpr) -> None:
    """Ask L2 for some steps of each row group in the first tile, or each row of an FP8 weight."""
    HALVES: gl.constexpr = 1 if C.GLU is None else 2
    thread = threads()
    _, column, _, first, _ = locate(0, work, C.BM, C.BN * C.CONSUMERS)
    steps, weight = ahead
    for i in gl.static_range(len(weight) - 1, -1, -1):
        source = sources[1 + i]
        groups, width = source.shape[HALVES - 1], source.shape[HALVES]
        group = column // C.BN * source.block_shape[HALVES - 1] + thread // HALVES
        live = (thread < HALVES * source.block_shape[HALVES - 1] * C.CONSUMERS) & (group < groups)
        start = first * source.block_shape[HALVES]
        words = gl.where(live, gl.minimum(steps * source.block_shape[HALVES], width - start), 0)
        at = weight[i] + (thread % HALVES * groups + group).to(gl.int64) * width + start
        if C.SYNC and i == 0:
            prefetch_paced(at, 4 * words, 2048)
        else:
            prefetch(at, words * (source.dtype.primitive_bitwidth // 8))


@gluon.jit
def _assist(
    sources: gl.tuple, rings: gl.tuple, ahead: gl.tuple, work: gl.tuple, relay: gl.tuple,
    WARP: gl.constexpr, C: gl.constexpr,
) -> None:  # fmt: skip
    """The four warps beside the consumers."""
    if WARP < C.FEEDERS:
        _feed(sources, rings, work, WARP, C)
    elif C.SYNC and WARP == 3:
        _prefetch(ahead, sources, work, C)
    elif relay[0] is not None and WARP == 1:
        signal(work, relay)
    elif relay[0] is not None and WARP == 2:
        watch(work, relay)


@gluon.jit
def _float_part(
    ring: gl.tuple, stage: gl.tensor, phase: gl.tensor, steps: gl.tensor, totals: gl.tuple,
    C: gl.constexpr,
) -> tuple:  # fmt: skip
    MMA: gl.constexpr = totals[0].type.layout
    if ring[0].dtype.is_fp8():
        total, stage, phase = sum_fp8(ring, stage, phase, steps, MMA, C.BN)
        return (total,), stage, phase
    elif C.SYNC:
        return sum_few_rows(ring, stage, phase, steps, totals[0], C.B)
    else:
        return sum_part(ring, stage, phase, steps, totals, C.B, C.CONSUMERS == 1, C.PRELOAD)


@gluon.jit
def _add_parts(
    ring: gl.tuple, stage: gl.tensor, phase: gl.tensor, span: gl.tuple, empty: gl.tuple,
    relay: gl.tuple, C: gl.constexpr,
) -> tuple:  # fmt: skip
    """A program computes two parts before it waits for the sums that it takes over."""
    first, last, part_steps = span
    totals, due = empty, gl.where(first + part_steps < last, first + part_steps, first)
    for step in range(first, last, part_steps):
        count = gl.minimum(part_steps, last - step)
        part, stage, phase = _float_part(ring, stage, phase, count, empty, C)
        totals = take_over(totals, gl.where(step == due, first, 0), *relay, True)
        added: gl.tuple = ()
        for i in gl.static_range(len(totals)):
            added += (totals[i] + part[i],)
        totals = added
    return totals, stage, phase


@gluon.jit
def _flat_halves(total: gl.tensor) -> tuple:
    """Each thread's first and last 64 sums of [64, 256], without moving them."""
    FLAT: gl.constexpr = gl.BlockedLayout([4], [32], [4], [0])
    flat = total.reshape(4, 2, 8, 2, 16, 4, 2).permute(4, 0, 2, 5, 1, 6, 3).reshape(8192, 2)
    low, high = gl.split(flat)
    return gl.convert_layout(low, FLAT, True), gl.convert_layout(high, FLAT, True)


@gluon.jit
def _add_tall_parts(
    ring: gl.tuple, stage: gl.tensor, phase: gl.tensor, span: gl.tuple, empty: gl.tuple,
    relay: gl.tuple, C: gl.constexpr,
) -> tuple:  # fmt: skip
    """For sums [64, 256], which would not fit the registers twice. Half of the total waits in the
    output's buffer, in the order in which threads hold it."""
    first, last, part_steps = span
    parked = ring[6]._reinterpret(gl.float32, [8192], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    low, high = _flat_halves(take_over(empty, first, *relay)[0])
    for step in range(first, last, part_steps):
        if step > 0:
            _await_output()
            parked.store(high)
        count = gl.minimum(part_steps, last - step)
        part, stage, phase = _float_part(ring, stage, phase, count, empty, C)
        more, high = _flat_halves(part[0])
        low += more
        if step > 0:
            high += parked.load(high.type.layout)
    high += 0.0  # Every other total starts from zero, which turns -0 into 0.
    total = gl.join(low, high).reshape(16, 4, 8, 4, 2, 2, 2).permute(1, 4, 2, 6, 0, 3, 5)
    return (gl.convert_layout(total.reshape(64, 256), empty[0].type.layout, True),), stage, phase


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
    # Tells the compiler what it cannot see through the offset and the halving: stores can be wide.
    columns = column // 8 * 8 + gl.arange(0, y.shape[0], gl.SliceLayout(1, y.type.layout))[:, None]
    rows = gl.arange(0, BM, gl.SliceLayout(0, y.type.layout))[None, :]
    out = Y + (part * M + row).to(gl.int64) * width + (rows * width + columns)
    live = (row + rows < M) & (columns < width)
    gl.store(out, y, live)


@gluon.jit
def _store_stacked(
    total: gl.tensor, Y: gl.tensor, column: gl.tensor, M: gl.tensor, N: gl.tensor,
    epilogue: gl.tuple,
) -> None:  # fmt: skip
    """`total` has each part of 16 columns times each part of x. Add those that match, in order."""
    PARTS: gl.constexpr = total.shape[0] // 16
    ROWS: gl.constexpr = total.shape[1] // PARTS
    OWN: gl.constexpr = gl.BlockedLayout([1, PARTS * PARTS], [32, 1], [gl.num_warps(), 1], [0, 1])
    pairs = total.reshape(PARTS, 16, ROWS, PARTS).permute(2, 1, 0, 3)
    pairs = gl.convert_layout(pairs.reshape(ROWS * 16, PARTS * PARTS), OWN)
    bits = pairs.to(gl.int32, bitcast=True)  # The compiler drops additions of an integer zero.
    pair = gl.arange(0, PARTS * PARTS, gl.SliceLayout(0, OWN))[None, :]
    y = gl.zeros([ROWS * 16], gl.float32, gl.SliceLayout(1, OWN))
    for part in gl.static_range(PARTS):
        y += gl.sum(gl.where(pair == part * (PARTS + 1), bits, 0), 1).to(gl.float32, bitcast=True)
    place = gl.arange(0, ROWS * 16, gl.SliceLayout(1, OWN))
    rows, columns = place // 16, column + place % 16
    y = finish(y, columns, columns < N, epilogue)
    gl.store(Y + rows * N + columns, y, (rows < M) & (columns < N))


@gluon.jit
def _multiply(
    ring: gl.tuple, work: gl.tuple, output: gl.tuple, consumer: gl.constexpr, C: gl.constexpr
) -> None:
    M, N, steps, _, part_steps = work[:5]
    Y, Out, epilogue, slots = output
    ROWS: gl.constexpr = min(ring[0].shape[1], 256)
    DEPTH: gl.constexpr = 256 // ring[0].dtype.primitive_bitwidth
    MMA: gl.constexpr = gl.NVMMADistributedLayout(
        [2 if C.SYNC else 3, 0], [gl.num_warps(), 1], [16, 8] if C.SYNC else [16, ROWS, DEPTH]
    )
    slot = gl.program_id(0) * C.CONSUMERS + consumer
    relay = slots, slot - C.CONSUMERS
    stage, phase = gl.to_tensor(0), gl.to_tensor(0)
    for turn in range(turns(work)):
        row, column, part, first, last = locate(turn, work, C.BM, C.BN * C.CONSUMERS)
        column += consumer * C.BN
        span, empty = (first, last, part_steps), zeros(ring, MMA, C.BN)
        if not C.SERIAL:
            totals = take_over(empty, first, *relay)
            totals, stage, phase = _float_part(ring, stage, phase, last - first, totals, C)
        elif C.BM == 256:
            totals, stage, phase = _add_tall_parts(ring, stage, phase, span, empty, relay, C)
        else:
            totals, stage, phase = _add_parts(ring, stage, phase, span, empty, relay, C)
        if slots[0] is not None and last < steps:
            hand_on(totals, slots, slot)
        elif C.STACK > 1:
            _store_stacked(totals[0], Y, column // C.STACK, M, N // C.STACK, epilogue)
        elif Out is not None:
            _send(totals, ring[6], Out, row, column, N, epilogue)
        else:
            for i in gl.static_range(len(totals)):
                place = row + i * ring[0].shape[1], column, part
                _store(totals[i], Y, place, M, N, epilogue, C)
    if Out is not None:
        tma.store_wait(0)


@gluon.constexpr_function
def _ring_shape(count: int, shape: list[int]) -> list[int]:
    return [count, *shape]


@gluon.jit
def stages(source: tma.tensor_descriptor, C: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(
        source.dtype, _ring_shape(C.STAGES, source.block_shape), source.layout
    )


@gluon.jit(do_not_specialize=["M", "steps", "job_steps", "part_steps", "jobs", "grain", "early"])
def _kernel(
    X: tma.tensor_descriptor, Codes: tma.tensor_descriptor, Scales: tma.tensor_descriptor,
    weight: gl.tuple, Lines: tma.tensor_descriptor, Y: gl.tensor,
    Out: tma.tensor_descriptor, epilogue: gl.tuple, M: gl.tensor, N: gl.tensor,
    steps: gl.tensor, job_steps: gl.tensor, part_steps: gl.tensor, jobs: gl.tensor,
    grain: gl.tensor, Slots: gl.tensor, ready: gl.tensor, early: gl.tensor, C: gl.constexpr,
    ARCH: gl.constexpr,
) -> None:  # fmt: skip
    """Without `Scales`, the codes are the bytes of an FP8 weight. Stream-K has a `grain`."""
    # Eight-bit inputs are padded already, so their last tile need not back up.
    work = (M, N, steps, job_steps, part_steps, jobs, None if Lines is None else M, grain)
    sources, ahead = (X, Codes, Scales, Lines), (early, weight)
    if not C.SYNC:
        _prefetch(ahead, sources, work, C)
    touch_scale(epilogue)
    CHUNKS: gl.constexpr = C.BM // X.block_shape[0]
    xs = gl.allocate_shared_memory(X.dtype, _ring_shape(C.STAGES * CHUNKS, X.block_shape), X.layout)
    full, empty = barriers(C.STAGES, 1), barriers(C.STAGES, C.CONSUMERS)
    lines = xs
    if Lines is not None:
        SHAPE: gl.constexpr = _ring_shape(C.STAGES * LINES, Lines.block_shape)
        lines = gl.allocate_shared_memory(Lines.dtype, SHAPE, Lines.layout)
    rings: gl.tuple = ()
    for _consumer in gl.static_range(C.CONSUMERS):
        codes = stages(Codes, C)
        buffer = xs
        if Out is not None:
            buffer = gl.allocate_shared_memory(
                Out.dtype, _ring_shape(CHUNKS, Out.block_shape), Out.layout
            )
        elif C.SERIAL and C.BM == 256:
            buffer = gl.allocate_shared_memory(X.dtype, [1, C.BM, C.BN], X.layout)
        scales = codes if Scales is None else stages(Scales, C)
        rings += ((xs, codes, scales, full, empty, lines, buffer),)
    relay = (Slots,)
    if Slots is not None:
        relay = Slots, ready, barriers(1, C.CONSUMERS).index(0), barriers(1, 1).index(0)  # type: ignore[assignment]
    output = Y, Out, epilogue, relay
    if C.CONSUMERS == 1:
        gl.warp_specialize(
            [
                (_multiply, (rings[0], work, output, 0, C)),
                (_assist, (sources, rings, ahead, work, relay, 0, C)),
                (_assist, (sources, rings, ahead, work, relay, 1, C)),
                (_assist, (sources, rings, ahead, work, relay, 2, C)),
                (_assist, (sources, rings, ahead, work, relay, 3, C)),
            ],
            [1, 1, 1, 1],
            [24, 24, 24, 24],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (rings[0], work, output, 0, C)),
                (_multiply, (rings[1], work, output, 1, C)),
                (_assist, (sources, rings, ahead, work, relay, 0, C)),
                (_assist, (sources, rings, ahead, work, relay, 1, C)),
                (_assist, (sources, rings, ahead, work, relay, 2, C)),
            ],
            [4, 1, 1, 1],
            [240, 24, 24, 24],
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
    SYNC: gl.constexpr
    FEEDERS: gl.constexpr
    STACK: gl.constexpr


@cache
def _constants(tile: Tile, serial: bool, glu: str | None, fp8: bool, narrow: bool) -> _Constants:
    count = fp8_stages(tile, narrow) if fp8 else tile.stages
    values: tuple[int, ...] = tile.consumers, tile.columns // tile.consumers, tile.blocks, count
    values += tile.rows, tile.preload and not fp8
    values += tile.sync, 2 if tile.sync else 1, tile.stack
    return _Constants(*map(gl.constexpr, (tile.partial, serial, glu, *values)))


def multiply(
    x: Tensor | QuantizedInputs, stored: tuple[Tensor, ...], epilogue: Epilogue, out: Tensor,
    part_steps: int, tile: Tile, glu: str | None = None,
) -> None:  # fmt: skip
    """Fill `out`: the result [M, N], its FP32 parts if `tile.partial`, or its GLU [M, N / 2]."""
    (m, k), n = x.shape, out.shape[-1] * (2 if glu else 1)
    if (stack := tile.stack) > 1:
        x, n, k = x.view(m * stack, -1), n * stack, k // stack  # type: ignore[union-attr]
        stored = tuple(words.view(len(words) * stack, -1) for words in stored)
    depth, fp8 = tile.depth, len(stored) == 1
    steps, part_steps = ceil_div(k, depth), part_steps * STEP // depth
    job_steps = part_steps if tile.partial else steps
    jobs = ceil_div(m, tile.rows) * ceil_div(n, tile.columns) * ceil_div(steps, job_steps)
    programs = min(jobs, card(x.device).processors * tile.resident)
    relay: tuple[Any, ...] = None, None, None
    if tile.stream:
        grain = part_steps if steps > part_steps else STREAM_STEPS * STEP // depth
        # No more programs than shorten the longest share: those in step with each other share x.
        grains = jobs * ceil_div(steps, grain)
        programs = ceil_div(grains, ceil_div(grains, card(x.device).processors))
        size = programs * (tile.rows * tile.columns + 32)
        relay = grain, out.new_empty(size, dtype=torch.float32), READY
    step_bytes = tile.columns * depth * (16 if fp8 else 9) // 16
    early = (PACED_BYTES if tile.sync else PREFETCH_BYTES) // (programs * step_bytes)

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
        weight = source(stored[0], 1, STEP), None, stored[:1]
    else:
        weight = source(stored[0], 16, 2 * depth), source(stored[1], 16, depth // 4), stored
    height = tile.rows & -tile.rows  # of a chunk
    # TMA needs each row of the output to start on a 16-byte boundary.
    staged = tile.staged and not (tile.partial or glu or n % 8)
    target = describe(out, [height, tile.columns // tile.consumers]) if staged else None
    launch(
        _kernel, (programs,), x.device,
        describe(rows, [height, depth]), *weight, lines, out, target, tuple(epilogue),
        m, n, steps, job_steps, part_steps, jobs, *relay, min(early, job_steps),
        C=_constants(tile, job_steps > part_steps, glu, fp8, lines is not None),
        num_warps=tile.warps // tile.consumers, maxnreg=tile.registers,
    )  # fmt: skip
