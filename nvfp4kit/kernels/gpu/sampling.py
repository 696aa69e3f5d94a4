"""An argmax over blocks of each row, and then sampling in one program for each row, from L2."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nvfp4kit.kernels import sampling
from nvfp4kit.kernels.gpu.launch import aligned, await_inputs, launch
from nvfp4kit.kernels.gpu.softmax import LOG2E, NEGATIVE_INF
from nvfp4kit.kernels.sizes import ceil_div, power_of_two

UNIT, COLDEST = tl.constexpr(sampling.UNIT), tl.constexpr(sampling.COLDEST)
BLOCK, GREEDY_BLOCK = tl.constexpr(8192), tl.constexpr(1024)
LOWEST_KEY = tl.constexpr(-(1 << 63))


@triton.jit
def _keys(x: tl.tensor, places: tl.tensor) -> tl.tensor:
    """Integers that rank as the values do, with NaN highest, and among equals the first place."""
    bits = x.to(tl.float32).to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    rank = tl.where(size > 0x7F800000, 0x7FFFFFFF, tl.where(bits < 0, -size, size))
    return rank.to(tl.int64) << 32 | (0x7FFFFFFF - places)


@triton.jit(do_not_specialize=["length"])
def _argmax(
    X: tl.tensor, Y: tl.tensor, length: tl.tensor, LAST: tl.constexpr, ARCH: tl.constexpr
) -> None:
    """The best key in each block of floats or of keys. If LAST, its place, or -1 if not finite."""
    blocks = tl.cdiv(length, GREEDY_BLOCK)
    row = tl.program_id(0) // blocks
    places = tl.program_id(0) % blocks * GREEDY_BLOCK + tl.arange(0, GREEDY_BLOCK)
    await_inputs(ARCH)
    x = tl.load(X + row.to(tl.int64) * length + places, places < length)
    if x.dtype.is_floating():
        x = _keys(x, places)
    best = tl.max(tl.where(places < length, x, LOWEST_KEY), 0)
    if LAST:
        best = tl.where(tl.abs(best >> 32) < 0x7F800000, 0x7FFFFFFF - (best & 0x7FFFFFFF), -1)
    tl.store(Y + tl.program_id(0), best)


@triton.jit
def _logits(row: tl.tuple, start: tl.tensor) -> tl.tensor:
    at = start + tl.arange(0, BLOCK)
    return tl.load(row[0] + at, at < row[1], NEGATIVE_INF).to(tl.float32)


@triton.jit
def _weight(row: tl.tuple, x: tl.tensor) -> tl.tensor:
    return tl.exp2((x - row[2]) * row[3])


@triton.jit
def _units(row: tl.tuple, x: tl.tensor, min_p: tl.tensor) -> tl.tensor:
    weight = _weight(row, x)
    return tl.where(weight >= min_p, weight * UNIT, 0.0).to(tl.int64)


@triton.jit
def _ranked(rank: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The float at that rank among all bit patterns. NaNs rank beyond the infinities."""
    BITS: tl.constexpr = DTYPE.primitive_bitwidth
    SIGN: tl.constexpr = 1 << BITS - 1
    bits = tl.where(rank >= SIGN, rank - SIGN, ~rank).to(tl.int32 if BITS == 32 else tl.int16)
    value = bits.to(DTYPE, bitcast=True).to(tl.float32)
    return tl.where((value != value) & (rank < SIGN), NEGATIVE_INF, value)


@triton.jit
def _cut(row: tl.tuple, target: tl.tensor, BY_WEIGHT: tl.constexpr) -> tuple:
    """The highest logit at which the count or weight of the tokens down to it reaches `target`,
    and how much of the target is left for the tokens at it. Each pass finds two bits."""
    DTYPE: tl.constexpr = row[0].dtype.element_ty
    rank, above = tl.full((), 0, tl.int64), 0.0
    for shift in range(DTYPE.primitive_bitwidth - 2, -1, -2):
        step = tl.full((), 1, tl.int64) << shift
        low, middle = _ranked(rank + step, DTYPE), _ranked(rank + 2 * step, DTYPE)
        high = _ranked(rank + 3 * step, DTYPE)
        lows = tl.zeros((BLOCK,), tl.float32)
        middles, highs = lows, lows
        for start in range(0, row[1], BLOCK):
            x = _logits(row, start)
            worth = _weight(row, x) if BY_WEIGHT else 1.0
            lows = tl.where(x >= low, lows + worth, lows)
            middles = tl.where(x >= middle, middles + worth, middles)
            highs = tl.where(x >= high, highs + worth, highs)
        sums = tl.sum(lows), tl.sum(middles), tl.sum(highs)
        for digit in tl.static_range(2, -1, -1):
            rank += tl.where(sums[digit] >= target, step, 0)
            above = tl.where(sums[digit] >= target, above, sums[digit])
    return _ranked(rank, DTYPE), target - above


