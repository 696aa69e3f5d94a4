"""FlashAttention's tiling, masking and online softmax, shared by its Triton and Gluon kernels.

A run of keys is summed up as (maximum score, sum of weights, weighted values). Gluon holds the
values in a layout of their own, so `COLUMN(vector, values)` turns a vector into a column for them.
"""

from dataclasses import dataclass
from functools import cache

import triton
import triton.language as tl
from triton.language.extra import libdevice

SEGMENT = tl.constexpr(512)
# Stands in for the maximum of no scores. Unlike -inf it makes no NaN when subtracted from itself.
FLOOR = tl.constexpr(-1e38)
SIZES = ["origin_stride", "q_length", "k_length", "window", "sequences", "segments", "band"]


@dataclass(frozen=True, eq=False)
class Constants:
    KEY_HEADS: tl.constexpr
    GROUP: tl.constexpr  # GQA: query heads for each KV head
    CAUSAL: tl.constexpr
    CAPPED: tl.constexpr
    SPLIT: tl.constexpr  # Flash-Decoding: one job for each segment
    SINGLE: tl.constexpr  # no job spans two segments
    ROWS: tl.constexpr
    KEYS: tl.constexpr
    DEPTH: tl.constexpr  # of a value
    WIDTH: tl.constexpr  # of the tile that holds one


@cache
def constants(*values: int) -> Constants:
    return Constants(*map(tl.constexpr, values))


@triton.jit
def plain_column(vector: tl.tensor, values: tl.tensor) -> tl.tensor:
    return vector[:, None]


@triton.jit
def place(job: tl.tensor, sizes: tl.tuple, C: tl.constexpr) -> tuple:
    """A job's problem and first row.

    Jobs take `band` sequences at a time, whose keys stay in L2. Late rows see the most keys, so in
    a band they come first.
    """
    q_length, k_length, window, sequences, segments, band = sizes
    if not C.SPLIT:
        segments = segments * 0 + 1
    tiles = tl.cdiv(q_length * C.GROUP, C.ROWS)
    first = job // (tiles * segments * band) * band
    job, band = job - first * tiles * segments, tl.maximum(tl.minimum(sequences - first, band), 1)
    rest, sequence = job // band, first + job % band
    tile = tiles - 1 - rest // segments
    batch, key_head = sequence // C.KEY_HEADS, sequence % C.KEY_HEADS
    return (batch, key_head, q_length, k_length, window, rest % segments, segments), tile * C.ROWS


@triton.jit
def identify(rows: tl.tensor, problem: tl.tuple, GROUP: tl.constexpr) -> tuple:
    """The query and the head of each row, and whether it exists."""
    key_head, q_length = problem[1], problem[2]
    query = tl.minimum(rows // GROUP, q_length - 1)
    return query, key_head * GROUP + rows % GROUP, rows < q_length * GROUP


@triton.jit
def offsets(strides: tl.tuple, problem: tl.tuple, query: tl.tensor, head: tl.tensor) -> tl.tensor:
    at = problem[0].to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1]
    return at + query.to(tl.int64) * strides[2]


@triton.jit
def key_ranges(
    query: tl.tensor, problem: tl.tuple, Spans: tl.tensor, CAUSAL: tl.constexpr
) -> tuple:
    """Each query's first key and end, and whether the mask matters in between."""
    batch, _, q_length, k_length, window, _, _ = problem
    own = query + k_length - q_length
    first, end, gaps = tl.maximum(own + 1 - window, 0), own + 1, own * 0
    if not CAUSAL:
        end = gaps + k_length
    if Spans is not None:
        span = Spans + (batch.to(tl.int64) * q_length + query) * 3
        first, end = tl.maximum(first, tl.load(span)), tl.minimum(end, tl.load(span + 1))
        gaps = tl.load(span + 2)
    return first, end, gaps


