"""Matrix products in 16-bit block floating point, which x86 multiplies faster than FP32.

K is cut into runs, and each run of each row is scaled to a norm of about 2^15.5 and rounded. By
Cauchy-Schwarz no dot product of two runs then overflows 32 bits. A result errs by about 2e-4 of a
typical one, a tenth of what BF16 inputs would cost. A row of the result depends on no other row.

    codes   int32 [runs, rows / 16, depth / 2, 16]    pairs along K, as `pmaddwd` takes them
    units   float32 [runs, rows / 16, 16]
"""

from typing import NamedTuple

import torch
from numba import types
from numba.core import cgutils
from torch import Tensor

from nvfp4kit.kernels.cpu import lanes, simd
from nvfp4kit.kernels.cpu.dense import transpose_into
from nvfp4kit.kernels.cpu.lanes import (
    F32,
    FEATURES,
    FLOATS,
    FP32,
    I32,
    I64,
    INTS,
    LANES,
    Builder,
    Value,
)
from nvfp4kit.kernels.cpu.threads import KINDS, Kernel, helper, itemsize, release, scratch, share
from nvfp4kit.kernels.sizes import ceil_div

IS_FASTER = "avx2" in FEATURES
DEEPEST = 384
NORM = 46300.0  # Rounding adds at most sqrt(DEEPEST) / 2, and 46340 is the root of 2^31.
# Rows whose sums are in registers at once.
HEIGHT = 16 if "avx512bw" in FEATURES else 4
SPAN_BYTES = 192 << 10  # of the right operand, which stay in L2
_ROUNDER = 1.5 * 2**23


class Packed(NamedTuple):
    codes: Tensor
    units: Tensor


@simd.primitive(types.void)
def _put_pair(b: Builder, target: Value, even: Value, odd: Value) -> None:
    """Each has had _ROUNDER added, which leaves its integer in the low bits."""
    low = b.and_(b.bitcast(even, INTS), lanes.ints(0xFFFF))
    lanes.write(b, target, b.or_(low, b.shl(b.bitcast(odd, INTS), lanes.ints(16))))


@helper
def _round_panel(codes: int, units: int, panel: int, depth: int) -> None:
    top, other = simd.vector(1e-30), simd.vector(0.0)
    for at in range(0, depth * LANES, 2 * LANES):
        top = simd.maximum(top, simd.absolute(simd.get(panel, at)))
        other = simd.maximum(other, simd.absolute(simd.get(panel, at + LANES)))
    top = simd.maximum(top, other)
    inverse, squares, other = 1.0 / top, simd.vector(0.0), simd.vector(0.0)
    for at in range(0, depth * LANES, 2 * LANES):
        even, odd = simd.get(panel, at) * inverse, simd.get(panel, at + LANES) * inverse
        squares, other = simd.fma(even, even, squares), simd.fma(odd, odd, other)
    # A NaN or an infinity makes the unit NaN.
    unit = top * simd.maximum(_root(squares + other) * (1 / NORM), 1 / 32760)
    simd.put(units, 0, unit)
    inverse = 1.0 / unit
    for at in range(0, depth * LANES, 2 * LANES):
        even, odd = simd.get(panel, at), simd.get(panel, at + LANES)
        _put_pair(
            codes + 2 * at, simd.fma(even, inverse, _ROUNDER), simd.fma(odd, inverse, _ROUNDER)
        )


@simd.primitive()
def _root(b: Builder, x: Value) -> Value:
    return lanes.call(b, "llvm.sqrt.v16f32", FLOATS, x)


