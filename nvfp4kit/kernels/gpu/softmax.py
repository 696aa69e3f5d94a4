"""Softmax and log-softmax that read their input from memory once.

A row that fits in one program's registers takes one program. A longer row is cut into pieces by
its length alone. Each program posts the maximum and sum of one piece, and finishes a piece some
way behind, whose row is all posted and still in L2. So one long row fills the card too.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nvfp4kit.kernels.gpu.launch import aligned, await_inputs, launch
from nvfp4kit.kernels.gpu.pairs import largest, pair, unpair
from nvfp4kit.kernels.gpu.rows import head_start, hinted, request, row_tile
from nvfp4kit.kernels.sizes import ceil_div, power_of_two

WHOLE_ROW, PIECE, MOST_PIECES = 32768, 4096, 256
LAG_BYTES = 10 << 20
LOG2E = tl.constexpr(1.4426950408889634)
NEGATIVE_INF = tl.constexpr(float("-inf"))
# A posted word is never all ones: that would be a NaN of a kind that no instruction makes.
UNPOSTED = tl.constexpr(-1)
NOTHING = tl.constexpr(-(1 << 55))  # a maximum of -inf and a sum of 0


@triton.jit
def _exp_below(x: tl.tensor, top: tl.tensor) -> tl.tensor:
    """exp(x - top), and 0 where both are -inf."""
    return tl.exp2((x - tl.where(top == NEGATIVE_INF, 0.0, top)) * LOG2E)


@triton.jit
def _summarize(pointers: tl.tensor, live: tl.tensor) -> tuple:
    x = tl.load(pointers, mask=live, other=NEGATIVE_INF).to(tl.float32)
    top = tl.max(x, -1, keep_dims=True)
    powers = _exp_below(x, top)
    return x, powers, top, tl.sum(powers, -1, keep_dims=True)


@triton.jit(do_not_specialize=["count", "length"])
def _whole_rows(
    X: tl.tensor, Y: tl.tensor, count: tl.tensor, length: tl.tensor, LOG: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, ALIGN: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    length = hinted(length, ALIGN)
    first = tl.program_id(0).to(tl.int64) * ROWS
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    at, live = rows * length + columns, (first + rows < count) & (columns < length)
    head_start(X, first * length, tl.minimum(count - first, ROWS) * length, ARCH)
    await_inputs(ARCH)
    x, powers, top, total = _summarize(X + first * length + at, live)
    y = x - top - tl.log(total) if LOG else powers * (1.0 / total)
    tl.store(Y + first * length + at, y, mask=live)


@triton.jit
def _as_word(top: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Both numbers in 64 bits, so that one store posts them together."""
    high = top.to(tl.int32, bitcast=True).to(tl.int64) << 32
    return high | total.to(tl.uint32, bitcast=True).to(tl.int64)


@triton.jit
def _post(X: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr, LONG: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, BLOCK)
    _, _, top, total = _summarize(X + columns, columns < size)
    if LONG:
        for start in range(BLOCK, size, BLOCK):
            _, _, more_top, more = _summarize(X + start + columns, start + columns < size)
            raised = tl.maximum(top, more_top)
            total = total * _exp_below(top, raised) + more * _exp_below(more_top, raised)
            top = raised
    return _as_word(top, total)


@triton.jit
def _row_summary(Sums: tl.tensor, pieces: tl.tensor, SLOTS: tl.constexpr) -> tuple:
    """Waits only for programs with lower numbers, which the card has started already."""
    slots = tl.arange(0, SLOTS)
    words = tl.load(Sums + slots, mask=slots < pieces, other=NOTHING, volatile=True)
    while tl.max((words == UNPOSTED).to(tl.int32), 0) == 1:
        words = tl.load(Sums + slots, mask=slots < pieces, other=NOTHING, volatile=True)
    tops = (words >> 32).to(tl.int32).to(tl.float32, bitcast=True)
    top = tl.max(tops, 0)
    return top, tl.sum(words.to(tl.int32).to(tl.float32, bitcast=True) * _exp_below(tops, top), 0)


@triton.jit
def _finish(x: tl.tensor, top: tl.tensor, total: tl.tensor, LOG: tl.constexpr) -> tl.tensor:
    x = x.to(tl.float32)
    return x - top - tl.log(total) if LOG else _exp_below(x, top) * (1.0 / total)


