"""Vectors of 16 floats as a Numba type, with operators and functions for use inside kernels.

Wherever a vector is expected a float may stand, and fills all its lanes.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin, models, register_model

from nvfp4kit.kernels.cpu import lanes
from nvfp4kit.kernels.cpu.lanes import F32, FLOATS, I8, I32, I64, INTS, LANES, Builder, Value

Vector = Any  # How the type reads in annotations.


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="nvfp4kit_vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: types.Type) -> None:
        super().__init__(manager, numba_type, FLOATS)


VECTOR = _VectorType()


def _teach(key: Any, emit: Callable[..., Any], result: Any, forms: list[tuple[Any, ...]]) -> None:
    """Make Numba compile `key(*args)` to `emit(builder, *args)` for arguments of these forms."""

    class Typing(AbstractTemplate):
        def generic(self, args: tuple[Any, ...], _: Any) -> Any:
            fits = VECTOR in args or key is emit
            return signature(result, *map(types.unliteral, args)) if fits else None

    Typing.key = key
    infer_global(key, types.Function(Typing))

    def lower(context: Any, b: Builder, sig: Any, args: list[Value]) -> Value:
        def coerce(value: Value, kind: types.Type) -> Value:
            if isinstance(kind, types.Float):
                return lanes.splat(b, context.cast(b, value, kind, types.float32))
            return value if kind == VECTOR else context.cast(b, value, kind, types.int64)

        made = emit(b, *map(coerce, args, sig.args))
        return context.get_dummy_value() if made is None else made

    for form in forms:
        lower_builtin(key, *form)(lower)


def primitive(result: Any = VECTOR) -> Callable[[Callable[..., Any]], Any]:
    """Turn a function that emits LLVM code into one that kernels call, less the builder."""

    def register(emit: Callable[..., Any]) -> Any:
        _teach(emit, emit, result, [(types.VarArg(types.Any),)])
        return emit

    return register


for _name, _emit in {"add": Builder.fadd, "sub": Builder.fsub, "mul": Builder.fmul}.items():
    _forms = [(VECTOR, VECTOR), (VECTOR, types.Float), (types.Float, VECTOR)]
    _teach(getattr(operator, _name), _emit, VECTOR, _forms)
    _teach(getattr(operator, f"i{_name}"), _emit, VECTOR, _forms)
_teach(operator.truediv, Builder.fdiv, VECTOR, _forms)

load = primitive()(lanes.load)
store = primitive(types.void)(lanes.store)
rounded_to = primitive()(lanes.rounded_to)
fma = primitive()(lanes.fma)


@primitive()
def vector(b: Builder, x: Value) -> Value:
    return x


@primitive()
def get(b: Builder, base: Value, at: Value) -> Value:
    """16 floats of a scratch buffer."""
    return lanes.read(b, b.add(base, b.shl(at, I64(2))), FLOATS)


@primitive(types.void)
def put(b: Builder, base: Value, at: Value, x: Value) -> None:
    lanes.write(b, b.add(base, b.shl(at, I64(2))), x)


@primitive(types.void)
def prefetch(b: Builder, address: Value) -> None:
    lanes.prefetch(b, address, 0)


@primitive(types.void)
def stream(b: Builder, target: Value, source: Value, nbytes: Value) -> None:
    """Copy past the caches, which saves reading the target first. End a run with `fence`."""
    head = lanes.smaller(b, b.and_(b.neg(target), I64(63)), nbytes)
    tail = b.add(head, b.and_(b.sub(nbytes, head), I64(-64)))
    with cgutils.for_range_slice(b, head, tail, I64(64)) as (at, _):
        line = lanes.read(b, b.add(source, at), FLOATS)
        written = b.store(line, lanes.pointer(b, b.add(target, at), FLOATS), align=64)
        written.set_metadata("nontemporal", b.module.add_metadata([I32(1)]))
    for at, size in ((I64(0), head), (tail, b.sub(nbytes, tail))):
        places = (lanes.pointer(b, b.add(base, at), I8) for base in (target, source))
        cgutils.raw_memcpy(b, *places, size, 1)


@primitive(types.void)
def fence(b: Builder) -> None:
    b.fence("seq_cst")


@primitive(types.voidptr)
def as_pointer(b: Builder, address: Value) -> Value:
    return lanes.pointer(b, address, I8)


@primitive()
def where_less(b: Builder, x: Value, y: Value, if_less: Value, otherwise: Value) -> Value:
    return b.select(b.fcmp_ordered("<", x, y), if_less, otherwise)


@primitive()
def maximum(b: Builder, x: Value, y: Value) -> Value:
    """The larger, or `x` if either is NaN."""
    return where_less(b, x, y, y, x)


@primitive()
def minimum(b: Builder, x: Value, y: Value) -> Value:
    return where_less(b, y, x, y, x)


@primitive()
def keep_bits(b: Builder, x: Value, mask: Value) -> Value:
    return b.bitcast(b.and_(b.bitcast(x, INTS), lanes.splat(b, b.trunc(mask, I32))), FLOATS)


@primitive()
def add_to_bits(b: Builder, x: Value, step: Value) -> Value:
    return b.bitcast(b.add(b.bitcast(x, INTS), lanes.splat(b, b.trunc(step, I32))), FLOATS)


@primitive()
def absolute(b: Builder, x: Value) -> Value:
    return keep_bits(b, x, I64(0x7FFFFFFF))


@primitive()
def counting(b: Builder) -> Value:
    """0, 1, ... 15."""
    return ir.Constant(FLOATS, [float(lane) for lane in range(LANES)])


def _fold(b: Builder, x: Value, join: Callable[[Builder, Value, Value], Value]) -> Value:
    """Joins lane i with i + 8, then i + 4, and so on. Rotating the lanes changes no bit of that."""
    while (half := x.type.count // 2) > 0:
        x = join(b, *(lanes.shuffle(b, x, x, range(at, at + half)) for at in (0, half)))
    return b.extract_element(x, I32(0))


@primitive(types.float32)
def lane_sum(b: Builder, x: Value) -> Value:
    return _fold(b, x, Builder.fadd)


@primitive(types.float32)
def lane_product(b: Builder, x: Value) -> Value:
    return _fold(b, x, Builder.fmul)


@primitive(types.float32)
def lane_max(b: Builder, x: Value) -> Value:
    return _fold(b, x, maximum)


@primitive(types.float32)
def element(b: Builder, base: Value, at: Value, kind: Value) -> Value:
    """One stored element as a float."""
    with b.if_else(b.icmp_signed("==", kind, I64(lanes.FP32))) as (wide, short):
        with wide:
            whole, wide_end = lanes.read(b, b.add(base, b.shl(at, I64(2))), F32), b.block
        with short:
            raw = lanes.splat(b, lanes.read(b, b.add(base, b.shl(at, I64(1))), lanes.I16))
            both = [lanes.widen(b, raw, known) for known in (lanes.BF16, lanes.FP16)]
            chosen = b.select(b.icmp_signed("==", kind, I64(lanes.BF16)), *both)
            widened, short_end = b.extract_element(chosen, I32(0)), b.block
    result = b.phi(F32)
    result.add_incoming(whole, wide_end)
    result.add_incoming(widened, short_end)
    return result


@primitive()
def exp(b: Builder, x: Value) -> Value:
    """e^x within two ulps for x <= 88. Results below the smallest normal float are 0."""
    c, shifter = lanes.floats, 1.5 * 2**23 + 127
    shifted = fma(b, x, c(1.4426950408889634), c(shifter))
    n = b.fsub(shifted, c(shifter))
    r = fma(b, n, c(-1.42860682030941723e-6), fma(b, n, c(-0.693145751953125), x))
    series = c(1 / 5040)
    for factorial in (720, 120, 24, 6, 2, 1, 1):
        series = fma(b, series, r, c(1 / factorial))
    power = b.bitcast(b.shl(b.bitcast(shifted, INTS), lanes.ints(23)), FLOATS)
    return where_less(b, x, c(-87.3), c(0.0), b.fmul(series, power))
