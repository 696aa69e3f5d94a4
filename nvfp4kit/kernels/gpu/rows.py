"""Tiles for the kernels that reduce along a row. They follow the row's length, never the count."""

from functools import lru_cache
from math import gcd
from typing import Any

import triton
import triton.language as tl

from nvfp4kit.kernels.gpu.launch import power_of_two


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
