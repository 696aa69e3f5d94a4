"""Warp-specialized FlashAttention-3 (Shah et al., 2024) for sm_90 and 16-bit inputs, in Gluon.

A producer warp loads blocks of keys and of values, in turn, into a ring of shared memory by TMA.
One or two warpgroups take 64 rows each and run at their own pace, so that the softmax of
one overlaps the products of the other. Programs are persistent: a job's first loads overlap the
output of the job before it.

A quantized cache has no producer. The warpgroup dequantizes each block into shared memory, and
asks L2 for the next, which may be the next job's.

A key may be two tiles wide, and then takes two turns in the ring. The sums of a value that wide
would not fit the registers, so the grid's second axis gives each half to a program of its own.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from nvfp4kit.kernels.gpu import attention_steps as steps
from nvfp4kit.kernels.gpu.attention_steps import FLOOR
from nvfp4kit.kernels.gpu.hopper import advance, barriers, load_rows, load_tile, sync
from nvfp4kit.kernels.gpu.kv_formats import load_heads
from nvfp4kit.kernels.gpu.launch import await_inputs
from nvfp4kit.kernels.gpu.rows import request

# Four threads to a row leave each with only two rows to work out the addresses of.
LINES = gl.constexpr(gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0]))


@gluon.constexpr_function
def _tiles(depth: int, width: int) -> int:
    return -(-depth // width)


@gluon.jit
def _first_column(C: gl.constexpr) -> gl.tensor:
    """Of the values that this program sums."""
    return gl.program_id(1) * C.WIDTH if C.DEPTH > C.WIDTH else 0


@gluon.jit
def _column(vector: gl.tensor, values: gl.tensor) -> gl.tensor:
    return gl.convert_layout(vector, gl.SliceLayout(1, values.type.layout))[:, None]


@gluon.jit
def _row_sums(weights: gl.tensor) -> gl.tensor:
    return gl.sum(weights, 1)


@gluon.jit
def _job(turn: gl.tensor) -> gl.tensor:
    """Snake order: programs take jobs forwards and then backwards, which balances the load."""
    own = gl.where(turn % 2 == 0, gl.program_id(0), gl.num_programs(0) - 1 - gl.program_id(0))
    return turn * gl.num_programs(0) + own


@gluon.jit
def _turns(sizes: gl.tuple, C: gl.constexpr) -> gl.tensor:
    jobs, segments = gl.cdiv(sizes[0] * C.GROUP, C.ROWS) * sizes[3], sizes[4]
    if C.PAGED and C.SPLIT:
        EVERY: gl.constexpr = gl.BlockedLayout(
            [steps.MOST_SPLIT // 32], [32], [gl.num_warps()], [0]
        )
        each = gl.arange(0, steps.MOST_SPLIT, EVERY)
        segments = steps.live_segments(sizes[6][1], each, sizes[3] // C.KEY_HEADS, segments)
    if sizes[6][3] is not None:
        jobs = steps.fresh(sizes[6][3]) * C.KEY_HEADS
    jobs *= segments
    laps = jobs // gl.num_programs(0)
    return laps + (_job(laps) < jobs)


@gluon.jit
def _plan(problem: gl.tuple, first_row: gl.tensor, masking: gl.tuple, C: gl.constexpr) -> tuple:
    # Every warp holds all the rows here, so that planning needs no barrier.
    EVERY: gl.constexpr = gl.BlockedLayout([C.ROWS // 32], [32], [gl.num_warps()], [0])
    query = steps.identify(first_row + gl.arange(0, C.ROWS, EVERY), problem, C.GROUP)[0]
    ranges = steps.key_ranges(query, problem, masking[2], C)
    return steps.plan(ranges, problem, masking[3], masking[4], C)


@gluon.jit
def _feed(
    K: tma.tensor_descriptor, V: tma.tensor_descriptor, ring: gl.tuple,
    trial: gl.shared_memory_descriptor, sizes: gl.tuple, masking: gl.tuple, Out: gl.tensor,
    C: gl.constexpr,
) -> None:  # fmt: skip
    PIECES: gl.constexpr = _tiles(C.KEY_DEPTH, C.WIDTH)
    slots, full, empty = ring
    slot, phase = gl.to_tensor(0), gl.to_tensor(1)
    if C.ROWS == 64 and sizes[6][3] is None:
        # These loads may see stale data and are thrown away. They fetch the descriptors and the
        # likely first blocks while the kernel before still runs.
        guess = steps.place(gl.program_id(0), sizes, C)[0]
        likely = steps.locate(guess[5] * steps.SEGMENT, guess, sizes, C)
        if guess[5] * steps.SEGMENT < guess[3]:
            mbarrier.expect(trial, 2 * K.block_type.nbytes)
            load_tile(K, [likely[0], likely[1], likely[2], 0], trial, slots.index(0))
            load_tile(V, [likely[0], likely[1], likely[2], 0], trial, slots.index(1))
            mbarrier.wait(trial, 0)
    await_inputs(90)
    problem, first_row = steps.place(gl.program_id(0), sizes, C)
    turn, turns = 0, _turns(sizes, C)
    # Not `for`: Triton 3.6 stops carrying a value that only sets the bounds of an inner `for`.
    while turn < turns:
        blocks = _plan(problem, first_row, masking, C)
        for start in range(blocks[0], blocks[1], C.KEYS):
            page, head, row = steps.locate(start, problem, sizes, C)
            for piece in gl.static_range(PIECES + 1):
                corner = [page, head, row, piece * C.WIDTH if piece < PIECES else _first_column(C)]
                mbarrier.wait(empty.index(slot), phase)
                mbarrier.expect(full.index(slot), K.block_type.nbytes)
                load_tile(K if piece < PIECES else V, corner, full.index(slot), slots.index(slot))
                slot, phase = advance(slot, phase, slots)
        turn += 1
        problem, first_row = steps.place(_job(turn), sizes, C)
    _zero_padding(Out, sizes, C)


@gluon.jit
def _zero_padding(Out: gl.tensor, sizes: gl.tuple, C: gl.constexpr) -> None:
    if C.PAGED and not C.SPLIT:
        LAYOUT: gl.constexpr = gl.BlockedLayout([8], [32], [gl.num_warps()], [0])
        steps.zero_padding(Out, gl.arange(0, 256 * gl.num_warps(), LAYOUT), sizes, C)


@gluon.jit
def _block_at(
    start: gl.tensor, job: gl.tuple, following: gl.tuple, sizes: gl.tuple, C: gl.constexpr
) -> tuple:
    """A block's first row in a quantized cache, and how many of its rows are needed. A job is
    (problem, blocks). Past its last block comes the first of the `following` job."""
    inside = start < job[1][1]
    start = gl.where(inside, start, following[1][0])
    count = gl.minimum(gl.where(inside, job[1][1], following[1][1]) - start, C.KEYS)
    sequence = gl.where(inside, job[0][7], following[0][7]).to(gl.int64)
    page = steps.fresh(sizes[6][2] + sequence * sizes[6][4] + start // steps.PAGE, count > 0)
    head = gl.where(inside, job[0][1], following[0][1])
    return (page.to(gl.int64) * C.KEY_HEADS + head) * steps.PAGE + start % steps.PAGE, count


@gluon.jit
def _dequantize(
    b: gl.shared_memory_descriptor, cache: gl.tuple, blocks: gl.tuple, column: gl.tensor,
    DEPTH: gl.constexpr, C: gl.constexpr,
) -> None:  # fmt: skip
    """The barrier also keeps another slot from being refilled while a warp still reads it."""
    SIZE: gl.constexpr = steps.row_bytes(DEPTH, C.BITS)
    # Four lanes along a row store with no bank conflicts, but load too little of an NVFP4 row.
    LANES: gl.constexpr = 4 if C.BITS == 8 else C.WIDTH // 16
    LAYOUT: gl.constexpr = gl.BlockedLayout(
        [1, 1, 2 * C.BITS], [32 // LANES, LANES, 1], [4, 1, 1], [2, 1, 0]
    )
    rows = gl.arange(0, C.KEYS, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None, None]
    groups = gl.arange(0, C.WIDTH // 16, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))
    inner = gl.arange(0, 2 * C.BITS, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, None, :]
    groups, Rows = groups[None, :, None] + column // 16, cache[0] + (blocks[0][0] + rows) * SIZE
    live = rows < blocks[0][1]
    b.store(load_heads(Rows, groups, inner, live, cache[1], DEPTH, C.BITS, b.dtype))
    hopper.fence_async_shared()
    sync()
    request(cache[0] + blocks[1][0] * SIZE, blocks[1][1] * SIZE, 90)


@gluon.jit
def _product(
    a: gl.tensor, total: gl.tensor, ring: gl.tuple, slot: gl.tensor, phase: gl.tensor,
    blocks: gl.tuple, PIECE: gl.constexpr, C: gl.constexpr,
) -> tuple:  # fmt: skip
    """Multiply by the next block in the ring, and hand its slot back. The piece after the keys'
    last is the values."""
    OF_KEYS: gl.constexpr = PIECE * C.WIDTH < C.KEY_DEPTH
    if C.BITS == 16:
        slots, full, empty = ring
        b = slots.index(slot).reshape([C.KEYS, C.WIDTH])
        mbarrier.wait(full.index(slot), phase)
    else:
        b = ring[0].index(PIECE)
        if OF_KEYS:
            _dequantize(b, ring[1], blocks, PIECE * C.WIDTH, C.KEY_DEPTH, C)
        else:
            _dequantize(b, ring[2], blocks, _first_column(C), C.DEPTH, C)
    if OF_KEYS:
        total = hopper.warpgroup_mma(a, b.permute((1, 0)), total, use_acc=PIECE > 0, is_async=True)
    else:
        total = hopper.warpgroup_mma(a, b, total, is_async=True)
    total = hopper.warpgroup_mma_wait(0, deps=[total])
    if C.BITS == 16:
        mbarrier.arrive(empty.index(slot))
        slot, phase = advance(slot, phase, slots)
    return total, slot, phase


@gluon.jit
def _planned(
    turn: gl.tensor, turns: gl.tensor, sizes: gl.tuple, masking: gl.tuple, C: gl.constexpr
) -> tuple:
    """A turn's problem, blocks and first row. One past the last has no blocks."""
    problem, first_row = steps.place(_job(turn), sizes, C)
    start, end, base, unmasked, masked = _plan(problem, first_row, masking, C)
    return problem, (start, gl.where(turn < turns, end, 0), base, unmasked, masked), first_row


