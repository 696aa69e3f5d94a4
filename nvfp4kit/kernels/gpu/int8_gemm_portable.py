"""The INT8 matmul on `mma.sync`: for experts with few tokens, and for every card but sm_90.

It is written a thread at a time. Weights go from memory straight to registers. A program's warps
take turns along K and then add their sums, so split-K needs no second kernel.

A tile has V groups of 16 rows. A thread loads V neighbouring words at once, so quad q has rows
g to g + V - 1 of group qV / 8, from g = qV mod 8, and the eight rows further on.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nvfp4kit.kernels.gpu import int8, moe_tile
from nvfp4kit.kernels.gpu.int8 import BK
from nvfp4kit.kernels.gpu.launch import await_inputs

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
def _load(Words: gl.tensor, live: gl.tensor, COUNT: gl.constexpr) -> tuple:
    ROWS: gl.constexpr = gl.BlockedLayout([1, COUNT], [32, 1], [gl.num_warps(), 1], [1, 0])
    at = gl.convert_layout(Words, gl.SliceLayout(1, ROWS), True)[:, None]
    at += gl.arange(0, COUNT, gl.SliceLayout(0, ROWS))[None, :]
    words = gl.load(at, gl.convert_layout(live, gl.SliceLayout(1, ROWS), True)[:, None], 0)
    return _apart(words, Words)


@gluon.jit
def _load_step(
    Codes: gl.tensor, Scales: gl.tensor, block: gl.tensor, K: gl.tensor, V: gl.constexpr
) -> tuple:
    """The scales of a block and the next, and then their codes."""
    held: gl.tuple = (_load(Scales + block * 4, block * 16 < K, V),)
    for i in gl.static_range(8):
        held += (_load(Codes + (block * 4 + i) * 8, (block + i // 4) * 16 < K, V),)
    return held


@gluon.jit
def _decode(held: gl.tuple, v: gl.constexpr, factors: gl.tuple) -> tuple:
    tile: gl.tuple = ()
    for i in gl.static_range(8):
        if i % 4 == 0:
            tables = int8.tables(held[0][v], factors[2 * v : 2 * v + 2], i // 4)
        upper, lower = int8.look_up(held[1 + i][v], tables)
        tile += (upper ^ -0x7F7F7F80, lower ^ -0x7F7F7F80)  # This takes off the 128.
    return tile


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


@gluon.jit(do_not_specialize=["M", "ahead"])
def kernel(
    X: gl.tensor, Lines: gl.tensor, weight: gl.tuple, plan: gl.tuple, vectors: gl.tuple,
    output: gl.tuple, M: gl.tensor, N: gl.tensor, K: gl.tensor, height: gl.tensor,
    ahead: gl.tensor, G: gl.constexpr, C: gl.constexpr, ARCH: gl.constexpr,
) -> None:  # fmt: skip
    """X has `height` rows, padding included."""
    W: gl.constexpr = gl.num_warps()
    V: gl.constexpr = C.BN // 16
    RUNS: gl.constexpr = C.BM // 8
    thread = gl.arange(0, 32 * W, gl.BlockedLayout([1], [32], [W], [0]))
    warp, quad, t = thread // 32, thread // 4 % 8, thread % 4
    tiles_n, steps, g = gl.cdiv(N, C.BN), gl.cdiv(K, BK), quad * V % 8
    tile, tile_n = gl.program_id(0) // tiles_n, gl.program_id(0) % tiles_n
    group = moe_tile.weight_rows(quad * V // 8, tile_n, gl.cdiv(N, 16), V, G.GLU).to(gl.int64)
    if ARCH >= 90 and plan[4] is None:
        int8.prefetch_groups(weight, group, 0, gl.where(warp + g + t + tile == 0, ahead, 0), K)
    await_inputs(ARCH)
    expert, first, count = int8.locate(plan, tile, M, C.BM)
    if count <= 0:
        return
    Steps, whole = weight[2] + expert.to(gl.int64) * N, expert.to(gl.int64) * (N // 16) + group
    Codes, Scales = weight[0] + whole * K * 2 + g, weight[1] + whole * gl.cdiv(K, 32) * 8 + g
    held = _load_step(Codes, Scales, warp * 8 + 2 * t, K, V)
    factors: gl.tuple = ()
    totals: gl.tuple = ()
    sources: gl.tuple = ()
    for i in gl.static_range(2 * V):
        row = gl.minimum(group * 16 + g + i // 2 + i % 2 * 8, N - 1)
        factors += (int8.row_factor(Steps + row),)
    for i in gl.static_range(3 * RUNS):  # The row of x that a thread loads, and the two it sums.
        place = gl.minimum(i // 3 * 8 + (2 * t + i % 3 - 1 if i % 3 else quad), count - 1)
        sources += (int8.pairs_at(plan, first, count, place).to(gl.int32) // plan[3],)
    for _ in gl.static_range(4 * V * RUNS):
        totals += (thread * 0,)
    for turn in range(gl.cdiv(steps, W)):
        step = turn * W + warp
        live = step < steps
        xs: gl.tuple = ()
        multiples: gl.tuple = ()
        sums: gl.tuple = ()
        for n in gl.static_range(RUNS):
            at = X + (sources[3 * n].to(gl.int64) * steps + step) * 32 + t * 4
            xs += (_load(at, live, 4) + _load(at + 16, live, 4),)
            line = Lines + (step // C.RUN * 2 + 2).to(gl.int64) * height
            for i in gl.static_range(1, 3):
                multiples += (gl.load(line + sources[3 * n + i], live, 0),)
        following = _load_step(Codes, Scales, (step + W) * 8 + 2 * t, K, V)
        for v in gl.static_range(V):
            decoded = _decode(held, v, factors)
            for n in gl.static_range(RUNS):
                more = _dot(decoded, xs[n])
                for i in gl.static_range(4):
                    sums += (totals[len(sums)] + more[i] * multiples[2 * n + i % 2],)
        totals = sums
        held = following
    LANES: gl.constexpr = 16 if V > 1 else 8
    SUMS: gl.constexpr = gl.BlockedLayout([W, 1, 1], [1, LANES, 32 // LANES], [1, 1, W], [1, 2, 0])
    inside = gl.arange(0, C.BN, gl.SliceLayout(1, gl.SliceLayout(0, SUMS)))[:, None]
    places = gl.arange(0, C.BM, gl.SliceLayout(0, gl.SliceLayout(0, SUMS)))[None, :]
    rows = moe_tile.weight_rows(inside, tile_n, N, C.BN, G.GLU)
    scale, bias = moe_tile.scale_and_bias(vectors, expert, rows, N, True)
    pairs = int8.pairs_at(plan, first, count, places).to(gl.int32)
    units = gl.load(Lines + pairs // plan[3], places < count).to(gl.float32, bitcast=True)
    row_steps = gl.load(Steps + rows)
    # The axes are (warp, group, quad, t, v, run, half, token).
    total = _together(totals).reshape(W, V, 8 // V, 4, V, RUNS, 2, 2)
    total = total.permute(0, 1, 6, 2, 4, 5, 3, 7).reshape(W, C.BN, C.BM)
    y = gl.sum(gl.convert_layout(total, SUMS), 0).to(gl.float32)
    y = (y * units * scale * row_steps + bias).to(C.DTYPE)
    up = y
    if G.GLU:
        y, up = y.reshape(2, C.BN // 2, C.BM).permute(1, 2, 0).split()
    int8.store_tile(y, up, output, plan, first, count, tile_n, N, G)
