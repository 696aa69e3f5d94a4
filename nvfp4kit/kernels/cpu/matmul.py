"""y = x @ w for a dense or a packed w.

With a dense w each output sums DEPTH terms at a time from zero, and adds those sums in order;
packed.py has the order for a packed one. Many rows share a panel of w that is widened or decoded
once, and one row takes the same steps straight from w.
"""

import torch
from torch import Tensor

from nvfp4kit.formats.fp8 import FP8Tensor
from nvfp4kit.formats.nvfp4 import NVFP4Tensor
from nvfp4kit.kernels.cpu import dense, packed, simd
from nvfp4kit.kernels.cpu.lanes import FP8, FP32, LANES
from nvfp4kit.kernels.cpu.memory import output
from nvfp4kit.kernels.cpu.packed import GROUPS, PANEL_FLOATS
from nvfp4kit.kernels.cpu.panels import (
    DEPTH,
    FEW_ROWS,
    ROWS,
    WIDTH,
    fill_panel,
    multiply_panel,
    padded_rows,
    wide_rows,
)
from nvfp4kit.kernels.cpu.threads import (
    KINDS,
    Kernel,
    address,
    helper,
    itemsize,
    release,
    scratch,
    share,
)

# A job takes at most BAND rows of x. Its sums, and DEPTH columns of those rows, stay in L2.
NARROW_SPAN = GROUPS * LANES
BAND, SPAN = 192, 8 * NARROW_SPAN