@gluon.jit
def _fetch_queries(
    problem: gl.tuple, first_row: gl.tensor, queries: gl.tuple, C: gl.constexpr
) -> None:
    q, Q, strides = queries
    lines = first_row + gl.arange(0, 64, gl.SliceLayout(1, LINES))
    across = gl.arange(0, C.WIDTH, gl.SliceLayout(0, LINES))[None, :]
    query, head, _ = steps.identify(lines, problem, C.GROUP)
    # The launcher has seen to it that rows start on 16-byte boundaries. This tells the compiler.
    at = steps.offsets(strides, problem, query, head) // 8 * 8
    for piece in gl.static_range(len(q)):
        columns = across + piece * C.WIDTH
        load_rows(q[piece], Q + at[:, None] + columns, columns < C.KEY_DEPTH)
    async_copy.commit_group()


@gluon.jit
def _attend(
    skip: gl.tensor, queries: gl.tuple, ring: gl.tuple, sizes: gl.tuple, masking: gl.tuple,
    Out: gl.tensor, factors: gl.tuple, C: gl.constexpr,
) -> None:  # fmt: skip
    """Takes the 64 rows of each job that follow its first `skip`."""
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, C.KEYS, 16])
    VALUES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, C.WIDTH, 16])
    DTYPE: gl.constexpr = queries[1].dtype.element_ty
    along = gl.arange(0, C.KEYS, gl.SliceLayout(0, SCORES))
    zeros = gl.zeros([64], gl.float32, gl.SliceLayout(1, SCORES))
    nothing = (zeros + FLOOR, zeros, gl.zeros([64, C.WIDTH], gl.float32, VALUES))
    slot, phase, q = gl.to_tensor(0), gl.to_tensor(0), queries[0]
    if C.PAGED:
        await_inputs(90)
    problem, first_row = steps.place(gl.program_id(0), sizes, C)
    turns = _turns(sizes, C)
    if not C.PAGED:
        await_inputs(90)
    _fetch_queries(problem, first_row + skip, queries, C)
    if C.BITS < 16:
        coming = _planned(gl.to_tensor(0), turns, sizes, masking, C)
        block = _block_at(coming[1][0], coming, coming, sizes, C)
    for turn in range(turns):
        if C.BITS == 16:
            blocks = _plan(problem, first_row, masking, C)
        else:
            blocks, coming = coming[1], _planned(turn + 1, turns, sizes, masking, C)
            if blocks[0] >= blocks[1]:
                block = _block_at(coming[1][0], coming, coming, sizes, C)
        rows = first_row + skip + gl.arange(0, 64, gl.SliceLayout(1, SCORES))
        query, head, _ = steps.identify(rows, problem, C.GROUP)
        ranges = steps.key_ranges(query, problem, masking[2], C)
        mask_rows = (
            None
            if masking[0] is None
            else masking[0] + steps.offsets(masking[1], problem, query, head)
        )
        async_copy.wait_group(0)
        hopper.fence_async_shared()
        done, start = nothing, blocks[0]
        while start < blocks[1]:
            end = steps.segment_end(start, blocks)
            top, total, values = nothing
            for at in range(start, end, C.KEYS):
                both = None
                if C.BITS < 16:
                    both = block, _block_at(at + C.KEYS, (problem, blocks), coming, sizes, C)
                    block = both[1]
                scores = gl.zeros([64, C.KEYS], gl.float32, SCORES)
                for piece in gl.static_range(len(q)):
                    scores, slot, phase = _product(
                        q[piece], scores, ring, slot, phase, both, piece, C
                    )
                scores = steps.adjusted(
                    scores, at, along, blocks, ranges, mask_rows, factors, C.CAPPED
                )
                top, total, values, weights = steps.absorb(
                    (top, total, values), scores, factors[2], _column, _row_sums
                )
                weights = gl.convert_layout(weights.to(DTYPE), gl.DotOperandLayout(0, VALUES, 2))
                values, slot, phase = _product(weights, values, ring, slot, phase, both, len(q), C)
            # Merging one segment with nothing would change no bit.
            if C.SINGLE:
                done = (top, total, values)
            else:
                done = steps.merge(done, (top, total, values), _column)
            start = end
        if C.BITS == 16:
            next_problem, next_row = steps.place(_job(turn + 1), sizes, C)
        else:
            next_problem, _, next_row = coming
        if turn + 1 < turns:
            _fetch_queries(next_problem, next_row + skip, queries, C)
        _write(Out, done, problem, first_row + skip, masking[5], C)
        problem, first_row = next_problem, next_row
    async_copy.wait_group(0)  # A program with no job still has its first queries in flight.


