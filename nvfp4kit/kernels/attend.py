"""softmax(q @ k.T * scale + mask) @ v, for prefill and decode.

q  [batch, heads, queries, dk]
k  [batch, key heads, keys, dk]    GQA: consecutive query heads share a KV head
v  [batch, key heads, keys, dv]

The queries are the last of the keys' positions, as they are when decoding with a KV cache. A
query's result has the same bits whatever the batch, the other queries or the masked keys on
either side of its own. One that sees no key gets zeros.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nvfp4kit.errors import InputError
from nvfp4kit.kernels.attend_backward import attention_backward
from nvfp4kit.kernels.ops import FLOATS, as_number, body, check, library_op

WIDEST_HEAD = 512
SEGMENT = 512  # keys. Moving a query's keys by a multiple of this changes no bit.


class KeyMask(NamedTuple):
    """A mask with the summary that the kernels work from. Layers can share one."""

    mask: Tensor  # [batch or 1, heads or 1, queries or 1, keys]
    # int32 [batch or 1, queries or 1, 3]: a query's first key, the end of its keys, and whether
    # the mask has anything to say between the two.
    spans: Tensor
    origin: Tensor  # int32 [batch or 1]: the index among the keys of the sequence's first token


def _visible(mask: Tensor) -> Tensor:
    return mask > torch.finfo(mask.dtype).min if mask.is_floating_point() else mask


def attention_torch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    chunked: bool = False,
) -> Tensor:
    keys, values = (x.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q.float() @ keys.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    own = torch.arange(k.shape[2] - q.shape[2], k.shape[2], device=q.device)
    back = own[:, None] - torch.arange(k.shape[2], device=q.device)
    seen = (back < (window or k.shape[2])) & ((back >= 0) | (not causal))
    if chunked and window:
        seen = seen & (back <= own[:, None] % window)
    if mask is not None:
        seen = seen & _visible(mask)
        scores = scores + mask if mask.is_floating_point() else scores
    # Rows with no key are kept finite on the way, or their gradients would be NaN.
    blind = ~seen.any(-1, keepdim=True)
    scores = scores.masked_fill(~seen, -torch.inf).masked_fill(blind, 0)
    if sinks is not None:
        column = sinks.float().expand(len(q), q.shape[2], -1).mT[..., None]
        scores = torch.cat([scores, column], -1)
    weights = scores.softmax(-1)[..., : k.shape[2]]
    return (weights.masked_fill(blind, 0) @ values).to(q.dtype)


def mask_spans_torch(mask: Tensor) -> Tensor:
    _, heads, _, keys = mask.shape
    seen = _visible(mask).any(1).view(torch.uint8)
    count = (mask == 0 if mask.is_floating_point() else mask).sum((1, 3))
    some, first = seen.max(-1)
    first, end = first.where(some > 0, keys), (keys - seen.flip(-1).argmax(-1)) * some
    return torch.stack([first, end, count != (end - first).clamp(min=0) * heads], -1).int()


def _spans_like(mask: Tensor) -> Tensor:
    return mask.new_empty((mask.shape[0], mask.shape[2], 3), dtype=torch.int32)


@library_op(_spans_like, None)
def _mask_spans(mask: Tensor) -> Tensor:
    if not mask.numel():
        return _spans_like(mask).zero_()
    return mask_spans_torch(mask) if mask.is_cpu else body("masks", mask).mask_spans(mask)


def prepare_mask(mask: Tensor, origin: Tensor | None = None) -> KeyMask:
    """Summarize a boolean mask (True is seen) or an additive one.

    The GPU kernel counts its blocks of keys from `origin`, which defaults to the first key that
    any query sees. Pass it when that is not the sequence's first token: when the mask itself
    holds a sliding window, or a cache has dropped old keys. It may then be negative.
    """
    check("attention's mask", mask, origin, types=(torch.bool, *FLOATS))
    if not 1 <= mask.ndim <= 4:
        raise InputError(f"a mask has 1 to 4 axes, not the shape {list(mask.shape)}")
    mask = mask[(None,) * (4 - mask.ndim)]
    spans = _mask_spans(mask.detach())
    if origin is None:
        firsts = spans[..., 0]
        origin = firsts.amin(1) if firsts.shape[1] > 1 else firsts.flatten()
    return KeyMask(mask, spans, origin.int())


def _output_like(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3])


@library_op(_output_like, partial(attention_backward, attention_torch))
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    spans: Tensor | None,
    origin: Tensor | None,
    causal: bool,
    window: int,
    scale: float,
    softcap: float,
    sinks: Tensor | None,
    chunked: bool,
) -> Tensor:
    """The result comes as [batch, queries, heads, dv], which is how the next layer reads it."""
    if not (q.numel() and v.numel()):
        return _output_like(q, k, v).zero_()
    batch, _, queries, _ = q.shape
    if mask is not None:
        mask = mask.expand(*mask.shape[:3], k.shape[2])
        mask = (mask if mask.stride(3) == 1 else mask.contiguous()).expand(*q.shape[:3], -1)
    if spans is not None:
        spans = spans.expand(batch, queries, 3).contiguous()
    if origin is not None:
        origin = origin.expand(batch)
    if sinks is not None:
        sinks = (sinks if sinks.ndim == 1 else sinks.expand(batch, queries, -1)).contiguous()
    rest = causal, min(window, k.shape[2]), scale, softcap, sinks, chunked
    return body("attention", q).attention(q, k, v, mask, spans, origin, *rest)


def attend_to_cache(
    q: Tensor, keys: Tensor, values: Tensor, spans: Tensor, origin: Tensor | None, scale: float,
    softcap: float | None = None, sinks: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """[batch, queries, heads, dv], with `spans` and `origin` as in a KeyMask that needs no mask."""
    if sinks is not None and sinks.ndim > 1:
        sinks = sinks.reshape(len(q), q.shape[2], -1)
    options = False, 0, scale, softcap or 0.0, sinks, False
    return _attention(q, keys, values, None, spans, origin, *options)


def _check_shapes(q: Tensor, k: Tensor, v: Tensor) -> None:
    if k is None or v is None:
        raise InputError("attention takes tensors for k and v, not None")
    if not (q.dtype == k.dtype == v.dtype):
        raise InputError(f"attention needs one type, not {q.dtype}, {k.dtype} and {v.dtype}")
    if not (
        q.ndim == k.ndim == v.ndim == 4
        and k.shape[:3] == v.shape[:3]
        and (q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3])
        and k.shape[1] > 0
        and q.shape[1] % k.shape[1] == 0
    ):
        shapes = ", ".join(str(list(x.shape)) for x in (q, k, v))
        raise InputError(f"attention needs [batch, heads, tokens, width] that match, not {shapes}")
    if not 0 < max(q.shape[3], v.shape[3]) <= WIDEST_HEAD:
        widths = f"{q.shape[3]} and {v.shape[3]}"
        raise InputError(f"attention takes heads up to {WIDEST_HEAD} wide, not {widths}")


def _positive(role: str, value: Any, kind: type) -> Any:
    if not (value := as_number("attention", role, value, kind)) > 0:
        raise InputError(f"attention's {role} must be above 0, not {value}")
    return value


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | KeyMask | None = None,
    *,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    chunked: bool = False,
) -> Tensor:
    """Attention of shape [batch, heads, queries, dv], batch-invariant.

    `mask` is boolean or additive, and broadcasts to [batch, heads, queries, keys]. `causal` hides
    later keys. `window` hides keys that many positions back or more, or if `chunked` those before
    the last multiple of it, as in Llama 4. `softcap` turns a score s into `softcap * tanh(s /
    softcap)`. `sinks`, [heads] or [batch, queries, heads], are attention sinks as in gpt-oss: one
    more score in each softmax, with no value.
    """
    given = mask.mask if isinstance(mask, KeyMask) else mask
    check("attention", q, k, v, given, sinks)
    _check_shapes(q, k, v)
    if sinks is not None:
        check("attention's sinks", sinks)
        if sinks.shape not in (q.shape[1:2], (len(q), q.shape[2], q.shape[1])):
            raise InputError(f"sinks of shape {list(sinks.shape)} do not fit q of {list(q.shape)}")
    for name, flag in (("causal", causal), ("chunked", chunked)):
        if not isinstance(flag, int | np.bool_ | None):
            raise InputError(f"attention's {name} must be True or False, not {flag!r}")
    options = (
        bool(causal),
        0 if window is None else _positive("window", window, int),
        q.shape[3] ** -0.5 if scale is None else _positive("scale", scale, float),
        0.0 if softcap is None else _positive("softcap", softcap, float),
        sinks,
        bool(chunked),
    )
    if given is not None:
        whole = (*q.shape[:3], k.shape[2])
        if any(a != 1 and a != b for a, b in zip(given.shape[::-1], whole[::-1], strict=False)):
            raise InputError(f"a mask of shape {list(given.shape)} does not fit {list(whole)}")
        if not isinstance(mask, KeyMask):
            mask = prepare_mask(given.expand(*given.shape[:-1], k.shape[2]))
    return _attention(q, k, v, *(mask or (None, None, None)), *options).transpose(1, 2)
