"""Emits LLVM code for vectors of 16 floats: arithmetic, and loads and stores in three types.

LLVM splits such a vector over whatever registers the CPU has. Every element, those of a short
tail too, goes through the same instructions, which is what makes the kernels invariant.
Addresses are plain integers and an element type is a run-time `kind`, so one compiled kernel
serves FP32, BF16 and FP16.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target

LANES = 16
FP32, BF16, FP16, FP8 = 0, 1, 2, 3  # Only the dense matmul reads FP8.

_triple, _, _features = cpu_target.target_context.codegen().magic_tuple()
_ARM = _triple.startswith(("aarch64", "arm64"))
FEATURES = frozenset(name[1:] for name in _features.split(",") if name.startswith("+"))
_HAS_FMA, _HAS_HALF = _ARM or "fma" in FEATURES, _ARM or "f16c" in FEATURES

Builder: TypeAlias = ir.IRBuilder
Value: TypeAlias = ir.Value
F32, I8, I16, I32, I64 = ir.FloatType(), *(ir.IntType(bits) for bits in (8, 16, 32, 64))
FLOATS, INTS, SHORTS = (ir.VectorType(element, LANES) for element in (F32, I32, I16))
WORDS, BYTES = ir.VectorType(I32, 8), ir.VectorType(I8, 32)
HALVES = ir.VectorType(ir.HalfType(), LANES)


def floats(value: float) -> Value:
    return ir.Constant(FLOATS, [value] * LANES)


def ints(value: int) -> Value:
    return ir.Constant(INTS, [value] * LANES)


def shuffle(b: Builder, x: Value, y: Value, order: Sequence[int]) -> Value:
    return b.shuffle_vector(x, y, ir.Constant(ir.VectorType(I32, len(order)), list(order)))


def concatenate(b: Builder, parts: Sequence[Value]) -> Value:
    if len(parts) == 1:
        return parts[0]
    x, y = concatenate(b, parts[: len(parts) // 2]), concatenate(b, parts[len(parts) // 2 :])
    return shuffle(b, x, y, range(2 * x.type.count))


def splat(b: Builder, scalar: Value, count: int = LANES) -> Value:
    one = b.insert_element(ir.Constant(ir.VectorType(scalar.type, LANES), None), scalar, I32(0))
    return shuffle(b, one, one, [0] * count)


def call(b: Builder, name: str, result: ir.Type, *args: Value) -> Value:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), args)


def fma(b: Builder, x: Value, y: Value, z: Value) -> Value:
    return call(b, "llvm.fma.v16f32", FLOATS, x, y, z) if _HAS_FMA else b.fadd(b.fmul(x, y), z)


def pair_sums(b: Builder, x: Value, y: Value) -> Value:
    """The products of 32 signed 16-bit numbers, added in pairs. LLVM makes `pmaddwd` of this, and
    with VNNI joins it to the addition that follows."""
    wide = ir.VectorType(I32, 2 * LANES)
    x, y = (b.sext(b.bitcast(z, ir.VectorType(I16, 2 * LANES)), wide) for z in (x, y))
    products = b.mul(x, y)
    return b.add(*(shuffle(b, products, products, range(at, 32, 2)) for at in (0, 1)))


def look_up(b: Builder, table: Value, words: Value, shift: int) -> Value:
    """With AVX2: the entry of `table` for the nibble at `shift` in each byte of eight words."""
    nibbles = b.and_(b.bitcast(b.lshr(words, WORDS([shift] * 8)), BYTES), BYTES([0x0F] * 32))
    return call(b, "llvm.x86.avx2.pshuf.b", BYTES, table, nibbles)


def settle(b: Builder, x: Value) -> Value:
    """With AVX2: have LLVM finish x before any later load. Left alone it runs out of registers."""
    if x.type == FLOATS:
        return concatenate(b, [settle(b, shuffle(b, x, x, range(at, at + 8))) for at in (0, 8)])
    return b.asm(ir.FunctionType(x.type, [x.type]), "", "=x,0,~{memory}", [x], True)


def offset(b: Builder, address: Value, by: int | Value) -> Value:
    return b.add(address, I64(by) if isinstance(by, int) else by)


def smaller(b: Builder, x: Value, y: Value) -> Value:
    return b.select(b.icmp_signed("<", x, y), x, y)


def pointer(b: Builder, address: Value, element: ir.Type, skip: int = 0) -> Value:
    raw = b.gep(b.inttoptr(address, I8.as_pointer()), [I64(skip)])
    return b.bitcast(raw, element.as_pointer())


def read(b: Builder, address: Value, element: ir.Type, skip: int = 0) -> Value:
    return b.load(pointer(b, address, element, skip), align=1)


def write(b: Builder, address: Value, value: Value, skip: int = 0) -> None:
    b.store(value, pointer(b, address, value.type, skip), align=1)


def prefetch(b: Builder, address: Value, skip: int, level: int = 1) -> None:
    hints = map(I32, (0, 4 - level, 1))
    call(b, "llvm.prefetch.p0", ir.VoidType(), pointer(b, address, I8, skip), *hints)


def widen(b: Builder, raw: Value, kind: int) -> Value:
    """16 stored elements of a 16-bit kind to floats."""
    if kind == BF16:
        return b.bitcast(b.shl(b.zext(raw, INTS), ints(16)), FLOATS)
    if _HAS_HALF:
        return b.fpext(b.bitcast(raw, HALVES), FLOATS)
    moved = b.and_(b.shl(b.sext(raw, INTS), ints(13)), ints(0x8FFFE000))
    special = b.icmp_unsigned("==", b.and_(moved, ints(0x0F800000)), ints(0x0F800000))
    moved = b.select(special, b.or_(moved, ints(0x7F800000)), moved)
    return b.fmul(b.bitcast(moved, FLOATS), floats(2.0**112))


def narrow(b: Builder, x: Value, kind: int) -> Value:
    """Floats to a 16-bit kind, rounded to nearest, ties to even."""
    if kind == FP16 and _HAS_HALF:
        return b.bitcast(b.fptrunc(x, HALVES), SHORTS)
    bits, nan = b.bitcast(x, INTS), b.fcmp_unordered("uno", x, x)

    def rounded(value: Value, dropped: int) -> Value:
        odd = b.and_(b.lshr(value, ints(dropped)), ints(1))
        return b.lshr(b.add(b.add(value, odd), ints((1 << dropped - 1) - 1)), ints(dropped))

    if kind == BF16:
        return b.trunc(b.select(nan, ints(0x7FC0), rounded(bits, 16)), SHORTS)
    size = b.and_(bits, ints(0x7FFFFFFF))
    tiny = b.sub(b.bitcast(b.fadd(b.bitcast(size, FLOATS), floats(0.5)), INTS), ints(126 << 23))
    half = rounded(b.sub(size, ints(112 << 23)), 13)
    half = b.select(b.icmp_unsigned("<", size, ints(113 << 23)), tiny, half)
    half = b.select(b.icmp_unsigned(">=", size, ints(143 << 23)), ints(0x7C00), half)
    half = b.or_(half, b.and_(b.lshr(bits, ints(16)), ints(0x8000)))
    return b.trunc(b.select(nan, ints(0x7E00), half), SHORTS)


def for_each_kind(b: Builder, kind: Value, emit: Callable[[int], None]) -> None:
    """Emit code once for each kind, and choose between the copies at run time."""
    with b.if_else(b.icmp_signed("==", kind, I64(FP32))) as (wide, short):
        with wide:
            emit(FP32)
        with short, b.if_else(b.icmp_signed("==", kind, I64(BF16))) as (brain, half):
            with brain:
                emit(BF16)
            with half:
                emit(FP16)


def _place(b: Builder, base: Value, at: Value, end: Value, kind: Value) -> tuple[Value, ...]:
    """The address of element `at`, how many follow, their bytes, and whether that is under 16."""
    shift = b.select(b.icmp_signed("==", kind, I64(FP32)), I64(2), I64(1))
    left = b.sub(end, at)
    short = b.icmp_signed("<", left, I64(LANES))
    return b.add(base, b.shl(at, shift)), left, b.shl(left, shift), short


def load(b: Builder, base: Value, at: Value, end: Value, kind: Value, fill: Value) -> Value:
    """Elements `at` to `at + 16` as floats, with `fill` from `end` on. Reads nothing past `end`."""
    address, left, size, short = _place(b, base, at, end, kind)
    result, spare = cgutils.alloca_once(b, FLOATS), cgutils.alloca_once(b, FLOATS)

    def convert(source: Value) -> Value:
        def emit(known: int) -> None:
            raw = read(b, source, FLOATS if known == FP32 else SHORTS)
            b.store(raw if known == FP32 else widen(b, raw, known), result)

        for_each_kind(b, kind, emit)
        return b.load(result)

    with b.if_else(short, likely=False) as (tail, whole):
        with tail:
            cgutils.raw_memcpy(b, spare, pointer(b, address, I8), size, 1)
            order = ir.Constant(INTS, list(range(LANES)))
            inside = b.icmp_signed("<", order, splat(b, b.trunc(left, I32)))
            b.store(b.select(inside, convert(b.ptrtoint(spare, I64)), fill), result)
        with whole:
            convert(address)
    return b.load(result)


def store(b: Builder, base: Value, at: Value, end: Value, kind: Value, x: Value) -> None:
    """Round floats to `kind` and write them from element `at`, but nothing from `end` on."""
    address, _, size, short = _place(b, base, at, end, kind)
    spare = cgutils.alloca_once(b, FLOATS)
    target = b.select(short, b.ptrtoint(spare, I64), address)
    for_each_kind(b, kind, lambda k: write(b, target, x if k == FP32 else narrow(b, x, k)))
    with b.if_then(short, likely=False):
        cgutils.raw_memcpy(b, pointer(b, address, I8), spare, size, 1)


def rounded_to(b: Builder, x: Value, kind: Value) -> Value:
    """The floats that storing as `kind` and loading again would give."""
    result = cgutils.alloca_once(b, FLOATS)
    for_each_kind(
        b, kind, lambda k: b.store(x if k == FP32 else widen(b, narrow(b, x, k), k), result)
    )
    return b.load(result)
