"""Reads 16 rows of an NVFP4Tensor as vectors that each hold one column, exactly.

The vectors hold code * scale * FACTOR. A code becomes a float by a table lookup with AVX-512
or AVX2, and by arithmetic on any other CPU.
"""

from collections.abc import Callable, Iterator

from llvmlite import ir
from numba import types
from numba.core import cgutils

from nvfp4kit.kernels.cpu import lanes, simd
from nvfp4kit.kernels.cpu.lanes import FEATURES, FLOATS, I8, I32, I64, INTS, LANES, Builder, Value
from nvfp4kit.tensor import VALUES

_AVX512, _AVX2 = "avx512f" in FEATURES, "avx2" in FEATURES
_WORDS, _BYTES = ir.VectorType(I32, 8), ir.VectorType(I8, 32)
# As on the GPU, this keeps sums finite for inputs near the top of the FP32 range.
FACTOR = 1 / 128
# Row groups that the one-row kernel takes together, so that its additions do not wait on each other.
GROUPS = 4 if _AVX512 else 2


def _both_halves(b: Builder, words: Value, shift: int, apart: int) -> Value:
    """Eight words twice over, shifted right so that lane r starts with the bits of row r."""
    shifts = ir.Constant(INTS, [shift] * 8 + [shift + apart] * 8)
    return b.lshr(lanes.concatenate(b, [words, words]), shifts)


def _scales(b: Builder, address: Value, odd: Value) -> Value:
    words = _both_halves(b, lanes.read(b, address, _WORDS), 0, 16)
    byte = b.and_(b.lshr(words, lanes.splat(b, b.trunc(b.shl(odd, I64(3)), I32))), lanes.ints(0x7F))
    # The AVX2 table holds twice the code, in the top byte of an integer.
    factor = FACTOR * (2.0**-25 if _AVX2 and not _AVX512 else 1.0)
    normal = b.bitcast(b.add(b.shl(byte, lanes.ints(20)), lanes.ints(120 << 23)), FLOATS)
    subnormal = b.fmul(b.sitofp(byte, FLOATS), lanes.floats(2.0**-9))
    scale = b.select(b.icmp_signed("<", byte, lanes.ints(8)), subnormal, normal)
    return b.fmul(scale, lanes.floats(factor))


def _by_byte_table(b: Builder, words: Value) -> Iterator[Value]:
    table = ir.Constant(_BYTES, [int(2 * value) for value in VALUES] * 2)
    nibbles = b.and_(b.bitcast(words, _BYTES), ir.Constant(_BYTES, [0x0F] * 32))
    doubled = lanes.call(b, "llvm.x86.avx2.pshuf.b", _BYTES, table, nibbles)
    for element in range(2):
        halves = []
        for byte in (2 * element, 2 * element + 1):
            order = [word + byte if at == 3 else 32 for word in range(0, 32, 4) for at in range(4)]
            halves.append(b.bitcast(lanes.shuffle(b, doubled, _BYTES(None), order), _WORDS))
        yield b.sitofp(lanes.concatenate(b, halves), FLOATS)


def _pair(b: Builder, words: Value) -> Iterator[Value]:
    """The codes in the low nibbles of eight words: two neighbouring columns."""
    if _AVX2 and not _AVX512:
        yield from _by_byte_table(b, words)
        return
    for element in range(2):
        code = _both_halves(b, words, 16 * element, 8)
        if _AVX512:
            table = ir.Constant(FLOATS, list(VALUES))
            yield lanes.call(b, "llvm.x86.avx512.permvar.sf.512", FLOATS, table, code)
        else:
            size = b.sitofp(b.and_(code, lanes.ints(7)), FLOATS)
            value = b.fmul(size, lanes.floats(0.5))
            value = simd.maximum(b, value, b.fsub(size, lanes.floats(2.0)))
            value = simd.maximum(b, value, b.fsub(b.fadd(size, size), lanes.floats(8.0)))
            sign = b.shl(b.and_(code, lanes.ints(8)), lanes.ints(28))
            yield b.bitcast(b.or_(b.bitcast(value, INTS), sign), FLOATS)


def _sweep(
    b: Builder, groups: list[tuple[Value, Value]], start: Value, end: Value,
    use: Callable[[Value, int, int, Value], None],
) -> None:  # fmt: skip
    """Emit `use(block, group, column, vector)` for blocks `start` to `end`, columns in order."""
    with cgutils.for_range_slice(b, start, end, I64(1)) as (block, _):
        tiles = [b.add(codes, b.shl(block, I64(7))) for codes, _ in groups]
        pair, odd = b.shl(b.lshr(block, I64(1)), I64(5)), b.and_(block, I64(1))
        scales = [_scales(b, b.add(words, pair), odd) for _, words in groups]
        for tile in tiles:
            lanes.prefetch(b, tile, 1024)
            lanes.prefetch(b, tile, 1088)
        with cgutils.for_range(b, I64(2)) as half:
            shift = lanes.splat(b, b.trunc(b.shl(half.index, I64(2)), I32), 8)
            first = b.add(b.shl(block, I64(4)), b.shl(half.index, I64(3)))
            for t in range(4):
                for group, (tile, scale) in enumerate(zip(tiles, scales, strict=True)):
                    words = b.lshr(lanes.read(b, tile, _WORDS, 32 * t), shift)
                    for element, code in enumerate(_pair(b, words)):
                        use(first, group, 2 * t + element, b.fmul(code, scale))


@simd.primitive(types.void)
def decode_into(
    b: Builder, target: Value, pitch: Value, codes: Value, scales: Value, start: Value, end: Value
) -> None:
    """Write the columns of blocks `start` to `end` from `target` on, `pitch` bytes apart."""

    def use(first: Value, _: int, column: int, vector: Value) -> None:
        index = lanes.offset(b, b.sub(first, b.shl(start, I64(4))), column)
        lanes.write(b, b.add(target, b.mul(index, pitch)), vector)

    _sweep(b, [(codes, scales)], start, end, use)


@simd.primitive(types.void)
def add_dot(
    b: Builder, y: Value, x: Value, codes: Value, scales: Value, code_stride: Value,
    scale_stride: Value, count: Value, start: Value, end: Value,
) -> None:  # fmt: skip
    """y += the sum of x[k] times column k, in order, for `count` row groups, at most GROUPS."""
    groups, totals = [], [cgutils.alloca_once(b, FLOATS) for _ in range(GROUPS)]
    for group, total in enumerate(totals):
        index = b.select(b.icmp_signed("<", I64(group), count), I64(group), I64(0))
        groups.append(
            (b.add(codes, b.mul(index, code_stride)), b.add(scales, b.mul(index, scale_stride)))
        )
        b.store(lanes.floats(0.0), total)

    def use(first: Value, group: int, column: int, vector: Value) -> None:
        factor = lanes.read(b, b.add(x, b.shl(first, I64(2))), lanes.F32, 4 * column)
        b.store(lanes.fma(b, lanes.splat(b, factor), vector, b.load(totals[group])), totals[group])

    _sweep(b, groups, start, end, use)
    for group, total in enumerate(totals):
        skip = group * LANES * 4
        lanes.write(b, y, b.fadd(lanes.read(b, y, FLOATS, skip), b.load(total)), skip)
