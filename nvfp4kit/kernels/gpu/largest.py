"""argmax of long rows. torch gives each to one block of threads; this cuts them up."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nvfp4kit.kernels.gpu.launch import await_inputs, ceil_div, launch

LOWEST = tl.constexpr(-(1 << 63))


@triton.jit
def _keys(x: tl.tensor, places: tl.tensor) -> tl.tensor:
    """Integers that rank as the values do, with NaN highest, and among equals the first place."""
    bits = x.to(tl.float32).to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    rank = tl.where(size > 0x7F800000, 0x7FFFFFFF, tl.where(bits < 0, -size, size))
    return rank.to(tl.int64) << 32 | (0x7FFFFFFF - places)


@triton.jit(do_not_specialize=["length"])
def _kernel(
    X: tl.tensor, Y: tl.tensor, length: tl.tensor, LAST: tl.constexpr, FINITE: tl.constexpr,
    BLOCK: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    """The best key in each block of floats or of keys, or if LAST the place that it names."""
    blocks = tl.cdiv(length, BLOCK)
    row = tl.program_id(0) // blocks
    places = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    await_inputs(ARCH)
    x = tl.load(X + row.to(tl.int64) * length + places, places < length)
    if x.dtype.is_floating():
        x = _keys(x, places)
    best = tl.max(tl.where(places < length, x, LOWEST), 0)
    if LAST:
        finite = tl.abs(best >> 32) < 0x7F800000 if FINITE else True
        best = tl.where(finite, 0x7FFFFFFF - (best & 0x7FFFFFFF), -1)
    tl.store(Y + tl.program_id(0), best)


def first_largest(x: Tensor, only_finite: bool = False) -> Tensor:
    while True:
        x, (count, length) = x.contiguous(), x.shape
        blocks = ceil_div(length, 1024)
        y = x.new_empty((count, blocks), dtype=torch.int64)
        launch(
            _kernel,
            (count * blocks,),
            x.device,
            x,
            y,
            length,
            LAST=blocks == 1,
            FINITE=only_finite,
            BLOCK=1024,
        )
        if blocks == 1:
            return y
        x = y