@triton.jit
def _locate(piece: tl.tensor, pieces: tl.tensor, length: tl.tensor, span: tl.tensor) -> tuple:
    start = (piece % pieces).to(tl.int64) * span
    at = (piece // pieces).to(tl.int64) * length + start
    return at, tl.minimum(length - start, span).to(tl.int32)


@triton.jit(do_not_specialize=["count"])
def _clear(Sums: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr, ARCH: tl.constexpr) -> None:
    """Unlike torch's fill, this lets the kernel after it start early."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(ARCH)
    tl.store(Sums + at, UNPOSTED, at < count)


@triton.jit(do_not_specialize=["length", "pieces", "count", "lag"])
def _long_rows(
    X: tl.tensor, Y: tl.tensor, Sums: tl.tensor, length: tl.tensor, span: tl.tensor,
    pieces: tl.tensor, count: tl.tensor, lag: tl.tensor, LOG: tl.constexpr, LONG: tl.constexpr,
    SLOTS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, ALIGN: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:  # fmt: skip
    """Posts piece `program` if that is below `count`, and finishes piece `program - lag`."""
    length, columns = hinted(length, ALIGN), tl.arange(0, BLOCK)
    ahead, behind = tl.program_id(0), tl.program_id(0) - lag
    ahead_at, ahead_size = _locate(ahead, pieces, length, span)
    if ahead < count:
        request(X + ahead_at, tl.minimum(ahead_size, BLOCK), ARCH)
    await_inputs(ARCH)
    at, size = _locate(tl.maximum(behind, 0), pieces, length, span)
    live = (columns < size) & (behind >= 0)
    x = tl.load(X + at + columns, mask=live, eviction_policy="evict_first")
    if ahead < count:
        word = _post(X + ahead_at, ahead_size, BLOCK, LONG)
        tl.store(Sums + ahead + tl.arange(0, 1), word, cache_modifier=".cg")
    if behind >= 0:
        top, total = _row_summary(Sums + behind // pieces * pieces, pieces, SLOTS)
        tl.store(Y + at + columns, _finish(x, top, total, LOG), live, eviction_policy="evict_first")
        if LONG:
            for start in range(BLOCK, size, BLOCK):
                more = tl.load(X + at + start + columns, mask=start + columns < size)
                y = _finish(more, top, total, LOG)
                tl.store(Y + at + start + columns, y, mask=start + columns < size)


@triton.jit(do_not_specialize=["pairs"])
def _paired_row(
    X: tl.tensor, Y: tl.tensor, pairs: tl.tensor, LOG: tl.constexpr, BLOCK: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:  # fmt: skip
    """Holds a 16-bit row two elements to a register. Widened, one such row would fill a
    processor, which would then either load or store but never both."""
    IS_BF16: tl.constexpr = X.dtype.element_ty == tl.bfloat16
    X, Y = X.to(tl.pointer_type(tl.int32)), Y.to(tl.pointer_type(tl.int32))
    pairs, columns = hinted(pairs, 4), tl.arange(0, BLOCK)
    at, live = tl.program_id(0).to(tl.int64) * pairs, columns < pairs
    head_start(X, at, pairs, ARCH)
    await_inputs(ARCH)
    words = tl.load(X + at + columns, live, pair(NEGATIVE_INF, NEGATIVE_INF, IS_BF16))
    top = largest(words, IS_BF16)
    low, high = unpair(words, IS_BF16)
    total = tl.sum(_exp_below(low, top) + _exp_below(high, top), 0)
    # The compiler cannot see that this changes nothing, so it does not keep the floats above.
    low, high = unpair(words ^ (pairs >> 31), IS_BF16)
    y = pair(_finish(low, top, total, LOG), _finish(high, top, total, LOG), IS_BF16)
    tl.store(Y + at + columns, y, live)


def softmax(x: Tensor, log: bool) -> Tensor:
    x, (count, length) = aligned(x), x.shape
    y = torch.empty_like(x)
    if WHOLE_ROW // 2 < length <= WHOLE_ROW and x.itemsize == 2 and length % 8 == 0:
        tile = {"BLOCK": WHOLE_ROW // 2, "num_warps": 8, "maxnreg": 128}
        launch(_paired_row, (count,), x.device, x, y, length // 2, LOG=log, **tile)
        return y
    if length <= WHOLE_ROW:
        tile = row_tile(length, x.itemsize, WHOLE_ROW)
        grid = (ceil_div(count, tile["ROWS"]),)
        launch(_whole_rows, grid, x.device, x, y, count, length, LOG=log, **tile)
        return y
    # Rows of odd length load element by element, and do better in small programs.
    block, warps = (PIECE // 2, 2) if length * x.itemsize % 4 else (PIECE, 4)
    span = block * ceil_div(length, block * MOST_PIECES)
    pieces = ceil_div(length, span)
    tile = row_tile(length, x.itemsize, block) | {"num_warps": warps}
    total, lag = count * pieces, max(LAG_BYTES // (span * x.itemsize), pieces)
    sums = torch.empty(total, dtype=torch.int64, device=x.device)
    if total > lag:
        launch(_clear, (ceil_div(total, 1024),), x.device, sums, total, BLOCK=1024)
        passes = [(total + lag, total, lag)]
    else:  # A second launch is quicker than clearing the sums.
        passes = [(total, total, total), (total, 0, 0)]
    for programs, posting, behind in passes:
        launch(
            _long_rows, (programs,), x.device, x, y, sums, length, span, pieces, posting, behind,
            LOG=log, LONG=span > block, SLOTS=power_of_two(pieces), **tile,
        )  # fmt: skip
    return y
