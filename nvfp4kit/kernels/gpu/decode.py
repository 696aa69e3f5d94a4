"""Turns the words of an NVFP4Tensor into BF16 or FP16 tiles, exactly and inside registers.

A code's three magnitude bits, moved to the top of the mantissa and the bottom of the exponent,
read as a tiny multiple of its value, subnormal 0.5 included. One integer multiply-add moves them
and the sign. Scales take the same route, so Triton's E4M3 type, which needs sm_89, is never
used. Tiles hold code * scale / 128.
"""

import triton
import triton.language as tl


def _scale_ptx(kind: str, mantissa: int, factors: tuple[int, ...]) -> str:
    """One word of four scale bytes to a register for each block, holding rows g and g + 8."""
    left, mask = mantissa - 3, (0x7F << mantissa - 3) * 0x10001
    lines = [f"shl.b32 a, $2, {left}; shr.b32 b, $2, {8 - left};"]
    lines += [f"and.b32 {r}, {r}, {mask:#x};" for r in "ab"]
    for factor in factors:
        lines.append(f"mov.b32 f, {factor * 0x10001:#x};")
        lines += [f"fma.rn.{kind}x2 {r}, {r}, f, z;" for r in "ab"]
    body = " ".join(lines)
    return f"{{.reg .b32 a, b, f, z; mov.b32 z, 0x80008000; {body} mov.b32 $0, a; mov.b32 $1, b;}}"


def _quad_ptx(kind: str, mantissa: int, factors: tuple[int, ...]) -> str:
    """The same for two words, where each of a quad's lanes expands one block for all four."""
    left, mask = mantissa - 3, (0x7F << mantissa - 3) * 0x10001
    lines = [f"add.u32 a, $5, {left}; shf.l.wrap.b32 a, $4, $4, a; and.b32 a, a, {mask:#x};"]
    lines += [f"mov.b32 f, {x * 0x10001:#x}; fma.rn.{kind}x2 a, a, f, z;" for x in factors]
    lines += [f"shfl.sync.idx.b32 ${lane}, a, {lane}, 0x1c1f, -1;" for lane in range(4)]
    return f"{{.reg .b32 a, f, z; mov.b32 z, 0x80008000; {' '.join(lines)}}}"


def _code_ptx(kind: str, keep: int, factors: tuple[int, int], addend: int) -> str:
    """One word of eight codes, and its two scales, to eight 16-bit weights."""
    lines = ["mov.b32 {l, h}, $9; mov.b32 s0, {l, l}; mov.b32 s1, {h, h};"]
    lines.append("mov.b32 w0, $8; shr.b32 w1, $8, 8;")
    for nibble in range(4):
        row, upper = divmod(nibble, 2)
        lines.append(
            f"and.b32 t, w{row}, {0xF000F << 4 * upper:#x}; "
            f"mad.lo.u32 t, t, {factors[upper]}, {addend * 0x10001:#x}; "
            f"and.b32 t, t, {keep * 0x10001:#x}; fma.rn.{kind}x2 t, t, s{row}, z; "
            f"mov.b32 {{${2 * nibble}, ${2 * nibble + 1}}}, t;"
        )
    body = " ".join(lines)
    return f"{{.reg .b32 t, w0, w1, s0, s1, z; .reg .b16 l, h; mov.b32 z, 0x80008000; {body}}}"


def _byte_ptx(kind: str, mantissa: int, factor: int) -> str:
    """Four E4M3 bytes to two registers. `prmt` extends each byte's sign over its half."""
    mask = (0x8000 | 0x7F << mantissa - 3) * 0x10001
    body = " ".join(
        f"prmt.b32 {r}, $2, 0, {picks:#x}; shl.b32 {r}, {r}, {mantissa - 3}; "
        f"and.b32 {r}, {r}, {mask:#x}; fma.rn.{kind}x2 {r}, {r}, f, z;"
        for r, picks in (("$0", 0x9180), ("$1", 0xB3A2))
    )
    return f"{{.reg .b32 f, z; mov.b32 f, {factor * 0x10001:#x}; mov.b32 z, 0x80008000; {body}}}"


