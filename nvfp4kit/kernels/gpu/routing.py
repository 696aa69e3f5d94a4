"""A router in two launches: the parts of its split-K matmul, then one warp for each token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nvfp4kit.kernels.gpu.activations import activate
from nvfp4kit.kernels.gpu.launch import aligned, await_inputs, launch
from nvfp4kit.kernels.gpu.matmul import split_linear
from nvfp4kit.kernels.gpu.split_k import read
from nvfp4kit.kernels.routing import Routing
from nvfp4kit.kernels.sizes import power_of_two

LOWEST = tl.constexpr(-(1 << 31))


@triton.jit
def _select(
    x: tl.tensor, values: tl.tensor, each: tl.tensor, live: tl.tensor, COUNT: tl.constexpr,
    K: tl.constexpr, WIDTH: tl.constexpr,
) -> tuple:  # fmt: skip
    """The `values` at the K largest live x, and which of `each` those are. Floats are compared and
    picked as integers, whose maximum over a warp takes one instruction."""
    keys, bits = (x + 0.0).to(tl.int32, bitcast=True), values.to(tl.int32, bitcast=True)
    keys, ranks = tl.where(live, keys ^ (keys >> 31 & 0x7FFFFFFF), LOWEST), tl.arange(0, WIDTH)
    choices, found = ranks * 0, ranks * 0
    for rank in tl.static_range(K):
        first = tl.min(tl.where(keys == tl.max(keys, 0), each, COUNT - 1), 0)
        chosen = live & (each == first)
        keys = tl.where(chosen, LOWEST, keys)
        choices = tl.where(ranks == rank, first, choices)
        found = tl.where(ranks == rank, tl.max(tl.where(chosen, bits, LOWEST), 0), found)
    return found.to(tl.float32, bitcast=True), choices


@triton.jit
def _top_k(
    X: tl.tensor, Values: tl.tensor, Choices: tl.tensor, COUNT: tl.constexpr, K: tl.constexpr,
    SLOTS: tl.constexpr, WIDTH: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    row, each, ranks = tl.program_id(0).to(tl.int64), tl.arange(0, SLOTS), tl.arange(0, WIDTH)
    await_inputs(ARCH)
    x = tl.load(X + row * COUNT + each, each < COUNT).to(tl.float32)
    values, choices = _select(x, x, each, each < COUNT, COUNT, K, WIDTH)
    tl.store(Values + row * K + ranks, values, ranks < K)
    tl.store(Choices + row * K + ranks, choices, ranks < K)


def top_k(x: Tensor, values: Tensor, choices: Tensor) -> None:
    count, k = x.shape[-1], values.shape[-1]
    launch(
        _top_k, (x.numel() // count,), x.device, x.contiguous(), values, choices, COUNT=count, K=k,
        SLOTS=power_of_two(count), WIDTH=power_of_two(k), num_warps=1,
    )  # fmt: skip


@triton.jit
def _kept_groups(
    keys: tl.tensor, live: tl.tensor, KEPT: tl.constexpr, TOP: tl.constexpr
) -> tl.tensor:  # fmt: skip
    """Whether each row of `keys` is one of the best, by the sum of its TOP (1 or 2) largest."""
    keys = tl.where(live, keys, float("-inf"))
    total, first = tl.max(keys, 1, return_indices=True)
    if TOP == 2:
        others = tl.arange(0, keys.shape[1])[None, :] != first[:, None]
        total += tl.max(tl.where(others, keys, float("-inf")), 1)
    group = tl.arange(0, keys.shape[0])
    ties = (total[None, :] == total[:, None]) & (group[None, :] < group[:, None])
    return (tl.sum(((total[None, :] > total[:, None]) | ties).to(tl.int32), 1) < KEPT)[:, None]


@triton.jit(do_not_specialize=["tokens"])
def _route(
    Parts: tl.tensor, Bias: tl.tensor, ChoiceBias: tl.tensor, Logits: tl.tensor,
    Weights: tl.tensor, Choices: tl.tensor, tokens: tl.tensor, scale: tl.tensor,
    PARTS: tl.constexpr, EXPERTS: tl.constexpr, K: tl.constexpr, SCORE: tl.constexpr,
    NORMALIZED: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr, TOP: tl.constexpr,
    ROWS: tl.constexpr, SLOTS: tl.constexpr, WIDTH: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    token, ranks = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    each = tl.arange(0, ROWS * SLOTS)
    live = (each // SLOTS < GROUPS) & (each % SLOTS < EXPERTS // GROUPS)
    if GROUPS > 1:
        each = each // SLOTS * (EXPERTS // GROUPS) + each % SLOTS
    await_inputs(ARCH)
    # A stride that Triton could specialize on would change the layout, and so the order of a sum.
    source = Parts, tokens.to(tl.int64) * EXPERTS, (None, None, Bias)
    x = read(source, token * EXPERTS + each, each, live, PARTS, Logits.dtype.element_ty)
    tl.store(Logits + token * EXPERTS + each, x, live)
    x = tl.where(live, x.to(tl.float32), float("-inf"))
    if SCORE == "softmax":
        scores = tl.exp(x - tl.max(x, 0))
        scores = tl.div_rn(scores, tl.sum(scores, 0))
    else:
        scores = activate(x, SCORE)
    if ChoiceBias is not None:
        x = scores + tl.load(ChoiceBias + each, live, 0.0).to(tl.float32)
    elif GROUPS > 1:
        x = scores
    if GROUPS > 1:
        live = live.reshape(ROWS, SLOTS)
        live = (live & _kept_groups(x.reshape(ROWS, SLOTS), live, KEPT, TOP)).reshape(ROWS * SLOTS)
    weights, choices = _select(x, scores, each, live, EXPERTS, K, WIDTH)
    if NORMALIZED:
        weights = tl.div_rn(weights, tl.sum(weights, 0) + 1e-20)
    tl.store(Weights + token * K + ranks, weights * scale, ranks < K)
    tl.store(Choices + token * K + ranks, choices, ranks < K)


def route(
    x: Tensor, weight: Tensor, bias: Tensor | None, choice_bias: Tensor | None, routing: Routing,
    outputs: tuple[Tensor, ...],
) -> None:  # fmt: skip
    """16-bit products are exact in FP32, so FP32 logits need no FP32 copy of the weight."""
    weight = weight if weight.dtype in (x.dtype, torch.float32) else weight.float()
    parts, groups = split_linear(x, weight.T), routing.groups
    biases = (b if b is None else aligned(b) for b in (bias, choice_bias))
    launch(
        _route, (len(x),), x.device, parts, *biases, *outputs, len(x), routing.scale,
        PARTS=len(parts), EXPERTS=len(weight), K=routing.k, SCORE=routing.score,
        NORMALIZED=routing.normalized, GROUPS=groups, KEPT=routing.kept, TOP=routing.group_top,
        ROWS=power_of_two(groups), SLOTS=power_of_two(len(weight) // groups),
        WIDTH=power_of_two(routing.k), num_warps=1,
    )  # fmt: skip
