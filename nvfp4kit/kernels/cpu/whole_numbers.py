"""A shortcut for one row of x on AVX2, which multiplies bytes four times as fast as floats.

Most blocks of a BF16 row are whole multiples, below 2^15, of one power of two. Their 16 products
with the codes then add up to less than 2^24 such units, so no step of the float sum rounds, and
an integer sum has the very same bits. Each multiple is cut into two signed bytes, and each code is
doubled and raised by OFFSET to make it an unsigned one. Other blocks take the float route.
"""

from itertools import product

from llvmlite import ir
from numba import types
from numba.core import cgutils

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
from nvfp4kit.tensor import VALUES

OFFSET, LARGEST = 12, 127 * 256 + 127
# A block's record: for the low and then the high bytes, eight pairs that each fill a word. Then
# for both the sum that undoes OFFSET, and last the factor, which is 0 if there is no shortcut.
RECORD, _SUMS, _FACTOR = 128, 64, 72


@simd.primitive(types.void)
def write_records(b: Builder, records: Value, x: Value, blocks: Value) -> None:
    with cgutils.for_range(b, blocks) as loop:
        record = b.add(records, b.mul(loop.index, I64(RECORD)))
        values = lanes.read(b, b.add(x, b.shl(loop.index, I64(6))), FLOATS)
        largest = lanes.splat(b, simd.lane_max(b, simd.absolute(b, values)))
        # Within these bounds neither route underflows or overflows.
        power = simd.maximum(b, lanes.floats(2.0**-60), simd.keep_bits(b, largest, I64(0x7F800000)))
        unit = b.fmul(simd.minimum(b, power, lanes.floats(2.0**20)), lanes.floats(2.0**-14))
        held = simd.maximum(b, lanes.floats(-32767.0), b.fdiv(values, unit))
        whole = b.fptosi(simd.minimum(b, held, lanes.floats(float(LARGEST))), INTS)
        same = b.fcmp_ordered("==", b.fmul(b.sitofp(whole, FLOATS), unit), values)
        exact = b.icmp_signed("==", b.bitcast(same, I16), I16(-1))
        for limb, part in enumerate([whole, b.ashr(b.add(whole, lanes.ints(128)), lanes.ints(8))]):
            raw = b.trunc(part, ir.VectorType(I8, 16))
            twice = [2 * pair + e for pair, _, e in product(range(8), range(2), range(2))]
            lanes.write(b, record, lanes.shuffle(b, raw, raw, twice), 32 * limb)
            total = lanes.call(b, "llvm.vector.reduce.add.v16i16", I16, b.sext(raw, SHORTS))
            lanes.write(b, record, lanes.splat(b, b.mul(total, I16(-OFFSET)), 2), _SUMS + 4 * limb)
        factor = b.fmul(b.extract_element(unit, I32(0)), F32(2.0**119))
        lanes.write(b, record, b.select(exact, factor, F32(0.0)), _FACTOR)


def factor_of(b: Builder, record: Value) -> Value:
    """What 1 is worth in `block_sums`, times 2^120."""
    return lanes.read(b, record, F32, _FACTOR)


def block_sums(b: Builder, record: Value, tiles: list[Value]) -> list[Value]:
    """The sum of x times code over each tile, for each of its 16 rows."""

    def word_at(skip: int, kind: ir.Type) -> Value:
        return b.bitcast(lanes.splat(b, lanes.read(b, record, I32, skip), 8), kind)

    table = BYTES([int(2 * value) + OFFSET for value in VALUES] * 2)
    # In each 128-bit lane, a row's two columns side by side, and rows g before rows g + 8.
    by_row = [16 * lane + 4 * g + 2 * e + h for lane, h, g, e in product(*map(range, (2, 2, 4, 2)))]
    sums = [[word_at(_SUMS + 4 * limb, SHORTS) for limb in range(2)] for _ in tiles]
    for word in range(4):
        for tile, totals in zip(tiles, sums, strict=True):
            raw = lanes.read(b, tile, BYTES, 32 * word)
            words = b.bitcast(lanes.shuffle(b, raw, raw, by_row), WORDS)
            for upper in range(2):
                codes = lanes.look_up(b, table, words, 4 * upper)
                for limb in range(2):
                    pair = word_at(32 * limb + 4 * word + 16 * upper, BYTES)
                    more = lanes.call(b, "llvm.x86.avx2.pmadd.ub.sw", SHORTS, codes, pair)
                    totals[limb] = b.add(totals[limb], more)
    return [_joined(b, *totals) for totals in sums]


def _joined(b: Builder, low: Value, high: Value) -> Value:
    halves = []
    for h in range(2):
        weave = [8 * lane + 4 * h + g + 16 * s for lane, g, s in product(*map(range, (2, 4, 2)))]
        both = lanes.shuffle(b, low, high, weave)
        halves.append(lanes.call(b, "llvm.x86.avx2.pmadd.wd", WORDS, both, SHORTS([1, 256] * 8)))
    return b.sitofp(lanes.concatenate(b, halves), FLOATS)
