"""FlashAttention's tiling, masking and online softmax, shared by its Triton and Gluon kernels.

A run of keys is summed up as (maximum score, sum of weights, weighted values). Gluon holds the
values in a layout of their own, so `COLUMN(vector, values)` turns a vector into a column for them.

A job's problem is (batch index, KV head, queries, keys, window, segment, segments, sequence). With
a paged cache the batch index is the sequence's first token in the flat row, and `sizes` ends in
(Starts, Lengths, Table, Tiles, the table's stride, tokens). Its lengths are then only bounds, and
`band` is the room in `Tiles`.
"""

from dataclasses import dataclass
from functools import cache

import triton
import triton.language as tl
from triton.language.extra import libdevice

from nvfp4kit.kernels import attend, paged

SEGMENT, PAGE = tl.constexpr(attend.SEGMENT), tl.constexpr(paged.PAGE)
MOST_SPLIT = tl.constexpr(128)  # paged sequences, whose lengths one load must cover
# Stands in for the maximum of no scores. Unlike -inf it makes no NaN when subtracted from itself.
FLOOR = tl.constexpr(-1e38)
LOG2E = tl.constexpr(1.4426950408889634)
SIZES = [
    "origin_stride", "q_length", "k_length", "window", "sequences", "segments", "band",
    "table_stride", "tokens",
]  # fmt: skip


@dataclass(frozen=True, eq=False)
class Constants:
    KEY_HEADS: tl.constexpr
    GROUP: tl.constexpr  # GQA: query heads for each KV head
    CAUSAL: tl.constexpr
    CHUNKED: tl.constexpr  # a window starts at a multiple of its size
    CAPPED: tl.constexpr
    SPLIT: tl.constexpr  # Flash-Decoding: one job for each segment
    SINGLE: tl.constexpr  # no job spans two segments
    ROWS: tl.constexpr
    KEYS: tl.constexpr
    KEY_DEPTH: tl.constexpr
    DEPTH: tl.constexpr  # of a value
    WIDTH: tl.constexpr  # of the tile that holds one, or a slice of one
    PAGED: tl.constexpr
    BITS: tl.constexpr  # 8 or 4 for a quantized cache, and otherwise 16


@cache
def constants(*values: int) -> Constants:
    return Constants(*map(tl.constexpr, values))


