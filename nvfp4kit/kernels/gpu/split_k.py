"""A matmul's epilogue, and the split-K reduction: as a kernel, or inside the next one's loads."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from nvfp4kit.kernels.dense import Epilogue, SplitSum
from nvfp4kit.kernels.gpu.launch import await_inputs, launch, touch
from nvfp4kit.kernels.sizes import ceil_div

NO_EPILOGUE = Epilogue(None, None, None)


@triton.jit
def finish(total: tl.tensor, columns: tl.tensor, live: tl.tensor, epilogue: tl.tuple) -> tl.tensor:
    """Apply an Epilogue to FP32 sums, against which `columns` and `live` broadcast."""
    if epilogue[0] is not None:  # Decoded NVFP4 tiles hold code * scale / 128.
        total *= tl.div_rn(128.0, tl.load(epilogue[0]))
    if epilogue[1] is not None:
        total *= tl.load(epilogue[1] + columns, live, 0.0).to(tl.float32)
    if epilogue[2] is not None:
        total += tl.load(epilogue[2] + columns, live, 0.0).to(tl.float32)
    return total


@triton.jit
def touch_scale(epilogue: tl.tuple) -> None:
    """One program prefetches the tensor scale. Many would queue on its address."""
    if epilogue[0] is not None and tl.program_id(0) == 0:
        touch(epilogue[0])


def operand(x: Tensor | SplitSum) -> tuple[tuple[Any, ...], int]:
    """A kernel's argument for `read`, and the number of parts, which is 0 for a plain tensor."""
    if isinstance(x, Tensor):
        return (x, 0, tuple(NO_EPILOGUE)), 0
    return (x.parts, x.parts.stride(0), tuple(x.epilogue)), len(x.parts)


@triton.jit
def read(
    source: tl.tuple, at: tl.tensor, columns: tl.tensor, live: tl.tensor, PARTS: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The elements `at` of an `operand`, which lie in those columns, and zeros where not live."""
    x = tl.load(source[0] + at, live, 0)
    if PARTS > 0:
        x += 0  # A program that adds the parts itself starts from zero too.
        for part in tl.static_range(1, PARTS):
            more = tl.load(source[0] + part * tl.cast(source[1], tl.int64) + at, live, 0)
            if part == PARTS - 1 and more.dtype == tl.int32:
                x = x.to(tl.float32) * more.to(tl.float32, bitcast=True)
            else:
                x += more
        x = finish(x, columns, live, source[2])
    return x.to(DTYPE)


@triton.jit
def store_units(
    out: tl.tensor, units: tl.tensor, live: tl.tensor, is_last: tl.tensor, M: tl.tensor,
    N: tl.tensor,
) -> None:  # fmt: skip
    """Follow the last integer part, which is at `out`, with the units of the sum."""
    tl.store(out + tl.cast(M, tl.int64) * N, units.to(tl.int32, bitcast=True), live & is_last)


@triton.jit
def _add_parts(
    source: tl.tuple, Y: tl.tensor, N: tl.tensor, PARTS: tl.constexpr, BLOCK: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:  # fmt: skip
    row, block = tl.program_id(0) // tl.cdiv(N, BLOCK), tl.program_id(0) % tl.cdiv(N, BLOCK)
    columns = block * BLOCK + tl.arange(0, BLOCK)
    at = row.to(tl.int64) * N + columns
    touch_scale(source[2])
    await_inputs(ARCH)
    tl.store(Y + at, read(source, at, columns, columns < N, PARTS, Y.dtype.element_ty), columns < N)


def summed(x: Tensor | SplitSum) -> Tensor:
    if isinstance(x, Tensor):
        return x
    parts = x.parts.contiguous()
    y, n = parts.new_empty(x.shape, dtype=x.dtype), x.shape[1:].numel()
    source, count = operand(x._replace(parts=parts))
    # Many rows take wide blocks, so that all their programs can start under the matmul.
    block = 1024 if len(y) > 64 and n >= 1024 else 512 if n > 128 else 128
    launch(
        _add_parts, (len(y) * ceil_div(n, block),), y.device, source, y, n, PARTS=count, BLOCK=block
    )
    return y
