"""The INT8 matmul of kernels/int8.py, as dot products of 16-bit integers.

A panel holds 16 decoded rows of the weight. Each 32-bit lane has two neighbouring columns of one
row, as x86's `pmaddwd` takes them.
"""

from itertools import product
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from torch import Tensor

from nvfp4kit.kernels.cpu import lanes, packed, simd
from nvfp4kit.kernels.cpu.lanes import FLOATS, FP32, I16, I32, I64, INTS, LANES, Builder, Value
from nvfp4kit.kernels.cpu.matmul import row_bands
from nvfp4kit.kernels.cpu.threads import KINDS, Kernel, address, itemsize, release, scratch, share
from nvfp4kit.kernels.inputs import QuantizedInputs
from nvfp4kit.kernels.int8 import LEAST_TOP, SHARES, STEP, TOTAL, group_steps

PAIRS = ir.VectorType(I16, 2 * LANES)
ROWS = 4  # of x, that share each load from a panel
_ROUNDER = 1.5 * 2**23


@simd.primitive(types.void)
def _put_shorts(b: Builder, base: Value, at: Value, x: Value) -> None:
    whole = b.bitcast(b.fadd(x, lanes.floats(_ROUNDER)), INTS)
    lanes.write(b, b.add(base, b.shl(at, I64(1))), b.trunc(whole, lanes.SHORTS))


