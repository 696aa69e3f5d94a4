"""The inner loop of greedy coordinate descent. A program holds one row's panel in registers."""

import triton
import triton.language as tl
from torch import Tensor

from nvfp4kit.formats.grids import E2M1
from nvfp4kit.kernels.gpu.grids import snap_to
from nvfp4kit.kernels.gpu.launch import await_inputs, launch
from nvfp4kit.kernels.sizes import power_of_two


@triton.jit
def _better(
    gain: tl.tensor, column: tl.tensor, change: tl.tensor, other_gain: tl.tensor,
    other_column: tl.tensor, other_change: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    wins = (gain > other_gain) | ((gain == other_gain) & (column < other_column))
    return (
        tl.where(wins, gain, other_gain),
        tl.where(wins, column, other_column),
        tl.where(wins, change, other_change),
    )


@triton.jit(do_not_specialize=["moves"])
def _panel(
    Points: tl.tensor, Errors: tl.tensor, Scales: tl.tensor, Gradient: tl.tensor, H: tl.tensor,
    K: tl.tensor, start: tl.tensor, width: tl.tensor, moves: tl.tensor, WIDTH: tl.constexpr,
    GRID: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    inside, at = columns < width, row * K + start + columns
    corner = H + tl.cast(start, tl.int64) * K + start + columns
    await_inputs(ARCH)
    points, steps = tl.load(Points + at, inside, 0.0), tl.load(Scales + at // 16, inside, 1.0)
    slopes = tl.load(Gradient + row * width + columns, inside, 0.0)
    curvatures = tl.load(corner + columns.to(tl.int64) * K, inside, 1.0)
    inverses = tl.div_rn(1.0, curvatures * steps)
    while moves > 0:
        wanted = snap_to(tl.fma(slopes, inverses, points), GRID)
        changes = (wanted - points) * steps
        gains = changes * (2 * slopes - changes * curvatures)
        gain, column, change = tl.reduce((gains, columns, changes), 0, _better)
        moves = tl.where(gain > 0, moves - 1, 0)
        points = tl.where((columns == column) & (gain > 0), wanted, points)
        slopes -= change * tl.load(corner + column.to(tl.int64) * K, inside, 0.0)
    moved = (points - tl.load(Points + at, inside, 0.0)) * steps
    errors = tl.load(Errors + at, inside, 0.0) - moved
    tl.debug_barrier()  # Threads that hold copies must have read them before they are replaced.
    tl.store(Errors + at, errors, inside)
    tl.store(Points + at, points, inside)


def descend_panel(
    points: Tensor, errors: Tensor, scales: Tensor, gradient: Tensor, h: Tensor, start: int,
    moves: int,
) -> None:  # fmt: skip
    width = max(power_of_two(gradient.shape[1]), 512)
    launch(
        _panel, (len(points),), h.device, points, errors, scales, gradient, h, len(h), start,
        gradient.shape[1], moves, WIDTH=width, GRID=tl.constexpr(E2M1), num_warps=width // 512,
        num_stages=1,
    )  # fmt: skip
