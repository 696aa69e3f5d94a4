"""A shortcut for one row of x on AVX2, which multiplies 16-bit integers twice as fast as floats.

Most blocks of a BF16 row are whole multiples, below 2^15, of one power of two. Their 16 products
with the codes then add up to less than 2^24 such units, so no step of the float sum rounds, and
the integer sum has the very same bits. Other blocks take the float route.
"""

from numba import types
from numba.core import cgutils

from nvfp4kit.kernels.cpu import lanes, simd
from nvfp4kit.kernels.cpu.lanes import (
    BYTES,
    F32,
    FLOATS,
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


@simd.primitive(types.void)
def write_records(b: Builder, records: Value, x: Value, blocks: Value) -> None:
    """64 bytes a block: 16 integers, then what 1 is worth in `block_sum`, or 0 for no shortcut."""
    with cgutils.for_range(b, blocks) as loop:
        skip = b.shl(loop.index, I64(6))
        values = lanes.read(b, b.add(x, skip), FLOATS)
        largest = lanes.splat(b, simd.lane_max(b, simd.absolute(b, values)))
        # Within these bounds neither route underflows or overflows.
        power = simd.maximum(b, lanes.floats(2.0**-60), simd.keep_bits(b, largest, I64(0x7F800000)))
        unit = b.fmul(simd.minimum(b, power, lanes.floats(2.0**60)), lanes.floats(2.0**-14))
        held = simd.minimum(
            b, simd.maximum(b, lanes.floats(-32767.0), b.fdiv(values, unit)), lanes.floats(32767.0)
        )
        whole = b.fptosi(held, INTS)
        same = b.fcmp_ordered("==", b.fmul(b.sitofp(whole, FLOATS), unit), values)
        exact = b.icmp_signed("==", b.bitcast(same, I16), I16(-1))
        one = b.fmul(b.extract_element(unit, I32(0)), F32(2.0**-9))
        lanes.write(b, b.add(records, skip), b.trunc(whole, SHORTS))
        lanes.write(b, b.add(records, skip), b.select(exact, one, F32(0.0)), 32)


def unit_of(b: Builder, record: Value) -> Value:
    return lanes.read(b, record, F32, 32)


def block_sum(b: Builder, record: Value, tile: Value) -> Value:
    """The sum of x times code over one tile, for each of its 16 rows."""
    table = BYTES([int(2 * value) for value in VALUES] * 2)
    totals = [WORDS(None), WORDS(None)]
    for word in range(4):
        words = lanes.read(b, tile, WORDS, 32 * word)
        for upper in range(2):
            codes = b.bitcast(lanes.look_up(b, table, words, 4 * upper), SHORTS)
            pair = b.bitcast(
                lanes.splat(b, lanes.read(b, record, I32, 4 * word + 16 * upper), 8), SHORTS
            )
            # Each 16-bit lane holds two rows' codes. Either, alone in the top byte, is code * 2^9.
            halves = b.shl(codes, SHORTS([8] * 16)), b.and_(codes, SHORTS([0xFF00] * 16))
            totals = [
                b.add(total, lanes.call(b, "llvm.x86.avx2.pmadd.wd", WORDS, half, pair))
                for total, half in zip(totals, halves, strict=True)
            ]
    return b.fmul(
        b.sitofp(lanes.concatenate(b, totals), FLOATS), lanes.splat(b, unit_of(b, record))
    )
