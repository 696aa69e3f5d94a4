"""Chooses the kernel and the tile for an INT8 matmul, of a layer or of experts.

Integer sums are exact, so unlike in tiles.py even the split of K may follow the row count.
"""

from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from nvfp4kit.kernels.dense import Epilogue, SplitSum
from nvfp4kit.kernels.gpu import int8, int8_few_hopper, int8_gemm_hopper, int8_gemm_portable
from nvfp4kit.kernels.gpu.activations import activation, gate_constants
from nvfp4kit.kernels.gpu.hopper import describe
from nvfp4kit.kernels.gpu.launch import DTYPES, card, launch
from nvfp4kit.kernels.gpu.split_k import summed
from nvfp4kit.kernels.gpu.tiles import Tile, padded_rows
from nvfp4kit.kernels.inputs import QuantizedInputs
from nvfp4kit.kernels.int8 import STEP, Int8Weight, group_steps
from nvfp4kit.kernels.moe import NO_GATE, Gate, Stack
from nvfp4kit.kernels.sizes import ceil_div, power_of_two

# How much of the weight to ask into L2 while x is quantized.
PREFETCH_BYTES = 5 << 20
PACED_BYTES, PACED_PIECE = 8 << 20, 3 << 19  # The same for few rows, and how much at a time.
# Each tile for `wgmma`, with an H100's microseconds for one step when a multiprocessor is full of
# them, and when one consumer has it alone.
_STEP_TIMES = {
    Tile(16, 64, 4, 4, resident=4, registers=64): (0.24, 0.28),
    Tile(32, 64, 4, 4, resident=3, registers=80): (0.25, 0.28),
    Tile(64, 64, 4, 4, resident=3, registers=80): (0.25, 0.32),
    Tile(128, 64, 4, 4, resident=2, registers=128): (0.3, 0.38),
    Tile(256, 128, 8, 4, registers=168, consumers=2): (0.78, 0.52),
}


def _estimate(choice: tuple[Tile, int], m: int, n: int, steps: int, processors: int) -> float:
    tile, parts = choice
    busy, alone = _STEP_TIMES[tile]
    jobs = ceil_div(m, tile.rows) * ceil_div(n, tile.columns) * parts
    if tile.consumers == 2:
        waves, rest = divmod(jobs, processors)
        step = waves * busy + (rest and (alone if 2 * rest <= processors else busy))
    else:
        step = max(alone, ceil_div(jobs, processors) * busy)
    return step * ceil_div(steps, parts) + (parts > 1) * (0.7 + 1.6e-6 * (parts + 1) * m * n)


@lru_cache(maxsize=4096)
def hopper_tile(m: int, n: int, k: int, processors: int) -> tuple[Tile, int]:
    """With the number of parts of K."""
    most_parts = 1 if n >= 128 * processors else k // 512
    choices = [
        (tile, parts)
        for tile in _STEP_TIMES
        for parts in (1, 2, 4, 8)
        if min(m, 32) <= tile.rows <= padded_rows(m)
        and (parts == 1 or (tile.rows < 256 and parts <= most_parts))
    ]
    return min(choices, key=lambda own: _estimate(own, m, n, ceil_div(k, STEP), processors))


def few_rows_tile(m: int, n: int, processors: int, glu: bool) -> Tile:
    """With room on a multiprocessor for just its share of the programs, or for four of many."""
    columns = 32 if glu or n > 48 * processors else 16
    resident = min(max(ceil_div(n, columns * processors), 2), 4)
    stages, registers = 5 if columns == 16 else 6 - resident, {2: 96, 3: 72, 4: 64}[resident]
    return Tile(max(power_of_two(m), 8), columns, 4, stages, False, resident, registers, sync=True)


