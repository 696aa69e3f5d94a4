"""A grouped GEMM of every routed token with its experts, without split-K, and the weighted sum."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nvfp4kit.kernels.dense import SplitSum
from nvfp4kit.kernels.gpu import (
    gemm,
    gemm_portable,
    inputs,
    int8_gemm,
    matmul,
    moe_hopper,
    moe_tile,
)
from nvfp4kit.kernels.gpu.activations import gate_constants
from nvfp4kit.kernels.gpu.launch import DTYPES, aligned, await_inputs, card, launch
from nvfp4kit.kernels.gpu.split_k import operand, read, touch_scale
from nvfp4kit.kernels.gpu.tiles import STEP, grouped_hopper_tile, grouped_tile, is_sorted
from nvfp4kit.kernels.moe import NO_GATE, Gate, Stack, rounded_inputs, with_input_scales
from nvfp4kit.kernels.sizes import ceil_div, power_of_two

BK = tl.constexpr(STEP)


@triton.jit(do_not_specialize=["pairs", "repeats", "experts", "tiles", "height"])
def _sort(
    Choices: tl.tensor, Order: tl.tensor, Rows: tl.tensor, Tiles: tl.tensor, pairs: tl.tensor,
    repeats: tl.tensor, experts: tl.tensor, tiles: tl.tensor, height: tl.tensor,
    SLOTS: tl.constexpr, BLOCK: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    """A counting sort, with a program for each expert. It lists its pairs, their rows of x, and its
    tiles. One more program empties the tiles that are left over."""
    expert, each, block = tl.program_id(0), tl.arange(0, SLOTS), tl.arange(0, BLOCK)
    await_inputs(ARCH)
    counts = each * 0
    for start in range(0, pairs, BLOCK):
        chosen = tl.load(Choices + start + block, start + block < pairs, 0).to(tl.int32)
        chosen = tl.minimum(tl.maximum(chosen, 0), experts - 1)
        counts += tl.histogram(chosen, SLOTS, start + block < pairs)
    first = tl.sum(tl.where(each < expert, counts, 0), 0)
    count = tl.sum(tl.where(each == expert, counts, 0), 0)
    tile = tl.sum(tl.where(each < expert, tl.cdiv(counts, height), 0), 0)
    own = tl.cdiv(count, height) if expert < experts else tiles - tile
    for start in range(0, own, BLOCK):
        entries, skipped = Tiles + 3 * (tile + start + block), (start + block) * height
        tl.store(entries, tl.minimum(expert, experts - 1), start + block < own)
        tl.store(entries + 1, first + skipped, start + block < own)
        tl.store(entries + 2, tl.minimum(count - skipped, height), start + block < own)
    for start in range(0, pairs if count > 0 else 0, BLOCK):
        chosen = tl.load(Choices + start + block, start + block < pairs, 0).to(tl.int32)
        mine = (tl.minimum(tl.maximum(chosen, 0), experts - 1) == expert) & (start + block < pairs)
        places = first + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(Order + places, start + block, mine)
        tl.store(Rows + places, (start + block) // repeats, mine)
        first += tl.sum(mine.to(tl.int32), 0)


@triton.jit
def _kernel(
    X: tl.tensor, Units: tl.tensor, Values: tl.tensor, Scales: tl.tensor, strides: tl.tuple,
    plan: tl.tuple, vectors: tl.tuple, output: tl.tuple, N: tl.tensor, K: tl.tensor,
    G: tl.constexpr, DTYPE: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    """For every card but sm_90, and for FP32 inputs, FP8 and dense weights on all. With `Units`,
    each row's scale, X and the weights are E4M3 numbers for FP8 tensor cores."""
    tile, tile_n = tl.program_id(0) // tl.cdiv(N, BN), tl.program_id(0) % tl.cdiv(N, BN)
    await_inputs(ARCH)
    expert, first, count = moe_tile.locate(plan, tile)
    if count <= 0:
        return
    expert, places = expert.to(tl.int64), tl.arange(0, BM)[None, :]
    pairs, live = moe_tile.pairs_at(plan, first, count, places), places < count
    rows = moe_tile.weight_rows(tl.arange(0, BN)[:, None], tile_n, N, BN, G.GLU)
    scale, bias = moe_tile.scale_and_bias(vectors, expert, rows, N, Scales is not None)
    starts = pairs // plan[3] * K
    if Scales is not None:
        groups = moe_tile.weight_rows(tl.arange(0, BN // 16), tile_n, N // 16, BN // 16, G.GLU)
        groups = (expert * (N // 16) + groups)[:, None]
        codes, scales = Values + groups * K * 2, Scales + groups * tl.cdiv(K, 32) * 8
        total = gemm_portable.sum_part(X + starts, live, codes, scales, 0, tl.cdiv(K, BK), K, ARCH)
    elif Units is not None:
        inner, total = tl.arange(0, BK), tl.zeros((BN, BM), tl.float32)
        xs, ws = X + starts + inner[:, None], Values + expert * strides[0] + rows * strides[1]
        for start in range(0, K, BK):
            x = tl.load(xs + start, live & (inner[:, None] < K - start), 0.0)
            w = tl.load(ws + start + inner[None, :], inner[None, :] < K - start, 0.0)
            total = tl.dot(w, x, total)
        total *= tl.load(Units + pairs // plan[3], live, 0).to(tl.float32, bitcast=True)
    else:
        left = (X, 0, (None, None, None)), starts, 1, live
        right = Values + expert * strides[0] + rows * strides[1], strides[2], rows < N
        DEPTH: tl.constexpr = 32 if tl.float32 == DTYPE else 64
        total = matmul.sum_part(left, right, 0, K, DTYPE, 0, True, DEPTH, ARCH)
    y = (total * scale + bias).to(DTYPE)
    up = y
    if G.GLU:
        y, up = y.reshape(2, BN // 2, BM).permute(1, 2, 0).split()
    columns = tile_n * y.shape[0] + tl.arange(0, y.shape[0])[:, None]
    moe_tile.store(output, moe_tile.gated(y, up, G), pairs, live, columns, N // 2 if G.GLU else N)


def grouped_matmul(
    x: Tensor, stack: Stack, choices: Tensor, gate: Gate = NO_GATE, weights: Tensor | None = None
) -> Tensor:
    """With routing `weights`, the weighted outputs in FP32, as [top_k, tokens, n]."""
    x, pairs, n, experts = aligned(x), choices.numel(), stack.outputs, stack.experts
    values, scale_tiles, scales, bias, steps = stack[:5]
    if stack.rounds_inputs and gemm.uses_hopper_route(x):
        x, input_scales = with_input_scales(x, stack.input_scales, choices)
        (codes, units), values = inputs.fp8_inputs(x, input_scales)[:2], aligned(values)
    else:
        codes = x = rounded_inputs(x, stack, choices)
        units, values = None, values.view(torch.uint8) if values.itemsize == 1 else values
    if weights is None:
        y = x.new_empty(pairs, n // (1 + gate.glu))
    else:
        y = x.new_empty(*choices.shape[::-1], n, dtype=torch.float32)
    on_hopper, repeats = None, pairs // len(x)
    if scale_tiles is not None and steps is None and gemm.uses_hopper_route(x):
        on_hopper = grouped_hopper_tile(pairs, experts, n, card(x.device).processors)
    tile = on_hopper or grouped_tile(pairs, experts, x.itemsize == 4)
    if steps is not None:
        tile = int8_gemm.grouped_tile(pairs, stack, x)
    plan: tuple[Any, ...] = choices, None, None, repeats, experts
    tiles = pairs
    if is_sorted(pairs, experts):
        tiles = min(pairs // tile.rows + experts, pairs)
        order, rows, table = (x.new_empty(s, dtype=torch.int32) for s in (pairs, pairs, 3 * tiles))
        block = 256 if pairs <= 512 else 1024
        launch(
            _sort, (experts + 1,), x.device, choices, order, rows, table, pairs, repeats, experts,
            tiles, tile.rows, SLOTS=max(power_of_two(experts), 32), BLOCK=block,
        )  # fmt: skip
        x, repeats = (x.index_select(0, rows), 1) if on_hopper else (x, repeats)
        plan = None, order, table, repeats, experts
    vectors = (
        *((None, None) if scales is None else (scales, n // scales.shape[1])),
        *((None,) if bias is None else (bias, bias.shape[2], *bias.stride())),
    )
    output = (y, None, None, None) if weights is None else (y, weights, *choices.shape)
    if on_hopper:
        moe_hopper.multiply(x, stack, tiles, tile, gate_constants(gate), plan, vectors, output)
        return y
    if steps is not None:
        int8_gemm.grouped(x, stack, tiles, tile, gate, plan, vectors, output)
        return y
    launch(
        _kernel, (tiles * ceil_div(n, tile.columns),), x.device,
        codes, units, values, scale_tiles, values.stride(),
        plan, vectors, output, n, x.shape[1], G=gate_constants(gate),
        DTYPE=DTYPES[x.dtype], BM=tile.rows, BN=tile.columns, num_warps=tile.warps,
        num_stages=tile.stages,
    )  # fmt: skip
    return y


@triton.jit
def _combine(
    Outputs: tl.tensor, Weights: tl.tensor, shared: tl.tuple, Y: tl.tensor, N: tl.tensor,
    CHOICES: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    DTYPE: tl.constexpr = Y.dtype.element_ty
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    touch_scale(shared[2])
    await_inputs(ARCH)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(CHOICES):
        pair = token * CHOICES + choice
        output = tl.load(Outputs + pair * N + columns, columns < N).to(tl.float32)
        total += output * tl.load(Weights + pair).to(tl.float32)
    y = total.to(DTYPE)
    if PARTS >= 0:
        y += read(shared, token * N + columns, columns, columns < N, PARTS, DTYPE)
    tl.store(Y + token * N + columns, y, columns < N)


def combine(outputs: Tensor, weights: Tensor, shared: Tensor | SplitSum | None = None) -> Tensor:
    """The weighted sum, plus the output of a `shared` expert."""
    (tokens, choices), n = weights.shape, outputs.shape[1]
    y, grid = outputs.new_empty(tokens, n), (tokens, ceil_div(n, 512))
    shared = shared.contiguous() if isinstance(shared, Tensor) else shared
    source, parts = operand(y if shared is None else shared)
    launch(
        _combine, grid, y.device, outputs.contiguous(), weights.contiguous(), source, y, n,
        CHOICES=choices, PARTS=-1 if shared is None else parts, BLOCK=512,
    )  # fmt: skip
    return y
