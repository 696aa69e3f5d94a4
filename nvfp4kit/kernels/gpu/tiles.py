"""Tile sizes and split-K for the matmuls. Rules decide them; autotuning would change the bits.

`steps_per_part` fixes the order of the sum, so it sees only the weight's shape. A `Tile` may
follow the row count, because no tile changes a bit of the result.
"""

from functools import lru_cache
from typing import NamedTuple

from nvfp4kit.kernels.gpu.launch import Card
from nvfp4kit.kernels.sizes import ceil_div, power_of_two

STEP = 128  # columns of K
DENSE_PART = 512  # the same, in each part of a dense sum that is split


class Tile(NamedTuple):
    rows: int  # of x
    columns: int  # of the result
    warps: int
    stages: int
    partial: bool = False  # split-K: a program for each part, and a second kernel to add them
    resident: int = 1  # programs on one multiprocessor
    registers: int | None = None
    blocks: int = 4  # of 16 columns, decoded and multiplied together
    consumers: int = 1  # warpgroups that share the columns and run at their own pace
    depth: int = STEP  # columns of K in a stage
    preload: bool = False  # read a stage's words under the multiplies of the stage before
    staged: bool = False  # store the result through shared memory, by TMA
    stream: bool = False  # Stream-K: programs share the last tiles evenly
    sync: bool = False  # for few rows: `mma.sync`, two producer warps and one that prefetches
    stack: int = 1  # parts of K that lie side by side in the tile, a warp for each


def steps_per_part(n: int, k: int) -> int:
    """Split K until even one row of x gives a few hundred programs some work.

    Each part slows many rows. For K up to 8,192, N plays no part below the first limit, so that q,
    k and v can be joined.
    """
    steps = ceil_div(k, STEP)
    parts = 1 if n >= 12288 else 8 if k > 8192 and n < 3584 else 4
    return max(ceil_div(steps, parts), min(steps, 4))


_NARROW = Tile(128, 64, 4, 5, False, 1, 168, blocks=2, preload=True, staged=True)
_PAIR = Tile(128, 128, 8, 4, False, 1, 168, consumers=2, staged=True)
_THREE = _PAIR._replace(rows=192, stages=6, depth=64)
_TALL = _PAIR._replace(rows=256, depth=64)
_TALL_FP8 = _PAIR._replace(rows=256, stages=2, staged=False)
# For more than 32 rows: each tile with its microseconds for one step, on a busy multiprocessor
# and alone on it. They were fitted to an H100's times on the layers in bench/shapes.py.
_STEP_TIMES = {
    Tile(64, 128, 4, 4, True, 2, 128): (0.49, 0.56),
    Tile(64, 64, 4, 4, False, 2, 128): (0.28, 0.3),
    Tile(192, 64, 4, 3, False, 1, 168, staged=True): (0.6, 0.6),
    Tile(128, 128, 8, 5, True, 1, 96): (0.76, 0.76),
    _NARROW: (0.42, 0.42),
    _NARROW._replace(stream=True): (0.45, 0.45),
    _PAIR: (0.7, 0.7),
    _PAIR._replace(stream=True): (0.74, 0.74),
    _THREE._replace(partial=True): (1.11, 1.11),
    _THREE: (1.04, 1.04),
    _THREE._replace(stream=True): (1.04, 1.04),
    _TALL: (1.28, 1.28),
    _TALL._replace(stream=True): (1.32, 1.32),
    _TALL_FP8: (1.32, 1.32),
}
# The registers with which just so many programs of eight warps fit, beside a small kernel's.
_REGISTERS = {2: 96, 3: 72, 4: 56, 5: 48}
STREAM_STEPS = 4  # Stream-K deals out whole parts, or so many steps of a K in one part


def _suits(tile: Tile, m: int, n: int, parts: int, fp8: bool) -> bool:
    if tile.columns == 64 and m * n > 1 << 22:  # Rereading x so often would be bound by L2.
        return False
    if tile == _TALL_FP8:
        return fp8 and parts == 1 and m >= tile.rows and n >= 12288
    # FP8 tiles are swizzled over 128 columns of K. FP8 inputs' loop takes one chunk of rows, and
    # starts from zero.
    if fp8 and (tile.depth != STEP or tile.rows == 192 or tile.stream):
        return False
    return m > 128 or tile.rows <= 128


def _estimate(
    tile: Tile, times: tuple[float, float], m: int, n: int, steps: int, parts: int, processors: int
) -> float:
    busy, alone = times
    if tile.columns == 64 and m < tile.rows:  # TMA is slow to pad, and narrow tiles wait for it.
        busy, alone = 1.3 * busy, 1.3 * alone
    shares = parts if tile.partial else 1
    jobs = ceil_div(m, tile.rows) * ceil_div(n, tile.columns) * shares
    if tile.stream:
        each = parts if parts > 1 else ceil_div(steps, STREAM_STEPS)
        longest = ceil_div(jobs * each, processors)
        # A program's first two parts do not wait for the program before it. Other steps do.
        longest = max(longest, each - 2 * (parts > 1 and tile.rows < 256))
        return longest * ceil_div(steps, each) * busy + 1.5 + tile.rows * tile.columns / 8192
    waves, rest = divmod(ceil_div(jobs, processors), tile.resident)
    step = waves * tile.resident * busy + (max(alone, rest * busy) if rest else 0)
    adding = 0.7 + 1.6e-6 * shares * m * n if shares > 1 else 0
    return step * ceil_div(steps, shares) + adding