@gluon.jit
def _write(
    Out: gl.tensor, done: gl.tuple, problem: gl.tuple, first_row: gl.tensor, sinks: gl.tuple,
    C: gl.constexpr,
) -> None:  # fmt: skip
    rows = first_row + gl.arange(0, 64, done[0].type.layout)
    if C.SPLIT:
        WHOLE: gl.constexpr = _tiles(C.DEPTH, C.WIDTH) * C.WIDTH
        out, live = steps.output_rows(Out, rows, problem, C, WHOLE + 4)
        across = gl.arange(0, C.WIDTH, gl.SliceLayout(0, done[2].type.layout))[None, :]
        across += _first_column(C)
        gl.store(_column(out, done[2]) + across, done[2], mask=_column(live, done[2]))
        gl.store(out + WHOLE, done[0], mask=live)
        gl.store(out + WHOLE + 1, done[1], mask=live)
    else:
        token, head, _ = steps.token_and_head(rows, problem, C)
        y = steps.normalized(done, sinks, token, head, _column).to(Out.dtype.element_ty)
        # A change of layout takes shared memory that would keep a second program off the processor.
        LAYOUT: gl.constexpr = done[2].type.layout if C.ROWS == 64 else LINES
        rows = first_row + gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))
        out, live = steps.output_rows(Out, rows, problem, C, C.DEPTH)
        across = gl.arange(0, C.WIDTH, gl.SliceLayout(0, LAYOUT))[None, :] + _first_column(C)
        y = gl.convert_layout(y, LAYOUT)
        gl.store(out[:, None] + across, y, mask=live[:, None] & (across < C.DEPTH))


