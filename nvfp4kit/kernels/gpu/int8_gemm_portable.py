"""The INT8 matmul on `mma.sync`: for few rows or tokens, and for every card but sm_90.

It is written a thread at a time. In each turn, each of a program's warps takes one step along K.
At the end they add their sums, so split-K needs no second kernel.

A turn's operands come through rings in shared memory, since a thread's own words are scattered. A
stream is a ring, the addresses of its first turn, their stride from turn to turn, their offsets
along K, and the end of those offsets.

A tile has V groups of 16 rows. A thread loads V neighbouring words at once, so quad q has rows
g to g + V - 1 of group qV / 8, from g = qV mod 8, and the eight rows further on.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from nvfp4kit.kernels.gpu import int8, moe_tile
from nvfp4kit.kernels.gpu.hopper import load_rows
from nvfp4kit.kernels.gpu.int8 import BK
from nvfp4kit.kernels.gpu.launch import await_inputs, execute

_MMA = gl.constexpr(
    "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32"
    " {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
)
_MMA_OPERANDS = gl.constexpr("=r," * 4 + "r," * 9 + "r")


@gluon.jit
def _apart(x: gl.tensor, like: gl.tensor) -> tuple:
    """The columns of x."""
    if x.shape[1] == 1:
        return (gl.convert_layout(x.reshape(x.shape[0]), like.type.layout, True),)
    else:
        low, high = x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()
        return _apart(low, like) + _apart(high, like)


@gluon.jit
def _together(xs: gl.tuple) -> gl.tensor:
    """As the columns of one tensor."""
    if len(xs) == 1:
        return xs[0].reshape(xs[0].shape[0], 1)
    else:
        both = gl.join(_together(xs[: len(xs) // 2]), _together(xs[len(xs) // 2 :]))
        return both.permute(0, 2, 1).reshape(both.shape[0], len(xs))


@gluon.jit
def _own(x: gl.tensor, thread: gl.tensor) -> tuple:
    """Each thread's elements of x, whose leading axes count the threads."""
    COUNT: gl.constexpr = x.numel // thread.numel
    ROWS: gl.constexpr = gl.BlockedLayout([1, COUNT], [32, 1], [gl.num_warps(), 1], [1, 0])
    return _apart(gl.set_auto_layout(x.reshape(thread.numel, COUNT), ROWS), thread)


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


