"""The recurrence. A program keeps a few rows of one state in registers while its tokens pass.

Tokens come in blocks. All that does not depend on the state is computed for a whole block and left
in shared memory, and the next block's loads are in flight while this one's tokens take their turns.
The explicit layouts fix the order of each sum, which follows K alone.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nvfp4kit.kernels import scan as spec
from nvfp4kit.kernels.dense import SplitSum
from nvfp4kit.kernels.gpu.activations import activate
from nvfp4kit.kernels.gpu.launch import await_inputs, launch
from nvfp4kit.kernels.gpu.rows import request
from nvfp4kit.kernels.gpu.split_k import operand, read
from nvfp4kit.kernels.sizes import ceil_div, power_of_two

L2_EPS = gl.constexpr(spec.L2_EPS)
LONG_RUN = 512
FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
SQUARE = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


def rows_of(x: Tensor | SplitSum) -> tuple[tuple[Any, ...], int]:
    """As `operand`, with the stride of a token."""
    source, parts = operand(x)
    return (source, source[0].stride(min(parts, 1))), parts


@triton.jit
def columns_of(
    x: tl.tuple, tokens: tl.tensor, columns: tl.tensor, live: tl.tensor, PARTS: tl.constexpr = 0,
    SUMMED: tl.constexpr = None,
) -> tl.tensor:  # fmt: skip
    """Elements of `rows_of`. A tensor's keep their type, and a SplitSum's take that of SUMMED."""
    DTYPE: tl.constexpr = SUMMED if PARTS > 0 else x[0][0].dtype.element_ty
    return read(x[0], tokens.to(tl.int64) * x[1] + columns, columns, live, PARTS, DTYPE)


@triton.jit
def run_of(Table: tl.tensor, index: tl.tensor, length: tl.tensor) -> tuple:
    """A row of `Runs.table`. Without one, sequences have one length and a slot each."""
    if Table is None:
        first, end, checkpoint = index * length, (index + 1) * length, (index + 1) * length
        source, target = index.to(tl.int64), index.to(tl.int64)
    else:
        row = Table + index * 5
        first, end = tl.load(row).to(tl.int32), tl.load(row + 1).to(tl.int32)
        checkpoint, source, target = (
            tl.load(row + 2).to(tl.int32),
            tl.load(row + 3),
            tl.load(row + 4),
        )
    return first, end, checkpoint, source, target


@gluon.jit
def _fetch(
    inputs: gl.tuple, by_key: gl.tuple, by_row: gl.tuple, start: gl.tensor, end: gl.tensor,
    DT_PARTS: gl.constexpr, BETA_PARTS: gl.constexpr, DECAYS: gl.constexpr,
) -> tuple:  # fmt: skip
    """A block's q and k [tokens, K], and its v, dt and beta [tokens, rows], as they are stored."""
    tokens, columns, live = start + by_key[0], by_key[1], by_key[2] & (start + by_key[0] < end)
    q = columns_of(inputs[0], tokens, columns, live)
    k = columns_of(inputs[1], tokens, columns, live)
    if DECAYS == "channel":
        dt = columns_of(inputs[3], tokens, columns, live, DT_PARTS, q.dtype)
    tokens, live = start + by_row[0], by_row[3] & (start + by_row[0] < end)
    v = columns_of(inputs[2], tokens, by_row[1], live)
    if DECAYS != "channel":
        dt = columns_of(inputs[3], tokens, by_row[2], live, DT_PARTS, q.dtype)
    return q, k, v, dt, columns_of(inputs[4], tokens, by_row[2], live, BETA_PARTS, q.dtype)


@gluon.jit
def _normalized(x: gl.tensor, length: gl.constexpr) -> gl.tensor:
    return x * gl.div_rn(length, gl.sqrt_rn(gl.sum(x * x, 1) + L2_EPS))[:, None]


