"""Attention's gradients, without the whole matrix of scores.

As in FlashAttention (Dao et al., 2022) the scores are computed again, and never stored whole.
Our CPU kernel or torch's fused ones do that where they can. Soft caps, sinks and learned biases go
through the twin, a block of queries at a time. Gradients are not batch-invariant.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nvfp4kit.kernels.ops import backward_of, body, is_traced

# The most scores that the twin holds at once, and mask entries that a fused kernel is given.
BLOCK_SCORES = 1 << 25
LEAST_CPU_QUERIES = 128  # With fewer, our kernel spends more on copies than it saves.
_sdpa = torch.ops.aten.scaled_dot_product_attention  # which the invariant mode leaves alone


def attention_backward(
    twin: Callable[..., Tensor], needed: Any, gradients: Any, q: Tensor, k: Tensor, v: Tensor,
    mask: Tensor | None, _spans: Any, _origin: Any, causal: bool, window: int, scale: float,
    softcap: float, sinks: Tensor | None, chunked: bool,
) -> list[Tensor | None]:  # fmt: skip
    """For the inputs of the op `attention`. `twin` is `attention_torch`."""
    gradient, (queries, keys) = gradients[0].transpose(1, 2), (q.shape[2], k.shape[2])
    inputs, wanted = (q, k, v, mask, sinks), (*needed[:4], sinks is not None and needed[10])
    # The fused kernels have no second derivatives.
    is_plain = not (softcap or sinks is not None or wanted[3] or torch.is_grad_enabled())
    is_plain = is_plain and q.shape[3] == v.shape[3] and q.numel() > 0 and k.numel() > 0
    is_simple = mask is None and not 0 < window < keys and (queries == keys or not causal)
    is_ours = q.is_cpu and not is_traced(q, gradient) and queries == keys >= LEAST_CPU_QUERIES
    if is_plain and is_simple and is_ours:
        found = body("attention_backward", q).backward(gradient, q, k, v, causal, scale)
        totals = [found[at] if need else None for at, need in enumerate(wanted)]
    elif is_plain and is_simple and _is_fused(q, k, v, None, causal):
        whole = partial(_sdpa, is_causal=causal, scale=scale, enable_gqa=True)
        totals = [*backward_of(whole)(wanted[:3], (gradient,), q, k, v), None, None]
    else:
        fused = is_plain and _is_fused(q, q, q, q.new_empty(1, 1, 1, queries), False)
        block = _fused if fused else partial(_unfused, twin, softcap)
        totals = [
            torch.zeros_like(x, dtype=torch.float32) if need else None  # type: ignore[arg-type]
            for x, need in zip(inputs, wanted, strict=True)
        ]
        for own in _blocks(q, keys, window, fused):
            reach, seen = _visible(own, keys - queries, keys, causal, window, chunked, q.device)
            if reach.stop > reach.start:
                found = backward_of(partial(block, seen, scale))(
                    wanted, (gradient[:, :, own],), *_cut(inputs, own, reach)
                )
                for total, part in zip(_cut(totals, own, reach), found, strict=True):
                    if total is not None:
                        total += part
    *first, last = (x if x is None else x.to(y.dtype) for x, y in zip(totals, inputs, strict=True))  # type: ignore[union-attr]
    return [*first, *[None] * 6, last, None][: len(needed)]


def _blocks(q: Tensor, keys: int, window: int, fused: bool) -> list[slice]:
    """Of queries. A loop would tie a compiled graph to the sizes that it depends on."""
    batch, heads, queries, _ = q.shape
    if fused and _is_compiled(q):
        return [slice(0, queries)]
    per_query = keys * (1 if _is_compiled(q) else batch) * (1 if fused else heads)
    rows = max(BLOCK_SCORES // max(per_query, 1), 1)
    rows = min(rows, max(window, 512)) if window else rows  # so that most keys are out of reach
    return [slice(start, min(start + rows, queries)) for start in range(0, queries, rows)]


def _is_compiled(q: Tensor) -> bool:
    return type(q) not in (Tensor, torch.nn.Parameter)


def _is_fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> bool:
    if _is_compiled(q):
        return True
    choice = torch._fused_sdp_choice(q, k, v, mask, 0.0, causal, enable_gqa=True)
    return choice != torch.nn.attention.SDPBackend.MATH.value


def _visible(
    queries: slice, offset: int, keys: int, causal: bool, window: int, chunked: bool,
    device: torch.device,
) -> tuple[slice, Tensor]:  # fmt: skip
    """The keys within reach of these queries, and which of those each one may see."""
    first, end = queries.start + offset, queries.stop + offset
    reach = slice(max(first - window + 1, 0) if window else 0, max(end, 0) if causal else keys)
    own = torch.arange(first, end, device=device)[:, None]
    back = own - torch.arange(reach.start, max(reach.start, reach.stop), device=device)
    seen = (back >= 0) | (not causal)
    if window:
        seen &= back <= own % window if chunked else back < window
    return reach, seen


def _cut(inputs: Any, queries: slice, keys: slice) -> list[Any]:
    """Views of q, k, v, the mask and the sinks. An axis that broadcasts stays whole."""
    q, k, v, mask, sinks = inputs
    if mask is not None:
        mask = mask[:, :, queries] if mask.shape[2] > 1 else mask
        mask = mask[..., keys] if mask.shape[3] > 1 else mask
    if sinks is not None and sinks.ndim > 1:
        sinks = sinks[:, queries]
    heads = zip((q, k, v), (queries, keys, keys), strict=True)
    return [*(x if x is None else x[:, :, own] for x, own in heads), mask, sinks]


def _joined(seen: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return seen[None, None]
    return mask.where(seen, -torch.inf) if mask.is_floating_point() else mask & seen


def _unfused(
    twin: Callable[..., Tensor], softcap: float, seen: Tensor, scale: float, *inputs: Any
) -> Tensor:
    *qkv, mask, sinks = inputs
    return twin(*qkv, _joined(seen, mask), scale=scale, softcap=softcap, sinks=sinks)


def _fused(
    seen: Tensor, scale: float, q: Tensor, k: Tensor, v: Tensor, mask: Any, _: None
) -> Tensor:
    mask = _joined(seen, mask)
    if mask.is_floating_point():
        mask = mask.where(mask > torch.finfo(mask.dtype).min, -torch.inf).to(q.dtype)
    else:
        mask = q.new_zeros(()).where(mask, -torch.inf)
    # A query that sees no key gives zeros, where some of torch's kernels would give NaN.
    blind = mask.isneginf().all(3, keepdim=True)
    # Not every kernel that takes a mask takes grouped heads.
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return _sdpa(q, k, v, mask.masked_fill(blind, 0), scale=scale).masked_fill(blind, 0)