@gluon.jit
def _weights(stage: gl.shared_memory_descriptor, thread: gl.tensor) -> tuple:
    """V words for each of the step's runs of eight."""
    W: gl.constexpr = gl.num_warps()
    V: gl.constexpr = stage.shape[0] // W // 4
    words = stage.load(gl.AutoLayout()).reshape(V, W, 4, stage.shape[1] // 8, 8 // V, V)
    return _own(words.permute(1, 0, 4, 2, 3, 5), thread)


@gluon.jit
def _decode(
    codes: gl.tuple, pairs: gl.tuple, v: gl.constexpr, factors: gl.tuple, APART: gl.constexpr
) -> tuple:
    """A step of weights. With APART, the positive ones and the magnitudes of the negative ones."""
    tile: gl.tuple = ()
    negative: gl.tuple = ()
    for i in gl.static_range(8):
        if i % 4 == 0:
            tables = int8.tables(pairs[v], factors[2 * v : 2 * v + 2], i // 4)
        if APART:
            found = int8.look_up_apart(codes[i * len(pairs) + v], tables)
            tile, negative = tile + found[:2], negative + found[2:]
        else:
            upper, lower = int8.look_up(codes[i * len(pairs) + v], tables)
            tile += (upper ^ -0x7F7F7F80, lower ^ -0x7F7F7F80)  # This takes off the 128.
    return tile, negative


@gluon.jit
def _dot(tile: gl.tuple, x: gl.tuple) -> tuple:
    zero = x[0] * 0
    sums = zero, zero, zero, zero
    for i in gl.static_range(4):
        given = tile[4 * i : 4 * i + 4] + x[2 * i : 2 * i + 2] + sums
        sums = gl.inline_asm_elementwise(
            _MMA, _MMA_OPERANDS, given, (gl.int32, gl.int32, gl.int32, gl.int32), False, 1
        )
    return sums


@gluon.jit
def _read(streams: gl.tuple, turn: gl.tensor, thread: gl.tensor, C: gl.constexpr) -> tuple:
    """A thread's block scales, codes, words of x, and multiples."""
    W: gl.constexpr = gl.num_warps()
    RUNS: gl.constexpr = C.BM // 8
    stage = turn % C.STAGES
    pairs = _weights(streams[3][0].index(stage), thread)
    codes = _weights(streams[2][0].index(stage), thread)
    x = streams[0][0].index(stage).load(gl.AutoLayout()).reshape(RUNS, 8, W, 2, 4, 4)
    line = streams[1][0].index(stage).load(gl.AutoLayout()).reshape(W, 1, RUNS, 4, 2)
    line = line.broadcast_to(W, 8, RUNS, 4, 2).permute(0, 1, 3, 2, 4)
    return pairs, codes, _own(x.permute(2, 1, 4, 0, 3, 5), thread), _own(line, thread)


@gluon.jit
def _add_step(totals: gl.tuple, held: gl.tuple, factors: gl.tuple) -> tuple:
    """Eight rows leave the tensor cores idle, so a second product is quicker than joining the
    positive and the negative weights."""
    pairs, codes, x, multiples = held
    sums: gl.tuple = ()
    for v in gl.static_range(len(pairs)):
        tile, negative = _decode(codes, pairs, v, factors, len(x) == 8)
        for n in gl.static_range(len(x) // 8):
            more = _dot(tile, x[8 * n : 8 * n + 8])
            if len(negative) > 0:
                less = _dot(negative, x)
                more = more[0] - less[0], more[1] - less[1], more[2] - less[2], more[3] - less[3]
            for i in gl.static_range(4):
                sums += (totals[len(sums)] + more[i] * multiples[2 * n + i % 2],)
    return sums


@gluon.jit(do_not_specialize=["M"])
def kernel(
    X: gl.tensor, Lines: gl.tensor, weight: gl.tuple, plan: gl.tuple, vectors: gl.tuple,
    output: gl.tuple, M: gl.tensor, N: gl.tensor, K: gl.tensor, height: gl.tensor,
    G: gl.constexpr, C: gl.constexpr, ARCH: gl.constexpr,
) -> None:  # fmt: skip
    """X has `height` rows, padding included. A layer waits only for x: see `int8.await_rows`."""
    W: gl.constexpr = gl.num_warps()
    V: gl.constexpr = C.BN // 16
    RUNS: gl.constexpr = C.BM // 8
    thread = gl.arange(0, 32 * W, gl.BlockedLayout([1], [32], [W], [0]))
    tiles_n, steps, quad = gl.cdiv(N, C.BN), gl.cdiv(K, BK), thread // 4 % 8
    tile, tile_n, turns = gl.program_id(0) // tiles_n, gl.program_id(0) % tiles_n, gl.cdiv(steps, W)
    if plan[4] is not None:
        await_inputs(ARCH)
    expert, first, count = int8.locate(plan, tile, M, C.BM)
    if plan[4] is not None and count <= 0:
        return
    Steps, place = weight[2] + expert.to(gl.int64) * N, (expert, tile_n, N)
    weights = (
        _weight_stream(_ring(4 * V * W, 64, 8, 4, C), weight[0], 2 * K, place, G),
        _weight_stream(_ring(4 * V * W, 8, 1, 1, C), weight[1], gl.cdiv(K, 32) * 8, place, G),
    )
    group = moe_tile.weight_rows(quad * V // 8, tile_n, gl.cdiv(N, 16), V, G.GLU)
    row_steps: gl.tuple = ()
    for i in gl.static_range(2 * V):
        row = group * 16 + quad * V % 8 + i // 2 + i % 2 * 8
        row_steps += (gl.load(Steps + gl.minimum(row, N - 1)),)
    for turn in range(gl.minimum(turns, C.STAGES)):
        _request(weights, turn)
    streams = _input_streams(X, Lines, height, steps, (plan, first, count), C) + weights
    LANES: gl.constexpr = 16 if V > 1 else 8
    SUMS: gl.constexpr = gl.BlockedLayout([W, 1, 1], [1, LANES, 32 // LANES], [1, 1, W], [1, 2, 0])
    inside = gl.arange(0, C.BN, gl.SliceLayout(1, gl.SliceLayout(0, SUMS)))[:, None]
    places = gl.arange(0, C.BM, gl.SliceLayout(0, gl.SliceLayout(0, SUMS)))[None, :]
    rows = moe_tile.weight_rows(inside, tile_n, N, C.BN, G.GLU)
    pairs, row_step = int8.pairs_at(plan, first, count, places).to(gl.int32), gl.load(Steps + rows)
    if ARCH >= 90 and plan[4] is None:
        execute("griddepcontrol.wait; griddepcontrol.launch_dependents;")
    for turn in range(C.STAGES):
        if turn < turns:
            _request(streams[:2], turn)
        async_copy.commit_group()
    units = gl.load(Lines + pairs // plan[3], places < count).to(gl.float32, bitcast=True)
    scale, bias = moe_tile.scale_and_bias(vectors, expert, rows, N, True)
    factors: gl.tuple = ()
    totals: gl.tuple = ()
    for i in gl.static_range(2 * V):
        factors += (int8.row_factor(row_steps[i]),)
    for _ in gl.static_range(4 * V * RUNS):
        totals += (thread * 0,)
    for turn in range(turns):
        async_copy.wait_group(C.STAGES - 1)
        held = _read(streams, turn, thread, C)
        if turn + C.STAGES < turns:
            _request(streams, turn + C.STAGES)
        async_copy.commit_group()
        totals = _add_step(totals, held, factors)
    async_copy.wait_group(0)
    # The axes are (warp, group, quad, t, v, run, half, token).
    total = _together(totals).reshape(W, V, 8 // V, 4, V, RUNS, 2, 2)
    total = total.permute(0, 1, 6, 2, 4, 5, 3, 7).reshape(W, C.BN, C.BM)
    y = gl.sum(gl.convert_layout(total, SUMS), 0).to(gl.float32)
    y = (y * units * scale * row_step + bias).to(C.DTYPE)
    up = y
    if G.GLU:
        y, up = y.reshape(2, C.BN // 2, C.BM).permute(1, 2, 0).split()
    int8.store_tile(y, up, output, plan, first, count, tile_n, N, G)
