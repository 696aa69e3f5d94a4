"""The consumer's loops on sm_90 for 16-bit inputs: decode a ring's weights, and multiply them.

A ring is the stages of x, of codes and of scales, then their full and their empty barriers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import ampere, hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from nvfp4kit.kernels.gpu.decode import decode, share_scales, widen_fp8
from nvfp4kit.kernels.gpu.hopper import advance, previous, sync, tile_of


@gluon.constexpr_function
def _word_layout(groups: int, blocks: int, warps: int, scales: bool) -> gl.DistributedLinearLayout:
    """Gives each thread the words that decode to its own operand registers. Of the scales of four
    blocks, lane t of a quad gets the word that holds block t."""
    rows = [[1 << bit, 0] for bit in range(groups.bit_length() - 1)]
    split = warps.bit_length() - 1
    own = [] if scales else [[0, 32 << bit] for bit in range(blocks.bit_length() - 1)]
    quad = [[0, 0], [0, 8]] if scales else [[0, 8], [0, 16]]
    lanes, shape = [*quad, [0, 1], [0, 2], [0, 4]], [groups, 16 if scales else 32 * blocks]
    return gl.DistributedLinearLayout(own + rows[split:], lanes, rows[:split], [], shape)


@gluon.jit
def _read_words(ring: gl.tuple, stage: gl.tensor, B: gl.constexpr, BN: gl.constexpr) -> tuple:
    """The codes of each piece of B blocks, and the scales of the four blocks that it lies in."""
    WORDS: gl.constexpr = _word_layout(BN // 16, B, gl.num_warps(), False)
    SCALES: gl.constexpr = _word_layout(BN // 16, B, gl.num_warps(), True)
    loaded: gl.tuple = ()
    for i in gl.static_range(ring[0].shape[2] // 16 // B):
        words = tile_of(ring[1], stage).slice(i * B * 32, B * 32, dim=1).load(WORDS)
        if i * B % 4 == 0:
            scales = tile_of(ring[2], stage).slice(i * B * 4, 16, dim=1).load(SCALES)
        loaded += ((words.reshape(BN // 16, B, 4, 8), scales),)
    return loaded


@gluon.jit
def _operand(
    loaded: gl.tuple, PIECE: gl.constexpr, DTYPE: gl.constexpr, MMA: gl.constexpr
) -> gl.tensor:
    words, scales = loaded[PIECE]
    GROUPS: gl.constexpr = words.shape[0]
    QUADS: gl.constexpr = gl.SliceLayout(
        1, words.reshape(GROUPS, words.shape[1], 2, 2, 8).type.layout
    )
    LANES: gl.constexpr = gl.SliceLayout(0, gl.SliceLayout(1, gl.SliceLayout(3, QUADS)))
    scales = gl.convert_layout(scales.reshape(GROUPS, 2, 8), gl.SliceLayout(2, QUADS), True)
    odd = gl.arange(0, 2, LANES)[None, :][:, None, :][:, :, :, None]
    pairs = share_scales(scales[:, :, None, :], odd, DTYPE)
    if words.shape[1] == 2:
        both = gl.join(pairs[PIECE % 2 * 2], pairs[PIECE % 2 * 2 + 1]).permute(0, 4, 1, 2, 3)
    else:
        both = gl.join(gl.join(pairs[0], pairs[2]), gl.join(pairs[1], pairs[3]))
        both = both.permute(0, 4, 5, 1, 2, 3)
    both = gl.convert_layout(both.reshape(words.shape), words.type.layout, True)
    return gl.convert_layout(decode(words, both, DTYPE), gl.DotOperandLayout(0, MMA, 2), True)


@gluon.jit
def sum_few_rows(
    ring: gl.tuple, stage: gl.tensor, phase: gl.tensor, steps: gl.tensor, total: gl.tensor,
    B: gl.constexpr,
) -> tuple:  # fmt: skip
    """`sum_part` by `mma.sync`, which gives the bits of `wgmma` in fewer instructions."""
    xs, _codes, _scales, full, empty = ring[:5]
    MMA: gl.constexpr = total.type.layout
    for _ in range(steps):
        mbarrier.wait(full.index(stage), phase)
        loaded = _read_words(ring, stage, B, total.shape[0])
        for i in gl.static_range(len(loaded)):
            x = xs.index(stage).slice(i * B * 16, B * 16, dim=1).permute((1, 0))
            tile = _operand(loaded, i, xs.dtype, MMA)
            total = ampere.mma_v2(tile, x.load(gl.DotOperandLayout(1, MMA, 2)), total)
        sync()
        mbarrier.arrive(empty.index(stage))
        stage, phase = advance(stage, phase, full)
    return (total,), stage, phase


@gluon.jit
def zeros(ring: gl.tuple, MMA: gl.constexpr, BN: gl.constexpr) -> tuple:
    ROWS: gl.constexpr = ring[0].shape[1]
    totals: gl.tuple = ()
    for _ in gl.static_range(ring[0].shape[0] // ring[3].shape[0]):
        totals += (gl.zeros([BN, ROWS], gl.float32, MMA),)
    return totals


@gluon.jit
def _retire(totals: gl.tuple, LEFT: gl.constexpr) -> tuple:
    """Wait until at most LEFT pieces are still being multiplied."""
    if len(totals) == 1:
        return (hopper.warpgroup_mma_wait(LEFT, deps=[totals[0]]),)
    else:
        a, b, c = hopper.warpgroup_mma_wait(3 * LEFT, deps=[totals[0], totals[1], totals[2]])
        return a, b, c


@gluon.jit
def sum_part(
    ring: gl.tuple, stage: gl.tensor, phase: gl.tensor, steps: gl.tensor, totals: gl.tuple,
    B: gl.constexpr, ALONE: gl.constexpr, PRELOAD: gl.constexpr,
) -> tuple:  # fmt: skip
    """The sums of each chunk of rows, going on from `totals`, and the ring's next stage and phase.

    With PRELOAD a step reads the next one's words. The last reads stale ones, which go unused.
    """
    xs, codes, _scales, full, empty = ring[:5]
    FP8: gl.constexpr = codes.dtype == gl.uint8
    PIECES: gl.constexpr = xs.shape[2] // 16 // B
    MMA: gl.constexpr = totals[0].type.layout
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, MMA, 2)
    BN: gl.constexpr = totals[0].shape[0]
    gl.assume(steps > 0)  # A path around the loop would make ptxas serialize the multiplies.
    if PRELOAD:
        mbarrier.wait(full.index(stage), phase)
        loaded = _read_words(ring, stage, B, BN)
    for step in range(steps):
        if not PRELOAD:
            mbarrier.wait(full.index(stage), phase)
            if not FP8:
                loaded = _read_words(ring, stage, B, BN)
        following, its_phase = advance(stage, phase, full)
        # Each piece has registers of its own, and is decoded again only after the wait that
        # retires its last multiply. That is what keeps this loop free of races.
        for i in gl.static_range(PIECES):
            if FP8:
                raw = tile_of(codes, stage).slice(i * B * 16, B * 16, dim=1).load(OPERAND)
                tile = widen_fp8(raw, xs.dtype)
            else:
                tile = _operand(loaded, i, xs.dtype, MMA)
            running: gl.tuple = ()
            for j in gl.static_range(len(totals)):
                x = xs.index(stage * len(totals) + j).slice(i * B * 16, B * 16, dim=1)
                x = x.permute((1, 0))
                running += (hopper.warpgroup_mma(tile, x, totals[j], is_async=True),)
            totals = running
            if PRELOAD and i == max(PIECES - 2, 0):
                mbarrier.wait(full.index(following), its_phase, pred=step < steps - 1)
                coming = _read_words(ring, following, B, BN)
            if ALONE:
                totals = _retire(totals, 1)
                if i == 0:
                    mbarrier.arrive(empty.index(previous(stage, full)), pred=step > 0)
        # The other consumer keeps the tensor cores busy. Were a multiply left in flight from one
        # step to the next, ptxas would serialize them all.
        if not ALONE:
            totals = _retire(totals, 0)
            mbarrier.arrive(empty.index(stage))
        if PRELOAD:
            loaded = coming
        stage, phase = following, its_phase
    if ALONE:
        totals = _retire(totals, 0)
        mbarrier.arrive(empty.index(previous(stage, full)))
    return totals, stage, phase
