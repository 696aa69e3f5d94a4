"""SwiGLU and RoPE in the forms that generation/decoder.py calls."""

import torch
from torch import Tensor

from nvfp4kit.kernels.activations import gated_activation
from nvfp4kit.kernels.paged import KVCache
from nvfp4kit.kernels.rope import rope_and_cache


def gated_silu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return gated_activation(gate, up, "silu")


def rotate_and_store(
    q: Tensor, k: Tensor, v: Tensor, angles: Tensor, slots: Tensor, cache: Tensor
) -> Tensor:
    slots = slots + torch.arange(len(slots), device=q.device)[:, None] * cache.shape[3]
    return rope_and_cache(
        q, k, v, angles[0], angles[1], KVCache(cache[0], cache[1]), slots.flatten()
    )