@gluon.jit
def _shared(x: gl.tensor, WIDTH: gl.constexpr) -> gl.shared_memory_descriptor:
    """x in shared memory, to be read in rows of that width."""
    memory = gl.allocate_shared_memory(gl.float32, x.shape, SQUARE, x.to(gl.float32))
    return memory._reinterpret(gl.float32, [x.numel // WIDTH, WIDTH], FLAT)


@gluon.jit
def _dot(tiles: gl.tuple, vectors: gl.tuple) -> gl.tensor:
    """A state is a tuple of tiles so that this can use FMA, which `sum` does not."""
    total = tiles[0] * vectors[0]
    for tile in gl.static_range(1, len(tiles)):
        total = gl.fma(tiles[tile], vectors[tile].broadcast_to(total.shape), total)
    return gl.sum(total, 1)


@gluon.jit
def _vector(
    memory: gl.shared_memory_descriptor, token: gl.tensor, TILES: gl.constexpr, LAYOUT: gl.constexpr
) -> tuple:
    tiles: gl.tuple = ()
    for tile in gl.static_range(TILES):
        tiles += (memory.index(token * TILES + tile).load(gl.SliceLayout(0, LAYOUT))[None, :],)
    return tiles


@gluon.jit(do_not_specialize=["length"])
def _kernel(
    inputs: gl.tuple, Rates: gl.tensor, Bias: gl.tensor, Skips: gl.tensor, low: gl.tensor,
    high: gl.tensor, Y: gl.tensor, Source: gl.tensor, Target: gl.tensor, Table: gl.tensor,
    length: gl.tensor, DT_PARTS: gl.constexpr, BETA_PARTS: gl.constexpr, BETA: gl.constexpr,
    DECAYS: gl.constexpr, GROUPS: gl.constexpr, SHARED: gl.constexpr, V: gl.constexpr,
    K: gl.constexpr, LANES: gl.constexpr, TILES: gl.constexpr, ROWS: gl.constexpr,
    TOKENS: gl.constexpr, ARCH: gl.constexpr,
) -> None:  # fmt: skip
    """The states are rows of K, V for each head, of which SHARED take one group's q and k."""
    WARPS: gl.constexpr = gl.num_warps()
    TILE: gl.constexpr = 4 * LANES
    OWN: gl.constexpr = ROWS * LANES // 32 // WARPS
    STATE: gl.constexpr = gl.BlockedLayout([OWN, 4], [32 // LANES, LANES], [WARPS, 1], [1, 0])
    BLOCK: gl.constexpr = gl.BlockedLayout([1, 4], [32 // LANES, LANES], [WARPS, 1], [1, 0])
    EACH: gl.constexpr = gl.BlockedLayout([1, 1], [4, 8], [WARPS, 1], [1, 0])
    BLOCKS: gl.constexpr = (SHARED + ROWS - 1) // ROWS
    index, group = gl.program_id(0) // (GROUPS * BLOCKS), gl.program_id(0) // BLOCKS % GROUPS
    top, bottom = group * SHARED + gl.program_id(0) % BLOCKS * ROWS, (group + 1) * SHARED
    if Table is not None:
        slot = gl.maximum(gl.load(Table + index * 5 + 3, volatile=True), 0)
        request(
            Source + (slot * GROUPS * SHARED + top) * K, gl.minimum(bottom - top, ROWS) * K, ARCH
        )
    await_inputs(ARCH)
    first, end, checkpoint, source, target = run_of(Table, index, length)
    if first == end:
        return

    keys = gl.arange(0, TILES * TILE, gl.SliceLayout(0, BLOCK))[None, :]
    by_key = gl.arange(0, TOKENS, gl.SliceLayout(1, BLOCK))[:, None], group * K + keys, keys < K
    each = top + gl.arange(0, ROWS, gl.SliceLayout(0, EACH))[None, :]
    by_row = gl.arange(0, TOKENS, gl.SliceLayout(1, EACH))[:, None], each, each // V, each < bottom
    fetched = _fetch(inputs, by_key, by_row, first, end, DT_PARTS, BETA_PARTS, DECAYS)
    bias = 0.0 if Bias is None else gl.load(Bias + each // V, each < bottom, 0.0)
    if Rates is not None and DECAYS == "head":
        rate = gl.load(Rates + each // V, each < bottom, 0.0)
    rows = top + gl.arange(0, ROWS, gl.SliceLayout(1, STATE))
    columns = gl.arange(0, TILE, gl.SliceLayout(0, STATE))[None, :]
    cells, inside = rows[:, None] * K + columns, (rows < bottom)[:, None]
    skip = None if Skips is None else gl.load(Skips + rows // V, rows < bottom, 0.0)
    state: gl.tuple = ()
    rates: gl.tuple = ()
    for tile in gl.static_range(TILES):
        live = inside & (columns + tile * TILE < K)
        if Source is None:
            state += (gl.zeros((ROWS, TILE), gl.float32, STATE),)
        else:
            held = Source + source * (GROUPS * SHARED * K) + tile * TILE
            state += (gl.load(held + cells, live & (source >= 0), 0.0),)
        if DECAYS == "element":
            rates += (gl.load(Rates + rows[:, None] // V * K + tile * TILE + columns, live, 0.0),)

    start = first
    while start < end:
        q, k, dt = fetched[0].to(gl.float32), fetched[1].to(gl.float32), fetched[3].to(gl.float32)
        if Rates is not None:
            step = activate(dt + bias, "softplus")
            step = gl.where(step < low, low, gl.where(step > high, high, step))
            dt = gl.where(dt == float("-inf"), 0.0, step)
        if BETA is None:
            factors = _shared(dt, ROWS)
        else:
            q, k = _normalized(q, K**-0.5), _normalized(k, 1.0)
            factors = _shared(
                activate(fetched[4], "sigmoid") if BETA == "logit" else fetched[4], ROWS
            )
        if DECAYS == "channel":
            decays = _shared(gl.exp(dt), TILE)
        elif DECAYS == "head":
            decays = _shared(gl.exp(dt if Rates is None else dt * rate), ROWS)
        queries, held_keys, values = _shared(q, TILE), _shared(k, TILE), _shared(fetched[2], ROWS)
        overlaps = _shared(gl.sum(q * k, 1)[:, None], 1)
        stop = gl.minimum(start + TOKENS, gl.where(start < checkpoint, checkpoint, end))
        if stop < end:
            fetched = _fetch(inputs, by_key, by_row, stop, end, DT_PARTS, BETA_PARTS, DECAYS)
        out = Y + start.to(gl.int64) * (GROUPS * SHARED) + rows
        gl.thread_barrier()  # The compiler would put one inside the loop.
        for token in range(stop - start):
            factor = factors.index(token).load(gl.SliceLayout(1, STATE))
            if DECAYS == "channel":
                by_channel = _vector(decays, token, TILES, STATE)
            elif DECAYS == "head":
                decay = decays.index(token).load(gl.SliceLayout(1, STATE))[:, None]
            key = _vector(held_keys, token, TILES, STATE)
            decayed: gl.tuple = ()
            for tile in gl.static_range(TILES):
                if DECAYS == "channel":
                    decayed += (state[tile] * by_channel[tile],)
                elif DECAYS == "element":
                    decayed += (state[tile] * gl.exp(factor[:, None] * rates[tile]),)
                else:
                    decayed += (state[tile] * decay,)
            x = values.index(token).load(gl.SliceLayout(1, STATE))
            u = factor * (x if BETA is None else x - _dot(decayed, key))
            # The new state times q is the decayed one's, plus u times the overlap of k and q. So
            # the two sums do not wait for each other.
            overlap = overlaps.index(token).load(gl.SliceLayout(1, STATE))
            y = _dot(decayed, _vector(queries, token, TILES, STATE)) + u * overlap
            y = y if Skips is None else y + skip * x
            gl.store(out + token * (GROUPS * SHARED), y.to(Y.dtype.element_ty), rows < bottom)
            updated: gl.tuple = ()
            for tile in gl.static_range(TILES):
                updated += (gl.fma(u[:, None], key[tile], decayed[tile]),)
            state = updated
        if stop == checkpoint:
            for tile in gl.static_range(TILES):
                kept = Target + target * (GROUPS * SHARED * K) + tile * TILE
                gl.store(kept + cells, state[tile], inside & (columns + tile * TILE < K))
        start = stop


def scan(
    r: spec.Recurrence, y: Tensor, source: Tensor | None, target: Tensor, runs: spec.Runs | None
) -> None:
    (tokens, groups, depth), count = r.k.shape, len(runs.table if runs else target)
    shared, padded = y[0].numel() // groups, max(power_of_two(depth), 16)
    longest, lanes = runs.longest if runs else tokens // count, min(padded // 4, 8)
    by_element = r.A is not None and r.A.shape[1] > 1
    rows = 128 // lanes * (1 if by_element else 2)
    # A long run has about one program for each multiprocessor. Started early, they would crowd on
    # those that the kernel before leaves first.
    is_long = longest >= max(LONG_RUN, tokens / 2) and padded <= 128
    inputs, parts = zip(*map(rows_of, (*r[:4], r.v if r.beta is None else r.beta)), strict=True)
    launch(
        _kernel, (count * groups * ceil_div(shared, rows),), y.device,
        inputs, r.A, r.dt_bias, r.D, r.low, r.high, y, source, target, runs and runs.table, longest,
        DT_PARTS=parts[3], BETA_PARTS=parts[4],
        BETA=None if r.beta is None else "logit" if r.beta_is_logit else "given",
        DECAYS="element" if by_element else "channel" if r.dt.shape[2] > 1 else "head",
        GROUPS=groups, SHARED=shared, V=y.shape[2], K=depth, LANES=lanes,
        TILES=padded // 4 // lanes, ROWS=rows, TOKENS=4 if longest == 1 else 32 if is_long else 16,
        launch_pdl=not is_long,
    )  # fmt: skip
