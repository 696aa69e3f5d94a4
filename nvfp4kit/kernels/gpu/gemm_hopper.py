"""The warp-specialized NVFP4 and FP8 matmul for sm_90, in Gluon.

It computes W @ x.T, so decoded weights are the tensor core's register operand and eight rows
of x fill a tile. A producer warp fills a ring of shared-memory stages by TMA, which pads every
edge with zeros. The other warps decode half a stage while the tensor cores multiply the half
before it. Programs are persistent: loads for the next tile overlap the output of this one.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from nvfp4kit.kernels.dense import Epilogue
from nvfp4kit.kernels.gpu.decode import decode, expand_scales, widen_fp8
from nvfp4kit.kernels.gpu.hopper import advance, barriers, describe, load_tile, previous
from nvfp4kit.kernels.gpu.launch import card, ceil_div, execute, launch, prefetch
from nvfp4kit.kernels.gpu.split_k import finish, touch_scale
from nvfp4kit.kernels.gpu.tiles import STEP, Tile, fp8_stages

BK = gl.constexpr(STEP)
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
    M, N, steps, job_steps, _, _ = work
    tiles_m, tiles_n = gl.cdiv(M, BM), gl.cdiv(N, BN)
    part, tile = job // (tiles_m * tiles_n), job % (tiles_m * tiles_n)
    # Bands of eight row tiles keep the x that running programs share small enough for L2.
    band, inside = tile // (8 * tiles_n) * 8, tile % (8 * tiles_n)
    height = gl.minimum(tiles_m - band, 8)
    first = part * job_steps
    last = gl.minimum(first + job_steps, steps)
    # TMA is slow to pad, so the last tile backs up over rows that another writes the same bits to.
    row = gl.minimum((band + inside % height) * BM, gl.maximum(M - BM, 0))
    return row, inside // height * BN, part, first, last


@gluon.jit
def _load_stage(
    sources: gl.tuple, ring: gl.tuple, stage: gl.tensor, ready: gl.shared_memory_descriptor,
    row: gl.tensor, column: gl.tensor, step: gl.tensor,
) -> None:  # fmt: skip
    X, Codes, Scales = sources
    BYTES: gl.constexpr = X.block_type.nbytes + Codes.block_type.nbytes
    if Scales is None:
        mbarrier.expect(ready, BYTES)
        load_tile(Codes, [column, step * BK], ready, ring[1].index(stage))
    else:
        mbarrier.expect(ready, BYTES + Scales.block_type.nbytes)
        load_tile(Codes, [column // 16, step * 256], ready, ring[1].index(stage))
        load_tile(Scales, [column // 16, step * 32], ready, ring[2].index(stage))
    load_tile(X, [row, step * BK], ready, ring[0].index(stage))


@gluon.jit
def _feed(
    sources: gl.tuple, ring: gl.tuple, trial: gl.shared_memory_descriptor, work: gl.tuple,
    BN: gl.constexpr,
) -> None:  # fmt: skip
    xs, _, _, full, empty = ring
    BM: gl.constexpr = xs.shape[1]
    stage, phase = gl.to_tensor(0), gl.to_tensor(1)
    for job in range(gl.program_id(0), work[5], gl.num_programs(0)):
        row, column, _part, first, last = _locate(job, work, BM, BN)
        if job == gl.program_id(0):
            # This load may see stale data and is thrown away. It fetches the descriptors while
            # the kernel before still runs. The other warps wait for real data, and so for that
            # kernel too. Only then may the next matmul start, or several would crowd in.
            _load_stage(sources, ring, stage, trial, row, column, first)
            mbarrier.wait(trial, 0)
            execute("griddepcontrol.wait; griddepcontrol.launch_dependents;")
        for step in range(first, last):
            mbarrier.wait(empty.index(stage), phase)
            _load_stage(sources, ring, stage, full.index(stage), row, column, step)
            stage, phase = advance(stage, phase, xs)


@gluon.jit
def _sum_part(
    ring: gl.tuple, stage: gl.tensor, phase: gl.tensor, steps: gl.tensor, MMA: gl.constexpr,
    B: gl.constexpr,
) -> tuple:  # fmt: skip
    xs, codes, scales, full, empty = ring
    FP8: gl.constexpr = codes.dtype == gl.uint8
    GROUPS: gl.constexpr = codes.shape[1] // (16 if FP8 else 1)
    BM: gl.constexpr = xs.shape[1]
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, MMA, 2)
    total = gl.zeros([GROUPS * 16, BM], gl.float32, MMA)
    for step in range(steps):
        mbarrier.wait(full.index(stage), phase)
        if not FP8:
            WORDS: gl.constexpr = _word_layout(GROUPS, B, gl.num_warps(), False)
            PAIRS: gl.constexpr = _word_layout(GROUPS, B, gl.num_warps(), True)
            loaded: gl.tuple = ()
            for i in gl.static_range(8 // B):
                words = codes.index(stage).slice(i * B * 32, B * 32, dim=1).load(WORDS)
                pairs = scales.index(stage).slice(i * B * 4, B * 4, dim=1).load(PAIRS)
                loaded += ((words.reshape(GROUPS, B, 4, 8), pairs),)
        # Each piece has registers of its own, and is decoded again only after the wait that
        # retires its last multiply. That is what keeps this loop free of races.
        for i in gl.static_range(8 // B):
            if FP8:
                raw = codes.index(stage).slice(i * B * 16, B * 16, dim=1).load(OPERAND)
                tile = widen_fp8(raw, xs.dtype)
            else:
                pairs = expand_scales(loaded[i][1], xs.dtype)
                pairs = gl.convert_layout(pairs, gl.SliceLayout(2, loaded[i][0].type.layout), True)
                tile = gl.convert_layout(decode(loaded[i][0], pairs, xs.dtype), OPERAND, True)
            x = xs.index(stage).slice(i * B * 16, B * 16, dim=1).permute((1, 0))
            total = hopper.warpgroup_mma(tile, x, total, is_async=True)
            total = hopper.warpgroup_mma_wait(1, deps=[total])
            if i == 0:
                mbarrier.arrive(empty.index(previous(stage, xs)), pred=step > 0)
        stage, phase = advance(stage, phase, xs)
    total = hopper.warpgroup_mma_wait(0, deps=[total])
    mbarrier.arrive(empty.index(previous(stage, xs)))
    return total, stage, phase


@gluon.jit
def _multiply(
    ring: gl.tuple, work: gl.tuple, Y: gl.tensor, epilogue: gl.tuple, PARTIAL: gl.constexpr,
    SERIAL: gl.constexpr, B: gl.constexpr, BN: gl.constexpr,
) -> None:  # fmt: skip
    M, N, _, _, part_steps, jobs = work
    BM: gl.constexpr = ring[0].shape[1]
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, BM, 16])
    WIDE: gl.constexpr = gl.BlockedLayout([8, 1], [8, 4], [1, gl.num_warps()], [0, 1])
    OUT: gl.constexpr = MMA if PARTIAL or BM <= 16 else WIDE
    stage, phase = gl.to_tensor(0), gl.to_tensor(0)
    for job in range(gl.program_id(0), jobs, gl.num_programs(0)):
        row, column, part, first, last = _locate(job, work, BM, BN)
        if SERIAL:
            total = gl.zeros([BN, BM], gl.float32, MMA)
            for start in range(first, last, part_steps):
                steps = gl.minimum(part_steps, last - start)
                one, stage, phase = _sum_part(ring, stage, phase, steps, MMA, B)
                total += one
        else:
            total, stage, phase = _sum_part(ring, stage, phase, last - first, MMA, B)
        if not PARTIAL:
            own = column + gl.arange(0, BN, gl.SliceLayout(1, MMA))[:, None]
            total = finish(total, own, own < N, epilogue).to(Y.dtype.element_ty)
        columns = column + gl.arange(0, BN, gl.SliceLayout(1, OUT))[:, None]
        rows = gl.arange(0, BM, gl.SliceLayout(0, OUT))[None, :]
        out = Y + (part * M + row).to(gl.int64) * N + (rows * N + columns)
        gl.store(out, gl.convert_layout(total, OUT), mask=(row + rows < M) & (columns < N))


@gluon.jit
def _prefetch(
    Words: gl.tensor, group: gl.tensor, groups: gl.tensor, width: gl.tensor, start: gl.tensor,
    length: gl.tensor, GROUPS: gl.constexpr,
) -> None:  # fmt: skip
    """Ask L2 for `length` elements of each row group, or of each row of an FP8 weight."""
    thread = gl.arange(0, 32 * gl.num_warps(), gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    live = (thread < GROUPS) & (group + thread < groups)
    size = gl.where(live, gl.minimum(length, width - start), 0)
    size *= Words.dtype.element_ty.primitive_bitwidth // 8
    prefetch(Words + (group + thread).to(gl.int64) * width + start, size)


@gluon.jit(do_not_specialize=["M", "steps", "job_steps", "part_steps", "jobs", "ahead"])
def _kernel(
    X: tma.tensor_descriptor, Codes: tma.tensor_descriptor, Scales: tma.tensor_descriptor,
    CodeWords: gl.tensor, ScaleWords: gl.tensor, Y: gl.tensor, epilogue: gl.tuple, M: gl.tensor,
    N: gl.tensor, steps: gl.tensor, job_steps: gl.tensor, part_steps: gl.tensor, jobs: gl.tensor,
    ahead: gl.tensor, PARTIAL: gl.constexpr, SERIAL: gl.constexpr, B: gl.constexpr,
    BN: gl.constexpr, STAGES: gl.constexpr, ARCH: gl.constexpr,
) -> None:  # fmt: skip
    """Without `Scales`, the codes are the bytes of an FP8 weight [N, K]."""
    BM: gl.constexpr = X.block_shape[0]
    GROUPS: gl.constexpr = Codes.block_shape[0]
    WORDS: gl.constexpr = Codes.block_shape[1]
    work = (M, N, steps, job_steps, part_steps, jobs)
    _, column, _, first, _ = _locate(gl.program_id(0), work, BM, BN)
    group, groups = column // (BN // GROUPS), Codes.shape[0]
    _prefetch(CodeWords, group, groups, Codes.shape[1], first * WORDS, ahead * WORDS, GROUPS)
    if Scales is not None:
        _prefetch(ScaleWords, group, groups, Scales.shape[1], first * 32, ahead * 32, GROUPS)
    touch_scale(epilogue)
    xs = gl.allocate_shared_memory(X.dtype, [STAGES, BM, BK], X.layout)
    codes = gl.allocate_shared_memory(Codes.dtype, [STAGES, GROUPS, WORDS], Codes.layout)
    scales = codes
    if Scales is not None:
        scales = gl.allocate_shared_memory(gl.int32, [STAGES, GROUPS, 32], Scales.layout)
    ring = (xs, codes, scales, barriers(STAGES, 1), barriers(STAGES, 1))
    gl.warp_specialize(
        [
            (_multiply, (ring, work, Y, epilogue, PARTIAL, SERIAL, B, BN)),
            (_feed, ((X, Codes, Scales), ring, barriers(1, 1).index(0), work, BN)),
        ],
        [1],
        [24],
    )


def multiply(
    x: Tensor, stored: tuple[Tensor, ...], epilogue: Epilogue, out: Tensor, part_steps: int,
    tile: Tile,
) -> None:  # fmt: skip
    """Fill `out`: the result [M, N], or with `tile.partial` its FP32 parts [parts, M, N]."""
    (m, k), n = x.shape, out.shape[-1]
    steps = ceil_div(k, STEP)
    job_steps = part_steps if tile.partial else steps
    jobs = ceil_div(m, tile.rows) * ceil_div(n, tile.columns) * ceil_div(steps, job_steps)
    programs = min(jobs, card(x.device).processors * tile.resident)
    if len(stored) == 1:
        weight = describe(stored[0], [tile.columns, STEP]), None, stored[0], None
        step_bytes, stages = tile.columns * STEP, fp8_stages(tile)
    else:
        groups = tile.columns // 16
        weight = describe(stored[0], [groups, 256]), describe(stored[1], [groups, 32]), *stored
        step_bytes, stages = tile.columns * STEP * 9 // 16, tile.stages
    ahead = min(job_steps, PREFETCH_BYTES // (programs * step_bytes))
    launch(
        _kernel, (programs,), x.device,
        describe(x, [tile.rows, STEP]), *weight, out, tuple(epilogue),
        m, n, steps, job_steps, part_steps, jobs, ahead,
        PARTIAL=tile.partial, SERIAL=job_steps > part_steps, STAGES=stages, B=tile.blocks,
        BN=tile.columns, num_warps=tile.warps, maxnreg=tile.registers,
    )  # fmt: skip
