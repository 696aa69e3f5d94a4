"""y = x @ w for a dense or a packed w, or for each row with the w of its own expert.

With a dense w each output sums DEPTH terms at a time from zero, and adds those sums in order;
packed.py has the order for a packed one. Many rows share a panel of w that is widened or decoded
once, and one row takes the same steps straight from w.
"""

import numba
import numpy as np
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
from nvfp4kit.kernels.moe import Stack

# A job takes at most BAND rows of x. Its sums, and DEPTH columns of those rows, stay in L2.
NARROW_SPAN = GROUPS * LANES
BAND, SPAN = 192, 8 * NARROW_SPAN


@helper
def row_bands(choices: int, batch: int, m: int, is_packed: bool) -> tuple[np.ndarray, np.ndarray]:
    """The rows in order of their expert, and each band's item, first place in that order and
    height. Without `choices`, each item of the batch has m rows of its own."""
    counts, order = np.zeros(batch + 1, np.int64), np.empty(m, np.int64)
    picked = numba.carray(simd.as_pointer(choices), m, np.int64)
    for row in range(m):
        order[row] = row
        if choices:
            counts[min(max(picked[row], 0), batch - 1) + 1] += 1
    bands, count = np.empty((2 * batch + (m if choices else m * batch) // BAND, 3), np.int64), 0
    for item in range(batch):
        first, rows = (counts[item], counts[item + 1]) if choices else (0, m)
        counts[item + 1] += first
        # Two rows are quicker one by one than through a decoded panel.
        band = 1 if is_packed and rows <= 2 else padded_rows(-(-rows // max(-(-rows // BAND), 1)))
        for top in range(0, rows, max(band, 1)):
            bands[count, 0], bands[count, 1] = item, first + top
            bands[count, 2] = min(band, rows - top)
            count += 1
    for row in range(m if choices else 0):
        expert = min(max(picked[row], 0), batch - 1)
        order[counts[expert]] = row
        counts[expert] += 1
    return order, bands[:count]


@helper
def _gather_rows(
    a: int, x: int, stride: int, order: np.ndarray, repeats: int, k: int, kind: int
) -> None:
    """Rows of x as floats [K / DEPTH, padded rows, DEPTH], or as one plain row."""
    rows = len(order)
    height = 1 if rows == 1 else padded_rows(rows)
    for row in range(height):
        line = x + order[min(row, rows - 1)] // repeats * stride * itemsize(kind)
        for at in range(0, k, LANES):
            value = simd.vector(0.0)
            if row < rows:
                value = simd.load(line, at, k, kind, 0.0)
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
    if rows == 1 and k_stride == 1 and k % (16 if kind == FP8 else 8) == 0 and width % LANES == 0:
        for lane in range(0, width, LANES):
            for at in range(0, k, DEPTH):
                corner, depth = w + (lane * n_stride + at) * size, min(DEPTH, k - at)
                # The next 16 rows, read as one stream, which memory serves fastest.
                ahead = w + ((lane + LANES) * n_stride + at * LANES) * size
                total = dense.dot_columns(a + at * 4, corner, n_stride * size, depth, kind, ahead)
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
    n_stride: int, kind: int, bias_kind: int, choices: int, repeats: int, parts: int,
) -> int:  # fmt: skip
    """`factors` has a packed w's tensor scales, for `parts` equal runs of outputs. Without block
    `scales`, it marks an FP8 w's own. With `choices` the batch is of experts, each with its own
    factors and bias, and a row of x serves `repeats` of the m rows of y."""
    w_kind, size = FP8 if factors else kind, itemsize(kind)
    order, bands = row_bands(choices, batch, m, scales != 0)
    most = 1
    for band in range(len(bands)):
        most = max(most, bands[band, 2])
    room = padded_rows(most)
    # Few rows are limited by memory, which is fastest when few rows of w stream at once.
    span = NARROW_SPAN if most <= 24 and n_stride != 1 else SPAN
    units, pitch = -(-n // NARROW_SPAN), (span + LANES) * 4
    a_floats, c_floats = room * -(-k // DEPTH) * DEPTH, room * pitch // 4
    owner, a = scratch(a_floats + c_floats + PANEL_FLOATS)
    c, panel = a + a_floats * 4, a + (a_floats + c_floats) * 4
    job, last = share(task, tasks, len(bands) * units)
    while job < last:
        item, top, rows = bands[job // units, 0], bands[job // units, 1], bands[job // units, 2]
        expert, taken = item if choices else 0, min(units - job % units, last - job)
        begin, end = job % units * NARROW_SPAN, min((job % units + taken) * NARROW_SPAN, n)
        job += taken
        factor, part_end = simd.vector(1.0), 0
        _gather_rows(a, x + item * x_batch * size, x_row, order[top : top + rows], repeats, k, kind)
        if rows == 1 and scales:
            packed.prepare_row(a, k // 16)
        for left in range(begin, end, span):
            width = min(span, end - left)
            for at in range(
                0, (1 if rows == 1 and scales else padded_rows(rows)) * pitch // 4, LANES
            ):
                simd.put(c, at, 0.0)
            if scales:
                group = (expert * n + left) // 16
                code_stride, scale_stride = k * 8, -(-k // 32) * 32
                codes, steps = w + group * code_stride, scales + group * scale_stride
                weight = (codes, steps, code_stride, scale_stride)
                _packed_span(c, pitch, a, rows, panel, weight, width, k)
            else:
                corner = w + (item * w_batch + left * n_stride) * itemsize(w_kind)
                weight = (corner, k_stride, n_stride, w_kind)
                _dense_span(c, pitch, a, rows, panel, weight, width, k)
            for at in range(left, left + width, LANES):
                if scales and at >= part_end:
                    part = at * parts // n
                    part_end = (part + 1) * n // parts
                    factor = simd.vector(1 / simd.element(factors, expert * parts + part, FP32))
                elif factors and not scales:
                    factor = simd.load(factors + expert * n * 4, at, n, FP32, 0.0)
                for row in range(rows):
                    value = simd.get(c + row * pitch, at - left) * factor
                    if bias:
                        biases = bias + expert * n * itemsize(bias_kind)
                        value += simd.load(biases, at, n, bias_kind, 0.0)
                    line = (item - expert) * m + order[top + row]
                    simd.store(y + line * n * size, at, n, kind, value)
    release(owner)
    return 1


def _kind(bias: Tensor | None) -> int:
    return 0 if bias is None else KINDS[bias.dtype]


def matmul(a: Tensor, b: Tensor, bias: Tensor | None, scales: Tensor | None = None) -> Tensor:
    """With FP32 `scales` for its columns, b holds E4M3 numbers, K fastest."""
    a = a if a.stride(-1) == 1 else a.clone(memory_format=torch.contiguous_format)
    b = b if 1 in b.stride()[1:] else b.clone(memory_format=torch.contiguous_format)
    (batch, m, k), n = a.shape, b.shape[2]
    y = output(a, (batch, m, n))
    _product(
        batch * (m + 3) * n * k // 16, a.data_ptr(), b.data_ptr(), 0, address(scales),
        address(bias), y.data_ptr(), batch, m, n, k, *a.stride()[:2], *b.stride(), KINDS[a.dtype],
        _kind(bias), 0, 1, 1,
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
        1, m, n, k, 0, pitch, 0, 0, 0, KINDS[x.dtype], _kind(bias), 0, 1, 1,
    )  # fmt: skip
    return y


def grouped_matmul(x: Tensor, stack: Stack, choices: Tensor) -> Tensor:
    (w, tiles, scales, bias), n, pairs = stack[:4], stack.outputs, choices.numel()
    x, y, k = x.contiguous(), output(x, (pairs, n)), x.shape[1]
    bias = bias if bias is None else bias.contiguous()
    if tiles is None:
        w = w if 1 in w.stride()[1:] else w.contiguous()
        if scales is not None:
            scales = scales.float().repeat_interleave(n // scales.shape[1], 1)
    _product(
        4 * pairs * n * k // 16, x.data_ptr(), w.data_ptr(), address(tiles), address(scales),
        address(bias), y.data_ptr(), stack.experts, pairs, n, k, 0, k,
        *(w.mT.stride() if tiles is None else (0, 0, 0)), KINDS[x.dtype], _kind(bias),
        choices.data_ptr(), pairs // len(x), 1 if scales is None else scales.shape[1],
    )  # fmt: skip
    return y
