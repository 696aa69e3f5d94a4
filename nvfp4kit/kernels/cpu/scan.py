"""The recurrence, for a few rows of one state at a time. Lanes run along K."""

import math

import numba
import numpy as np
from torch import Tensor

from nvfp4kit.kernels.cpu import simd
from nvfp4kit.kernels.cpu.activations import SIGMOID, SOFTPLUS, activate
from nvfp4kit.kernels.cpu.lanes import FP32, LANES
from nvfp4kit.kernels.cpu.norms import operand
from nvfp4kit.kernels.cpu.threads import KINDS, Kernel, address, helper, itemsize, release, scratch
from nvfp4kit.kernels.scan import L2_EPS, Recurrence, Runs

ROWS = 32  # With K of 128 they fill half of an L1 cache.
PER_HEAD, PER_CHANNEL, PER_ELEMENT = range(3)  # what has a decay of its own


@helper
def run_of(table: int, index: int, length: int) -> tuple[int, int, int, int, int]:
    """A row of `Runs.table`. Without one, sequences have one length and a slot each."""
    if not table:
        return index * length, (index + 1) * length, (index + 1) * length, index, index
    row = numba.carray(simd.as_pointer(table + index * 40), 5, np.int64)
    return row[0], row[1], row[2], row[3], row[4]


@helper
def _float(base: int, at: int) -> float:
    return simd.element(base, at, FP32)


@helper
def _widen(source: int, kind: int, depth: int, target: int, scale: float) -> None:
    """q or k in FP32. With a `scale`, that is its length."""
    squares = simd.vector(0.0)
    for at in range(0, depth, LANES):
        x = simd.load(source, at, depth, kind, 0.0)
        squares = simd.fma(x, x, squares)
        simd.put(target, at, x)
    if scale:
        factor = scale / math.sqrt(simd.lane_sum(squares) + L2_EPS)
        for at in range(0, depth, LANES):
            simd.put(target, at, simd.get(target, at) * factor)


@helper
def _time_step(dt: float, head: int, recipe: tuple) -> simd.Vector:
    bias, low, high = recipe
    step = activate(simd.vector(dt) + (_float(bias, head) if bias else 0.0), SOFTPLUS)
    return simd.minimum(simd.maximum(step, low), high)


