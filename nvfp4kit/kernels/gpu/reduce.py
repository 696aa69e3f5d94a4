"""Sums and products of rows. A long row is reduced block by block, and then its blocks are."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nvfp4kit.kernels.gpu.launch import aligned, await_inputs, launch
from nvfp4kit.kernels.gpu.rows import head_start, hinted, row_tile
from nvfp4kit.kernels.sizes import ceil_div

WHOLE_ROW, LONG_ROW_BLOCK = 32768, 8192


@triton.jit
def _times(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit(do_not_specialize=["count", "length", "blocks"])
def _kernel(
    X: tl.tensor, Y: tl.tensor, count: tl.tensor, length: tl.tensor, blocks: tl.tensor,
    divisor: tl.tensor, PRODUCT: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    ALIGN: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    length = hinted(length, ALIGN)
    first, block = (tl.program_id(0) // blocks).to(tl.int64) * ROWS, tl.program_id(0) % blocks
    start, rows, columns = block.to(tl.int64) * BLOCK, tl.arange(0, ROWS), tl.arange(0, BLOCK)
    inside = columns < tl.minimum(length - start, BLOCK).to(tl.int32)
    live = (first + rows < count)[:, None] & inside[None, :]
    size = (tl.minimum(count - first, ROWS) - 1) * length + tl.minimum(length - start, BLOCK)
    head_start(X, first * length + start, size, ARCH)
    X += first * length + start
    await_inputs(ARCH)
    x = tl.load(X + rows[:, None] * length + columns[None, :], mask=live, other=int(PRODUCT))
    x = x.to(tl.float32 if x.dtype.is_floating() else tl.int32)
    y = tl.reduce(x, 1, _times) if PRODUCT else tl.sum(x, 1)
    if x.dtype.is_floating():
        y = tl.div_rn(y, divisor)
    tl.store(Y + (first + rows) * blocks + block, y, mask=first + rows < count)


def reduce_rows(x: Tensor, product: bool, divisor: float) -> Tensor:
    result_type, wide_type = x.dtype, torch.float32 if x.is_floating_point() else torch.int32
    while True:
        x, (count, length) = aligned(x), x.shape
        tile = row_tile(length, x.itemsize, WHOLE_ROW if length <= WHOLE_ROW else LONG_ROW_BLOCK)
        blocks = ceil_div(length, tile["BLOCK"])
        y = x.new_empty((count, blocks), dtype=result_type if blocks == 1 else wide_type)
        launch(
            _kernel, (ceil_div(count, tile["ROWS"]) * blocks,), x.device,
            x, y, count, length, blocks, divisor if blocks == 1 else 1.0, PRODUCT=product, **tile,
        )  # fmt: skip
        if blocks == 1:
            return y.view(count)
        x = y