def portable_tile(rows: int, tiles: int, n: int, k: int, processors: int, glu: bool = True) -> Tile:
    """For `tiles` of up to so many rows of x, with enough warps along K to fill the card. Two
    stages fit the 99 KB of shared memory of the smallest card."""
    rows, wanted = min(max(power_of_two(rows), 8), 32), (7 if rows <= 4 else 8) * processors
    columns = max(2 * rows, 32 if glu or n >= 128 * processors else 16)
    warps = power_of_two(ceil_div(wanted, tiles * ceil_div(n, columns)))
    steps = (40 << 10) // (STEP * (rows + columns * 9 // 16))  # that fit 40 KB
    warps = max(min(warps, power_of_two(ceil_div(k, 2 * STEP)), power_of_two(steps + 1) // 2), 4)
    return Tile(rows, columns, warps, min(max(steps // warps, 2), 4))


def grouped_tile(pairs: int, stack: Stack, x: Tensor) -> Tile:
    each = ceil_div(pairs, stack.experts)
    if each > 4 and int8.has_wgmma(x.device):
        rows = min(max(power_of_two(each), 32), 128)  # Taller tiles are mostly padding.
        return next(tile for tile in _STEP_TIMES if tile.rows == rows)
    tiles, processors = min(pairs, stack.experts), card(x.device).processors
    tile = portable_tile(2 * each, tiles, stack.outputs, x.shape[1], processors)._replace(stages=2)
    # An expert's K is short, so where there are programs to spare, fewer and wider ones pay.
    crowded = tile.rows == 8 and tiles * stack.outputs >= 256 * processors
    return tile._replace(columns=64) if crowded else tile


@dataclass(frozen=True, eq=False)
class _Constants:
    BM: tl.constexpr
    BN: tl.constexpr  # for each consumer
    CONSUMERS: tl.constexpr
    STAGES: tl.constexpr
    PARTIAL: tl.constexpr  # a job is one part of K
    RUN: tl.constexpr  # steps in a group
    DTYPE: tl.constexpr


@cache
def _constants(tile: Tile, run: int, dtype: torch.dtype) -> _Constants:
    sizes = tile.rows, tile.columns // tile.consumers, tile.consumers, tile.stages
    return _Constants(*map(tl.constexpr, (*sizes, tile.partial, run, DTYPES[dtype])))


def _multiply(
    x: QuantizedInputs, weight: Any, n: int, tiles: int, tile: Tile, gate: Gate,
    arguments: tuple[Any, ...], experts: int = 1, part_steps: int = 0,
) -> None:  # fmt: skip
    """`weight` is the code tiles, scale tiles and row steps. `arguments` are the three tuples of
    moe_tile.py, with no plan for a layer."""
    (m, k), processors = x.shape, card(x.device).processors
    steps, jobs = ceil_div(k, STEP), tiles * ceil_div(n, tile.columns)
    part_steps = part_steps or steps
    jobs *= ceil_div(steps, part_steps)
    options = {"G": gate_constants(gate), "maxnreg": tile.registers}
    halves, run = 1 + gate.glu, group_steps(k)
    if tile.sync:
        groups, words, wave = tile.columns // 16, 32 * tile.warps, processors * tile.resident
        codes, scales = (part.unflatten(0, (halves, -1)) for part in weight[:2])
        streams, box = min(jobs, wave) * groups, (halves, groups // halves)
        launch(
            int8_few_hopper.kernel, (jobs,), x.device, describe(x.codes, [tile.rows, words]),
            describe(x.scales[2::2], [tile.warps // run, 32]),
            describe(codes.unflatten(2, (-1, 32)), [*box, words // 4, 32], swizzled=True),
            describe(scales, [*box, words]), x.scales, weight, *arguments,
            m, n, k, min(PACED_BYTES // (9 * streams), k) // 32 * 32, wave,
            PACED_PIECE // streams // 128 * 128, C=_constants(tile, run, x.dtype),
            num_warps=tile.warps, **options,
        )  # fmt: skip
        return
    if x.codes.dtype != torch.int8:
        launch(
            int8_gemm_portable.kernel, (jobs,), x.device, *x[:2], weight, *arguments, m, n, k,
            len(x.codes), C=_constants(tile, run, x.dtype), num_warps=tile.warps, **options,
        )  # fmt: skip
        return
    # Programs that start under the kernel before go wherever there is room, and would crowd some
    # multiprocessors. Their stages take enough shared memory to spread them evenly.
    resident = min(tile.resident, ceil_div(jobs, processors))
    if resident < tile.resident:
        stage = (tile.rows + 36) * STEP + 8 * max(tile.rows, 32)
        tile = tile._replace(stages=ceil_div((228 << 10) // (resident + 1), stage))
    whole, rest = jobs, jobs % processors
    if tile.consumers == 2 and 2 * rest <= processors and experts == 1:
        whole, jobs = jobs - rest, jobs + rest
    programs = min(jobs, processors * resident)
    sources = (
        describe(words.unflatten(0, (halves * experts, -1)), [halves, 4 // halves, width])
        for words, width in zip(weight, (256, 32), strict=False)
    )
    launch(
        int8_gemm_hopper.kernel, (programs,), x.device, describe(x.codes, [tile.rows, STEP]),
        *sources, describe(x.scales, [1, max(tile.rows, 32)]), weight, *arguments, tiles, steps,
        part_steps, whole, jobs, m, n, k,
        min(part_steps, PREFETCH_BYTES * 16 * tiles // (programs * tile.columns * STEP * 9)),
        C=_constants(tile, run, x.dtype), num_warps=4, **options,
    )  # fmt: skip


def matmul(
    x: QuantizedInputs, weight: Int8Weight, bias: Tensor | None, defer: bool, glu: str | None
) -> Tensor | SplitSum:
    m, (n, k), processors = x.shape[0], weight.shape, card(x.device).processors
    if x.codes.dtype == torch.int8:
        tile, parts = hopper_tile(m, n, k, processors)
    elif int8.has_wgmma(x.device):
        tile, parts = few_rows_tile(m, n, processors, bool(glu)), 1
    else:
        tile, parts = portable_tile(m, ceil_div(m, 32), n, k, processors, bool(glu)), 1
    part_steps = ceil_div(k, STEP * parts * group_steps(k)) * group_steps(k)
    gate = Gate(glu, True) if glu and parts == 1 and n % 32 == 0 else NO_GATE
    if parts > 1:
        out = x.scales.new_empty(ceil_div(k, part_steps * STEP) + 1, m, n)
    else:
        out = x.scales.new_empty(m, n // (1 + gate.glu), dtype=x.dtype)
    vectors = weight.global_scale, n, *((None,) if bias is None else (bias, n, 0, 0, 1))
    _multiply(
        x, weight[:3], n, ceil_div(m, tile.rows), tile._replace(partial=parts > 1), gate,
        (int8.NO_PLAN, vectors, (out, None, None, None)), 1, part_steps,
    )  # fmt: skip
    if parts == 1:
        return out if gate.glu or not glu else activation(out[:, : n // 2], out[:, n // 2 :], glu)
    split = SplitSum(out, Epilogue(weight.global_scale, weight.row_steps.view(n), bias), x.dtype)
    if glu:
        return activation(split.columns(0, n // 2), split.columns(n // 2, n // 2), glu)
    return split if defer else summed(split)


def grouped(
    x: Tensor, stack: Stack, tiles: int, tile: Tile, gate: Gate, *arguments: tuple[Any, ...]
) -> None:
    """TMA cannot gather, so for `wgmma` the rows of x are quantized into their tiles."""
    if tile in _STEP_TIMES:
        rows = int8.quantize(x, True, arguments[0], tiles, tile.rows)
    else:
        rows = int8.quantize(x, False)
    weight = stack.values, stack.scale_tiles, stack.row_steps
    _multiply(rows, weight, stack.outputs, tiles, tile, gate, arguments, stack.experts)
