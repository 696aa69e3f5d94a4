"""Tiles for the kernels that reduce along a row. They follow the row's length, never the count."""

from functools import lru_cache
from math import gcd
from typing import Any

import triton
import triton.language as tl

from nvfp4kit.kernels.gpu.launch import prefetch
from nvfp4kit.kernels.sizes import power_of_two

HEAD_START_BYTES = tl.constexpr(6 << 20)


@lru_cache(maxsize=4096)
def row_tile(length: int, itemsize: int, widest: int) -> dict[str, Any]:
    """The constants ROWS, BLOCK and ALIGN, and the warps. A longer row takes several blocks."""
    block = min(power_of_two(length), widest)
    rows = max(4096 // itemsize // block, 1)
    size = rows * block * itemsize
    warps = 4 if size < 8192 or length > block else 8 if size < 32768 else 16
    return {"ROWS": rows, "BLOCK": block, "ALIGN": gcd(length, 16), "num_warps": warps}


@triton.jit
def hinted(length: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """The same length, in a form from which the compiler sees how wide a load may be."""
    return length // ALIGN * ALIGN


@triton.jit
def request(X: tl.tensor, count: tl.tensor, ARCH: tl.constexpr) -> None:
    """Have one thread ask L2 for `count` elements, less any ragged ends."""
    if ARCH >= 90:
        thread = tl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], tl.int32, True, 1)
        start = (X.to(tl.int64) + 15) & -16
        nbytes = ((X + count).to(tl.int64) - start).to(tl.int32) & -16
        prefetch(start, tl.where(thread == 0, nbytes, 0))


@triton.jit
def head_start(X: tl.tensor, at: tl.tensor, count: tl.tensor, ARCH: tl.constexpr) -> None:
    """Request elements from `at` on, if they are early enough in X that their program starts
    while the kernel before it still runs. Memory would otherwise idle between the two."""
    if at < HEAD_START_BYTES * 8 // X.dtype.element_ty.primitive_bitwidth:
        request(X + at, count, ARCH)
