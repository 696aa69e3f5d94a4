"""The INT8 matmul of kernels/int8.py, as dot products of 16-bit integers.

A panel holds 16 decoded rows of the weight. Each 32-bit lane has two neighbouring columns of one
row, as x86's `pmaddwd` takes them.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from torch import Tensor

from nvfp4kit.formats.nvfp4 import VALUES
from nvfp4kit.kernels.cpu import lanes, packed, simd
from nvfp4kit.kernels.cpu.lanes import FLOATS, FP32, I8, I16, I32, I64, INTS, LANES, Builder, Value
from nvfp4kit.kernels.cpu.matmul import row_bands
from nvfp4kit.kernels.cpu.threads import KINDS, Kernel, address, itemsize, release, scratch, share
from nvfp4kit.kernels.inputs import QuantizedInputs
from nvfp4kit.kernels.int8 import LEAST_TOP, SHARES, STEP, TOTAL, group_steps

PAIRS, _WIDE = (ir.VectorType(element, 2 * LANES) for element in (I16, I32))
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


def _each(value: int) -> Value:
    return PAIRS([value] * PAIRS.count)


def _x86(b: Builder, name: str, element: ir.Type, x: Value, y: Value) -> Value:
    """An instruction on two 512-bit vectors: whole with AVX-512, or else in halves."""
    count = 512 // element.width
    if "avx512bw" in lanes.FEATURES:
        name = name.replace("pmadd.wd", "pmaddw.d")
        return lanes.call(b, f"llvm.x86.avx512.{name}.512", ir.VectorType(element, count), x, y)
    half, result = x.type.count // 2, ir.VectorType(element, count // 2)
    halves = ([lanes.shuffle(b, v, v, range(at, at + half)) for v in (x, y)] for at in (0, half))
    return lanes.concatenate(
        b, [lanes.call(b, f"llvm.x86.avx2.{name}", result, *v) for v in halves]
    )


def _values(b: Builder, code: Value) -> Value:
    """32 times the value of the code in the last four bits of each number."""
    if "avx512bw" in lanes.FEATURES:
        return _x86(b, "permvar.hi", I16, PAIRS([int(32 * v) for v in VALUES] * 2), code)
    if "avx2" in lanes.FEATURES:
        table = ir.VectorType(I8, 64)([int(2 * v) for v in VALUES] * 4)
        high = b.bitcast(b.and_(b.shl(code, _each(8)), _each(0x0F00)), table.type)
        return b.ashr(b.bitcast(_x86(b, "pshuf.b", I8, table, high), PAIRS), _each(4))

    def larger(x: Value, y: Value) -> Value:
        return b.select(b.icmp_signed("<", x, y), y, x)

    size = b.and_(code, _each(7))
    beyond = b.sub(b.add(size, size), _each(4))
    size = b.shl(larger(larger(size, beyond), b.sub(b.add(beyond, beyond), _each(8))), _each(4))
    negative = b.ashr(b.shl(code, _each(12)), _each(15))
    return b.sub(b.xor(size, negative), negative)


def _rounded_products(b: Builder, x: Value, y: Value) -> Value:
    """x * y / 2^15, with ties rounded up."""
    if "avx2" in lanes.FEATURES:
        return _x86(b, "pmul.hr.sw", I16, x, y)
    both = b.add(b.mul(b.sext(x, _WIDE), b.sext(y, _WIDE)), _WIDE([1 << 14] * _WIDE.count))
    return b.trunc(b.ashr(both, _WIDE([15] * _WIDE.count)), PAIRS)


def _pair_products(b: Builder, x: Value, y: Value) -> Value:
    if "avx2" in lanes.FEATURES:
        return _x86(b, "pmadd.wd", I32, x, y)
    return lanes.pair_sums(b, x, y)


def _decoded(
    b: Builder, codes: Value, scales: Value, inverses: Value, block: Value
) -> Iterator[Value]:
    """A block's eight pairs of columns. The 1 that is added to each scale sends ties away from
    zero, and is too small to move any other product."""
    fixed = b.fmul(packed.block_scales(b, scales, block), inverses)
    fixed = b.trunc(b.bitcast(b.fadd(fixed, lanes.floats(_ROUNDER)), INTS), lanes.SHORTS)
    fixed = lanes.shuffle(b, fixed, fixed, [lane // 2 for lane in range(PAIRS.count)])
    fixed, tile = b.or_(b.shl(fixed, _each(3)), _each(1)), packed.tile_at(b, codes, block)
    for u, t in product(range(2), range(4)):
        words = lanes.read(b, tile, lanes.WORDS, 32 * t)
        code = b.bitcast(packed.both_halves(b, words, 4 * u, 8), PAIRS)
        yield _rounded_products(b, _values(b, code), fixed)


@simd.primitive(types.void)
def _decode(
    b: Builder, panel: Value, codes: Value, scales: Value, inverses: Value, k: Value
) -> None:
    with cgutils.for_range(b, b.lshr(k, I64(4))) as loop:
        lines = b.add(panel, b.shl(loop.index, I64(9)))
        for pair, weights in enumerate(_decoded(b, codes, scales, inverses, loop.index)):
            lanes.write(b, lines, weights, 64 * pair)


def _multiply_rows(
    b: Builder, sums: Value, k: Value, rows: Sequence[Value],
    pairs_of: Callable[[Value], Iterator[Value]],
) -> None:  # fmt: skip
    """Each of these rows of x times 16 rows of the weight, as floats."""
    totals: list[Any] = [cgutils.alloca_once(b, INTS) for _ in rows]
    for total in totals:
        b.store(lanes.ints(0), total)
    with cgutils.for_range(b, b.lshr(k, I64(4))) as loop:
        skip = b.shl(loop.index, I64(5))
        for pair, weights in enumerate(pairs_of(loop.index)):
            for row, total in zip(rows, totals, strict=True):
                x = b.bitcast(lanes.splat(b, lanes.read(b, b.add(row, skip), I32, 4 * pair)), PAIRS)
                b.store(b.add(b.load(total), _pair_products(b, x, weights)), total)
    for index, total in enumerate(totals):
        lanes.write(b, sums, b.sitofp(b.load(total), FLOATS), 64 * index)


@simd.primitive(types.void)
def _dots(b: Builder, sums: Value, panel: Value, k: Value, *rows: Value) -> None:
    def pairs_of(block: Value) -> Iterator[Value]:
        lines = b.add(panel, b.shl(block, I64(9)))
        return (lanes.read(b, lines, PAIRS, 64 * pair) for pair in range(8))

    _multiply_rows(b, sums, k, rows, pairs_of)


@simd.primitive(types.void)
def _packed_dots(
    b: Builder, sums: Value, codes: Value, scales: Value, inverses: Value, k: Value, *rows: Value
) -> None:
    """With no panel, which few rows would not repay."""
    _multiply_rows(b, sums, k, rows, partial(_decoded, b, codes, scales, inverses))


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
        own_codes, own_scales = codes + group * k * 8, scales + group * -(-k // 32) * 32
        is_tall = end - top >= 2 * ROWS
        if is_tall:
            _decode(panel, own_codes, own_scales, inverses, k)
        scale = simd.element(global_scales, expert * parts + at * parts // n, FP32)
        while top < end:
            count, last_row = min(end - top, ROWS), end - 1
            a, b = lines[top], lines[min(top + 1, last_row)]
            c, d = lines[min(top + 2, last_row)], lines[min(top + 3, last_row)]
            if count == 1:
                _packed_dots(sums, own_codes, own_scales, inverses, k, a)
            elif count == 2:
                _packed_dots(sums, own_codes, own_scales, inverses, k, a, b)
            elif is_tall:
                _dots(sums, panel, k, a, b, c, d)
            else:
                _packed_dots(sums, own_codes, own_scales, inverses, k, a, b, c, d)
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
