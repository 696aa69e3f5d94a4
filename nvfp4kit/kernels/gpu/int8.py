"""The INT8 matmul of kernels/int8.py: quantizing x, decoding the weight, and the portable kernel.

Decoding builds a table of a block's eight magnitudes, and `prmt` looks up four codes at once. To
share a table among 16 codes, thread t of a quad takes all of blocks 2t and 2t + 1 of a step, and
reads their words in the order i ^ t, which avoids bank conflicts. So x is stored with

    column 16 (2t + j) + 2 (i ^ t) + e + 8u    of a step at    64j + 16i + 4t + 2e + u.

Its `scales` have a line of units, and two lines for each step: the previous step's multiple over
its own, modulo 2^32, and its multiple. Rows are padded to whole tiles, with any values.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nvfp4kit.kernels import int8
from nvfp4kit.kernels.dense import Epilogue
from nvfp4kit.kernels.gpu.decode import bytes_of
from nvfp4kit.kernels.gpu.gemm_portable import launch_tiles
from nvfp4kit.kernels.gpu.launch import aligned, await_inputs, drain_tensor_cores, launch
from nvfp4kit.kernels.gpu.split_k import finish, store_units
from nvfp4kit.kernels.gpu.tiles import Tile, padded_rows
from nvfp4kit.kernels.inputs import QuantizedInputs
from nvfp4kit.kernels.sizes import ceil_div, power_of_two

BK, TOTAL, SHARES, LEAST_TOP = map(
    tl.constexpr, (int8.GROUP, int8.TOTAL, int8.SHARES, int8.LEAST_TOP)
)


@gluon.jit(do_not_specialize=["rows"])
def _quantize(
    X: gl.tensor, Words: gl.tensor, Scales: gl.tensor, rows: gl.tensor,
    K: gl.tensor, STEPS: gl.constexpr, ARCH: gl.constexpr,
) -> None:  # fmt: skip
    """A program takes a row, and a quad of threads a step. Triton's own layout would spread a step
    over 16 threads, which triples the instructions."""
    QUADS: gl.constexpr = gl.BlockedLayout([1, 32], [8, 4], [gl.num_warps(), 1], [1, 0])
    WORDS: gl.constexpr = gl.BlockedLayout([1, 4], [8, 4], [gl.num_warps(), 1], [1, 0])
    row, steps = gl.program_id(0).to(gl.int64), gl.cdiv(K, BK)
    step = gl.arange(0, STEPS, gl.SliceLayout(1, QUADS))
    at = step[:, None] * BK + gl.arange(0, BK, gl.SliceLayout(0, QUADS))[None, :]
    await_inputs(ARCH)
    x = gl.load(X + row * K + at, at < K, 0.0).to(gl.float32)
    tops = gl.max(x.to(gl.int32, bitcast=True) & 0x7FFFFFFF, 1)  # As an integer, NaN is largest.
    top = gl.max(tops, 0).to(gl.float32, bitcast=True)
    top, budget = gl.maximum(top, LEAST_TOP, tl.PropagateNan.ALL), TOTAL - 2 * steps
    shares = (tops.to(gl.float32, bitcast=True) * gl.div_rn(1.0 * SHARES, top)).to(gl.int32) + 1
    total = gl.maximum(gl.sum(gl.where(step < steps, shares, 0), 0), 16 * budget)
    multiples = (shares * budget + total - 1) // total | 1
    level = gl.div_rn(total.to(gl.float32), gl.cast(budget * 127 * SHARES, gl.float32))
    gl.store(Scales + row, (top * level + (top - top)).to(gl.int32, bitcast=True))
    inverses = 3 * multiples ^ 2  # Newton's method doubles its five right bits each time.
    for _ in gl.static_range(3):
        inverses *= 2 - multiples * inverses
    ratios = gl.gather(multiples, gl.maximum(step - 1, 0), 0) * inverses
    lines = Scales + (2 * step + 1).to(gl.int64) * rows + row
    gl.store(lines, ratios, step < steps)
    gl.store(lines + rows, multiples, step < steps)
    x *= gl.div_rn(1.0, multiples.to(gl.float32) * (top * level))[:, None]
    codes = (x + 1.5 * 2**23).to(gl.int32, bitcast=True) & 0xFF
    even, odd = codes.reshape(STEPS, 4, 2, 2, 4, 2).split()
    low, high = (even | odd << 16).permute(0, 2, 1, 4, 3).split()
    words = (low | high << 8).reshape(STEPS, 2, 4, 2, 2)
    for bit in gl.static_range(2):  # Word i ^ t takes the place of word i, a bit at a time.
        first, second = words.split()
        swap = (
            gl.set_auto_layout(gl.arange(0, 4)[None, None, :, None], first.type.layout) >> bit & 1
            == 1
        )
        words = gl.join(gl.where(swap, second, first), gl.where(swap, first, second))
        words = words.permute(0, 1, 2, 4, 3)
    words = gl.convert_layout(words.permute(0, 1, 3, 4, 2).reshape(STEPS, 32), WORDS)
    step = gl.arange(0, STEPS, gl.SliceLayout(1, WORDS))[:, None]
    at = (row * steps + step) * 32 + gl.arange(0, 32, gl.SliceLayout(0, WORDS))[None, :]
    gl.store(Words + at, words, step < steps)


def quantize(x: Tensor) -> QuantizedInputs:
    (m, k), steps, rows = x.shape, ceil_div(x.shape[1], int8.GROUP), padded_rows(len(x))
    words, room = x.new_empty(rows, 32 * steps, dtype=torch.int32), power_of_two(steps)
    scales = words.new_empty(1 + 2 * steps, rows)
    launch(
        _quantize, (m,), x.device, aligned(x), words, scales, rows, k, STEPS=room,
        num_warps=min(max(room // 8, 1), 16),
    )  # fmt: skip
    return QuantizedInputs(words.view(torch.int8), scales, None, x.shape, x.dtype)


def operand(x: QuantizedInputs) -> tuple[Any, ...]:
    """A kernel's `inputs`."""
    return *x[:2], len(x.codes)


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


