"""Fused SwiGLU (Shazeer, 2020), and RoPE (Su et al., 2021) with the KV cache write.

Each rounds where transformers' separate ops round.
"""

import torch
from torch import Tensor

from nvfp4kit.kernels.activations import activation
from nvfp4kit.kernels.ops import body


def gated_silu_torch(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return activation(gate, "silu") * up


def gated_silu(x: Tensor) -> Tensor:
    """SwiGLU, silu(gate) * up, for x [rows, 2 * width] that holds the two side by side."""
    return body("blocks", x).gated_silu(x)


def rotate_and_store_torch(
    q: Tensor, k: Tensor, v: Tensor, angles: Tensor, slots: Tensor, cache: Tensor
) -> Tensor:
    cos, sin = angles[:, :, None]

    def rotated(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    sequences = torch.arange(len(slots), device=q.device).repeat_interleave(slots.shape[1])
    for half, x in zip(cache, (rotated(k), v), strict=True):
        half[sequences, :, slots.flatten()] = x
    return rotated(q)


def rotate_and_store(
    q: Tensor, k: Tensor, v: Tensor, angles: Tensor, slots: Tensor, cache: Tensor
) -> Tensor:
    """Apply RoPE, write k and v into the KV cache, and return q.

    q, k, v    [batch * tokens, heads, depth], with each token's heads in one piece
    angles     [2, batch * tokens, depth]: cosines and sines
    slots      int64 [batch, tokens]: places in the cache, each below the capacity
    cache      [2, batch, key heads, capacity, depth], contiguous but for its first axis
    """
    return body("blocks", q).rotate_and_store(q, k, v, angles, slots, cache)
