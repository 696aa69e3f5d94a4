"""QK-norm, RoPE (Su et al., 2021) and the KV cache write in one kernel, with the unfused bits.

q, k, v    [tokens, heads, depth], with any token and head strides, or parts of a SplitSum
cos, sin   [tokens, rotary] in their type or in FP32, or None

Only the first `rotary` elements of a head turn. Element i pairs with i + rotary / 2, as in Llama,
or if `interleaved` with its neighbour, as in GPT-J.
"""

import torch
from torch import Tensor

from nvfp4kit.kernels.dense import SplitSum
from nvfp4kit.kernels.norms import Norm
from nvfp4kit.kernels.ops import body
from nvfp4kit.kernels.paged import KVCache, write_cache_torch


def rope_and_cache_torch(
    q: Tensor, k: Tensor, v: Tensor, cos: Tensor | None, sin: Tensor | None, cache: KVCache,
    slots: Tensor, q_norm: Norm | None = None, k_norm: Norm | None = None,
    v_norm: Norm | None = None, interleaved: bool = False,
) -> Tensor:  # fmt: skip
    def rotated(x: Tensor) -> Tensor:
        if cos is None or sin is None:
            return x
        turning, rest = x[..., : cos.shape[1]], x[..., cos.shape[1] :]
        axis, shape = (-1, (-1, 2)) if interleaved else (-2, (2, -1))
        first, second = turning.unflatten(-1, shape).unbind(axis)
        partners = torch.stack([-second, first], axis).flatten(-2)
        return torch.cat([(turning * cos[:, None] + partners * sin[:, None]).to(x.dtype), rest], -1)

    q, k, v = (norm(x) if norm else x for x, norm in ((q, q_norm), (k, k_norm), (v, v_norm)))
    write_cache_torch(cache, rotated(k), v, slots)
    return rotated(q)


def rope_and_cache(
    q: Tensor | SplitSum, k: Tensor | SplitSum | None, v: Tensor | SplitSum | None,
    cos: Tensor | None, sin: Tensor | None, cache: KVCache, slots: Tensor,
    q_norm: Norm | None = None, k_norm: Norm | None = None, v_norm: Norm | None = None,
    interleaved: bool = False,
) -> Tensor:  # fmt: skip
    """Normalize each head, rotate q and k, store k and v as `write_cache` does, and return q.
    Without k and v, nothing is stored."""
    if cos is not None and sin is not None:
        cos, sin = cos.contiguous(), sin.contiguous()
    norms = q_norm, k_norm, v_norm
    return body("rope", slots).rope_and_cache(q, k, v, cos, sin, cache, slots, norms, interleaved)