def _look_up_ptx() -> str:
    """A word and its tables to four weights of row g, and four of row g + 8, each plus 128.

    For a code with its sign set, `prmt` repeats the entry's top bit, which is 0. So one look-up
    gives the positive weights, and one with the signs flipped gives the negative ones.
    """
    rows = [
        f"prmt.b32 p, ${3 + 2 * h}, ${4 + 2 * h}, a; prmt.b32 n, ${3 + 2 * h}, ${4 + 2 * h}, b; "
        f"sub.u32 p, p, n; add.u32 ${h}, p, 0x80808080;"
        for h in range(2)
    ]
    return (
        "{.reg .b32 a, b, p, n; prmt.b32 a, $2, 0, 0x3120; xor.b32 b, a, 0x88888888; "
        f"{rows[0]} shr.b32 a, a, 16; shr.b32 b, b, 16; {rows[1]}}}"
    )


EVEN_TABLES, ODD_TABLES, LOOK_UP = map(tl.constexpr, (*map(_tables_ptx, (0, 1)), _look_up_ptx()))


@triton.jit
def row_factor(Steps: tl.tensor) -> tl.tensor:
    inverse = tl.div_rn(1.0, tl.load(Steps)).to(tl.int32, bitcast=True) & -16
    return inverse.to(tl.float32, bitcast=True) * 2.0**-29


@triton.jit
def decode(words: tl.tensor, pairs: tl.tensor, factors: tl.tuple, J: tl.constexpr) -> tl.tensor:
    """Half j of a step, four weights to a word. `words` is [groups * 4, 4, 8] with the axes
    (group, t), i and g. The scale words and both row factors are [groups * 4, 8]."""
    a, b, c, d = tl.inline_asm_elementwise(
        ODD_TABLES if J else EVEN_TABLES, "=&r,=&r,=&r,=&r,r,f,f", [pairs, factors[0], factors[1]],
        (tl.int32, tl.int32, tl.int32, tl.int32), True, 1,
    )  # fmt: skip
    upper, lower = tl.inline_asm_elementwise(
        LOOK_UP, "=&r,=&r,r,r,r,r,r",
        [words, a[:, None, :], b[:, None, :], c[:, None, :], d[:, None, :]],
        (tl.int32, tl.int32), False, 1,
    )  # fmt: skip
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
def units_of(inputs: tl.tuple, rows: tl.tensor) -> tl.tensor:
    return tl.load(inputs[1] + rows).to(tl.float32, bitcast=True)


