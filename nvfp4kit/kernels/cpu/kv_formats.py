"""Reads and writes the heads of an FP8 or NVFP4 KV cache. kernels/paged.py has their layout."""

from llvmlite import ir
from numba import types

from nvfp4kit.kernels.cpu import lanes, simd
from nvfp4kit.kernels.cpu.dense import fp8_at, from_fp8
from nvfp4kit.kernels.cpu.grids import E2M1, E4M3, block_scale, to_grid
from nvfp4kit.kernels.cpu.lanes import I8, I32, I64, INTS, LANES, Builder, Value, ints
from nvfp4kit.kernels.cpu.threads import helper


def _fp8_bytes(b: Builder, points: Value) -> Value:
    bits = b.bitcast(b.fmul(points, lanes.floats(2.0**-120)), INTS)
    raw = b.or_(
        b.and_(b.lshr(bits, ints(24)), ints(0x80)), b.and_(b.lshr(bits, ints(20)), ints(127))
    )
    return b.trunc(raw, ir.VectorType(I8, LANES))


@simd.primitive(types.void)
def _put_fp8(b: Builder, address: Value, points: Value) -> None:
    lanes.write(b, address, _fp8_bytes(b, points))


@simd.primitive()
def _get_fp8(b: Builder, address: Value) -> Value:
    raw = b.zext(lanes.read(b, address, ir.VectorType(I8, LANES)), INTS)
    return from_fp8(b, b.shl(raw, ints(24)))


# An E2M1 code, moved to the sign and the low exponent bits of an E4M3 byte, reads as 1 / 64 of it.
@simd.primitive(types.void)
def _put_block(b: Builder, codes: Value, scale: Value, points: Value, steps: Value) -> None:
    raw = b.zext(_fp8_bytes(b, b.fmul(points, lanes.floats(1 / 64))), INTS)
    nibbles = b.or_(b.and_(b.lshr(raw, ints(4)), ints(8)), b.and_(b.lshr(raw, ints(2)), ints(7)))
    pairs = b.bitcast(nibbles, ir.VectorType(I64, 8))
    lanes.write(
        b, codes, b.trunc(b.or_(pairs, b.lshr(pairs, pairs.type([28] * 8))), ir.VectorType(I8, 8))
    )
    lanes.write(b, scale, b.extract_element(_fp8_bytes(b, steps), I32(0)))


@simd.primitive()
def _get_codes(b: Builder, address: Value) -> Value:
    raw = lanes.read(b, address, ir.VectorType(I8, 8))
    twice = b.zext(lanes.shuffle(b, raw, raw, [lane // 2 for lane in range(LANES)]), INTS)
    top = b.shl(twice, INTS([28, 24] * 8))
    moved = b.and_(b.ashr(top, ints(2)), ints(0x9C000000))
    return b.fmul(from_fp8(b, moved), lanes.floats(64.0))


@helper
def store_head(row: int, x: int, depth: int, kind: int, bits: int, scale: float) -> None:
    for at in range(0, depth, LANES):
        value = simd.load(x, at, depth, kind, 0.0)
        if bits == 8:
            _put_fp8(row + at, to_grid(value, simd.vector(scale), E4M3))
        else:
            steps = block_scale(value / scale)
            points = to_grid(value / scale, steps, E2M1)
            _put_block(row + at // 2, row + depth // 2 + at // LANES, points, steps)


@helper
def load_head(floats: int, row: int, depth: int, kind: int, bits: int, scale: float) -> None:
    """Dequantize a head into FP32 scratch memory, rounded to `kind`."""
    for at in range(0, depth, LANES):
        if bits == 8:
            value = _get_fp8(row + at)
        else:
            value = _get_codes(row + at // 2) * fp8_at(row + depth // 2 + at // LANES)
        simd.put(floats, at, simd.rounded_to(value * scale, kind))