@triton.constexpr_function
def row_bytes(depth: int, bits: int) -> int:
    """Of a head in a quantized cache."""
    return depth if bits == 8 else (depth // 16 * 9 + 7) // 8 * 8


@triton.jit
def plain_column(vector: tl.tensor, values: tl.tensor) -> tl.tensor:
    return vector[:, None]


@triton.jit
def _place_dense(job: tl.tensor, sizes: tl.tuple, C: tl.constexpr) -> tuple:
    """Jobs take `band` sequences at a time, whose keys stay in L2. Late rows see the most keys, so
    in a band they come first."""
    q_length, k_length, window, sequences, segments, band, _ = sizes
    if not C.SPLIT:
        segments = segments * 0 + 1
    tiles = tl.cdiv(q_length * C.GROUP, C.ROWS)
    first = job // (tiles * segments * band) * band
    job, band = job - first * tiles * segments, tl.maximum(tl.minimum(sequences - first, band), 1)
    rest, sequence = job // band, first + job % band
    tile = tiles - 1 - rest // segments
    batch, key_head = sequence // C.KEY_HEADS, sequence % C.KEY_HEADS
    problem = batch, key_head, q_length, k_length, window, rest % segments, segments, batch
    return problem, tile * C.ROWS


@triton.jit
def fresh(address: tl.tensor, live: tl.tensor = True) -> tl.tensor:
    """A load that skips L1, where a trial from before `await_inputs` may have left stale data."""
    return tl.load(address, live, 0, cache_modifier=".cg")


@triton.jit
def _place_paged(job: tl.tensor, sizes: tl.tuple, C: tl.constexpr) -> tuple:
    """Without a list of `Tiles`, each sequence is given as many as the longest could need. Late
    segments come last, so that those past every sequence's end can be left off."""
    most_queries, _, window, sequences, segments, listed, paging = sizes
    Starts, Lengths, _, Tiles, _, _ = paging
    rest, count = job // C.KEY_HEADS, sequences // C.KEY_HEADS
    if Tiles is None:
        tiles = tl.cdiv(most_queries * C.GROUP, C.ROWS)
        sequence, tile = rest % count, tiles - 1 - rest // count % tiles
        segment = rest // (count * tiles)
        token, k_length = fresh(Starts + sequence), fresh(Lengths + sequence)
        q_length = fresh(Starts + sequence + 1) - token
    else:
        segment, entry = rest * 0, Tiles + 1 + 5 * tl.minimum(rest, listed - 1)
        sequence, tile = fresh(entry), fresh(entry + 1)
        token, q_length, k_length = fresh(entry + 2), fresh(entry + 3), fresh(entry + 4)
    # A tile with no rows has no keys. Its query is -1, which from token 1 is still inside q.
    live = tile * C.ROWS < q_length * C.GROUP
    token, q_length, k_length = tl.where(live, token, 1), q_length * live, k_length * live
    problem = token, job % C.KEY_HEADS, q_length, k_length, window, segment, segments, sequence
    return problem, tile * C.ROWS


@triton.jit
def place(job: tl.tensor, sizes: tl.tuple, C: tl.constexpr) -> tuple:
    """A job's problem and first row."""
    return _place_paged(job, sizes, C) if C.PAGED else _place_dense(job, sizes, C)


@triton.jit
def live_segments(
    Lengths: tl.tensor, each: tl.tensor, count: tl.tensor, segments: tl.tensor
) -> tl.tensor:
    return tl.minimum(tl.cdiv(tl.max(fresh(Lengths + each, each < count), 0), SEGMENT), segments)


@triton.jit
def locate(start: tl.tensor, problem: tl.tuple, sizes: tl.tuple, C: tl.constexpr) -> tuple:
    """The block of keys from `start`, as indices on the cache's first three axes."""
    if C.PAGED:
        row = sizes[6][2] + problem[7].to(tl.int64) * sizes[6][4]
        corner = fresh(row + start // PAGE, start < sizes[1]), problem[1], start % PAGE
    else:
        corner = problem[0], problem[1], start
    return corner


@triton.jit
def zero_padding(Out: tl.tensor, lanes: tl.tensor, sizes: tl.tuple, C: tl.constexpr) -> None:
    """Programs share out the tokens past the last sequence."""
    Starts, _, _, _, _, tokens = sizes[6]
    SIZE: tl.constexpr = C.KEY_HEADS * C.GROUP * C.DEPTH
    first = fresh(Starts + sizes[3] // C.KEY_HEADS) + tl.program_id(0)
    for token in range(first, tokens, tl.num_programs(0)):
        for start in range(0, SIZE, lanes.shape[0]):
            tl.store(
                Out + tl.cast(token, tl.int64) * SIZE + start + lanes, 0.0, start + lanes < SIZE
            )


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
def key_ranges(query: tl.tensor, problem: tl.tuple, Spans: tl.tensor, C: tl.constexpr) -> tuple:
    """Each query's first key and end, and whether the mask matters in between."""
    batch, _, q_length, k_length, window, _, _, _ = problem
    own = query + k_length - q_length
    first, end, gaps = tl.maximum(own + 1 - window, 0), own + 1, own * 0
    if C.CHUNKED:
        first = tl.maximum(own - own % window, 0)
    if not C.CAUSAL:
        end = gaps + k_length
    if Spans is not None:
        span = Spans + (batch.to(tl.int64) * q_length + query) * 3
        first, end = tl.maximum(first, tl.load(span)), tl.minimum(end, tl.load(span + 1))
        gaps = tl.load(span + 2)
    return first, end, gaps


@triton.jit
def plan(
    ranges: tl.tuple, problem: tl.tuple, Origin: tl.tensor, origin_stride: tl.tensor,
    C: tl.constexpr,
) -> tuple:  # fmt: skip
    """Where the tile's blocks start and end, where segments count from, and which keys need no
    masking because every row sees them."""
    first, end, gaps = ranges
    low = tl.min(tl.where(first < end, first, problem[3]), 0)
    high = tl.max(tl.where(first < end, end, 0), 0)
    base = low * 0
    if Origin is not None:
        base = -(-tl.load(Origin + problem[0] * origin_stride) & (SEGMENT - 1))
    if C.SPLIT:
        if C.PAGED:  # Segments before the window get no job.
            base = tl.maximum(problem[3] - problem[2] + 1 - problem[4], 0) & -SEGMENT
        low = tl.maximum(low, base + problem[5] * SEGMENT)
        high = tl.minimum(high, base + (problem[5] + 1) * SEGMENT)
    start = tl.where(low < high, low - ((low - base) & (C.KEYS - 1)), high)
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
def normalized(
    run: tl.tuple, sinks: tl.tuple, token: tl.tensor, head: tl.tensor, COLUMN: tl.constexpr
) -> tl.tensor:
    """A query that sees no key gets zeros. `sinks` is (Sinks, their stride by token)."""
    top, total, values = run
    if sinks[0] is not None:
        sink = tl.load(sinks[0] + token * sinks[1] + head).to(tl.float32)
        total += tl.exp2(tl.fma(sink, LOG2E, -top))
    return values * COLUMN(tl.where(total == 0.0, 0.0, 1.0 / total), values)


@triton.jit
def token_and_head(rows: tl.tensor, problem: tl.tuple, C: tl.constexpr) -> tuple:
    """As `identify`, with queries counted through the whole batch."""
    query, head, live = identify(rows, problem, C.GROUP)
    return problem[0].to(tl.int64) * (1 if C.PAGED else problem[2]) + query, head, live


@triton.jit
def output_rows(
    Out: tl.tensor, rows: tl.tensor, problem: tl.tuple, C: tl.constexpr, WIDTH: tl.constexpr
) -> tuple:
    """Where each row goes in an output of [batch, queries, heads, segments, WIDTH]."""
    token, head, live = token_and_head(rows, problem, C)
    at = token * C.KEY_HEADS * C.GROUP + head
    return Out + (at * problem[6] + problem[5]) * WIDTH, live
