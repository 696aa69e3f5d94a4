"""The inner loop of GPTQ's error feedback. One warp takes a group of rows, one row at a time,
and holds a block as a tile of [scales to try, columns]."""

import triton
import triton.language as tl
from torch import Tensor

from nvfp4kit.formats.grids import Grid
from nvfp4kit.formats.nvfp4 import HIGHEST_SCALE_BYTE, LOWEST_SCALE_BYTE
from nvfp4kit.kernels import gptq
from nvfp4kit.kernels.gpu.grids import scale_byte, scale_value, snap_to
from nvfp4kit.kernels.gpu.launch import await_inputs, launch
from nvfp4kit.kernels.sizes import power_of_two

FIRST_SHIFT, PANEL = tl.constexpr(gptq.FIRST_SHIFT), tl.constexpr(gptq.PANEL)
LOWEST, HIGHEST = tl.constexpr(LOWEST_SCALE_BYTE), tl.constexpr(HIGHEST_SCALE_BYTE)


@triton.jit
def _pick(x: tl.tensor, chosen: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(chosen, x, 0.0), AXIS, keep_dims=True)


@triton.jit(do_not_specialize=["height", "K", "start", "end"])
def _panel(
    Targets: tl.tensor, Errors: tl.tensor, Scales: tl.tensor, M: tl.tensor, D: tl.tensor,
    Outputs: tl.tensor, height: tl.tensor, K: tl.tensor, start: tl.tensor, end: tl.tensor,
    HEIGHT: tl.constexpr, GRID: tl.constexpr, SCALED: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    group, column = tl.program_id(0).to(tl.int64), tl.arange(0, 16)[None, :]
    trial, above = tl.arange(0, 16)[:, None], tl.arange(0, HEIGHT)[:, None]
    before = start + tl.arange(0, PANEL)[:, None]
    await_inputs(ARCH)
    for first in range(start, end, 16):
        links = tl.load(M + before.to(tl.int64) * K + first + column, before < first, 0.0)
        corner, d = M + tl.cast(first, tl.int64) * K + first + column, tl.load(D + first + column)
        passed = tl.zeros((HEIGHT, 16), tl.float32)
        for row in range(height):
            line = (group * height + row) * K
            at, earlier = (
                line + first + column,
                tl.load(Errors + line + before, before < first, 0.0),
            )
            shares = tl.load(Outputs + (group * height + above) * height + row, above < row, 0.0)
            carry = tl.sum(shares * passed, 0, keep_dims=True)
            w = tl.load(Errors + at)
            t = tl.load(Targets + at) + tl.sum(earlier * links, 0, keep_dims=True) + carry
            byte = scale_byte(tl.max(tl.abs(t), 1, keep_dims=True))
            byte = tl.minimum(tl.maximum(byte, 0), HIGHEST) + FIRST_SHIFT + trial
            tries = scale_value(tl.minimum(tl.maximum(byte, LOWEST), HIGHEST))
            if not SCALED:
                tries = tl.full((16, 1), 1.0, tl.float32)
            inverse, t = tl.div_rn(1.0, tries), tl.broadcast_to(t, (16, 16))
            for j in tl.static_range(15):
                error = _pick(w - snap_to(t * inverse, GRID) * tries, column == j, 1)
                t = tl.fma(error, tl.load(corner + j * K), t)
            q = snap_to(t * inverse, GRID) * tries
            best = trial == tl.argmin(tl.sum((t - q) * (t - q) * d, 1, keep_dims=True), 0)[None, :]
            t, q = _pick(t, best, 0), _pick(q, best, 0)
            passed = tl.where(above == row, t - q - carry, passed)
            # Threads that hold copies of w and t must have read them before either is replaced.
            tl.debug_barrier()
            tl.store(Targets + at, t)
            tl.store(Errors + at, w - q)
            tl.store(Scales + (line + first) // 16, tl.sum(_pick(tries, best, 0)))
        tl.debug_barrier()


def round_panel(
    targets: Tensor, errors: Tensor, scales: Tensor, m: Tensor, d: Tensor, outputs: Tensor,
    start: int, end: int, grid: Grid, scaled: bool,
) -> None:  # fmt: skip
    groups, height, _ = outputs.shape
    launch(
        _panel, (groups,), m.device, targets, errors, scales, m, d, outputs, height, len(m), start,
        end, HEIGHT=power_of_two(height), GRID=tl.constexpr(grid), SCALED=scaled,
        num_warps=1, num_stages=1,
    )  # fmt: skip