@helper
def _gather_rows(a: int, x: int, stride: int, rows: int, k: int, kind: int) -> None:
    """Rows of x as floats [K / DEPTH, padded rows, DEPTH], or as one plain row."""
    height = 1 if rows == 1 else padded_rows(rows)
    for row in range(height):
        for at in range(0, k, LANES):
            value = simd.vector(0.0)
            if row < rows:
                value = simd.load(x + row * stride * itemsize(kind), at, k, kind, 0.0)
            simd.put(a, (at // DEPTH * height + row) * DEPTH + at % DEPTH, value)


@helper
def _packed_span(
    c: int, pitch: int, a: int, rows: int, panel: int, weight: tuple, width: int, k: int
) -> None:
    codes, scales, code_stride, scale_stride = weight
    groups = -(-width // LANES)
    if rows == 1:
        for first in range(0, groups, GROUPS):
            own, steps = codes + first * code_stride, scales + first * scale_stride
            y, count = c + first * LANES * 4, groups - first
            packed.add_row(y, a, own, steps, code_stride, scale_stride, count, k // 16)
        return
    split = wide_rows(rows)
    for at in range(0, k, DEPTH):
        part, blocks = a + at * padded_rows(rows) * 4, min(DEPTH, k - at) // 16
        for first in range(0, groups, WIDTH // LANES):
            for lane in range(WIDTH // LANES):
                group = min(first + lane, groups - 1)
                own, steps = codes + group * code_stride, scales + group * scale_stride
                packed.decode_into(panel + lane * LANES * 4, own, steps, at // 16, blocks)
            y = c + first * LANES * 4
            for row in range(0, split, ROWS):
                packed.add_many_rows(y + row * pitch, pitch, part + row * DEPTH * 4, panel, blocks)
            for row in range(split, rows, FEW_ROWS):
                packed.add_few_rows(y + row * pitch, pitch, part + row * DEPTH * 4, panel, blocks)


@helper
def _dense_span(
    c: int, pitch: int, a: int, rows: int, panel: int, weight: tuple, width: int, k: int
) -> None:
    w, k_stride, n_stride, kind = weight
    size = itemsize(kind)
    if rows == 1 and k_stride == 1 and k % 8 == 0 and width % LANES == 0:
        for lane in range(0, width, LANES):
            for at in range(0, k, DEPTH):
                corner, depth = w + (lane * n_stride + at) * size, min(DEPTH, k - at)
                total = dense.dot_columns(a + at * 4, corner, n_stride * size, depth, kind)
                simd.put(c, lane, simd.get(c, lane) + total)
        return
    height, a_pitch = (1, 0) if rows == 1 else (padded_rows(rows), DEPTH * 4)
    for at in range(0, k, DEPTH):
        for lane in range(0, width, WIDTH):
            corner, depth = w + (lane * n_stride + at * k_stride) * size, min(DEPTH, k - at)
            fill_panel(panel, corner, depth, width - lane, k_stride, n_stride, kind)
            part = a + at * height * 4
            multiply_panel(c + lane * 4, pitch, part, a_pitch, rows, panel, depth, False)


@Kernel
def _product(
    task: int, tasks: int, x: int, w: int, scales: int, factors: int, bias: int, y: int,
    batch: int, m: int, n: int, k: int, x_batch: int, x_row: int, w_batch: int, k_stride: int,
    n_stride: int, kind: int, bias_kind: int,
) -> int:  # fmt: skip
    """`factors` is a packed w's tensor scale. Without block `scales`, it marks an FP8 w's own."""
    w_kind = FP8 if factors else kind
    # Two rows are quicker one by one than through a decoded panel.
    size, bands = itemsize(kind), m if scales and m == 2 else -(-m // BAND)
    room = padded_rows(-(-m // bands))
    band = 1 if bands == m else room
    # Few rows are limited by memory, which is fastest when few rows of w stream at once.
    span = NARROW_SPAN if m <= 24 and n_stride != 1 else SPAN
    units, pitch = -(-n // NARROW_SPAN), (span + LANES) * 4
    a_floats, c_floats = room * -(-k // DEPTH) * DEPTH, room * pitch // 4
    owner, a = scratch(a_floats + c_floats + PANEL_FLOATS)
    c, panel = a + a_floats * 4, a + (a_floats + c_floats) * 4
    factor = 1 / simd.element(factors, 0, FP32) if scales else 1.0
    job, last = share(task, tasks, batch * bands * units)
    while job < last:
        item, top = job // units // bands, job // units % bands * band
        rows, taken = min(band, m - top), min(units - job % units, last - job)
        begin, end = job % units * NARROW_SPAN, min((job % units + taken) * NARROW_SPAN, n)
        job += taken
        if rows <= 0:
            continue
        _gather_rows(a, x + (item * x_batch + top * x_row) * size, x_row, rows, k, kind)
        if rows == 1 and scales:
            packed.prepare_row(a, k // 16)
        for left in range(begin, end, span):
            width = min(span, end - left)
            for at in range(
                0, (1 if rows == 1 and scales else padded_rows(rows)) * pitch // 4, LANES
            ):
                simd.put(c, at, 0.0)
            if scales:
                group, code_stride, scale_stride = left // 16, k * 8, -(-k // 32) * 32
                codes, steps = w + group * code_stride, scales + group * scale_stride
                weight = (codes, steps, code_stride, scale_stride)
                _packed_span(c, pitch, a, rows, panel, weight, width, k)
            else:
                corner = w + (item * w_batch + left * n_stride) * itemsize(w_kind)
                weight = (corner, k_stride, n_stride, w_kind)
                _dense_span(c, pitch, a, rows, panel, weight, width, k)
            for row in range(rows):
                line = y + (item * m + top + row) * n * size
                for at in range(0, width, LANES):
                    value = simd.get(c + row * pitch, at) * factor
                    if factors and not scales:
                        value *= simd.load(factors, left + at, n, FP32, 0.0)
                    if bias:
                        value += simd.load(bias, left + at, n, bias_kind, 0.0)
                    simd.store(line, left + at, n, kind, value)
    release(owner)
    return 1


def matmul(a: Tensor, b: Tensor, bias: Tensor | None, scales: Tensor | None = None) -> Tensor:
    """With FP32 `scales` for its columns, b holds E4M3 numbers, K fastest."""
    a = a if a.stride(-1) == 1 else a.clone(memory_format=torch.contiguous_format)
    b = b if 1 in b.stride()[1:] else b.clone(memory_format=torch.contiguous_format)
    (batch, m, k), n = a.shape, b.shape[2]
    y = output(a, (batch, m, n))
    _product(
        batch * (m + 3) * n * k // 16, a.data_ptr(), b.data_ptr(), 0, address(scales),
        address(bias), y.data_ptr(), batch, m, n, k, *a.stride()[:2], *b.stride(), KINDS[a.dtype],
        0 if bias is None else KINDS[bias.dtype],
    )  # fmt: skip
    return y


def quantized_matmul(x: Tensor, weight: NVFP4Tensor | FP8Tensor, bias: Tensor | None) -> Tensor:
    if isinstance(weight, FP8Tensor):
        return matmul(x[None], weight.values.T[None], bias, weight.scales.float())[0]
    (m, k), (pitch, step), n = x.shape, x.stride(), weight.shape[0]
    if step != 1:
        x, pitch = x.contiguous(), k
    y = output(x, (m, n))
    _product(
        (m + 3) * n * k // 16, x.data_ptr(), weight.code_tiles.data_ptr(),
        weight.scale_tiles.data_ptr(), weight.global_scale.data_ptr(), address(bias), y.data_ptr(),
        1, m, n, k, 0, pitch, 0, 0, 0, KINDS[x.dtype], 0 if bias is None else KINDS[bias.dtype],
    )  # fmt: skip
    return y
