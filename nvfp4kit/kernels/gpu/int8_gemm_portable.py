"""The INT8 matmul on `mma.sync` for any card: experts with few tokens, and layers but on sm_90.

int8_steps.py has its arithmetic. A turn's operands come through rings in shared memory, since a
thread's own words are scattered. A stream is a ring, the addresses of its first turn, their stride
from turn to turn, their offsets along K, and the end of those offsets.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from nvfp4kit.kernels.gpu import int8, int8_steps, moe_tile
from nvfp4kit.kernels.gpu.hopper import load_rows
from nvfp4kit.kernels.gpu.int8 import BK
from nvfp4kit.kernels.gpu.launch import await_inputs


@gluon.jit
def _ring(
    ROWS: gl.constexpr, WORDS: gl.constexpr, RUN: gl.constexpr, PHASES: gl.constexpr,
    C: gl.constexpr,
) -> gl.shared_memory_descriptor:  # fmt: skip
    """Runs of words change places from row to row, against bank conflicts."""
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(RUN, 1, PHASES, [1, 0])
    return gl.allocate_shared_memory(gl.int32, [C.STAGES, ROWS, WORDS], LAYOUT)


@gluon.jit
def _indices(ring: gl.shared_memory_descriptor, RUN: gl.constexpr) -> tuple:
    """The rows and columns of a stage, for copies of RUN words."""
    LANES: gl.constexpr = min(ring.shape[2] // RUN, 32)
    ALONG: gl.constexpr = min(ring.shape[2] // RUN // LANES, gl.num_warps())
    LAYOUT: gl.constexpr = gl.BlockedLayout(
        [1, RUN], [32 // LANES, LANES], [gl.num_warps() // ALONG, ALONG], [1, 0]
    )
    rows = gl.arange(0, ring.shape[1], gl.SliceLayout(1, LAYOUT))
    return rows[:, None], gl.arange(0, ring.shape[2], gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def _weight_stream(
    ring: gl.shared_memory_descriptor, Words: gl.tensor, width: gl.tensor, place: gl.tuple,
    G: gl.constexpr,
) -> tuple:  # fmt: skip
    """A stage has a row for each (group, warp, t)."""
    expert, tile_n, N = place
    EACH: gl.constexpr = 4 * gl.num_warps()
    rows, columns = _indices(ring, 4)
    group = moe_tile.weight_rows(rows // EACH, tile_n, gl.cdiv(N, 16), ring.shape[1] // EACH, G.GLU)
    at = rows % EACH * ring.shape[2] + columns
    Words += (expert.to(gl.int64) * (N // 16) + group) * width + at
    return ring, Words, EACH * ring.shape[2], at, width


@gluon.jit
def _input_streams(
    X: gl.tensor, Lines: gl.tensor, height: gl.tensor, steps: gl.tensor, place: gl.tuple,
    C: gl.constexpr,
) -> tuple:  # fmt: skip
    """Of x's codes and multiples."""
    W: gl.constexpr = gl.num_warps()
    plan, first, count = place
    xs, lines = _ring(C.BM, 32 * W, 16, 2, C), _ring(W, C.BM, 1, 1, C)
    places, words = _indices(xs, 4)
    X += (
        (int8.pairs_at(plan, first, count, places).to(gl.int32) // plan[3]).to(gl.int64)
        * steps
        * 32
    )
    warps, tokens = _indices(lines, 1)
    Lines += int8.pairs_at(plan, first, count, tokens).to(gl.int32) // plan[3]
    at, end = warps // C.RUN * 2 * height, gl.cdiv(steps, C.RUN) * 2 * height
    return (
        (xs, X + words, 32 * W, words, gl.where(places < count, steps * 32, 0)),
        (
            lines,
            Lines + 2 * height + at,
            W // C.RUN * 2 * height,
            at,
            gl.where(tokens < count, end, 0),
        ),
    )


@gluon.jit
def _request(streams: gl.tuple, turn: gl.tensor) -> None:
    for i in gl.static_range(len(streams)):
        ring, Words, stride, at, end = streams[i]
        stage, done = ring.index(turn % ring.shape[0]), turn * stride
        load_rows(stage, Words + done, at < end - done)


@gluon.jit(do_not_specialize=["M"])
def kernel(
    X: gl.tensor, Lines: gl.tensor, weight: gl.tuple, plan: gl.tuple, vectors: gl.tuple,
    output: gl.tuple, M: gl.tensor, N: gl.tensor, K: gl.tensor, height: gl.tensor,
    G: gl.constexpr, C: gl.constexpr, ARCH: gl.constexpr,
) -> None:  # fmt: skip
    """X has `height` rows, padding included."""
    ROWS: gl.constexpr = C.BN // 4 * gl.num_warps()
    tiles_n, steps = gl.cdiv(N, C.BN), gl.cdiv(K, BK)
    tile, tile_n = gl.program_id(0) // tiles_n, gl.program_id(0) % tiles_n
    await_inputs(ARCH)
    expert, first, count = int8.locate(plan, tile, M, C.BM)
    if plan[4] is not None and count <= 0:
        return
    own, turns = (expert, tile_n, N), gl.cdiv(steps, gl.num_warps())
    weights = (
        _weight_stream(_ring(ROWS, 64, 8, 4, C), weight[0], 2 * K, own, G),
        _weight_stream(_ring(ROWS, 8, 1, 1, C), weight[1], gl.cdiv(K, 32) * 8, own, G),
    )
    for turn in range(gl.minimum(turns, C.STAGES)):
        _request(weights, turn)
    streams = _input_streams(X, Lines, height, steps, (plan, first, count), C) + weights
    for turn in range(C.STAGES):
        if turn < turns:
            _request(streams[:2], turn)
        async_copy.commit_group()
    place = expert, first, count, tile_n, N
    totals, factors, ending = int8_steps.begin(weight[2], Lines, plan, vectors, place, G, C)
    for turn in range(turns):
        async_copy.wait_group(C.STAGES - 1)
        stage: gl.tuple = ()
        for i in gl.static_range(len(streams)):
            stage += (streams[i][0].index(turn % C.STAGES),)
        held = int8_steps.read(*stage, C)
        if turn + C.STAGES < turns:
            _request(streams, turn + C.STAGES)
        async_copy.commit_group()
        totals = int8_steps.add_step(totals, held, factors)
    async_copy.wait_group(0)
    int8_steps.finish(totals, ending, plan, output, place, G, C)
