"""Reads and writes the heads of an FP8 or NVFP4 KV cache. kernels/paged.py has their layout."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nvfp4kit.kernels.gpu.decode import widen_fp8
from nvfp4kit.kernels.gpu.grids import block_scale, to_grid

# An E2M1 code, moved to the sign and the low exponent bits of an E4M3 byte, reads as 1 / 64 of it.
_NIBBLES = tl.constexpr(
    "{.reg .b32 t; shl.b32 $0, $2, 2; shl.b32 t, $2, 4; and.b32 $0, $0, 0x1c1c1c1c;"
    " lop3.b32 $0, $0, t, 0x80808080, 0xf8; shr.b32 $1, $2, 2; and.b32 $1, $1, 0x1c1c1c1c;"
    " lop3.b32 $1, $1, $2, 0x80808080, 0xf8;}"
)


@triton.jit
def load_heads(
    Rows: tl.tensor, blocks: tl.tensor, inner: tl.tensor, live: tl.tensor, scale: tl.tensor,
    DEPTH: tl.constexpr, BITS: tl.constexpr, DTYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Dequantize [keys, 16 * blocks]. The three indices each have an axis, and `inner` counts the
    bytes of 16 codes. Only the last multiply rounds."""
    SHORT: tl.constexpr = tl.bfloat16 if tl.bfloat16 == DTYPE else tl.float16
    live &= blocks < DEPTH // 16
    raw = tl.load(Rows + blocks * (2 * BITS) + inner, live, 0)
    if BITS == 8:
        x = widen_fp8(raw, SHORT)
    else:
        steps = widen_fp8(tl.load(Rows + DEPTH // 2 + blocks, live, 0), SHORT) * 64
        low, high = tl.inline_asm_elementwise(
            _NIBBLES, "=&r,=&r,r", [raw], (tl.uint8, tl.uint8), True, 4
        )
        x = tl.join(widen_fp8(low, SHORT) * steps, widen_fp8(high, SHORT) * steps)
    return (x.to(DTYPE) * scale.to(DTYPE)).reshape(raw.shape[0], raw.shape[1] * 16)


@gluon.jit
def _fp8_byte(point: gl.tensor) -> gl.tensor:
    bits = (point * 2.0**-120).to(gl.int32, bitcast=True)
    return bits >> 24 & 0x80 | bits >> 20 & 0x7F


@gluon.jit
def _store(Rows: gl.tensor, raw: gl.tensor, live: gl.tensor, COUNT: gl.constexpr) -> None:
    columns = gl.arange(0, raw.shape[1], gl.SliceLayout(0, Rows.type.layout))[None, :]
    raw = gl.convert_layout(raw.to(gl.uint8), Rows.type.layout)
    gl.store(Rows + columns, raw, live & (columns < COUNT))


@gluon.jit
def store_heads(
    Rows: gl.tensor, x: gl.tensor, live: gl.tensor, scale: gl.tensor, DEPTH: gl.constexpr,
    BITS: gl.constexpr,
) -> None:  # fmt: skip
    """Quantize FP32 x [heads, width] into the rows at `Rows` [heads, 1]."""
    if BITS == 8:
        _store(Rows, _fp8_byte(to_grid(x, scale, True)), live, DEPTH)
    else:
        blocks = gl.div_rn(x, scale).reshape(x.shape[0], x.shape[1] // 16, 16)
        steps = block_scale(blocks)
        raw = _fp8_byte(to_grid(blocks, steps, False) * 2.0**-6)
        low, high = gl.split((raw >> 4 & 8 | raw >> 2 & 7).reshape(x.shape[0], x.shape[1] // 2, 2))
        _store(Rows, low | high << 4, live, DEPTH // 2)
        raw = _fp8_byte(steps).reshape(x.shape[0], x.shape[1] // 16)
        _store(Rows + DEPTH // 2, raw, live, DEPTH // 16)
