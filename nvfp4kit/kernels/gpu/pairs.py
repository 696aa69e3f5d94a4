"""Two 16-bit floats in one int32: FP16, or with IS_BF16, BF16."""

import triton
import triton.language as tl

_WIDEN_BF16 = tl.constexpr("shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;")
_WIDEN_FP16 = tl.constexpr(
    "{.reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b;}"
)


@triton.jit
def unpair(words: tl.tensor, IS_BF16: tl.constexpr) -> tuple:
    CODE: tl.constexpr = _WIDEN_BF16 if IS_BF16 else _WIDEN_FP16
    return tl.inline_asm_elementwise(CODE, "=&f,=f,r", [words], (tl.float32, tl.float32), True, 1)


@triton.jit
def pair(low: tl.tensor, high: tl.tensor, IS_BF16: tl.constexpr) -> tl.tensor:
    CODE: tl.constexpr = "cvt.rn." + ("bf16x2" if IS_BF16 else "f16x2") + ".f32 $0, $2, $1;"
    return tl.inline_asm_elementwise(CODE, "=r,f,f", [low, high], tl.int32, True, 1)


@triton.jit
def _larger_bf16(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("max.bf16x2 $0, $1, $2;", "=r,r,r", [a, b], tl.int32, True, 1)


@triton.jit
def _larger_fp16(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("max.f16x2 $0, $1, $2;", "=r,r,r", [a, b], tl.int32, True, 1)


@triton.jit
def largest(words: tl.tensor, IS_BF16: tl.constexpr) -> tl.tensor:
    """The largest number in a vector of pairs, NaN aside, in FP32."""
    return tl.maximum(
        *unpair(tl.reduce(words, 0, _larger_bf16 if IS_BF16 else _larger_fp16), IS_BF16)
    )