@Kernel
def _pack(
    task: int, tasks: int, x: int, codes: int, units: int, rows: int, k: int, row_stride: int,
    k_stride: int, kind: int, runs: int, depth: int,
) -> int:  # fmt: skip
    size, panels = itemsize(kind), -(-rows // LANES)
    # Where K is the slow axis, several panels are filled at once so as to read longer lines.
    together, floats = 1 if k_stride == 1 else 8, (depth + 1) * LANES
    owner, work = scratch(together * floats)
    first, last = share(task, tasks, panels)
    for left in range(first, last, together):
        count = min(together, last - left)
        for run in range(runs):
            corner = x + (left * LANES * row_stride + run * depth * k_stride) * size
            width, filled = rows - left * LANES, max(min(depth, k - run * depth), 0)
            if k_stride == 1:
                transpose_into(work, 64, corner, row_stride * size, min(width, LANES), filled, kind)
            for at in range(0 if k_stride == 1 else filled):
                line = corner + at * k_stride * size
                for own in range(count):
                    simd.prefetch(line + (4 * k_stride + own * LANES) * size)
                    value = simd.load(line, own * LANES, width, kind, 0.0)
                    simd.put(work, own * floats + at * LANES, value)
            for own in range(count):
                panel, place = work + own * floats * 4, run * panels + left + own
                for at in range(filled, depth):
                    simd.put(panel, at * LANES, 0.0)
                _round_panel(codes + place * depth * 32, units + place * 64, panel, depth)
    release(owner)
    return 1


def pack(x: Tensor) -> Packed:
    """x is [rows, K], in any float type, and is not empty."""
    x = x if 1 in x.stride() else x.contiguous()
    (rows, k), runs = x.shape, ceil_div(x.shape[1], DEEPEST)
    depth, panels = ceil_div(k, 8 * runs) * 8, ceil_div(rows, LANES)
    codes = x.new_empty(runs, panels, depth // 2, LANES, dtype=torch.int32)
    units = x.new_empty(runs, panels, LANES, dtype=torch.float32)
    _pack(
        x.numel(), x.data_ptr(), codes.data_ptr(), units.data_ptr(), rows, k, *x.stride(),
        KINDS[x.dtype], runs, depth,
    )  # fmt: skip
    return Packed(codes, units)


@simd.primitive(types.void)
def _add_tile(
    b: Builder, c: Value, left: Value, left_units: Value, right: Value, right_units: Value,
    nbytes: Value,
) -> None:  # fmt: skip
    """Add the product of two panels to 16 x 16 floats, and prefetch the next right one."""
    for top in range(0, LANES, HEIGHT):
        totals = [cgutils.alloca_once(b, INTS) for _ in range(HEIGHT)]
        for total in totals:
            b.store(lanes.ints(0), total)
        with cgutils.for_range_slice(b, I64(0), nbytes, I64(256)) as (at, _):
            xs, ys = b.add(left, at), b.add(right, at)
            for line in range(top // 4, (top + HEIGHT) // 4):
                lanes.prefetch(b, b.add(ys, nbytes), 64 * line)
            for skip in range(0, 256, 64):
                y = lanes.read(b, ys, INTS, skip)
                for row, total in enumerate(totals, top):
                    x = lanes.splat(b, lanes.read(b, xs, I32, skip + 4 * row))
                    summed = b.add(b.load(total), lanes.pair_sums(b, x, y))
                    if "avx2" in FEATURES and HEIGHT == 4:
                        summed = b.bitcast(lanes.settle(b, b.bitcast(summed, FLOATS)), INTS)
                    b.store(summed, total)
        units = lanes.read(b, right_units, FLOATS)
        for row, total in enumerate(totals, top):
            unit = lanes.splat(b, lanes.read(b, left_units, F32, 4 * row))
            value = b.fmul(b.sitofp(b.load(total), FLOATS), units)
            lanes.write(
                b, c, lanes.fma(b, value, unit, lanes.read(b, c, FLOATS, 64 * row)), 64 * row
            )


@Kernel
def _multiply(
    task: int, tasks: int, a: int, a_units: int, w: int, w_units: int, y: int, m: int, n: int,
    pitch: int, runs: int, nbytes: int, adds: int, lower: int,
) -> int:  # fmt: skip
    downs, acrosses = -(-m // LANES), -(-n // LANES)
    spans = -(-acrosses // max(SPAN_BYTES // (runs * nbytes), 4))
    owner, c = scratch((acrosses // spans + 1) * 256)
    for span in range(spans):
        first, last = share(span, spans, acrosses)
        # Tasks take rows in turn, since in a triangle late ones are the long ones.
        for down in range(task, downs, tasks):
            end = min(last, down + 1) if lower else last
            for at in range(0, (end - first) * 256, LANES):
                simd.put(c, at, 0.0)
            for run in range(runs):
                i = run * downs + down
                for across in range(first, end):
                    j, tile = run * acrosses + across, c + (across - first) * 1024
                    left, right = a + i * nbytes, w + j * nbytes
                    _add_tile(tile, left, a_units + i * 64, right, w_units + j * 64, nbytes)
            for row in range(min(LANES, m - down * LANES)):
                line = y + (down * LANES + row) * pitch * 4
                for across in range(first, end):
                    value = simd.get(c, (across - first) * 256 + row * LANES)
                    if adds:
                        value += simd.load(line, across * LANES, n, FP32, 0.0)
                    simd.store(line, across * LANES, n, FP32, value)
    release(owner)
    return 1


def multiply(a: Packed, b: Packed, out: Tensor, adds: bool = False, lower: bool = False) -> Tensor:
    """a @ b.T, into FP32 `out` or added to it. If `lower`, tiles above the diagonal are skipped."""
    runs, _, pairs, _ = a.codes.shape
    _multiply(
        out.numel() * runs * pairs // 16, *(x.data_ptr() for x in (*a, *b, out)), *out.shape,
        out.stride(0), runs, pairs * 64, +adds, +lower,
    )  # fmt: skip
    return out