@triton.jit
def plan(
    ranges: tl.tuple, problem: tl.tuple, Origin: tl.tensor, origin_stride: tl.tensor,
    SPLIT: tl.constexpr, KEYS: tl.constexpr,
) -> tuple:  # fmt: skip
    """Where the tile's blocks start and end, where segments count from, and which keys need no
    masking because every row sees them."""
    first, end, gaps = ranges
    low = tl.min(tl.where(first < end, first, problem[3]), 0)
    high = tl.max(tl.where(first < end, end, 0), 0)
    base = low * 0
    if Origin is not None:
        base = -(-tl.load(Origin + problem[0] * origin_stride) & (SEGMENT - 1))
    if SPLIT:
        low = tl.maximum(low, base + problem[5] * SEGMENT)
        high = tl.minimum(high, base + (problem[5] + 1) * SEGMENT)
    start = tl.where(low < high, low - ((low - base) & (KEYS - 1)), high)
    return start, high, base, tl.max(first, 0), tl.min(tl.where(gaps == 0, end, 0), 0)


@triton.jit
def segment_end(start: tl.tensor, blocks: tl.tuple) -> tl.tensor:
    return tl.minimum(start + SEGMENT - ((start - blocks[2]) & (SEGMENT - 1)), blocks[1])


@triton.jit
def adjusted(
    scores: tl.tensor, start: tl.tensor, along: tl.tensor, blocks: tl.tuple, ranges: tl.tuple,
    mask_rows: tl.tensor, factors: tl.tuple, CAPPED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Cap and mask the products with the block of keys from `start`."""
    if CAPPED:
        scores = libdevice.tanh(scores * factors[0])
    first, end, gaps = ranges
    # On tensor cores, bits 1 and 2 of a column are a thread's own and the others are constants.
    # Comparing them apart saves a register and an instruction for each score.
    fixed, own = (along & -7)[None, :], (along & 6)[None, :]
    if start < blocks[3]:
        scores = tl.where(fixed >= (first - start)[:, None] - own, scores, float("-inf"))
    if start + along.shape[0] > blocks[4]:
        if mask_rows is not None:
            if blocks[4] == 0:
                given = (mask_rows + start)[:, None] + own + fixed
                wanted = fixed >= (first - start)[:, None] - own
                wanted &= fixed < tl.where(gaps == 0, 0, end - start)[:, None] - own
                if given.dtype.element_ty.is_floating():
                    scores += tl.load(given, wanted, 0.0).to(tl.float32) * factors[1]
                else:
                    scores = tl.where(tl.load(given, wanted, 1) != 0, scores, float("-inf"))
        scores = tl.where(fixed < (end - start)[:, None] - own, scores, float("-inf"))
    return scores


@triton.jit
def absorb(
    run: tl.tuple, scores: tl.tensor, factor: tl.tensor, COLUMN: tl.constexpr, SUM: tl.constexpr
) -> tuple:
    """One step of online softmax. The caller then adds `weights @ v` to the values."""
    top, total, values = run
    raised = tl.maximum(top, tl.max(scores, 1) * factor)
    weights, shrink = tl.exp2(tl.fma(scores, factor, -raised[:, None])), tl.exp2(top - raised)
    total = tl.fma(total, shrink, SUM(weights))
    return raised, total, values * COLUMN(shrink, values), weights


@triton.jit
def merge(before: tl.tuple, after: tl.tuple, COLUMN: tl.constexpr) -> tuple:
    top = tl.maximum(before[0], after[0])
    old, new = tl.exp2(before[0] - top), tl.exp2(after[0] - top)
    values = tl.fma(before[2], COLUMN(old, after[2]), after[2] * COLUMN(new, after[2]))
    return top, tl.fma(before[1], old, after[1] * new), values


@triton.jit
def normalized(run: tl.tuple, COLUMN: tl.constexpr) -> tl.tensor:
    """A query that sees no key gets zeros."""
    return run[2] * COLUMN(tl.where(run[1] == 0.0, 0.0, 1.0 / run[1]), run[2])


@triton.jit
def output_rows(
    Out: tl.tensor, rows: tl.tensor, problem: tl.tuple, KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr, WIDTH: tl.constexpr,
) -> tuple:  # fmt: skip
    """Where each row goes in an output of [batch, queries, heads, segments, WIDTH]."""
    query, head, live = identify(rows, problem, GROUP)
    at = (problem[0].to(tl.int64) * problem[2] + query) * KEY_HEADS * GROUP + head
    return Out + (at * problem[6] + problem[5]) * WIDTH, live
