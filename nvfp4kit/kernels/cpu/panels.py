"""The GEMM microkernel: rows of floats times a packed panel (Goto and van de Geijn, 2008).

Lanes run across the output's columns, and each output adds its terms one by one in the order
of k. So neither the number of rows nor the width of the CPU's vectors changes a bit.
"""

from typing import Any

from numba import types
from numba.core import cgutils

from nvfp4kit.kernels.cpu import lanes, simd
from nvfp4kit.kernels.cpu.dense import transpose_into
from nvfp4kit.kernels.cpu.lanes import FEATURES, FLOATS, FP8, I64, LANES, Builder, Value
from nvfp4kit.kernels.cpu.threads import helper, itemsize

# A panel is DEPTH x WIDTH floats and stays in L1. ROWS x WIDTH sums fill the registers.
ROWS = 6
DEPTH, WIDTH = (128, 64) if "avx512f" in FEATURES else (256, 16)
FEW_ROWS = 4


def _accumulator(rows: int) -> Any:
    @simd.primitive(types.void)
    def accumulate(
        b: Builder, c: Value, c_pitch: Value, a: Value, a_pitch: Value, panel: Value,
        depth: Value, chained: Value,
    ) -> None:  # fmt: skip
        skips = range(0, WIDTH * 4, LANES * 4)
        cells = [(b.add(c, b.mul(c_pitch, I64(r))), skip) for r in range(rows) for skip in skips]
        totals = [cgutils.alloca_once(b, FLOATS) for _ in cells]
        chained = b.icmp_signed("!=", chained, I64(0))
        for (line, skip), total in zip(cells, totals, strict=True):
            b.store(b.select(chained, lanes.read(b, line, FLOATS, skip), lanes.floats(0.0)), total)

        def step(k: Value, ahead: int) -> None:
            at = b.add(panel, b.mul(k, I64(WIDTH * 4)))
            vectors = [lanes.read(b, at, FLOATS, ahead * WIDTH * 4 + skip) for skip in skips]
            sums = iter(totals)
            for row in range(rows):
                line = b.add(b.add(a, b.mul(a_pitch, I64(row))), b.shl(k, I64(2)))
                factor = lanes.splat(b, lanes.read(b, line, lanes.F32, ahead * 4))
                for vector, total in zip(vectors, sums, strict=False):
                    b.store(lanes.fma(b, factor, vector, b.load(total)), total)

        whole = b.and_(depth, I64(-4))
        with cgutils.for_range_slice(b, I64(0), whole, I64(4)) as (k, _):
            for ahead in range(4):
                step(k, ahead)
        with cgutils.for_range_slice(b, whole, depth, I64(1)) as (k, _):
            step(k, 0)
        for (line, skip), total in zip(cells, totals, strict=True):
            added = b.fadd(lanes.read(b, line, FLOATS, skip), b.load(total))
            lanes.write(b, line, b.select(chained, b.load(total), added), skip)

    return accumulate


_many_rows, _few_rows = _accumulator(ROWS), _accumulator(FEW_ROWS)


@helper
def padded_rows(rows: int) -> int:
    """How many rows of `a` and `c` `multiply_panel` may touch."""
    return -(-rows // ROWS) * ROWS


@helper
def wide_rows(rows: int) -> int:
    """How many rows go ROWS at a time. The rest go FEW_ROWS at a time, where that is less work."""
    return rows // ROWS * ROWS if rows % ROWS <= FEW_ROWS else padded_rows(rows)


@helper
def multiply_panel(
    c: int, c_pitch: int, a: int, a_pitch: int, rows: int, panel: int, depth: int, chained: bool
) -> None:
    """c += a @ panel. Chained sums start from c; others start from 0, which errs less."""
    split = wide_rows(rows)
    for row in range(0, split, ROWS):
        _many_rows(c + row * c_pitch, c_pitch, a + row * a_pitch, a_pitch, panel, depth, chained)
    for row in range(split, rows, FEW_ROWS):
        _few_rows(c + row * c_pitch, c_pitch, a + row * a_pitch, a_pitch, panel, depth, chained)


@helper
def fill_panel(
    panel: int, source: int, depth: int, width: int, k_stride: int, n_stride: int, kind: int
) -> None:
    """Copy `depth` x `width` of a dense matrix, and zeros beside it. One stride must be 1."""
    size = itemsize(kind)
    for lane in range(0, WIDTH, LANES):
        target, corner = panel + lane * 4, source + lane * n_stride * size
        count = max(min(width - lane, LANES), 0)
        if n_stride == 1 and kind != FP8:
            for k in range(depth):
                line = simd.load(corner + k * k_stride * size, 0, count, kind, 0.0)
                simd.put(target, k * WIDTH, line)
        else:
            transpose_into(target, WIDTH * 4, corner, n_stride * size, count, depth, kind)