@gluon.jit
def _pieces(q: gl.shared_memory_descriptor, FIRST: gl.constexpr, COUNT: gl.constexpr) -> tuple:
    return (q.index(FIRST),) if COUNT == 1 else (q.index(FIRST), q.index(FIRST + 1))


@gluon.jit(do_not_specialize=steps.SIZES)
def kernel(
    K: tma.tensor_descriptor, V: tma.tensor_descriptor, Q: gl.tensor, Mask: gl.tensor,
    Spans: gl.tensor, Origin: gl.tensor, Out: gl.tensor, q_strides: gl.tuple,
    mask_strides: gl.tuple, origin_stride: gl.tensor, q_length: gl.tensor, k_length: gl.tensor,
    window: gl.tensor, sequences: gl.tensor, segments: gl.tensor, band: gl.tensor,
    paging: gl.tuple, table_stride: gl.tensor, tokens: gl.tensor, factors: gl.tuple,
    sinks: gl.tuple, C: gl.constexpr, ARCH: gl.constexpr,
) -> None:  # fmt: skip
    DTYPE: gl.constexpr = Q.dtype.element_ty
    SWIZZLED: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    PIECES: gl.constexpr = _tiles(C.KEY_DEPTH, C.WIDTH)
    q = gl.allocate_shared_memory(DTYPE, [C.ROWS // 64 * PIECES, 64, C.WIDTH], SWIZZLED)
    paging += (table_stride, tokens)
    sizes = (q_length, k_length, window, sequences, segments, band, paging)
    masking = (Mask, mask_strides, Spans, Origin, origin_stride, sinks)
    queries = (_pieces(q, 0, PIECES), Q, q_strides)
    if C.BITS < 16:
        slots = gl.allocate_shared_memory(DTYPE, [PIECES + 1, C.KEYS, C.WIDTH], SWIZZLED)
        ring = (slots, (K, factors[3]), (V, factors[4]))
        _attend(0, queries, ring, sizes, masking, Out, factors, C)
        _zero_padding(Out, sizes, C)
    else:
        SLOTS: gl.constexpr = 3 if C.ROWS == 64 and PIECES == 1 else 4
        slots = gl.allocate_shared_memory(DTYPE, [SLOTS, 1, 1, C.KEYS, C.WIDTH], K.layout)
        # The trial's mbarrier is allocated with the ring's. On its own and unused, Triton would
        # lend its memory to the output tile, and the hardware may still write the mbarrier back.
        ring = (slots, barriers(SLOTS + 1, 1), barriers(SLOTS, C.ROWS // 64))
        trial = ring[1].index(SLOTS)
        if C.ROWS == 64:
            gl.warp_specialize(
                [
                    (_attend, (0, queries, ring, sizes, masking, Out, factors, C)),
                    (_feed, (K, V, ring, trial, sizes, masking, Out, C)),
                ],
                [1],
                [24],
            )
        else:
            others = (_pieces(q, PIECES, PIECES), Q, q_strides)
            gl.warp_specialize(
                [
                    (_attend, (0, queries, ring, sizes, masking, Out, factors, C)),
                    (_attend, (64, others, ring, sizes, masking, Out, factors, C)),
                    (_feed, (K, V, ring, trial, sizes, masking, Out, C)),
                ],
                [4, 1],
                [240, 24],
            )
