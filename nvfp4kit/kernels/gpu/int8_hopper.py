"""The consumer's loops for eight-bit inputs on sm_90. gemm_hopper.py has the rest of the kernel."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from nvfp4kit.kernels.gpu.hopper import advance, tile_of
from nvfp4kit.kernels.gpu.int8 import as_tile, decode, row_factor

LINES = gl.constexpr(3)  # of x's scales, in each stage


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
def _seen_as(
    tile: gl.shared_memory_descriptor, WIDTH: gl.constexpr, PHASES: gl.constexpr
) -> gl.shared_memory_descriptor:
    """With a row for each (group, t). Four phases make run i of eight words read as run i ^ t."""
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(8, 1, PHASES, [1, 0])
    return tile._reinterpret(gl.int32, [tile.numel // WIDTH, WIDTH], LAYOUT)


@gluon.jit
def row_factors(
    Steps: gl.tensor, column: gl.tensor, N: gl.tensor, BN: gl.constexpr, GLU: gl.constexpr
) -> tuple:
    """Of rows g and g + 8 in a consumer's tile. For a GLU that has gate rows above up rows."""
    LAYOUT: gl.constexpr = _quad_layout(BN // 16, gl.num_warps(), 8)
    inside = gl.arange(0, BN // 4, gl.SliceLayout(1, LAYOUT))[:, None] // 4 * 16
    inside += gl.arange(0, 8, gl.SliceLayout(0, LAYOUT))[None, :]
    if GLU is None:
        rows = column + inside
    else:
        rows = column // 2 + inside % (BN // 2) + inside // (BN // 2) * (N // 2)
    upper, lower = Steps + gl.minimum(rows, N - 1), Steps + gl.minimum(rows + 8, N - 1)
    return row_factor(upper), row_factor(lower)


@gluon.jit
def _decode(ring: gl.tuple, stage: gl.tensor, phase: gl.tensor, factors: gl.tuple) -> tuple:
    mbarrier.wait(ring[3].index(stage), phase)
    pairs = _seen_as(ring[2].index(stage), 8, 1).load(factors[0].type.layout)
    stored = _seen_as(ring[1].index(stage), 64, 4)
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
def _line(ring: gl.tuple, stage: gl.tensor, LINE: gl.constexpr, MMA: gl.constexpr) -> gl.tensor:
    """A number for each row of x: its unit, or for INT8 its ratio (1) or its multiple (2)."""
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    line = ring[5].index(stage * LINES + LINE)
    line = line._reinterpret(gl.int32, [line.numel], PLAIN).slice(0, ring[0].shape[1])
    return line.load(gl.SliceLayout(0, MMA))[None, :]


@gluon.jit
def _start_step(ring: gl.tuple, stage: gl.tensor, halves: gl.tuple, total: gl.tensor) -> gl.tensor:
    MMA: gl.constexpr = total.type.layout
    total *= _line(ring, stage, 1, MMA)
    for j in gl.static_range(2):
        tile = gl.convert_layout(as_tile(halves[j]), gl.DotOperandLayout(0, MMA, 4), True)
        x = ring[0].index(stage).slice(64 * j, 64, dim=1).permute((1, 0))
        total = hopper.warpgroup_mma(tile, x, total, is_async=True)
    return total


@gluon.jit
def sum_int8(
    ring: gl.tuple, stage: gl.tensor, phase: gl.tensor, steps: gl.tensor, factors: gl.tuple,
    MMA: gl.constexpr, BN: gl.constexpr,
) -> tuple:  # fmt: skip
    """The sums and their units. A warpgroup decodes the next step under its own multiplies, and
    rescales its sums under another's."""
    BM: gl.constexpr = ring[0].shape[1]
    total = gl.zeros([BN, BM], gl.int32, MMA)
    even, odd = _decode(ring, stage, phase, factors)
    for _ in range(steps - 1):
        running, done = _start_step(ring, stage, (even, odd), total), ring[4].index(stage)
        stage, phase = advance(stage, phase, ring[0])
        even, odd = _decode(ring, stage, phase, factors)
        # This passes at once. Its branch keeps ptxas from moving the next wait above the decoding.
        mbarrier.wait(ring[3].index(stage), phase)
        total = hopper.warpgroup_mma_wait(0, deps=[running])
        mbarrier.arrive(done)
    total = hopper.warpgroup_mma_wait(0, deps=[_start_step(ring, stage, (even, odd), total)])
    total *= _line(ring, stage, 2, MMA)
    units, stage, phase = _end_part(ring, stage, phase, MMA)
    return total, units, stage, phase


@gluon.jit
def _end_part(ring: gl.tuple, stage: gl.tensor, phase: gl.tensor, MMA: gl.constexpr) -> tuple:
    units = _line(ring, stage, 0, MMA).to(gl.float32, bitcast=True)
    mbarrier.arrive(ring[4].index(stage))
    stage, phase = advance(stage, phase, ring[0])
    return units, stage, phase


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
    units, stage, phase = _end_part(ring, stage, phase, MMA)
    return total * units, stage, phase
