"""How the NVFP4 matmul divides its work. Rules, not timings, decide it.

`steps_per_part` fixes the order of the sum, so it sees only the weight's shape. A `Tile` may
follow the row count, because no tile changes a bit of the result.
"""

from functools import lru_cache
from typing import NamedTuple

from nvfp4kit.kernels.gpu.launch import Card, ceil_div

STEP = 128  # columns of K


class Tile(NamedTuple):
    rows: int  # of x
    columns: int  # of the result
    warps: int
    stages: int
    partial: bool = False  # one program for each part of K, and a second kernel to add them
    resident: int = 1  # programs on one multiprocessor
    registers: int | None = None
    blocks: int = 4  # of 16 columns, decoded and multiplied together


def steps_per_part(n: int, k: int) -> int:
    """Cut K until even one row of x gives a few hundred programs some work."""
    steps = ceil_div(k, STEP)
    parts = 1 if n >= 12288 else 4 if k <= 8192 else 8
    return max(ceil_div(steps, parts), min(steps, 4))


@lru_cache(maxsize=4096)
def hopper_tile(m: int, n: int, parts: int, card: Card) -> Tile:
    if m <= 16:
        return Tile(16, 64, 4, 4, parts > 1, 4, 64)
    if m <= 64:
        return Tile(64, 64, 4, 4, parts > 1, 2, 128)
    if m <= 256:
        return Tile(128, 64, 4, 3, parts > 1, 2, 128)
    return Tile(128, 128, 8, 5) if parts > 1 else Tile(256, 128, 8, 2)


def portable_tile(m: int, parts: int, wide_input: bool) -> Tile:
    """Tiles that fit the 99 KB of shared memory of the smallest supported card."""
    if m <= 64:
        return Tile(16 if m <= 16 else 32, 64, 4, 3, parts > 1)
    return Tile(32, 64, 4, 2) if wide_input else Tile(64, 128, 4, 3)


def dense_tile(m: int, n: int, wide_input: bool, card: Card) -> tuple[Tile, int]:
    """The tile of the dense matmul, and its depth along K."""
    if wide_input:
        return Tile(16 if m <= 16 else 64, 64, 4, 3), 32
    if m <= 32:
        return Tile(16 if m <= 16 else 32, 64, 4, 4), 128
    if m <= 64 or ceil_div(m, 128) * ceil_div(n, 128) < card.processors:
        return Tile(64, 64, 4, 4), 64
    if m <= 128 or card.arch != 90:
        return Tile(128, 128, 8, 3), 64
    return Tile(256, 128, 8, 4), 64
