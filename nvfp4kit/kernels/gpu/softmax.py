"""Softmax and log-softmax that read their input once.

A row that fits in one program's registers takes one program. A longer row is cut into blocks,
one to a program: each keeps its block in registers, posts the block's maximum and sum, and
waits for those of the rest of its row. So one long row fills the card, and many long rows cost
no second pass. How a row is cut depends on its length alone.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nvfp4kit.kernels.gpu.launch import aligned, await_inputs, ceil_div, launch, power_of_two
from nvfp4kit.kernels.gpu.rows import hinted, row_tile

WHOLE_ROW, SHARED_BLOCK, MOST_WAITING = 32768, 8192, 64
PATIENCE = 2000  # polls
LOG2E = tl.constexpr(1.4426950408889634)
NEGATIVE_INF = tl.constexpr(float("-inf"))
# A posted word is never all ones: that would be a NaN of a kind that no instruction makes.
UNPOSTED = tl.constexpr(-1)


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
    await_inputs(ARCH)
    x, powers, top, total = _summarize(X + first * length + at, live)
    y = x - top - tl.log(total) if LOG else powers * (1.0 / total)
    tl.store(Y + first * length + at, y, mask=live)


@triton.jit
def _as_word(top: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Both numbers in 64 bits, so that one store posts them together."""
    high = top.to(tl.int32, bitcast=True).to(tl.int64) << 32
    return high | total.to(tl.uint32, bitcast=True).to(tl.int64)


@triton.jit(do_not_specialize=["length", "blocks", "patience"])
def _shared_rows(
    X: tl.tensor, Y: tl.tensor, Board: tl.tensor, length: tl.tensor, blocks: tl.tensor,
    patience: tl.tensor, LOG: tl.constexpr, POST: tl.constexpr, FINISH: tl.constexpr, SLOTS: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, ALIGN: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    length = hinted(length, ALIGN)
    row, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    start, columns, one = block.to(tl.int64) * BLOCK, tl.arange(0, BLOCK), tl.arange(0, 1)
    X, Y, Board = X + row * length, Y + row * length, Board + row * blocks
    live = columns < tl.minimum(length - start, BLOCK).to(tl.int32)
    await_inputs(ARCH)
    x, powers, top, total = _summarize(X + start + columns, live)
    if POST:
        tl.store(Board + block + one, _as_word(top, total), cache_modifier=".cg")
    if FINISH:
        slots = tl.arange(0, SLOTS)
        nothing = _as_word(tl.full((1,), NEGATIVE_INF, tl.float32), tl.zeros((1,), tl.float32))
        words = tl.load(Board + slots, mask=slots < blocks, other=nothing, volatile=True)
        if POST:
            words = _await_row(X, Board, words, length, blocks, patience, BLOCK)
        tops = (words >> 32).to(tl.int32).to(tl.float32, bitcast=True)
        totals = words.to(tl.int32).to(tl.float32, bitcast=True)
        row_top = tl.max(tops, 0)
        row_total = tl.sum(totals * _exp_below(tops, row_top), 0)
        if LOG:
            y = x - row_top - tl.log(row_total)
        else:
            y = powers * (_exp_below(top, row_top) / row_total)
        tl.store(Y + start + columns, y, mask=live)


@triton.jit
def _await_row(
    X: tl.tensor, Board: tl.tensor, words: tl.tensor, length: tl.tensor, blocks: tl.tensor,
    patience: tl.tensor, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Poll until the row is posted. CUDA does not promise that the other programs are running,
    so after a while this one works out their numbers itself, to the same bits."""
    slots, columns, tries = tl.arange(0, words.shape[0]), tl.arange(0, BLOCK), 0
    # Every warp holds its own copy of the words. The reduction over a tile that spans all warps
    # makes them leave the loop together, which the barriers inside `_summarize` need.
    everyone = tl.zeros((1, BLOCK // 16), tl.int32)
    while tl.max(everyone + tl.max((words == UNPOSTED).to(tl.int32), 0)) == 1:
        if tries >= patience:
            start = (tries - patience) % blocks * BLOCK
            _, _, top, total = _summarize(X + start + columns, start + columns < length)
            tl.store(Board + start // BLOCK + tl.arange(0, 1), _as_word(top, total))
        words = tl.load(Board + slots, mask=words == UNPOSTED, other=words, volatile=True)
        tries += 1
    return words


def softmax(x: Tensor, log: bool) -> Tensor:
    x, (count, length) = aligned(x), x.shape
    y = torch.empty_like(x)
    if length <= WHOLE_ROW:
        tile = row_tile(length, x.itemsize, WHOLE_ROW)
        grid = (ceil_div(count, tile["ROWS"]),)
        launch(_whole_rows, grid, x.device, x, y, count, length, LOG=log, **tile)
        return y
    blocks = ceil_div(length, SHARED_BLOCK)
    board = torch.full((count, blocks), UNPOSTED.value, dtype=torch.int64, device=x.device)
    passes = [(True, True)] if blocks <= MOST_WAITING else [(True, False), (False, True)]
    for post, finish in passes:
        launch(
            _shared_rows, (count * blocks,), x.device, x, y, board, length, blocks, PATIENCE,
            LOG=log, POST=post, FINISH=finish, SLOTS=power_of_two(blocks),
            **row_tile(length, x.itemsize, SHARED_BLOCK),
        )  # fmt: skip
    return y