@triton.jit
def _reached(amounts: tl.tensor, target: tl.tensor) -> tuple:
    """The first place at which the running sum passes `target`, and what is left of that there."""
    before = tl.cumsum(amounts, 0) <= target
    return tl.sum(before.to(tl.int32)), target - tl.sum(tl.where(before, amounts, 0))


@triton.jit
def _kernel(
    Logits: tl.tensor, Settings: tl.tensor, Draws: tl.tensor, Tokens: tl.tensor,
    length: tl.tensor, BLOCKS: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    """`Tokens` comes in holding each row's greedy token."""
    index = tl.program_id(0).to(tl.int64)
    Logits, Settings = Logits + index * length, Settings + index * 4
    await_inputs(ARCH)
    greedy, temperature, draw = tl.load(Tokens + index), tl.load(Settings), tl.load(Draws + index)
    top_k, top_p, min_p = tl.load(Settings + 1), tl.load(Settings + 2), tl.load(Settings + 3)
    if (greedy < 0) | (temperature == 0):
        return
    top = tl.load(Logits + greedy).to(tl.float32)
    row = (Logits, length, top, tl.div_rn(LOG2E, tl.maximum(temperature, COLDEST)))
    # What is kept: every token above `lowest`, and the first `ties` of those at it.
    lowest, ties = tl.full((), NEGATIVE_INF, tl.float32), 0.0
    if (top_k > 0) & (top_k < length):
        lowest, ties = _cut(row, top_k, False)
    if top_p < 1:
        weights = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, length, BLOCK):
            x = _logits(row, start)
            weights += tl.where(x > lowest, _weight(row, x), 0.0)
        total = tl.sum(weights) + ties * _weight(row, lowest)
        nucleus, left = _cut(row, tl.maximum(top_p * total, 0.5), True)
        needed = tl.ceil(tl.div_rn(left, _weight(row, nucleus)))
        if (nucleus > lowest) | ((nucleus == lowest) & (needed < ties)):
            lowest, ties = nucleus, needed

    blocks = tl.arange(0, BLOCKS)
    units, counts = tl.zeros((BLOCKS,), tl.int64), tl.zeros((BLOCKS,), tl.int64)
    for start in range(0, length, BLOCK):
        x, here = _logits(row, start), blocks == start // BLOCK
        units = tl.where(here, tl.sum(tl.where(x > lowest, _units(row, x, min_p), 0)), units)
        if ties > 0:
            counts = tl.where(here, tl.sum((x == lowest).to(tl.int32)), counts)
    above, each = tl.sum(units), _units(row, lowest, min_p)
    whole = above + each * tl.minimum(tl.cast(ties, tl.int64), tl.sum(counts))
    target = tl.minimum((whole.to(tl.float64) * draw).to(tl.int64), whole - 1)
    tied = target >= above
    target = tl.where(tied, (target - above) // tl.maximum(each, 1), target)
    block, target = _reached(tl.where(tied, counts, units), target)
    x = _logits(row, block * BLOCK)
    amounts = tl.where(tied, x == lowest, tl.where(x > lowest, _units(row, x, min_p), 0))
    tl.store(Tokens + index, block * BLOCK + _reached(amounts, target)[0])


def _greedy(x: Tensor) -> Tensor:
    rows, length = x.shape
    blocks = ceil_div(length, GREEDY_BLOCK.value)
    y = x.new_empty((rows, blocks), dtype=torch.int64)
    launch(_argmax, (rows * blocks,), x.device, x, y, length, LAST=blocks == 1)
    return y.view(rows) if blocks == 1 else _greedy(y)


def sample(logits: Tensor, settings: Tensor | None, draws: Tensor | None) -> Tensor:
    logits, (rows, length) = aligned(logits), logits.shape
    tokens = _greedy(logits)
    if settings is not None:
        launch(
            _kernel, (rows,), logits.device, logits, settings, draws, tokens, length,
            BLOCKS=power_of_two(ceil_div(length, BLOCK.value)), num_warps=16,
        )  # fmt: skip
    return tokens