@Kernel
def _scan(
    task: int, tasks: int, q: int, k: int, v: int, dt: int, beta: int, q_stride: int, k_stride: int,
    v_stride: int, dt_stride: int, beta_stride: int, kind: int, dt_kind: int, beta_kind: int,
    rates: int, bias: int, skips: int, low: float, high: float, is_logit: int, decay_kind: int,
    y: int, source: int, target: int, table: int, count: int, length: int, groups: int,
    heads: int, width: int, depth: int,
) -> int:  # fmt: skip
    size, padded, shared = itemsize(kind), -(-depth // LANES) * LANES, heads * width // groups
    blocks = -(-shared // ROWS)
    array, queries = scratch((ROWS + 3) * padded + ROWS + LANES)
    keys, decays, state = queries + 4 * padded, queries + 8 * padded, queries + 12 * padded
    outputs = state + 4 * ROWS * padded
    for unit in range(task, count * groups * blocks, tasks):
        first, end, checkpoint, read, written = run_of(table, unit // (groups * blocks), length)
        group, top = unit // blocks % groups, unit % blocks * ROWS
        rows, top = min(shared - top, ROWS), group * shared + top
        for row in range(rows):
            held = source + (read * heads * width + top + row) * depth * 4
            for at in range(0, depth, LANES):
                known = depth if source and read >= 0 else at
                simd.put(state, row * padded + at, simd.load(held, at, known, FP32, 0.0))
        for token in range(first, end):
            own = group * depth
            _widen(k + (token * k_stride + own) * size, kind, depth, keys, 1.0 if beta else 0.0)
            scale = depth**-0.5 if beta else 0.0
            _widen(q + (token * q_stride + own) * size, kind, depth, queries, scale)
            overlaps = simd.vector(0.0)
            for at in range(0, depth, LANES):
                overlaps = simd.fma(simd.get(queries, at), simd.get(keys, at), overlaps)
                if decay_kind == PER_CHANNEL:
                    g = dt + (token * dt_stride + own) * itemsize(dt_kind)
                    simd.put(decays, at, simd.exp(simd.load(g, at, depth, dt_kind, 0.0)))
            overlap, head, step = simd.lane_sum(overlaps), -1, simd.vector(0.0)
            factor = decay = step
            for row in range(rows):
                if top + row >= (head + 1) * width:
                    head = (top + row) // width
                    given = simd.element(dt, token * dt_stride + head, dt_kind)
                    factor = step = _time_step(given, head, (bias, low, high))
                    if given == -math.inf:
                        factor = step = simd.vector(0.0)
                    if decay_kind == PER_HEAD:
                        g = step * _float(rates, head) if rates else simd.vector(given)
                        decay = simd.exp(g)
                    if beta:
                        factor = simd.vector(
                            simd.element(beta, token * beta_stride + head, beta_kind)
                        )
                        if is_logit:
                            factor = simd.rounded_to(activate(factor, SIGMOID), beta_kind)
                cells = state + 4 * row * padded
                recalled = answer = simd.vector(0.0)
                for at in range(0, depth, LANES):
                    if decay_kind == PER_CHANNEL:
                        decay = simd.get(decays, at)
                    elif decay_kind == PER_ELEMENT:
                        rate = simd.load(rates + 4 * head * depth, at, depth, FP32, 0.0)
                        decay = simd.exp(step * rate)
                    decayed = simd.get(cells, at) * decay
                    recalled = simd.fma(decayed, simd.get(keys, at), recalled)
                    answer = simd.fma(decayed, simd.get(queries, at), answer)
                    simd.put(cells, at, decayed)
                x = simd.vector(simd.element(v, token * v_stride + top + row, kind))
                u = factor * (x - simd.lane_sum(recalled) if beta else x)
                for at in range(0, depth, LANES):
                    simd.put(cells, at, simd.fma(u, simd.get(keys, at), simd.get(cells, at)))
                # The new state times q is the decayed one's, plus u times the overlap of k and q.
                answer = simd.fma(u, overlap, simd.lane_sum(answer))
                # Each later row overwrites all lanes but the first.
                simd.put(
                    outputs, row, simd.fma(x, _float(skips, head), answer) if skips else answer
                )
            out = y + (token * heads * width + top) * size
            for at in range(0, rows, LANES):
                simd.store(out, at, rows, kind, simd.get(outputs, at))
            for row in range(rows if token + 1 == checkpoint else 0):
                held = target + (written * heads * width + top + row) * depth * 4
                for at in range(0, depth, LANES):
                    simd.store(held, at, depth, FP32, simd.get(state, row * padded + at))
    release(array)
    return 1


def scan(
    r: Recurrence, y: Tensor, source: Tensor | None, target: Tensor, runs: Runs | None
) -> None:
    (tokens, groups, depth), count = r.k.shape, len(runs.table if runs else target)
    by_element = r.A is not None and r.A.shape[1] > 1
    decay_kind = PER_ELEMENT if by_element else PER_CHANNEL if r.dt.shape[2] > 1 else PER_HEAD
    strides = (0 if x is None else x.stride(0) for x in r[:5])
    _scan(
        y.numel() * depth, *map(address, r[:5]), *strides, KINDS[y.dtype], KINDS[r.dt.dtype],
        operand(r.beta)[1], *map(address, r[5:8]), r.low, r.high, int(r.beta_is_logit), decay_kind,
        *map(address, (y, source, target, runs and runs.table)), count, tokens // count, groups,
        *y.shape[1:], depth,
    )  # fmt: skip
