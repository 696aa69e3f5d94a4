"""The operands of the INT8 matmul of kernels/int8.py: quantizing x, and decoding the weight.

Decoding builds a table of a block's eight magnitudes, and `prmt` looks up four codes at once. To
share a table among 16 codes, thread t of a quad takes all of blocks 2t and 2t + 1 of a step. So
column 16 (2t + j) + 2i + e + 8u of a step of x is stored

    for `mma.sync`, in int32 words, at    64j + 16t + 4i + 2e + u
    for `wgmma`, in int8, at              64j + 16 (i ^ t) + 4t + 2e + u

There the threads read their words of the weight in the order i ^ t, which avoids bank conflicts.

Its `scales` have a line of units, and two lines for each group: its multiple over the next one's,
modulo 2^32, and its multiple. Rows are padded to whole tiles, with any values.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nvfp4kit.kernels import int8
from nvfp4kit.kernels.gpu import moe_tile
from nvfp4kit.kernels.gpu.decode import bytes_of
from nvfp4kit.kernels.gpu.launch import aligned, await_inputs, card, launch
from nvfp4kit.kernels.gpu.rows import request
from nvfp4kit.kernels.gpu.tiles import padded_rows
from nvfp4kit.kernels.inputs import QuantizedInputs
from nvfp4kit.kernels.sizes import ceil_div, power_of_two

BK, TOTAL, SHARES, LEAST_TOP = map(
    tl.constexpr, (int8.STEP, int8.TOTAL, int8.SHARES, int8.LEAST_TOP)
)
NO_PLAN = None, None, None, 1, None  # for a layer, in the place of experts' in moe_tile.py
FEW_ROWS = 16  # Up to this many, `mma.sync` is quicker than `wgmma`.
AHEAD_BYTES = 6 << 20  # How far past its own row of x a program asks L2 for another.
_PACK = tl.constexpr(
    "{.reg .b32 a, b; prmt.b32 a, $1, $2, 0x40; prmt.b32 b, $3, $4, 0x40;"
    " prmt.b32 $0, a, b, 0x5410;}"
)


@gluon.jit
def _larger(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return gl.maximum(a, b, tl.PropagateNan.ALL)


@gluon.jit
def _indices(STEPS: gl.constexpr, WIDTH: gl.constexpr, MOST: gl.constexpr) -> tuple:
    """Four threads take a step, or eight if there are enough. Triton's own layout would spread one
    over 16, which triples the instructions. A thread has runs of at MOST so many."""
    LANES: gl.constexpr = 4 if gl.num_warps() * 8 <= STEPS else 8
    LAYOUT: gl.constexpr = gl.BlockedLayout(
        [1, min(WIDTH // LANES, MOST)], [32 // LANES, LANES], [gl.num_warps(), 1], [1, 0]
    )
    step = gl.arange(0, STEPS, gl.SliceLayout(1, LAYOUT))
    return step, step[:, None] * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def store_row(
    x: gl.tensor, Codes: gl.tensor, Scales: gl.tensor, row: gl.tensor, rows: gl.tensor,
    K: gl.tensor, RUN: gl.constexpr,
) -> None:  # fmt: skip
    """Quantize a row, given as [steps, BK] with zeros past its end, in groups of RUN steps."""
    STEPS: gl.constexpr = x.shape[0]
    step, at = _indices(STEPS, BK, 32)
    x, steps = gl.convert_layout(x, at.type.layout).to(gl.float32), gl.cdiv(K, BK)
    tops = gl.reduce(gl.abs(x), 1, _larger).reshape(STEPS // RUN, RUN)
    tops = gl.broadcast(tops, gl.reduce(tops, 1, _larger)[:, None])[1].reshape(STEPS)
    tops = gl.convert_layout(tops, step.type.layout, True)
    top, budget = _larger(gl.reduce(tops, 0, _larger), LEAST_TOP), TOTAL - 2 * steps
    shares = (tops * gl.div_rn(1.0 * SHARES, top)).to(gl.int32) + 1
    total = gl.maximum(gl.sum(gl.where(step < steps, shares, 0), 0), 16 * budget)
    multiples = (shares * budget + total - 1).to(gl.uint32) // total.to(gl.uint32) | 1
    level = gl.div_rn(total.to(gl.float32), gl.cast(budget * 127 * SHARES, gl.float32))
    gl.store(Scales + row, (top * level + (top - top)).to(gl.int32, bitcast=True))
    lines = Scales + (step // RUN * 2 + 1).to(gl.int64) * rows + row
    gl.store(lines + rows, multiples, (step < steps) & (step % RUN == 0))
    inverse = gl.div_rn(1.0, multiples.to(gl.float32) * (top * level))
    even, odd = gl.fma(x, inverse[:, None], 1.5 * 2**23).reshape(STEPS, 4, 2, 2, 4, 2).split()
    a, b = even.permute(0, 2, 1, 4, 3).split()
    c, d = odd.permute(0, 2, 1, 4, 3).split()
    words = gl.inline_asm_elementwise(_PACK, "=r,r,r,r,r", [a, b, c, d], gl.int32, True, 1)
    if Codes.dtype.element_ty == gl.int8:
        after = gl.gather(multiples, gl.minimum(step + RUN, STEPS - 1), 0)
        inverses = 3 * after ^ 2  # Newton's method doubles its five right bits each time.
        for _ in gl.static_range(3):
            inverses *= 2 - after * inverses
        gl.store(lines, multiples * inverses, (step < steps) & (step % RUN == 0))
        words = words.reshape(STEPS, 2, 4, 2, 2)
        for bit in gl.static_range(2):  # Word i ^ t takes the place of word i, a bit at a time.
            first, second = words.split()
            t = gl.set_auto_layout(gl.arange(0, 4)[None, None, :, None], first.type.layout)
            swap = t >> bit & 1 == 1
            words = gl.join(gl.where(swap, second, first), gl.where(swap, first, second))
            words = words.permute(0, 1, 2, 4, 3)
        words = words.permute(0, 1, 3, 4, 2)
    step, at = _indices(STEPS, 32, 4)
    Words = Codes.to(gl.pointer_type(gl.int32)) + row * steps * 32
    words = gl.convert_layout(words.reshape(STEPS, 32), at.type.layout)
    gl.store(Words + at, words, step[:, None] < steps)


@gluon.jit(do_not_specialize=["rows", "height", "ahead"])
def _quantize(
    X: gl.tensor, Codes: gl.tensor, Scales: gl.tensor, rows: gl.tensor, K: gl.tensor,
    plan: gl.tuple, height: gl.tensor, ahead: gl.tensor, STEPS: gl.constexpr, RUN: gl.constexpr,
    ARCH: gl.constexpr,
) -> None:  # fmt: skip
    """A program takes a row. With experts' `plan`, that is a place in a tile of `height` pairs."""
    row, at = gl.program_id(0).to(gl.int64), _indices(STEPS, BK, 32)[1]
    source = row
    await_inputs(ARCH)
    if plan[4] is not None:
        _, first, count = moe_tile.locate(plan, gl.program_id(0) // height)
        if gl.program_id(0) % height >= count:
            return
        source = moe_tile.pairs_at(plan, first, count, gl.program_id(0) % height) // plan[3]
    elif row + ahead < gl.num_programs(0):
        request(X + (row + ahead) * K, K, ARCH)
    store_row(gl.load(X + source * K + at, at < K, 0.0), Codes, Scales, row, rows, K, RUN)


def has_wgmma(device: torch.device) -> bool:
    return card(device).arch == 90


def empty_inputs(x: Tensor, m: int, for_wgmma: bool | None = None) -> QuantizedInputs:
    """Room for m rows like those of x."""
    k, rows = x.shape[1], padded_rows(m)
    steps = ceil_div(k, int8.STEP)
    codes = x.new_empty(rows, 32 * steps, dtype=torch.int32)
    scales = codes.new_empty(1 + 2 * ceil_div(steps, int8.group_steps(k)), rows)
    if (m > FEW_ROWS and has_wgmma(x.device)) if for_wgmma is None else for_wgmma:
        codes = codes.view(torch.int8)
    return QuantizedInputs(codes, scales, None, torch.Size((m, k)), x.dtype)


def quantize(
    x: Tensor, for_wgmma: bool | None = None, plan: Any = NO_PLAN, tiles: int = 0, height: int = 0
) -> QuantizedInputs:
    """With experts' `plan`, a row for each place in their tiles."""
    made, k = empty_inputs(x, tiles * height or len(x), for_wgmma), x.shape[1]
    room = max(power_of_two(ceil_div(k, int8.STEP)), 8)
    launch(
        _quantize, made.shape[:1], x.device, aligned(x), *made[:2], len(made.codes), k, plan,
        height, AHEAD_BYTES // (k * x.itemsize), STEPS=room, RUN=int8.group_steps(k),
        num_warps=min(room // 8, 16),
    )  # fmt: skip
    return made


def _tables_ptx(j: int) -> str:
    """A scale word and two `row_factor`s to the tables of block j, for rows g and g + 8.

    A scale reads as its value / 2^120, and its product with the factor is a subnormal number whose
    bits are the scale in fixed point. Each multiply-add then rounds two of the magnitudes.
    """
    lines = []
    for h in range(2):
        left = 20 - 8 * (2 * h + j)
        lines.append(f"shl.b32 s, $4, {left};" if left > 0 else f"shr.b32 s, $4, {-left};")
        lines.append(f"and.b32 s, s, 0x7f00000; mul.rn.f32 s, s, ${5 + h};")
        for half, (a, b) in enumerate([(0x10000, 0x30002), (0x60004, 0xC0008)]):
            lines.append(f"mad.lo.u32 a, s, {a:#x}, 0x800080; mad.lo.u32 b, s, {b:#x}, 0x800080;")
            lines.append(f"prmt.b32 ${2 * h + half}, a, b, 0x7531;")
    return f"{{.reg .b32 s, a, b; {' '.join(lines)}}}"


def _look_up_ptx(apart: bool) -> str:
    """A word and its tables to four weights of row g, and four of row g + 8, each plus 128. Or
    `apart`, to the positive ones of each row and the magnitudes of its negative ones.

    For a code with its sign set, `prmt` repeats the entry's top bit, which is 0. So one look-up
    gives the positive weights, and one with the signs flipped gives the negative ones. `dp2a`
    stands in for a shift by 16, which would take the integer pipe that `prmt` already fills.
    """
    word = 4 if apart else 2
    lines = [f"prmt.b32 a, ${word}, 0, 0x3120; xor.b32 b, a, 0x88888888;"]
    for h in range(2):
        table = f"${word + 1 + 2 * h}, ${word + 2 + 2 * h}"
        lines += [f"dp2a.hi.u32.u32 {r}, 0x1000001, {r}, 0;" for r in "ab" * h]
        lines.append(f"prmt.b32 p, {table}, a; prmt.b32 n, {table}, b;")
        joined = f"sub.u32 p, p, n; add.u32 ${h}, p, 0x80808080;"
        lines.append(f"mov.b32 ${h}, p; mov.b32 ${2 + h}, n;" if apart else joined)
    return f"{{.reg .b32 a, b, p, n; {' '.join(lines)}}}"


EVEN_TABLES, ODD_TABLES = (tl.constexpr(_tables_ptx(j)) for j in range(2))
LOOK_UP, LOOK_UP_APART = (tl.constexpr(_look_up_ptx(apart)) for apart in (False, True))


@triton.jit
def row_factor(steps: tl.tensor) -> tl.tensor:
    inverse = tl.div_rn(1.0, steps).to(tl.int32, bitcast=True) & -16
    return inverse.to(tl.float32, bitcast=True) * 2.0**-29


@triton.jit
def tables(pairs: tl.tensor, factors: tl.tuple, J: tl.constexpr) -> tuple:
    return tl.inline_asm_elementwise(
        ODD_TABLES if J else EVEN_TABLES, "=&r,=&r,=&r,=&r,r,f,f", [pairs, factors[0], factors[1]],
        (tl.int32, tl.int32, tl.int32, tl.int32), True, 1,
    )  # fmt: skip


@triton.jit
def look_up(words: tl.tensor, own: tl.tuple) -> tuple:
    return tl.inline_asm_elementwise(
        LOOK_UP, "=&r,=&r,r,r,r,r,r", [words, own[0], own[1], own[2], own[3]],
        (tl.int32, tl.int32), False, 1,
    )  # fmt: skip


@triton.jit
def look_up_apart(words: tl.tensor, own: tl.tuple) -> tuple:
    return tl.inline_asm_elementwise(
        LOOK_UP_APART, "=&r,=&r,=&r,=&r,r,r,r,r,r", [words, own[0], own[1], own[2], own[3]],
        (tl.int32, tl.int32, tl.int32, tl.int32), True, 1,
    )  # fmt: skip


@triton.jit
def decode(words: tl.tensor, pairs: tl.tensor, factors: tl.tuple, J: tl.constexpr) -> tl.tensor:
    """Half j of a step, four weights to a word. `words` is [groups * 4, 4, 8] with the axes
    (group, t), i and g. The scale words and both row factors are [groups * 4, 8]."""
    a, b, c, d = tables(pairs, factors, J)
    upper, lower = look_up(words, (a[:, None, :], b[:, None, :], c[:, None, :], d[:, None, :]))
    return tl.join(upper, lower)


@triton.jit
def as_tile(decoded: tl.tensor) -> tl.tensor:
    """Takes off the 128. On Hopper that also moves the weights, as ptxas needs, out of the
    registers in which the next step is decoded."""
    GROUPS: tl.constexpr = decoded.shape[0] // 4
    signed = tl.inline_asm_elementwise(
        "xor.b32 $0, $1, 0x80808080;", "=r,r", [decoded], tl.int32, True, 1
    )
    tile = bytes_of(signed).reshape(GROUPS, 4, 4, 8, 2, 4).permute(0, 4, 3, 2, 1, 5)
    return tile.reshape(GROUPS * 16, 64).to(tl.int8, bitcast=True)


@triton.jit
def locate(plan: tl.tuple, tile: tl.tensor, M: tl.tensor, BM: tl.constexpr) -> tuple:
    """As `moe_tile.locate`. A layer is one expert that takes all M rows."""
    if plan[4] is None:
        return tile * 0, tile * BM, M - tile * BM
    else:
        return moe_tile.locate(plan, tile)


@triton.jit
def pairs_at(plan: tl.tuple, first: tl.tensor, count: tl.tensor, places: tl.tensor) -> tl.tensor:
    if plan[4] is None:
        return first.to(tl.int64) + places
    else:
        return moe_tile.pairs_at(plan, first, count, places)


@gluon.jit
def store_tile(
    y: gl.tensor, up: gl.tensor, output: gl.tuple, plan: gl.tuple, first: gl.tensor,
    count: gl.tensor, tile_n: gl.tensor, N: gl.tensor, G: gl.constexpr,
) -> None:  # fmt: skip
    columns = gl.arange(0, y.shape[0], gl.SliceLayout(1, y.type.layout))[:, None]
    places = gl.arange(0, y.shape[1], gl.SliceLayout(0, y.type.layout))[None, :]
    moe_tile.store(
        output, moe_tile.gated(y, up, G), pairs_at(plan, first, count, places), places < count,
        tile_n * y.shape[0] + columns, N // 2 if G.GLU else N,
    )  # fmt: skip
