"""SwiGLU, and RoPE with the KV cache write. Arithmetic in x's type rounds as torch's does."""

import triton
import triton.language as tl
from torch import Tensor

from nvfp4kit.kernels.gpu.launch import await_inputs, ceil_div, launch, power_of_two


@triton.jit
def _silu(
    X: tl.tensor, Y: tl.tensor, width: tl.tensor, GATED: tl.constexpr, BLOCK: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(width, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    columns = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    X += row * width * (2 if GATED else 1) + columns
    await_inputs(ARCH)
    gate = tl.load(X, mask=columns < width).to(tl.float32)
    y = (gate / (1.0 + tl.exp(-gate))).to(Y.dtype.element_ty)
    if GATED:
        y *= tl.load(X + width, mask=columns < width)
    tl.store(Y + row * width + columns, y, mask=columns < width)


def silu(x: Tensor, gated: bool = False) -> Tensor:
    rows, width = x.shape[0], x.shape[1] // (1 + gated)
    y = x.new_empty(rows, width)
    launch(_silu, (rows * ceil_div(width, 1024),), x.device, x, y, width, GATED=gated, BLOCK=1024)
    return y


def gated_silu(x: Tensor) -> Tensor:
    return silu(x, gated=True)


@triton.jit
def _rotate(
    source: tl.tensor, target: tl.tensor, live: tl.tensor, table: tl.tuple, HALF: tl.constexpr
) -> None:
    first, second = tl.load(source, mask=live), tl.load(source + HALF, mask=live)
    tl.store(target, first * table[0] - second * table[2], mask=live)
    tl.store(target + HALF, second * table[1] + first * table[3], mask=live)


@triton.jit(do_not_specialize=["tokens"])
def _rotate_and_store(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Angles: tl.tensor, Slots: tl.tensor,
    Cache: tl.tensor, Y: tl.tensor, strides: tl.tuple, tokens: tl.tensor, capacity: tl.tensor,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr,
    WIDTH: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes one key head of one token, with the query heads that share it."""
    token, head = (tl.program_id(0) // KEY_HEADS).to(tl.int64), tl.program_id(0) % KEY_HEADS
    across, member = tl.arange(0, WIDTH)[None, :], tl.arange(0, ROWS)[:, None]
    live, own = across < HALF, head * 2 * HALF + across
    await_inputs(ARCH)
    slot = tl.load(Slots + token)
    cos = Angles + token * 2 * HALF + across
    sin = cos + tl.num_programs(0).to(tl.int64) // KEY_HEADS * 2 * HALF
    table = (
        tl.load(cos, live),
        tl.load(cos + HALF, live),
        tl.load(sin, live),
        tl.load(sin + HALF, live),
    )
    at = (head * GROUP + member) * 2 * HALF + across
    Y += token * KEY_HEADS * GROUP * 2 * HALF
    Cache += ((token // tokens * KEY_HEADS + head) * capacity + slot) * 2 * HALF + across
    V += token * strides[2] + own
    first, second = tl.load(V, mask=live), tl.load(V + HALF, mask=live)
    _rotate(Q + token * strides[0] + at, Y + at, live & (member < GROUP), table, HALF)
    _rotate(K + token * strides[1] + own, Cache, live, table, HALF)
    tl.store(Cache + strides[3], first, mask=live)
    tl.store(Cache + strides[3] + HALF, second, mask=live)


def rotate_and_store(
    q: Tensor, k: Tensor, v: Tensor, angles: Tensor, slots: Tensor, cache: Tensor
) -> Tensor:
    (count, heads, depth), key_heads = q.shape, k.shape[1]
    y, group = q.new_empty(q.shape), heads // key_heads
    launch(
        _rotate_and_store, (count * key_heads,), q.device, q, k, v, angles, slots, cache, y,
        (q.stride(0), k.stride(0), v.stride(0), cache.stride(0)), slots.shape[1], cache.shape[3],
        KEY_HEADS=key_heads, GROUP=group, HALF=depth // 2, ROWS=power_of_two(group),
        WIDTH=power_of_two(depth // 2), num_warps=1,
    )  # fmt: skip
    return y
