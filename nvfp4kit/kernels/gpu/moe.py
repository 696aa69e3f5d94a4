"""A grouped GEMM of every routed token with its experts, without split-K, and the weighted sum."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nvfp4kit.kernels.dense import SplitSum
from nvfp4kit.kernels.gpu import gemm_portable, matmul
from nvfp4kit.kernels.gpu.activations import activate
from nvfp4kit.kernels.gpu.launch import aligned, await_inputs, launch
from nvfp4kit.kernels.gpu.split_k import operand, read, touch_scale
from nvfp4kit.kernels.gpu.tiles import STEP, grouped_tile
from nvfp4kit.kernels.moe import NO_GATE, Gate, Stack
from nvfp4kit.kernels.sizes import ceil_div, power_of_two

BK = tl.constexpr(STEP)


@triton.jit
def _rows(
    places: tl.tensor, tile: tl.tensor, n: tl.tensor, SIZE: tl.constexpr, GLU: tl.constexpr
) -> tuple:  # fmt: skip
    """Which of a weight's n rows, or row groups, a tile has at `places`, and whether they exist.
    For a GLU it has gate rows above the up rows of the same outputs."""
    HALVES: tl.constexpr = 2 if GLU else 1
    own, width = tile * (SIZE // HALVES) + places % (SIZE // HALVES), n // HALVES
    return tl.minimum(own, width - 1) + places // (SIZE // HALVES) * width, own < width


@triton.jit
def _gate(
    y: tl.tensor, NAME: tl.constexpr, GLU: tl.constexpr, LIMIT: tl.constexpr, ALPHA: tl.constexpr,
    SHIFT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`Gate`, rounding wherever torch's separate ops would."""
    DTYPE: tl.constexpr = y.dtype
    if GLU:
        y, up = y.reshape(2, y.shape[0] // 2, y.shape[1]).permute(1, 2, 0).split()
        if LIMIT != 0:
            y = tl.minimum(y.to(tl.float32), LIMIT, tl.PropagateNan.ALL).to(DTYPE)
            up = tl.clamp(up.to(tl.float32), -LIMIT, LIMIT, tl.PropagateNan.ALL).to(DTYPE)
        if SHIFT != 0:
            up = (up.to(tl.float32) + SHIFT).to(DTYPE)
    if ALPHA != 0:
        y *= activate((y.to(tl.float32) * ALPHA).to(DTYPE), "sigmoid")
    elif NAME != "":
        y = activate(y, NAME)
    if GLU:
        y *= up
    return y


@triton.jit(do_not_specialize=["repeats", "experts", "tokens", "top_k"])
def _kernel(
    X: tl.tensor, Choices: tl.tensor, Order: tl.tensor, Starts: tl.tensor, stack: tl.tuple,
    strides: tl.tuple, bias_strides: tl.tuple, Weights: tl.tensor, Y: tl.tensor, N: tl.tensor,
    K: tl.tensor, scale_rows: tl.tensor, bias_rows: tl.tensor, repeats: tl.tensor,
    experts: tl.tensor, tokens: tl.tensor, top_k: tl.tensor, NAME: tl.constexpr,
    GLU: tl.constexpr, LIMIT: tl.constexpr, ALPHA: tl.constexpr, SHIFT: tl.constexpr,
    SLOTS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    """A tile is one pair. With `Order`, it is up to BM of an expert's pairs from `Starts`. With
    routing `Weights`, Y takes the weighted FP32 outputs as [top_k, tokens, N]."""
    DTYPE: tl.constexpr = X.dtype.element_ty
    HALVES: tl.constexpr = 2 if GLU else 1
    tile, tile_n = tl.program_id(0) // tl.cdiv(N, BN), tl.program_id(0) % tl.cdiv(N, BN)
    places = tl.arange(0, BM)[None, :]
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
    columns, exist = _rows(tl.arange(0, BN)[:, None], tile_n, N, BN, GLU)
    if stack[2] is not None:
        scale = tl.load(stack[2] + expert * (N // scale_rows) + columns // scale_rows)
    if stack[3] is not None:
        at = columns // bias_rows * bias_strides[1] + columns % bias_rows * bias_strides[2]
        bias = tl.load(stack[3] + expert * bias_strides[0] + at)
    if Weights is not None:
        weights = tl.load(Weights + pairs, live, 0.0).to(tl.float32)
    starts = pairs // repeats * K
    if stack[1] is not None:
        groups, _ = _rows(tl.arange(0, BN // 16), tile_n, N // 16, BN // 16, GLU)
        groups = (expert * (N // 16) + groups)[:, None]
        codes, scales = stack[0] + groups * K * 2, stack[1] + groups * tl.cdiv(K, 32) * 8
        total = gemm_portable.sum_part(X + starts, live, codes, scales, 0, tl.cdiv(K, BK), K, ARCH)
        total *= tl.div_rn(128.0, scale)  # Decoded tiles hold code * scale / 128.
    else:
        left = (X, 0, (None, None, None)), starts, 1, live
        right = stack[0] + expert * strides[0] + columns * strides[1], strides[2], exist
        DEPTH: tl.constexpr = 32 if tl.float32 == DTYPE else 64
        total = matmul.sum_part(left, right, 0, K, DTYPE, 0, True, DEPTH, ARCH)
        if stack[2] is not None:
            total *= scale.to(tl.float32)
    if stack[3] is not None:
        total += bias.to(tl.float32)
    y = _gate(total.to(DTYPE), NAME, GLU, LIMIT, ALPHA, SHIFT)
    if Weights is not None:
        y, pairs = y.to(tl.float32) * weights, pairs % top_k * tokens + pairs // top_k
    columns = tile_n * (BN // HALVES) + tl.arange(0, BN // HALVES)[:, None]
    tl.store(Y + pairs * (N // HALVES) + columns, y, live & (columns < N // HALVES))


def grouped_matmul(
    x: Tensor, stack: Stack, choices: Tensor, gate: Gate = NO_GATE, weights: Tensor | None = None
) -> Tensor:
    x, pairs, n, experts = aligned(x), choices.numel(), stack.outputs, stack.experts
    if weights is None:
        y = x.new_empty(pairs, n // (1 + gate.glu))
    else:
        y = x.new_empty(*choices.shape[::-1], n, dtype=torch.float32)
    tile = grouped_tile(pairs, experts, x.itemsize == 4)
    order, starts, tiles = None, None, pairs
    if pairs > max(experts // 2, 8):  # Enough of them share experts to be worth sorting.
        picked, order = choices.flatten().sort()
        starts = torch.searchsorted(
            picked, torch.arange(experts + 1, device=x.device), out_int32=True
        )
        tiles = min(pairs // tile.rows + experts, pairs)
    values, _, scales, bias = stack
    stored = values.view(torch.uint8) if values.itemsize == 1 else values
    launch(
        _kernel, (tiles * ceil_div(n, tile.columns),), x.device,
        x, choices, order, starts, (stored, *stack[1:]), values.stride(),
        (0,) if bias is None else bias.stride(), weights, y, n, x.shape[1],
        n if scales is None else n // scales.shape[1], n if bias is None else bias.shape[2],
        pairs // len(x), experts, *choices.shape,
        NAME=gate.name, GLU=gate.glu, LIMIT=gate.limit, ALPHA=gate.alpha, SHIFT=gate.shift,
        SLOTS=power_of_two(experts), BM=tile.rows, BN=tile.columns,
        num_warps=tile.warps, num_stages=tile.stages,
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