@triton.jit
def sum_part(
    inputs: tl.tuple, rows: tl.tensor, weight: tl.tuple, groups: tl.tensor, N: tl.tensor,
    start: tl.tensor, end: tl.tensor, K: tl.tensor, ARCH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`weight` is the code tiles, scale tiles and row steps. `groups` [G * 4, 1] has each row group
    four times."""
    steps, g = tl.cdiv(K, BK), tl.arange(0, 8)[None, :]
    t = tl.arange(0, groups.shape[0])[:, None] % 4
    upper = groups * 16 + g
    factors = (
        row_factor(weight[2] + tl.minimum(upper, N - 1)),
        row_factor(weight[2] + tl.minimum(upper + 8, N - 1)),
    )
    total = tl.zeros((groups.shape[0] * 4, rows.shape[1]), tl.int32)
    for step in range(start, end):
        block = step * 8 + 2 * t
        at = groups * tl.cdiv(K, 32) * 8 + block * 4 + g
        pairs, product = tl.load(weight[1] + at, block * 16 < K, 0), tl.zeros_like(total)
        for j in tl.static_range(2):
            at = groups * K * 2 + (block + j) * 32 + (tl.arange(0, 4)[None, :] ^ t) * 8
            live = ((block + j) * 16 < K)[:, :, None]
            words = tl.load(weight[0] + at[:, :, None] + g[:, None, :], live, 0)
            x = tl.load(inputs[0] + (rows * steps + step) * BK + 64 * j + tl.arange(0, 64)[:, None])
            tile = as_tile(decode(words, pairs, factors, j))
            product = tl.dot(tile, x, product, out_dtype=tl.int32)
            drain_tensor_cores(ARCH)
        total += product * tl.load(inputs[1] + tl.cast(2 * step + 2, tl.int64) * inputs[2] + rows)
    return total


@triton.jit(do_not_specialize=["M", "part_steps"])
def _kernel(
    inputs: tl.tuple, weight: tl.tuple, Y: tl.tensor, epilogue: tl.tuple, M: tl.tensor,
    N: tl.tensor, K: tl.tensor, part_steps: tl.tensor, PARTIAL: tl.constexpr, BM: tl.constexpr,
    BN: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    tiles_m, steps = tl.cdiv(M, BM), tl.cdiv(K, BK)
    tile_m, tile_n, part = tl.program_id(0) % tiles_m, tl.program_id(0) // tiles_m, tl.program_id(1)
    rows = tile_m.to(tl.int64) * BM + tl.arange(0, BM)[None, :]
    columns = tile_n * BN + tl.arange(0, BN)[:, None]
    groups = tl.minimum(tile_n * (BN // 16) + tl.arange(0, BN // 4) // 4, (N - 1) // 16)
    start, end = part * part_steps, tl.minimum((part + 1) * part_steps, steps)
    await_inputs(ARCH)
    total = sum_part(inputs, rows, weight, groups.to(tl.int64)[:, None], N, start, end, K, ARCH)
    units, live = units_of(inputs, rows), (rows < M) & (columns < N)
    out = Y + (part * M + rows) * N + columns
    if PARTIAL:
        tl.store(out, total, live)
        store_units(out, units, live, end == steps, M, N)
    else:
        tl.store(out, finish(total.to(tl.float32) * units, columns, columns < N, epilogue), live)


def multiply(
    x: QuantizedInputs, stored: tuple[Tensor, ...], epilogue: Epilogue, out: Tensor,
    part_steps: int, tile: Tile,
) -> None:  # fmt: skip
    """As `gemm_portable.multiply`."""
    launch_tiles(_kernel, (operand(x), stored), x.shape, epilogue, out, part_steps, tile)
