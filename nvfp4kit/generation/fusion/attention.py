"""Attention over a cache, with QK-norm and RoPE in the kernel that writes to it."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from nvfp4kit.generation.attention import CacheLayer, attend
from nvfp4kit.generation.fusion.norms import rms_norm
from nvfp4kit.generation.fusion.rewriter import (
    Rewriter,
    aten,
    before_cast,
    match,
    operands,
    ours,
    shape_of,
    sliced_columns,
    source,
)
from nvfp4kit.generation.tracing import Untraceable, is_mutated
from nvfp4kit.runtime.attention import KV_FORMATS

_BY_BITS = {format.bits: format for format in KV_FORMATS.values()}


def attention(rewriter: Rewriter, node: Any, cache: Node, layers: list[CacheLayer]) -> Node | None:
    """QK-norm, RoPE and attention, as a write to the KV cache and attention over it."""
    if node.target is not ours.attention.default:
        return None
    q, k, v, mask, _, _, causal, window, scale, softcap = node.args
    if mask is not None or not causal or shape_of(q)[2] != shape_of(k)[2] or is_mutated(node):
        raise Untraceable("its attention is not plain causal attention")
    sizes = shape_of(k)[1], shape_of(k)[3], shape_of(v)[3]
    rounded: Any = ()
    keys, values = (match(half, ours.round_kv.default) for half in (k, v))
    if keys and values and keys[1] == values[1]:  # The cache rounds them as it stores them.
        k, v, rounded = keys[0], values[0], (_BY_BITS[keys[1]], keys[2], values[2])
    layers.append(CacheLayer(*sizes, k.meta["dtype"], *rounded))
    angles: tuple[Any, ...] = None, None, False
    if (first := _rope(q)) and (second := _rope(k)) and first[1:] == second[1:]:
        q, k = first.x, second.x
        angles = rewriter.rows(first.cos), rewriter.rows(first.sin), first.interleaved
    heads, norms = zip(*(_unnormed(rewriter, x) for x in (q, k, v)), strict=True)
    shape = (*shape_of(heads[0])[:2], shape_of(v)[3])
    rest = heads, angles, norms, (window or None, scale, softcap or None)
    attended = rewriter.call(node, shape, attend, cache, len(layers) - 1, *rest)
    return rewriter.reshape(attended, shape_of(node))


def _by_token(rewriter: Rewriter, heads: Node) -> Node:
    """[batch, heads, tokens, width] as [tokens, heads, width]."""
    if (args := _swapped(heads)) is None:
        batch, count, tokens, width = shape_of(heads)
        args = rewriter.call(heads, (batch, tokens, count, width), torch.transpose, heads, 1, 2)
    return rewriter.rows(args, 2)


def _unnormed(rewriter: Rewriter, heads: Node) -> tuple[Node, Any]:
    """As `_by_token`, from before the RMSNorm of each head if there is one, and that norm."""
    if found := rms_norm(heads):
        return _by_token(rewriter, found[0]), found[1]
    if found := rms_norm(_swapped(heads)):
        return rewriter.rows(found[0], 2), found[1]
    return _by_token(rewriter, heads), None


def _swapped(heads: Node) -> Node | None:
    args = match(heads, aten.transpose.int)
    return args[0] if args and {axis % 4 for axis in args[1:]} == {1, 2} else None


def _halves(node: Any) -> Any:
    """The two tensors that `node` joins along the last axis."""
    args = match(node, aten.cat.default)
    return args[0] if args and len(args[0]) == 2 and args[1:] in ((-1,), (3,)) else None


def _turned(node: Node) -> tuple[Node, bool] | None:
    """The x of RoPE's rotate_half(x), and whether its pairs are interleaved."""
    width, stacked = shape_of(node)[-1], match(source(node), aten.stack.default)
    parts = stacked[0] if stacked and stacked[1:] == (-1,) else _halves(node)
    negated = parts and len(parts) == 2 and match(parts[0], aten.neg.default)
    if not (negated and (args := match(parts[1], aten.slice.Tensor))):
        return None
    x, found = (
        args[0],
        (
            sliced_columns(parts[1], 2 if stacked else 1),
            sliced_columns(negated[0], 2 if stacked else 1),
        ),
    )
    ranges = ((0, width), (1, width)) if stacked else ((0, width / 2), (width / 2, width))
    matches = shape_of(x) == shape_of(node) and found == tuple((x, *own) for own in ranges)
    return (x, bool(stacked)) if matches else None


class _Rope(NamedTuple):
    x: Node
    cos: Node
    sin: Node
    interleaved: bool


def _rope(node: Node) -> _Rope | None:
    """x * cos + rotate_half(x) * sin, in x's type or in FP32, on all of each head or its start."""
    if (
        (parts := _halves(node))
        and (found := _rope(parts[0]))
        and (rest := sliced_columns(parts[1]))
    ):
        whole, start, stop = rest
        covers = sliced_columns(found.x) == (whole, 0, start) and stop == shape_of(whole)[-1]
        return found._replace(x=whole) if covers else None
    (batch, _, tokens, width), total = shape_of(node), before_cast(node)
    for straight, crossed in operands(total, aten.add.Tensor):
        first, second = match(straight, aten.mul.Tensor), match(crossed, aten.mul.Tensor)
        if not (first and second and (turned := _turned(second[0])) and turned[0] is first[0]):
            continue
        tables, x = (first[1], second[1]), before_cast(first[0]) if total is not node else first[0]
        wanted = (batch, 1, tokens, width), total.meta["dtype"]
        if (
            all(isinstance(t, Node) and (shape_of(t), t.meta["dtype"]) == wanted for t in tables)
            and x.meta["dtype"] == node.meta["dtype"]
            and wanted[1] in (node.meta["dtype"], torch.float32)
        ):
            return _Rope(x, *tables, turned[1])
    return None
