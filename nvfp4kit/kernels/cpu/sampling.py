"""Sampling with one thread for each row."""

import math
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from nvfp4kit.kernels.cpu import simd
from nvfp4kit.kernels.cpu.lanes import LANES
from nvfp4kit.kernels.cpu.threads import KINDS, Kernel, address, helper, itemsize, share
from nvfp4kit.kernels.sampling import COLDEST, UNIT

# Lanes add in FP32 for this many elements, and those sums add in FP64.
RUN = 1024


@helper
def _greedy(row: int, length: int, kind: int) -> int:
    tops, unusable = simd.vector(-np.inf), simd.vector(0.0)
    for at in range(0, length, LANES):
        x = simd.load(row, at, length, kind, -np.inf)
        tops, unusable = simd.maximum(tops, x), simd.where_less(x, np.inf, unusable, 1.0)
    top, token = simd.lane_max(tops), 0
    if simd.lane_max(unusable) or top == -np.inf:
        return -1
    while simd.lane_max(simd.load(row, token, length, kind, -np.inf)) < top:
        token += LANES
    while simd.element(row, token, kind) < top:
        token += 1
    return token


@helper
def _worth(logits: np.ndarray, worths: np.ndarray, lowest: float) -> float:
    """The sum of `worths` over the tokens from `lowest` up."""
    x, w, total = np.int64(logits.ctypes.data), np.int64(worths.ctypes.data), 0.0
    for start in range(0, len(logits), RUN):
        totals = simd.vector(0.0)
        for at in range(start, min(start + RUN, len(logits)), LANES):
            totals += simd.where_less(simd.get(x, at), lowest, 0.0, simd.get(w, at))
        total += simd.lane_sum(totals)
    return total


@helper
def _ranked(rank: int) -> Any:
    """The FP32 number at that rank among all bit patterns."""
    return np.uint32(rank - (1 << 31) if rank >> 31 else ~rank).view(np.float32)


@helper
def _cut(logits: np.ndarray, worths: np.ndarray, target: float) -> tuple[float, float]:
    """The highest logit at which the tokens down to it are worth `target`, and how much of the
    target is left for the tokens at it."""
    low, high, above = 0x007FFFFF, 0xFF800000, 0.0  # the ranks of the infinities
    while high - low > 1:
        middle = (low + high) // 2
        worth = _worth(logits, worths, _ranked(middle))
        if worth >= target:
            low = middle
        else:
            high, above = middle, worth
    return _ranked(low), target - above


@helper
def _draw(logits: np.ndarray, weights: np.ndarray, kept: tuple, draw: float) -> int:
    lowest, ties, min_p = kept
    above = each = count = 0
    for token in range(len(logits)):
        units = int(weights[token] * UNIT) if weights[token] >= min_p else 0
        above += units if logits[token] > lowest else 0
        if logits[token] == lowest:
            each, count = units, count + 1
    whole = above + each * int(min(ties, count))
    target = min(int(whole * draw), whole - 1)
    tied = target >= above
    target -= above if tied else 0
    for token in range(len(logits)):
        if (logits[token] == lowest if tied else logits[token] > lowest) and weights[
            token
        ] >= min_p:
            target -= int(weights[token] * UNIT)
            if target < 0:
                return token
    return -1


@Kernel
def _rows(
    task: int, tasks: int, x: int, settings: int, draws: int, y: int, rows: int, length: int,
    kind: int,
) -> int:  # fmt: skip
    tokens = numba.carray(simd.as_pointer(y), rows, np.int64)
    padded = -(-length // LANES) * LANES if settings else 0
    logits, weights = np.empty(padded, np.float32), np.empty(padded, np.float32)
    first, last = share(task, tasks, rows)
    for index in range(first, last):
        row = x + index * length * itemsize(kind)
        tokens[index] = _greedy(row, length, kind)
        if not settings or tokens[index] < 0:
            continue
        own = numba.carray(simd.as_pointer(settings + 16 * index), 4, np.float32)
        temperature, top_k, top_p, min_p = own[0], own[1], own[2], own[3]
        if not temperature:
            continue
        top, factor = simd.element(row, tokens[index], kind), 1 / max(temperature, COLDEST)
        for at in range(0, padded, LANES):
            value = simd.load(row, at, length, kind, -np.inf)
            simd.put(np.int64(logits.ctypes.data), at, value)
            simd.put(np.int64(weights.ctypes.data), at, simd.exp((value - top) * factor))
        # What is kept: every token above `lowest`, and the first `ties` of those at it.
        lowest, ties = -np.inf, 0.0
        if 0 < top_k < length:
            lowest, ties = _cut(logits, np.ones(padded, np.float32), float(top_k))
        if top_p < 1:
            total = _worth(logits, weights, np.nextafter(np.float32(lowest), np.float32(np.inf)))
            total += ties * math.exp((lowest - top) * factor)
            nucleus, left = _cut(logits, weights, max(top_p * total, 0.5))
            needed = np.ceil(left / math.exp((nucleus - top) * factor))
            if nucleus > lowest or (nucleus == lowest and needed < ties):
                lowest, ties = nucleus, needed
        draw = numba.carray(simd.as_pointer(draws), rows, np.float64)[index]
        tokens[index] = _draw(logits, weights, (lowest, ties, min_p), draw)
    return 1


def sample(logits: Tensor, settings: Tensor | None, draws: Tensor | None) -> Tensor:
    rows, length = logits.shape
    tokens = logits.new_empty(rows, dtype=torch.int64)
    addresses = map(address, (logits, settings, draws, tokens))
    _rows((rows - 1) * length * 4, *addresses, rows, length, KINDS[logits.dtype])
    return tokens
