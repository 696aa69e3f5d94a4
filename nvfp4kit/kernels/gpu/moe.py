"""MoE routing, and a grouped GEMM of every routed token with its experts, without split-K."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nvfp4kit.kernels.gpu.gemm_portable import sum_part
from nvfp4kit.kernels.gpu.launch import aligned, await_inputs, launch
from nvfp4kit.kernels.gpu.split_k import finish
from nvfp4kit.kernels.gpu.tiles import STEP, grouped_tile
from nvfp4kit.kernels.moe import Stack
from nvfp4kit.kernels.sizes import ceil_div, power_of_two

BK = tl.constexpr(STEP)


@triton.jit(do_not_specialize=["repeats", "experts"])
def _kernel(
    X: tl.tensor, Choices: tl.tensor, Order: tl.tensor, Starts: tl.tensor, Codes: tl.tensor,
    Scales: tl.tensor, GlobalScales: tl.tensor, Y: tl.tensor, N: tl.tensor, K: tl.tensor,
    repeats: tl.tensor, experts: tl.tensor, PARTS: tl.constexpr, SLOTS: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    """A tile is one pair. With `Order`, it is up to BM of an expert's pairs from `Starts`."""
    tile, tile_n = tl.program_id(0) // tl.cdiv(N, BN), tl.program_id(0) % tl.cdiv(N, BN)
    places, columns = tl.arange(0, BM)[None, :], tile_n * BN + tl.arange(0, BN)[:, None]
    await_inputs(ARCH)
    if Order is None:
        expert, pairs, live = tl.load(Choices + tile), places * 0 + tile.to(tl.int64), places == 0
    else:
        each = tl.arange(0, SLOTS)
        starts = tl.load(Starts + each, each < experts, 0)
        tiles = tl.cdiv(tl.load(Starts + each + 1, each < experts, 0) - starts, BM)
        earlier = tl.cumsum(tiles, 0) <= tile
        expert = tl.sum(earlier.to(tl.int64), 0)
        if expert >= experts:
            return
        places += tl.load(Starts + expert) + (tile - tl.sum(tl.where(earlier, tiles, 0), 0)) * BM
        live = places < tl.load(Starts + expert + 1)
        pairs = tl.load(Order + places, live, 0)
    expert = tl.minimum(tl.maximum(expert, 0), experts - 1).to(tl.int64)
    groups = tl.minimum(tile_n * (BN // 16) + tl.arange(0, BN // 16), N // 16 - 1)
    groups = (expert * (N // 16) + groups)[:, None]
    codes, scales = Codes + groups * K * 2, Scales + groups * tl.cdiv(K, 32) * 8
    total = sum_part(X + pairs // repeats * K, live, codes, scales, 0, tl.cdiv(K, BK), K, ARCH)
    own = GlobalScales + expert * PARTS + tl.minimum(columns, N - 1) // (N // PARTS)
    total = finish(total, columns, columns < N, (own, None, None))
    tl.store(Y + pairs * N + columns, total, live & (columns < N))


def grouped_matmul(x: Tensor, stack: Stack, choices: Tensor) -> Tensor:
    x, pairs, n = aligned(x), len(choices), stack.outputs
    experts, parts = stack.global_scales.shape
    y, tile = x.new_empty(pairs, n), grouped_tile(pairs, experts, x.itemsize == 4)
    order, starts, tiles = None, None, pairs
    if pairs > max(experts // 2, 8):  # Enough of them share experts to be worth sorting.
        picked, order = choices.sort()
        starts = torch.searchsorted(
            picked, torch.arange(experts + 1, device=x.device), out_int32=True
        )
        tiles = min(pairs // tile.rows + experts, pairs)
    launch(
        _kernel, (tiles * ceil_div(n, tile.columns),), x.device,
        x, choices, order, starts, *stack, y, n, x.shape[1], pairs // len(x), experts,
        PARTS=parts, SLOTS=power_of_two(experts), BM=tile.rows, BN=tile.columns,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return y


@triton.jit
def _combine(
    Outputs: tl.tensor, Weights: tl.tensor, Y: tl.tensor, N: tl.tensor, CHOICES: tl.constexpr,
    BLOCK: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(ARCH)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(CHOICES):
        pair = token * CHOICES + choice
        output = tl.load(Outputs + pair * N + columns, columns < N).to(tl.float32)
        total += output * tl.load(Weights + pair).to(tl.float32)
    tl.store(Y + token * N + columns, total, columns < N)


def combine(outputs: Tensor, weights: Tensor) -> Tensor:
    (tokens, choices), n = weights.shape, outputs.shape[1]
    y, grid = outputs.new_empty(tokens, n), (tokens, ceil_div(n, 512))
    launch(_combine, grid, y.device, outputs, weights, y, n, CHOICES=choices, BLOCK=512)
    return y


@triton.jit
def _route(
    Logits: tl.tensor, Shares: tl.tensor, Choices: tl.tensor, EXPERTS: tl.constexpr,
    K: tl.constexpr, NORMALIZED: tl.constexpr, SLOTS: tl.constexpr, WIDTH: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:  # fmt: skip
    token, each, ranks = tl.program_id(0).to(tl.int64), tl.arange(0, SLOTS), tl.arange(0, WIDTH)
    await_inputs(ARCH)
    x = tl.load(Logits + token * EXPERTS + each, each < EXPERTS, float("-inf")).to(tl.float32) + 0.0
    powers, bits = tl.exp(x - tl.max(x, 0)), x.to(tl.int32, bitcast=True)
    # As integers in the same order, whose maximum over a warp takes one instruction.
    keys = tl.where(each < EXPERTS, bits ^ (bits >> 31 & 0x7FFFFFFF), -(1 << 31))
    choices, found = ranks * 0, ranks * 0
    for rank in tl.static_range(K):
        top = tl.max(keys, 0)
        first = tl.min(tl.where(keys == top, each, SLOTS), 0)
        keys = tl.where(each == first, -(1 << 31), keys)
        choices = tl.where(ranks == rank, first, choices)
        found = tl.where(ranks == rank, top, found)
    chosen = (found ^ (found >> 31 & 0x7FFFFFFF)).to(tl.float32, bitcast=True)
    shares = tl.where(ranks < K, tl.exp(chosen - tl.max(x, 0)), 0.0)
    total = tl.sum(shares, 0) if NORMALIZED else tl.sum(powers, 0)
    tl.store(Shares + token * K + ranks, tl.div_rn(shares, total), ranks < K)
    tl.store(Choices + token * K + ranks, choices, ranks < K)


def route(logits: Tensor, k: int, normalized: bool, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    logits, (tokens, experts) = aligned(logits), logits.shape
    shares, choices = (logits.new_empty(tokens, k, dtype=kind) for kind in (dtype, torch.long))
    launch(
        _route, (tokens,), logits.device, logits, shares, choices, EXPERTS=experts, K=k,
        NORMALIZED=normalized, SLOTS=power_of_two(experts), WIDTH=power_of_two(k), num_warps=1,
    )  # fmt: skip
    return shares, choices
