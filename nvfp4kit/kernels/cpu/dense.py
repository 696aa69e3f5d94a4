"""Reads 16 rows of a dense matrix as vectors that each hold one column."""

from collections.abc import Callable, Iterator

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from nvfp4kit.kernels.cpu import lanes, simd
from nvfp4kit.kernels.cpu.lanes import (
    BF16,
    FLOATS,
    FP8,
    FP16,
    FP32,
    I16,
    I32,
    I64,
    INTS,
    Builder,
    Value,
)
from nvfp4kit.kernels.cpu.threads import helper, itemsize

_SIZES = {FP32: 4, BF16: 2, FP16: 2, FP8: 1}


def _transposed(b: Builder, four: list[Value]) -> list[Value]:
    """Transposes the 4 x 4 squares of four vectors. No element leaves its 128-bit lane."""

    def mix(x: Value, y: Value, picks: tuple[int, ...]) -> Value:
        order = [quad + p % 4 + p // 4 * 16 for quad in range(0, 16, 4) for p in picks]
        return lanes.shuffle(b, x, y, order)

    low = [mix(x, y, (0, 4, 1, 5)) for x, y in (four[:2], four[2:])]
    high = [mix(x, y, (2, 6, 3, 7)) for x, y in (four[:2], four[2:])]
    return [mix(x, y, picks) for x, y in (low, high) for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]


def from_fp8(b: Builder, top_bytes: Value) -> Value:
    """The E4M3 number in the top byte of each word. Moved down so, it reads as 2^-120 of itself."""
    bits = b.and_(b.ashr(top_bytes, lanes.ints(4)), lanes.ints(0x87F00000))
    return b.fmul(b.bitcast(bits, FLOATS), lanes.floats(2.0**120))


def next_columns(b: Builder, rows: list[Value], kind: int) -> Iterator[Value]:
    """The next eight columns."""
    short = kind in (FP16, FP8)
    piece, size = (ir.VectorType(I16, 4), 8) if short else (ir.VectorType(I32, 4), 16)
    for skip in range(0, 8 * _SIZES[kind], size):
        four = [
            lanes.concatenate(b, [lanes.read(b, row, piece, skip) for row in rows[first::4]])
            for first in range(4)
        ]
        four = [b.zext(x, INTS) for x in four] if kind == FP8 else four
        four = [lanes.widen(b, x, FP16) if kind == FP16 else b.bitcast(x, FLOATS) for x in four]
        for column in _transposed(b, four):
            words = b.bitcast(column, INTS)
            if kind == BF16:  # Each 32-bit word held two columns.
                yield b.bitcast(b.shl(words, lanes.ints(16)), FLOATS)
                yield b.bitcast(b.and_(words, lanes.ints(0xFFFF0000)), FLOATS)
            elif kind == FP8:
                yield from (from_fp8(b, b.shl(words, lanes.ints(up))) for up in (24, 16))
            else:
                yield column


def _sweep(
    b: Builder, source: Value, stride: Value, count: Value, kind: Value,
    use: Callable[[Value, Iterator[Value]], None],
) -> None:  # fmt: skip
    """Emit `use(index, columns)` for each eight of the first `count` columns."""

    def emit(known: int) -> None:
        size = _SIZES[known]
        with cgutils.for_range_slice(b, I64(0), count, I64(8)) as (at, _):
            corner = b.add(source, b.mul(at, I64(size)))
            rows = [b.add(corner, b.mul(stride, I64(row))) for row in range(16)]
            # Sixteen streams are more than hardware prefetchers follow well. Each turn asks for
            # as many lines as it uses up, taking the rows in rotation.
            turns = 8 // size
            turn = b.and_(b.lshr(at, I64(3)), I64(turns - 1))
            ahead = b.add(corner, b.mul(b.mul(turn, I64(16 // turns)), stride))
            for row in range(16 // turns):
                lanes.prefetch(b, b.add(ahead, b.mul(stride, I64(row))), 256)
            use(at, next_columns(b, rows, known))

    with b.if_else(b.icmp_signed("==", kind, I64(FP8))) as (narrow, other):
        with narrow:
            emit(FP8)
        with other:
            lanes.for_each_kind(b, kind, emit)


@simd.primitive(types.void)
def _copy_columns(
    b: Builder, target: Value, pitch: Value, source: Value, stride: Value, count: Value, kind: Value
) -> None:
    def use(at: Value, columns: Iterator[Value]) -> None:
        for index, column in enumerate(columns):
            lanes.write(b, b.add(target, b.mul(lanes.offset(b, at, index), pitch)), column)

    _sweep(b, source, stride, count, kind, use)


@simd.primitive()
def dot_columns(
    b: Builder, x: Value, source: Value, stride: Value, count: Value, kind: Value
) -> Value:
    """The sum of x[k] times column k, in order. `count` is a multiple of 8."""
    total = cgutils.alloca_once(b, FLOATS)
    b.store(lanes.floats(0.0), total)

    def use(at: Value, columns: Iterator[Value]) -> None:
        factors, running = b.add(x, b.shl(at, I64(2))), b.load(total)
        for index, column in enumerate(columns):
            factor = lanes.splat(b, lanes.read(b, factors, lanes.F32, 4 * index))
            running = lanes.fma(b, factor, column, running)
        b.store(running, total)

    _sweep(b, source, stride, count, kind, use)
    return b.load(total)


@simd.primitive(types.float32)
def fp8_at(b: Builder, address: Value) -> Value:
    word = b.shl(b.zext(lanes.read(b, address, lanes.I8), I32), I32(24))
    return b.extract_element(from_fp8(b, lanes.splat(b, word)), I32(0))


@helper
def transpose_into(
    target: int, pitch: int, source: int, stride: int, rows: int, count: int, kind: int
) -> None:
    """Write column k of up to 16 rows, padded with zeros, at `target + k * pitch`."""
    done = count // 8 * 8 if rows == 16 else 0
    _copy_columns(target, pitch, source, stride, done, kind)
    for k in range(done, count):
        simd.put(target + k * pitch, 0, 0.0)
        column = numba.carray(simd.as_pointer(target + k * pitch), 16, np.float32)
        for row in range(rows):
            at = source + row * stride + k * itemsize(kind)
            column[row] = fp8_at(at) if kind == FP8 else simd.element(at, 0, kind)