@Kernel
def _quantize(
    task: int, tasks: int, x: int, y: int, units: int, m: int, k: int, run: int, kind: int
) -> int:
    shares = np.empty(-(-k // STEP), np.float32)
    budget, found = TOTAL - 2 * len(shares), numba.carray(simd.as_pointer(units), m, np.float32)
    first, last = share(task, tasks, m)
    for row in range(first, last):
        line, poison = x + row * k * itemsize(kind), simd.vector(0.0)
        for step in range(0, len(shares), run):
            largest = simd.vector(0.0)
            for at in range(step * STEP, min((step + run) * STEP, k), LANES):
                value = simd.load(line, at, k, kind, 0.0)
                largest, poison = simd.maximum(largest, simd.absolute(value)), poison + value * 0.0
            shares[step : step + run] = simd.lane_max(largest)
        top = max(shares.max(), np.float32(LEAST_TOP))
        factor, total = np.float32(SHARES) / top, 0
        for step in range(len(shares)):
            shares[step] = int(shares[step] * factor) + 1 if factor else 1
            total += int(shares[step])
        total = max(total, 16 * budget)
        unit = top * (np.float32(total) / np.float32(SHARES * 127 * budget))
        found[row] = unit + simd.lane_sum(poison)
        for step in range(len(shares)):
            multiple = np.float32(-(-int(shares[step]) * budget // total) | 1)
            inverse = np.float32(1) / (multiple * unit)
            for at in range(step * STEP, min((step + 1) * STEP, k), LANES):
                value = simd.fma(simd.load(line, at, k, kind, 0.0), inverse, _ROUNDER) - _ROUNDER
                _put_shorts(y, row * k + at, value * multiple)
    return 1


def quantize(x: Tensor) -> QuantizedInputs:
    """The codes are 16-bit numbers that hold their multiples already."""
    codes, units = x.new_empty(x.shape, dtype=torch.int16), x.new_empty(len(x), dtype=torch.float32)
    sizes = *x.shape, group_steps(x.shape[1])
    _quantize(2 * x.numel(), *map(address, (x, codes, units)), *sizes, KINDS[x.dtype])
    return QuantizedInputs(codes, units, None, x.shape, x.dtype)


@simd.primitive(types.void)
def _decode(
    b: Builder, panel: Value, codes: Value, scales: Value, inverses: Value, blocks: Value
) -> None:
    def each(value: int) -> Value:
        return PAIRS([value] * PAIRS.count)

    def larger(x: Value, y: Value) -> Value:
        return b.select(b.icmp_signed("<", x, y), y, x)

    with cgutils.for_range(b, blocks) as loop:
        fixed = b.fmul(packed.block_scales(b, scales, loop.index), inverses)
        fixed = b.trunc(b.bitcast(b.fadd(fixed, lanes.floats(_ROUNDER)), INTS), lanes.SHORTS)
        fixed = lanes.shuffle(b, fixed, fixed, [lane // 2 for lane in range(PAIRS.count)])
        tile = packed.tile_at(b, codes, loop.index)
        lines = b.add(panel, b.shl(loop.index, I64(9)))
        for t, u in product(range(4), range(2)):
            words = lanes.read(b, tile, lanes.WORDS, 32 * t)
            code = b.bitcast(packed.both_halves(b, words, 4 * u, 8), PAIRS)
            size = b.and_(code, each(7))
            beyond = b.sub(b.add(size, size), each(4))
            doubled = larger(larger(size, beyond), b.sub(b.add(beyond, beyond), each(8)))
            value = b.lshr(b.add(b.mul(doubled, fixed), each(128)), each(8))
            negative = b.ashr(b.shl(code, each(12)), each(15))
            lanes.write(b, lines, b.sub(b.xor(value, negative), negative), 64 * (t + 4 * u))


def _pair_products(b: Builder, x: Value, y: Value) -> Value:
    if "avx2" in lanes.FEATURES:
        halves = ([lanes.shuffle(b, v, v, range(at, at + 16)) for v in (x, y)] for at in (0, 16))
        sums = [lanes.call(b, "llvm.x86.avx2.pmadd.wd", lanes.WORDS, *half) for half in halves]
        return lanes.concatenate(b, sums)
    both = b.mul(*(b.sext(v, ir.VectorType(I32, PAIRS.count)) for v in (x, y)))
    return b.add(*(lanes.shuffle(b, both, both, range(e, PAIRS.count, 2)) for e in range(2)))


@simd.primitive(types.void)
def _dots(b: Builder, sums: Value, panel: Value, k: Value, *rows: Value) -> None:
    """Each of these rows of x times the panel, as floats."""
    totals: list[Any] = [cgutils.alloca_once(b, INTS) for _ in rows]
    for total in totals:
        b.store(lanes.ints(0), total)
    with cgutils.for_range(b, b.lshr(k, I64(3))) as loop:
        lines, skip = b.add(panel, b.shl(loop.index, I64(8))), b.shl(loop.index, I64(4))
        for pair, (row, total) in product(range(4), zip(rows, totals, strict=True)):
            x = b.bitcast(lanes.splat(b, lanes.read(b, b.add(row, skip), I32, 4 * pair)), PAIRS)
            more = _pair_products(b, x, lanes.read(b, lines, PAIRS, 64 * pair))
            b.store(b.add(b.load(total), more), total)
    for index, total in enumerate(totals):
        lanes.write(b, sums, b.sitofp(b.load(total), FLOATS), 64 * index)


@Kernel
def _product(
    task: int, tasks: int, x: int, units: int, codes: int, scales: int, steps: int,
    global_scales: int, bias: int, choices: int, y: int, experts: int, parts: int, repeats: int,
    m: int, n: int, k: int, kind: int, bias_kind: int,
) -> int:  # fmt: skip
    """With `choices`, each of the m rows of y has its own expert, and a row of x serves `repeats`
    of them. An expert has a tensor scale for each of `parts` equal runs of its outputs."""
    order, bands = row_bands(choices, experts, m, False)
    owner, sums = scratch((ROWS + k // 2) * LANES)
    panel, groups, lines = sums + ROWS * LANES * 4, -(-n // LANES), x + order // repeats * k * 2
    first, last = share(task, tasks, len(bands) * groups)
    for job in range(first, last):
        band, at = job // groups, job % groups * LANES
        expert, top, end = bands[band, 0], bands[band, 1], bands[band, 1] + bands[band, 2]
        group, step = (expert * n + at) // 16, simd.load(steps + expert * n * 4, at, n, FP32, 1.0)
        inverses = simd.keep_bits(simd.vector(1.0) / step, -16)
        _decode(panel, codes + group * k * 8, scales + group * -(-k // 32) * 32, inverses, k // 16)
        scale = simd.element(global_scales, expert * parts + at * parts // n, FP32)
        while top < end:
            count = ROWS if end - top >= ROWS else 1
            if count == ROWS:
                _dots(sums, panel, k, lines[top], lines[top + 1], lines[top + 2], lines[top + 3])
            else:
                _dots(sums, panel, k, lines[top])
            for index in range(count):
                row = order[top + index]
                value = simd.get(sums, index * LANES) * simd.element(units, row // repeats, FP32)
                value = value * (np.float32(128) / scale) * step
                if bias:
                    biases = bias + expert * n * itemsize(bias_kind)
                    value += simd.load(biases, at, n, bias_kind, 0.0)
                simd.store(y + row * n * itemsize(kind), at, n, kind, value)
            top += count
    release(owner)
    return 1


def multiply(
    x: QuantizedInputs, weight: tuple[Any, ...], bias: Tensor | None, n: int,
    choices: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`weight` has the tensors of an Int8Weight, or with `choices` those of all experts."""
    rows, k = x.shape
    m, experts = (rows, 1) if choices is None else (choices.numel(), len(weight[3]))
    y = x.codes.new_empty(m, n, dtype=x.dtype)
    _product(
        (m + 3) * n * k // 16, *map(address, (x.codes, x.scales, *weight, bias, choices, y)),
        experts, weight[3].numel() // experts, m // rows, m, n, k, KINDS[x.dtype],
        0 if bias is None else KINDS[bias.dtype],
    )  # fmt: skip
    return y
