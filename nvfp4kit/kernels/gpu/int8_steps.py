"""The arithmetic of the INT8 matmuls on `mma.sync`, written a thread at a time.

In each turn, each of a program's W warps takes one step along K. At the end they add their sums, so
split-K needs no second kernel.

A tile has V groups of 16 rows. A thread loads V neighbouring words at once, so quad q has rows
g to g + V - 1 of group qV / 8, from g = qV mod 8, and the eight rows further on.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nvfp4kit.kernels.gpu import int8, moe_tile
from nvfp4kit.kernels.gpu.hopper import threads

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
def _weights(stage: gl.shared_memory_descriptor, V: gl.constexpr) -> tuple:
    """V words for each of the step's runs of eight."""
    W: gl.constexpr = gl.num_warps()
    words = stage.load(gl.AutoLayout()).reshape(V, W, 4, stage.numel // (32 * V * W), 8 // V, V)
    return _own(words.permute(1, 0, 4, 2, 3, 5), threads())


@gluon.jit
def read(
    xs: gl.shared_memory_descriptor, lines: gl.shared_memory_descriptor,
    codes: gl.shared_memory_descriptor, scales: gl.shared_memory_descriptor, C: gl.constexpr,
) -> tuple:  # fmt: skip
    """A thread's share of a turn. The weight's words are in the order (group, warp, t). Warps may
    share a line of multiples."""
    W: gl.constexpr = gl.num_warps()
    RUNS: gl.constexpr = C.BM // 8
    pairs, words = _weights(scales, C.BN // 16), _weights(codes, C.BN // 16)
    x = xs.load(gl.AutoLayout()).reshape(RUNS, 8, W, 2, 4, 4).permute(2, 1, 4, 0, 3, 5)
    line = lines.load(gl.AutoLayout()).reshape(lines.shape[0], 1, RUNS, 4, 2)
    line = line.broadcast_to(lines.shape[0], 8 * W // lines.shape[0], RUNS, 4, 2)
    return pairs, words, _own(x, threads()), _own(line.permute(0, 1, 3, 2, 4), threads())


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
def add_step(totals: gl.tuple, held: gl.tuple, factors: gl.tuple) -> tuple:
    """Few rows leave the tensor cores idle, so a second product is quicker than joining the
    positive and the negative weights."""
    pairs, codes, x, multiples = held
    sums: gl.tuple = ()
    for v in gl.static_range(len(pairs)):
        tile, negative = _decode(codes, pairs, v, factors, len(x) <= 16)
        for n in gl.static_range(len(x) // 8):
            rows = x[8 * n : 8 * n + 8]
            more = _dot(tile, rows)
            if len(negative) > 0:
                less = _dot(negative, rows)
                more = more[0] - less[0], more[1] - less[1], more[2] - less[2], more[3] - less[3]
            for i in gl.static_range(4):
                sums += (totals[len(sums)] + more[i] * multiples[2 * n + i % 2],)
    return sums


@gluon.jit
def begin(
    Steps: gl.tensor, Units: gl.tensor, plan: gl.tuple, vectors: gl.tuple, place: gl.tuple,
    G: gl.constexpr, C: gl.constexpr,
) -> tuple:  # fmt: skip
    """A thread's empty sums, its row factors, and the vectors for `finish`."""
    W: gl.constexpr = gl.num_warps()
    V: gl.constexpr = C.BN // 16
    LANES: gl.constexpr = 16 if V > 1 else 8
    SUMS: gl.constexpr = gl.BlockedLayout([W, 1, 1], [1, LANES, 32 // LANES], [1, 1, W], [1, 2, 0])
    expert, first, count, tile_n, N = place
    Steps += expert.to(gl.int64) * N
    quad = threads() // 4 % 8
    group = moe_tile.weight_rows(quad * V // 8, tile_n, gl.cdiv(N, 16), V, G.GLU)
    row_steps: gl.tuple = ()
    for i in gl.static_range(2 * V):
        row = group * 16 + quad * V % 8 + i // 2 + i % 2 * 8
        row_steps += (gl.load(Steps + gl.minimum(row, N - 1)),)
    inside = gl.arange(0, C.BN, gl.SliceLayout(1, gl.SliceLayout(0, SUMS)))[:, None]
    places = gl.arange(0, C.BM, gl.SliceLayout(0, gl.SliceLayout(0, SUMS)))[None, :]
    rows = moe_tile.weight_rows(inside, tile_n, N, C.BN, G.GLU)
    pairs, row_step = int8.pairs_at(plan, first, count, places).to(gl.int32), gl.load(Steps + rows)
    units = gl.load(Units + pairs // plan[3], places < count).to(gl.float32, bitcast=True)
    scale, bias = moe_tile.scale_and_bias(vectors, expert, rows, N, True)
    factors: gl.tuple = ()
    totals: gl.tuple = ()
    for i in gl.static_range(2 * V):
        factors += (int8.row_factor(row_steps[i]),)
    for _ in gl.static_range(V * C.BM // 2):
        totals += (quad * 0,)
    return totals, factors, (units, scale, row_step, bias)


@gluon.jit
def finish(
    totals: gl.tuple, vectors: gl.tuple, plan: gl.tuple, output: gl.tuple, place: gl.tuple,
    G: gl.constexpr, C: gl.constexpr,
) -> None:  # fmt: skip
    W: gl.constexpr = gl.num_warps()
    V: gl.constexpr = C.BN // 16
    units, scale, row_step, bias = vectors
    # The axes are (warp, group, quad, t, v, run, half, token).
    total = _together(totals).reshape(W, V, 8 // V, 4, V, C.BM // 8, 2, 2)
    total = total.permute(0, 1, 6, 2, 4, 5, 3, 7).reshape(W, C.BN, C.BM)
    y = gl.sum(gl.convert_layout(total, units.type.layout.parent), 0).to(gl.float32)
    y = (y * units * scale * row_step + bias).to(C.DTYPE)
    up = y
    if G.GLU:
        y, up = y.reshape(2, C.BN // 2, C.BM).permute(1, 2, 0).split()
    int8.store_tile(y, up, output, plan, *place[1:], G)
