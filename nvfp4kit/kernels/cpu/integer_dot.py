"""Integer dot products for one row of x on AVX2, where bytes multiply faster than floats.

Most blocks of a BF16 row are small whole multiples of one power of two. If their 16 products with
the codes add up to less than 2^24 such units, no step of the float sum rounds, and an integer sum
has the very same bits. Each multiple is cut into two or three signed bytes, its limbs, and each
code is doubled and raised by OFFSET to make it an unsigned one. Other blocks take the float route.
"""

from collections.abc import Iterator
from itertools import product

from llvmlite import ir
from numba import types
from numba.core import cgutils

from nvfp4kit.formats.nvfp4 import VALUES
from nvfp4kit.kernels.cpu import lanes, simd
from nvfp4kit.kernels.cpu.lanes import (
    BYTES,
    F32,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    INTS,
    SHORTS,
    WORDS,
    Builder,
    Value,
)

OFFSET = 12
# A block's record: for each limb, eight pairs that each fill a word. Then for each the sum that
# undoes OFFSET, the factor, and the number of limbs, which is 0 if there is no shortcut.
RECORD, _SUMS, _FACTOR, _LIMBS = 128, 96, 108, 112


@simd.primitive(types.void)
def write_records(b: Builder, records: Value, x: Value, blocks: Value) -> None:
    with cgutils.for_range(b, blocks) as loop:
        record = b.add(records, b.mul(loop.index, I64(RECORD)))
        values = lanes.read(b, b.add(x, b.shl(loop.index, I64(6))), FLOATS)
        sizes = simd.absolute(b, values)
        with b.if_then(b.not_(_write_limbs(b, record, values, simd.lane_max(b, sizes), 14, 2))):
            # 12 is the largest doubled code, and the rest covers the rounding of this sum.
            _write_limbs(b, record, values, b.fmul(simd.lane_sum(b, sizes), F32(12.01)), 23, 3)


def _write_limbs(
    b: Builder, record: Value, values: Value, size: Value, bits: int, limbs: int
) -> Value:
    """Count in the unit that puts the top bit of `size` at 2^bits. True if nothing is lost."""
    power = simd.keep_bits(b, lanes.splat(b, size), I64(0x7F800000))
    # With this floor, and the ceiling below, neither route underflows or overflows.
    unit = b.fmul(simd.maximum(b, lanes.floats(2.0**-60), power), lanes.floats(2.0**-bits))
    largest = lanes.floats(float(int.from_bytes(b"\x7f" * limbs, "little")))
    held = simd.minimum(b, simd.maximum(b, b.fneg(largest), b.fdiv(values, unit)), largest)
    whole = b.fptosi(held, INTS)
    same = b.fcmp_ordered("==", b.fmul(b.sitofp(whole, FLOATS), unit), values)
    exact = b.icmp_signed("==", b.bitcast(same, I16), I16(-1))
    exact = b.and_(exact, b.fcmp_ordered("<", size, F32(2.0**21)))
    lanes.write(b, record, b.select(exact, I32(limbs), I32(0)), _LIMBS)
    with b.if_then(exact):
        for limb in range(limbs):
            raw = b.trunc(whole, ir.VectorType(I8, 16))
            twice = [2 * pair + e for pair, _, e in product(range(8), range(2), range(2))]
            lanes.write(b, record, lanes.shuffle(b, raw, raw, twice), 32 * limb)
            total = lanes.call(b, "llvm.vector.reduce.add.v16i16", I16, b.sext(raw, SHORTS))
            lanes.write(b, record, lanes.splat(b, b.mul(total, I16(-OFFSET)), 2), _SUMS + 4 * limb)
            whole = b.ashr(b.add(whole, lanes.ints(128)), lanes.ints(8))
        lanes.write(b, record, b.fmul(b.extract_element(unit, I32(0)), F32(2.0**119)), _FACTOR)
    return exact


def each_case(b: Builder, record: Value) -> Iterator[int]:
    """Branch on a record's number of limbs. Yields each number with `b` inside its branch."""
    limbs = lanes.read(b, record, I32, _LIMBS)
    with b.if_else(b.icmp_signed("==", limbs, I32(2)), likely=True) as (two, other):
        with two:
            yield 2
        with other, b.if_else(b.icmp_signed("==", limbs, I32(3))) as (three, none):
            with three:
                yield 3
            with none:
                yield 0


def factor_of(b: Builder, record: Value) -> Value:
    """What 1 is worth in `block_sums`, times 2^120."""
    return lanes.read(b, record, F32, _FACTOR)


def block_sums(b: Builder, record: Value, tiles: list[Value], limbs: int) -> list[Value]:
    """The sum of x times code over each tile, for each of its 16 rows."""

    def word_at(skip: int, kind: ir.Type) -> Value:
        return b.bitcast(lanes.splat(b, lanes.read(b, record, I32, skip), 8), kind)

    table = BYTES([int(2 * value) + OFFSET for value in VALUES] * 2)
    # In each 128-bit lane, a row's two columns side by side, and rows g before rows g + 8.
    by_row = [16 * lane + 4 * g + 2 * e + h for lane, h, g, e in product(*map(range, (2, 2, 4, 2)))]
    sums = [[word_at(_SUMS + 4 * limb, SHORTS) for limb in range(limbs)] for _ in tiles]
    for word, (tile, totals) in product(range(4), zip(tiles, sums, strict=True)):
        raw = lanes.read(b, tile, BYTES, 32 * word)
        words = b.bitcast(lanes.shuffle(b, raw, raw, by_row), WORDS)
        for upper in range(2):
            codes = lanes.look_up(b, table, words, 4 * upper)
            for limb in range(limbs):
                pair = word_at(32 * limb + 4 * word + 16 * upper, BYTES)
                more = lanes.call(b, "llvm.x86.avx2.pmadd.ub.sw", SHORTS, codes, pair)
                totals[limb] = b.add(totals[limb], more)
    settled = [[lanes.settle(b, total) for total in totals] for totals in sums]
    return [_joined(b, *totals) for totals in settled]


def _joined(b: Builder, low: Value, high: Value, third: Value | None = None) -> Value:
    halves = []
    for h in range(2):
        weave = [8 * lane + 4 * h + g + 16 * s for lane, g, s in product(*map(range, (2, 4, 2)))]
        both = lanes.shuffle(b, low, high, weave)
        half = lanes.call(b, "llvm.x86.avx2.pmadd.wd", WORDS, both, SHORTS([1, 256] * 8))
        if third is not None:
            half = b.add(half, b.bitcast(lanes.shuffle(b, SHORTS(None), third, weave), WORDS))
        halves.append(half)
    return b.sitofp(lanes.concatenate(b, halves), FLOATS)
