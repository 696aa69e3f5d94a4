"""Multiplies by 16 rows of an NVFP4Tensor at a time, with one row in each lane.

A block's 16 products with the bare codes are summed from zero, in ORDER, and that sum is scaled
and added to the output. One row of x does this straight from the packed words; many rows share
a decoded panel and take the same steps. A code becomes a float by a table lookup with AVX-512
or AVX2, and by arithmetic on any other CPU.
"""

import struct
from collections.abc import Iterator
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from nvfp4kit.formats.nvfp4 import VALUES
from nvfp4kit.kernels.cpu import integer_dot, lanes, simd
from nvfp4kit.kernels.cpu.lanes import (
    BYTES,
    F32,
    FEATURES,
    FLOATS,
    I32,
    I64,
    INTS,
    LANES,
    WORDS,
    Builder,
    Value,
)
from nvfp4kit.kernels.cpu.panels import DEPTH, FEW_ROWS, ROWS, WIDTH

_AVX512 = "avx512f" in FEATURES
BYTE_TABLE = "avx2" in FEATURES and not _AVX512
# Word by word, as the codes are stored.
ORDER = [
    2 * word + 8 * upper + element for word in range(4) for upper in (0, 1) for element in (0, 1)
]
# Row groups that one row of x takes together, so that additions need not wait for each other.
GROUPS = 4 if _AVX512 else 2
# A panel holds DEPTH lines of codes, and then a line of scales for each block.
PANEL_FLOATS = (DEPTH + DEPTH // 16) * WIDTH
_LINE, _AHEAD = WIDTH * 4, 2048


def both_halves(b: Builder, words: Value, shift: int, apart: int) -> Value:
    """Eight words twice over, shifted right so that lane r starts with the bits of row r."""
    shifts = ir.Constant(INTS, [shift] * 8 + [shift + apart] * 8)
    return b.lshr(lanes.concatenate(b, [words, words]), shifts)


def block_scales(b: Builder, scales: Value, block: Value, factor: Value | None = None) -> Value:
    """A block's scales, or with `factor` those times factor / 2^120."""
    words = lanes.read(b, b.add(scales, b.shl(b.lshr(block, I64(1)), I64(5))), WORDS)
    words = b.lshr(words, lanes.splat(b, b.trunc(b.shl(b.and_(block, I64(1)), I64(3)), I32), 8))
    raw, up = lanes.concatenate(b, [words, words]), ir.Constant(INTS, [20] * 8 + [4] * 8)
    # In these bits an E4M3 number, subnormal or not, reads as its value / 2^120.
    moved = b.bitcast(b.and_(b.shl(raw, up), lanes.ints(0x07F00000)), FLOATS)
    return b.fmul(moved, lanes.floats(2.0**120) if factor is None else lanes.splat(b, factor))


def _by_byte_tables(b: Builder, words: Value) -> Iterator[Value]:
    """Two lookups give the two bytes of each code as a BF16, and a BF16 is half a float."""
    # In each 128-bit lane, the bytes of the even column first and those of the odd one after.
    gather = [16 * lane + 4 * g + 2 * e + h for lane, e, g, h in product(*map(range, (2, 2, 4, 2)))]
    raw = b.bitcast(words, BYTES)
    words = b.bitcast(lanes.shuffle(b, raw, raw, gather), WORDS)
    tables = [ir.Constant(BYTES, [struct.pack("<f", v)[at] for v in VALUES] * 2) for at in (2, 3)]
    for shift in (0, 4):
        found = [lanes.look_up(b, table, words, shift) for table in tables]
        for e in range(2):
            weave = [
                16 * lane + 8 * e + i + 32 * at for lane, i, at in product(*map(range, (2, 8, 2)))
            ]
            pairs = b.bitcast(lanes.shuffle(b, found[0], found[1], weave), WORDS)
            halves = [b.shl(pairs, WORDS([16] * 8)), b.and_(pairs, WORDS([0xFFFF0000] * 8))]
            yield b.bitcast(lanes.concatenate(b, halves), FLOATS)


def _by_arithmetic(b: Builder, code: Value) -> Value:
    size = b.sitofp(b.and_(code, lanes.ints(7)), FLOATS)
    value = simd.maximum(b, b.fmul(size, lanes.floats(0.5)), b.fsub(size, lanes.floats(2.0)))
    value = simd.maximum(b, value, b.fsub(b.fadd(size, size), lanes.floats(8.0)))
    sign = b.shl(b.and_(code, lanes.ints(8)), lanes.ints(28))
    return b.bitcast(b.or_(b.bitcast(value, INTS), sign), FLOATS)


def _codes(b: Builder, words: Value) -> Iterator[Value]:
    """The four columns that eight words hold."""
    if BYTE_TABLE:
        yield from _by_byte_tables(b, words)
        return
    for shift in (0, 4):
        for element in range(2):
            code = both_halves(b, words, 16 * element + shift, 8)
            if _AVX512:
                table = ir.Constant(FLOATS, list(VALUES))
                yield lanes.call(b, "llvm.x86.avx512.permvar.sf.512", FLOATS, table, code)
            else:
                yield _by_arithmetic(b, code)


def tile_at(b: Builder, codes: Value, block: Value, leap: int | Value = 0) -> Value:
    tile = b.add(codes, b.shl(block, I64(7)))
    for line in (0, 64):
        lanes.prefetch(b, lanes.offset(b, tile, leap), _AHEAD + line)
    return tile


def _columns(b: Builder, tile: Value) -> Iterator[Value]:
    """A block's columns in ORDER."""
    for word in range(4):
        yield from _codes(b, lanes.read(b, tile, WORDS, 32 * word))


def _step(b: Builder, factor: Value, codes: Value, total: Value | None) -> Value:
    return b.fmul(factor, codes) if total is None else lanes.fma(b, factor, codes, total)


def _add_scaled(b: Builder, y: Value, skip: int, total: Value, scales: Value) -> None:
    lanes.write(b, y, lanes.fma(b, total, scales, lanes.read(b, y, FLOATS, skip)), skip)


def _float_sums(b: Builder, x: Value, tiles: list[Value]) -> list[Value]:
    totals = [None] * len(tiles)
    for word, (group, tile) in product(range(4), enumerate(tiles)):
        total, columns = totals[group], _codes(b, lanes.read(b, tile, WORDS, 32 * word))
        for k, column in zip(ORDER[4 * word :], columns, strict=False):
            total = _step(b, lanes.splat(b, lanes.read(b, x, F32, 4 * k)), column, total)
        totals[group] = lanes.settle(b, total) if BYTE_TABLE else total
    return totals


@simd.primitive(types.void)
def prepare_row(b: Builder, x: Value, blocks: Value) -> None:
    """Follow the floats of one row with what `add_row` needs to know of them, in twice the room."""
    if BYTE_TABLE:
        integer_dot.write_records(b, b.add(x, b.shl(blocks, I64(6))), x, blocks)


@simd.primitive(types.void)
def add_row(
    b: Builder, y: Value, x: Value, codes: Value, scales: Value, code_stride: Value,
    scale_stride: Value, count: Value, blocks: Value,
) -> None:  # fmt: skip
    """y += x @ w for one prepared row of x and `count` row groups, at most GROUPS."""
    picks = [b.select(b.icmp_signed("<", I64(g), count), I64(g), I64(0)) for g in range(GROUPS)]
    starts = [
        (b.add(codes, b.mul(p, code_stride)), b.add(scales, b.mul(p, scale_stride))) for p in picks
    ]
    with cgutils.for_range(b, blocks) as loop:
        # Near its end a group looks ahead to the one that will take its place.
        ending = b.icmp_signed(">=", b.add(loop.index, I64(_AHEAD // 128)), blocks)
        leap = b.select(ending, b.mul(code_stride, I64(GROUPS - 1)), I64(0))
        tiles = [tile_at(b, start, loop.index, leap) for start, _ in starts]
        factors = b.add(x, b.shl(loop.index, I64(6)))
        for _, steps in starts:
            later = b.add(b.shl(loop.index, I64(4)), b.mul(scale_stride, I64(GROUPS)))
            lanes.prefetch(b, b.add(steps, later), 0)

        def add(totals: list[Value], factor: Value | None = None) -> None:
            for group, total in enumerate(totals):
                steps = block_scales(b, starts[group][1], loop.index, factor)
                _add_scaled(b, y, group * LANES * 4, total, steps)

        if not BYTE_TABLE:
            add(_float_sums(b, factors, tiles))
        else:
            records = b.add(x, b.shl(blocks, I64(6)))
            record = b.add(records, b.mul(loop.index, I64(integer_dot.RECORD)))
            for limbs in integer_dot.each_case(b, record):
                if limbs:
                    sums = integer_dot.block_sums(b, record, tiles, limbs)
                    add(sums, integer_dot.factor_of(b, record))
                else:
                    add(_float_sums(b, factors, tiles))


@simd.primitive(types.void)
def decode_into(
    b: Builder, panel: Value, codes: Value, scales: Value, start: Value, blocks: Value
) -> None:
    """Fill 16 lanes of a panel from one row group's blocks, from block `start` on."""
    with cgutils.for_range(b, blocks) as loop:
        block, lines = b.add(start, loop.index), b.add(panel, b.mul(loop.index, I64(16 * _LINE)))
        for line, column in enumerate(_columns(b, tile_at(b, codes, block))):
            lanes.write(b, lines, column, line * _LINE)
        place = b.add(panel, b.mul(loop.index, I64(_LINE)))
        lanes.write(b, place, block_scales(b, scales, block), DEPTH * _LINE)


def _accumulator(rows: int) -> Any:
    @simd.primitive(types.void)
    def accumulate(
        b: Builder, c: Value, c_pitch: Value, a: Value, panel: Value, blocks: Value
    ) -> None:
        """c += a @ panel, for rows of `a` that are DEPTH floats apart."""
        skips = range(0, _LINE, LANES * 4)
        with cgutils.for_range(b, blocks) as loop:
            lines = b.add(panel, b.mul(loop.index, I64(16 * _LINE)))
            factors = b.add(a, b.shl(loop.index, I64(6)))
            totals: list[list[Any]] = [[None] * len(skips) for _ in range(rows)]
            for line, k in enumerate(ORDER):
                codes = [lanes.read(b, lines, FLOATS, line * _LINE + skip) for skip in skips]
                for row, sums in enumerate(totals):
                    factor = lanes.splat(b, lanes.read(b, factors, F32, 4 * (row * DEPTH + k)))
                    sums[:] = [_step(b, factor, *pair) for pair in zip(codes, sums, strict=True)]
            place = b.add(panel, b.mul(loop.index, I64(_LINE)))
            for index, skip in enumerate(skips):
                scales = lanes.read(b, place, FLOATS, DEPTH * _LINE + skip)
                for row, sums in enumerate(totals):
                    _add_scaled(b, b.add(c, b.mul(c_pitch, I64(row))), skip, sums[index], scales)

    return accumulate


add_many_rows, add_few_rows = _accumulator(ROWS), _accumulator(FEW_ROWS)