BF16_BYTES = tl.constexpr(_byte_ptx("bf16", 7, 0x7B80))  # 2^120
FP16_BYTES = tl.constexpr(_byte_ptx("f16", 10, 0x5C00))  # 2^8
# BF16 reads code / 2^126 and scale / 2^120; the factors are 2^120 and 2^119.
# FP16 reads code / 2^14 and scale / 2^8; the factor is 2^15.
BF16_SCALES = tl.constexpr(_scale_ptx("bf16", 7, (0x7B80, 0x7B00)))
FP16_SCALES = tl.constexpr(_scale_ptx("f16", 10, (0x7800,)))
BF16_QUAD = tl.constexpr(_quad_ptx("bf16", 7, (0x7B80, 0x7B00)))
FP16_QUAD = tl.constexpr(_quad_ptx("f16", 10, (0x7800,)))
# For BF16 the factor makes two copies of a code, one for the sign and one for the magnitude. In
# FP16 those would overlap, so a run of ones carries the sign up. Its factors end in a needless 1:
# a power of two compiles to LEA, on the integer pipe that the masks already fill, and not to IMAD.
BF16_CODES = tl.constexpr(_code_ptx("bf16", 0x81C0, (0x1040, 0x104), 0))
FP16_CODES = tl.constexpr(_code_ptx("f16", 0x8E00, (0x201, 0x21), 0x7000))


@triton.jit
def expand_scales(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Scale words [groups, blocks * 4] to pairs of scales [groups, blocks, 8]."""
    GROUPS: tl.constexpr = words.shape[0]
    BLOCKS: tl.constexpr = words.shape[1] // 4
    even, odd = tl.inline_asm_elementwise(
        FP16_SCALES if tl.float16 == DTYPE else BF16_SCALES,
        "=r,=r,r", [words], dtype=(tl.int32, tl.int32), is_pure=True, pack=1,
    )  # fmt: skip
    pairs = tl.join(even, odd).reshape(GROUPS, BLOCKS // 2, 8, 2)
    return pairs.permute(0, 1, 3, 2).reshape(GROUPS, BLOCKS, 8)


@triton.jit
def share_scales(words: tl.tensor, odd: tl.tensor, DTYPE: tl.constexpr) -> tuple:
    """The pairs of scales of four blocks, in half the instructions of `expand_scales`. Lane t of
    each quad brings the word that holds block t, and whether t is odd."""
    return tl.inline_asm_elementwise(
        FP16_QUAD if tl.float16 == DTYPE else BF16_QUAD,
        "=r,=r,=r,=r,r,r", [words, 24 * odd], dtype=(tl.int32,) * 4, is_pure=True, pack=1,
    )  # fmt: skip


@triton.jit
def decode(words: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Code words [groups, blocks, 4, 8] and scale pairs to a tile [groups * 16, blocks * 16]."""
    if len(scales.shape) == 3:  # Without an axis for the lanes of a quad.
        scales = scales[:, :, None, :]
    a0, a1, b0, b1, c0, c1, d0, d1 = tl.inline_asm_elementwise(
        FP16_CODES if tl.float16 == DTYPE else BF16_CODES,
        "=h,=h,=h,=h,=h,=h,=h,=h,r,r", [words, scales],
        dtype=(DTYPE.value,) * 8, is_pure=True, pack=1,
    )  # fmt: skip
    upper = tl.join(tl.join(a0, a1), tl.join(b0, b1))
    lower = tl.join(tl.join(c0, c1), tl.join(d0, d1))
    # In the letters of formats/nvfp4.py, (group, block, t, g, e, u, h) becomes row-major order.
    tile = tl.join(upper, lower).permute(0, 6, 3, 1, 5, 2, 4)
    return tile.reshape(words.shape[0] * 16, words.shape[1] * 16)


@triton.jit
def widen_fp8(raw: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """E4M3 bytes to their values in BF16 or FP16."""
    CODE: tl.constexpr = FP16_BYTES if tl.float16 == DTYPE else BF16_BYTES
    return tl.inline_asm_elementwise(CODE, "=&r,=&r,r", [raw], DTYPE.value, True, 4)


@triton.jit
def bytes_of(words: tl.tensor) -> tl.tensor:
    """Byte 2a + b of each word, on two new axes a and b."""
    return tl.join(tl.join(words, words >> 16), tl.join(words >> 8, words >> 24)).to(tl.uint8)
