"""Which program of gemm_hopper.py computes what: whole tiles in turn, or Stream-K.

Stream-K (Osama et al., 2023, arXiv:2301.03598) deals out the steps of the last two waves evenly,
so that no multiprocessor idles. The paper adds up the pieces of a tile, which would change its
bits. Here a program hands its running sums on, and the next one goes on from them. Each takes its
tiles last to first: it begins with the one that it hands on, and ends with the one that it takes
over, so it seldom waits, and only for a program that started before it.
"""

import secrets

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from nvfp4kit.kernels.gpu.hopper import sync
from nvfp4kit.kernels.gpu.launch import execute

# Says that sums are ready. Flags start as whatever the memory held, which saves a launch to clear
# them. No data holds this random number, and its reader wipes it.
READY = secrets.randbits(62) | 1 << 62 | 1


@gluon.jit
def _share(work: gl.tuple) -> tuple:
    """The waves of whole tiles, the grains in a tile, and this program's range of the rest."""
    steps, jobs, grain = work[2], work[5], work[7]
    program, programs = gl.program_id(0), gl.num_programs(0)
    waves, each = gl.maximum(jobs // programs - 1, 0), gl.cdiv(steps, grain)
    grains = (jobs - waves * programs) * each
    return waves, each, program * grains // programs, (program + 1) * grains // programs


@gluon.jit
def turns(work: gl.tuple) -> gl.tensor:
    """How many tiles this program has a hand in."""
    if work[7] is None:
        return gl.cdiv(work[5] - gl.program_id(0), gl.num_programs(0))
    else:
        waves, each, low, high = _share(work)
        return waves + gl.cdiv(high, each) - low // each


@gluon.jit
def locate(turn: gl.tensor, work: gl.tuple, BM: gl.constexpr, BN: gl.constexpr) -> tuple:
    """A turn's first row, first column, part, and range of steps along K."""
    M, N, steps, job_steps = work[:4]
    tiles_m, tiles_n = gl.cdiv(M, BM), gl.cdiv(N, BN)
    tile, grain = gl.program_id(0) + turn * gl.num_programs(0), work[7]
    # The first load waits for these divisions, so each is skipped where it can be.
    part, band = gl.to_tensor(0), gl.to_tensor(0)
    if grain is None:
        if job_steps < steps:
            part, tile = tile // (tiles_m * tiles_n), tile % (tiles_m * tiles_n)
        first, last = part * job_steps, (part + 1) * job_steps
    else:
        waves, each, low, high = _share(work)
        first, last = gl.to_tensor(0), steps
        if turn >= waves:
            own = (high - 1) // each - (turn - waves)
            tile = waves * gl.num_programs(0) + own
            first, last = gl.maximum(low - own * each, 0) * grain, (high - own * each) * grain
    # Bands of eight row tiles keep the x that running programs share small enough for L2.
    if tiles_m > 8:
        band, tile = tile // (8 * tiles_n) * 8, tile % (8 * tiles_n)
    if tiles_m > 1:
        height = gl.minimum(tiles_m - band, 8)
        band, tile = band + tile % height, tile // height
    # TMA is slow to pad, so the last tile backs up over rows that another writes the same bits to.
    row = gl.minimum(band * BM, gl.maximum(M - BM, 0) if work[6] is None else work[6])
    return row, tile * BN, part, first, gl.minimum(last, steps)


@gluon.jit
def signal(work: gl.tuple, relay: gl.tuple) -> None:
    """A warp that tells the next program of stored sums. The fence would stall a consumer."""
    Slots, ready, stored, _arrived = relay
    _waves, each, _low, high = _share(work)
    if high % each > 0:
        mbarrier.wait(stored, 0)
        gl.atomic_xchg(Slots.to(gl.pointer_type(gl.int64)) + gl.program_id(0), ready, sem="release")


@gluon.jit
def watch(work: gl.tuple, relay: gl.tuple) -> None:
    """A warp that waits for the signal of the program before."""
    Slots, ready, _stored, arrived = relay
    _waves, each, low, _high = _share(work)
    if low % each > 0:
        flag = Slots.to(gl.pointer_type(gl.int64)) + gl.program_id(0) - 1
        execute("griddepcontrol.wait;")  # The memory may still be an earlier kernel's.
        gl.inline_asm_elementwise(
            "{.reg .pred p; .reg .b64 seen; AGAIN: nanosleep.u32 100;"
            " ld.acquire.gpu.global.b64 seen, [$1]; setp.ne.b64 p, seen, $2; @p bra AGAIN;"
            " mov.u32 $0, 0;}",
            "=r,l,l", [flag, ready], dtype=gl.int32, is_pure=False, pack=1,
        )  # fmt: skip
        sync()
        gl.store(flag, 0)
        mbarrier.arrive(arrived)


@gluon.jit
def _places(Slots: gl.tensor, slot: gl.tensor, totals: gl.tuple) -> gl.tensor:
    """The addresses of a consumer's first chunk, in an order in which warps coalesce."""
    BN: gl.constexpr = totals[0].shape[0]
    ROWS: gl.constexpr = totals[0].shape[1]
    columns = gl.arange(0, BN, gl.SliceLayout(1, totals[0].type.layout))[:, None]
    rows = gl.arange(0, ROWS, gl.SliceLayout(0, totals[0].type.layout))[None, :]
    Slots += 32 * gl.num_programs(0) + slot * (len(totals) * BN * ROWS)
    return Slots + (rows // 8 * (8 * BN) + columns * 8 + rows % 8)


@gluon.jit
def hand_on(totals: gl.tuple, relay: gl.tuple, slot: gl.tensor) -> None:
    places = _places(relay[0], slot, totals)
    for i in gl.static_range(len(totals)):
        gl.store(places + i * places.numel, totals[i])
    sync()
    mbarrier.arrive(relay[2])


@gluon.jit
def take_over(
    totals: gl.tuple, first: gl.tensor, relay: gl.tuple, slot: gl.tensor, ADD: gl.constexpr = False
) -> tuple:
    """The sums of the steps before `first`, if there are any, in place of `totals` or added."""
    if relay[0] is not None and first > 0:
        places = _places(relay[0], slot, totals)
        mbarrier.wait(relay[3], 0)
        taken: gl.tuple = ()
        for i in gl.static_range(len(totals)):
            sums = gl.load(places + i * places.numel, cache_modifier=".cg")
            taken += (sums + totals[i] if ADD else sums,)
        totals = taken
    return totals