def _filling(tile: Tile, jobs: int, processors: int) -> Tile:
    """With room on a multiprocessor for just its share of the jobs. Programs start early, wherever
    there is room, and the fullest multiprocessor sets the time."""
    resident = max(ceil_div(jobs, processors), 2)
    return tile._replace(resident=resident, registers=_REGISTERS[resident])


def _few_rows(m: int, n: int, parts: int, processors: int, fp8: bool) -> Tile:
    """Wider tiles where narrow ones would not all run at once, or where two take four's place."""
    rows, sync = max(power_of_two(m), 8), m <= 16 and not fp8
    narrow, wide = ceil_div(n, 64) * parts, ceil_div(n, 128) * parts
    each, tile = ceil_div(narrow, processors), Tile(rows, 64, 4, 4, True, 4, 64, sync=sync)
    if sync and (each == 6 or (each == 4 and parts == 1)):
        return _filling(tile._replace(columns=128, blocks=2), wide, processors)
    if not fp8 and each <= (5 if sync else 3):
        return _filling(tile, narrow, processors)
    if m > 16 or each <= 4:
        return tile
    if each <= 6:
        return Tile(rows, 128, 4, 4, True, 3, 80)
    return Tile(rows, 128, 4, 3, True, 4, 64, blocks=2)


@lru_cache(maxsize=4096)
def hopper_tile(m: int, n: int, steps: int, parts: int, processors: int, fp8: bool = False) -> Tile:
    if m > 32:
        allowed = (tile for tile in _STEP_TIMES if _suits(tile, m, n, parts, fp8))
        problem = m, n, steps, parts, processors
        tile = min(allowed, key=lambda tile: _estimate(tile, _STEP_TIMES[tile], *problem))
    else:
        tile = _few_rows(m, n, parts, processors, fp8)
    return tile._replace(partial=tile.partial and parts > 1)


def stacked_tile(m: int, n: int, k: int, part_steps: int, processors: int) -> Tile | None:
    """For up to four rows and four equal parts of K: a tile that needs no second kernel."""
    if m > 4 or k != 4 * part_steps * STEP or (jobs := ceil_div(n, 16)) > 5 * processors:
        return None
    return _filling(Tile(8 if m <= 2 else 16, 64, 4, 4, sync=True, stack=4), jobs, processors)


def padded_rows(m: int) -> int:
    """The height of eight-bit inputs: whole tiles of any size, since TMA is slow to pad."""
    return max(power_of_two(m), 32) if m < 256 else ceil_div(m, 256) * 256


def fp8_stages(tile: Tile, fp8_inputs: bool) -> int:
    """As many of a Hopper tile's stages as fit, beside the output, with a byte for each weight."""
    room = (
        (228 << 10) // tile.resident - 2048 - (0 if tile.partial else 2 * tile.rows * tile.columns)
    )
    if fp8_inputs:  # Its steps take half as long, and hold three lines of scales.
        stage = (tile.rows + tile.columns) * STEP + 12 * max(tile.rows, 32)
        return min(2 * tile.stages, room // stage)
    return min(tile.stages, room // ((2 * tile.rows + tile.columns) * STEP))


def splits_dense(n: int, k: int) -> bool:
    """Whether a dense weight takes split-K. Few outputs, as in a LoRA adapter, would leave one or
    two programs to walk all of K."""
    return n <= 256 and k > 1024


def portable_tile(m: int, parts: int, wide_input: bool) -> Tile:
    """Tiles that fit the 99 KB of shared memory of the smallest supported card."""
    if m <= 64:
        return Tile(16 if m <= 16 else 32, 64, 4, 3, parts > 1)
    return Tile(32, 64, 4, 2) if wide_input else Tile(64, 128, 4, 3)


def is_sorted(pairs: int, experts: int) -> bool:
    """Whether enough of an MoE's pairs share experts to be worth sorting."""
    return pairs > max(experts // 2, 8)


def grouped_hopper_tile(pairs: int, experts: int, n: int, processors: int) -> Tile | None:
    """None where the portable kernel is quicker, since it needs no sorted copy of x."""
    if not is_sorted(pairs, experts):
        # Programs that start under the kernel before go wherever there is room, and would crowd
        # some multiprocessors. Their stages take enough shared memory to spread them evenly.
        each = ceil_div(pairs * ceil_div(n, 64), processors)
        return Tile(8, 64, 4, {1: 18, 2: 12, 3: 9}.get(each, 6), registers=64)
    if pairs <= 4 * experts:
        return None
    if pairs <= 10 * experts:
        return Tile(16, 128, 4, 4, registers=80)
    if pairs <= 24 * experts:
        return Tile(32, 64, 4, 4, registers=64)
    tall = pairs > 128 * experts
    return Tile(128, 128, 8, 5, registers=168) if tall else Tile(64, 128, 4, 4, registers=128)


def blackwell_tile(m: int, parts: int) -> Tile:
    """With fewer than 128 columns, Triton does not use sm_100's block-scaled instruction."""
    return Tile(128, 128, 8, 3) if m > 64 else Tile(16 if m <= 16 else 32, 128, 4, 4, parts > 1)


def grouped_tile(pairs: int, experts: int, wide_input: bool) -> Tile:
    if wide_input or pairs <= 16 * experts:
        return Tile(16, 64, 4, 2 if wide_input else 4)
    return Tile(32, 64, 4, 3) if pairs <= 48 * experts else Tile(64, 128, 4, 3)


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
