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
    q, k, v, mask, _, _, causal, window, scale, softcap, sinks, chunked = node.args
    if mask is not None or not causal or shape_of(q)[2] != shape_of(k)[2] or is_mutated(node):
        raise Untraceable("its attention is not plain causal attention")
    # A layer that reads an earlier one's keys and values (cross-layer KV sharing) stores none.
    index = k.meta.setdefault("layer_with", {}).setdefault(v, len(layers))
    width, parts = shape_of(v)[3], [q]
    if index == len(layers):
        sizes = shape_of(k)[1], shape_of(k)[3], width
        rounded: Any = ()
        keys, values = (match(half, ours.round_kv.default) for half in (k, v))
        if keys and values and keys[1] == values[1]:  # The cache rounds them as it stores them.
            k, v, rounded = keys[0], values[0], (_BY_BITS[keys[1]], keys[2], values[2])
        layers.append(CacheLayer(*sizes, k.meta["dtype"], *rounded))
        parts += k, v
    angles: tuple[Any, ...] = None, None, False
    ropes = [found for x in parts[:2] if (found := _rope_of_heads(rewriter, x))]
    if len(ropes) == len(parts[:2]) and ropes[0][1:] == ropes[-1][1:]:
        parts[:2] = [found.x for found in ropes]
        _, *tables, interleaved, halved = ropes[0]
        angles = *(_table(rewriter, x, halved) for x in tables), interleaved
    heads, norms = zip(*(_unnormed(rewriter, x) for x in parts), strict=True)
    options = {
        "window": window or None, "scale": scale, "softcap": softcap or None, "chunked": chunked,
        "sinks": rewriter.rows(sinks) if sinks and len(shape_of(sinks)) > 1 else sinks,
    }  # fmt: skip
    shape = (*shape_of(heads[0])[:2], width)
    attended = rewriter.call(node, shape, attend, cache, index, heads, angles, norms, options)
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
    halved: bool = False  # whether the tables have one column for each pair


def _rope_of_heads(rewriter: Rewriter, heads: Node) -> _Rope | None:
    """RoPE on [batch, heads, tokens, width], or before the transposition that gives that."""
    if found := _rope(heads, 1):
        return found
    if (before := _swapped(heads)) and (found := _rope(before, 2)):
        x = rewriter.call(heads, shape_of(heads), aten.transpose.int, found.x, 1, 2)
        return found._replace(x=x)
    return None


def _rope(node: Node, head_axis: int) -> _Rope | None:
    """In x's type or in FP32, on all of each head or on its start."""
    if (
        (parts := _halves(node))
        and (found := _rope(parts[0], head_axis))
        and (rest := sliced_columns(parts[1]))
    ):
        whole, start, stop = rest
        covers = sliced_columns(found.x) == (whole, 0, start) and stop == shape_of(whole)[-1]
        return found._replace(x=whole) if covers else None
    total = before_cast(node)
    if not (found := _by_rotate_half(total) or _by_halves(total)):
        return None
    x, shape = before_cast(found.x) if total is not node else found.x, list(shape_of(node))
    shape[head_axis], shape[3] = 1, shape[3] // (1 + found.halved)
    wanted, dtype = (tuple(shape), total.meta["dtype"]), node.meta["dtype"]
    fits = all(isinstance(t, Node) and (shape_of(t), t.meta["dtype"]) == wanted for t in found[1:3])
    exact = x.meta["dtype"] == dtype and wanted[1] in (dtype, torch.float32)
    return found._replace(x=x) if fits and exact else None


def _by_rotate_half(node: Node) -> _Rope | None:
    """x * cos + rotate_half(x) * sin"""
    for straight, crossed in operands(node, aten.add.Tensor):
        first, second = match(straight, aten.mul.Tensor), match(crossed, aten.mul.Tensor)
        if first and second and (turned := _turned(second[0])) and turned[0] is first[0]:
            return _Rope(first[0], first[1], second[1], turned[1])
    return None


def _by_halves(node: Node) -> _Rope | None:
    """cat(a * cos - b * sin, b * cos + a * sin), for the halves a and b of x."""
    parts = _halves(node)
    if not parts or any(part.kwargs for part in parts):
        return None
    terms = *(match(parts[0], aten.sub.Tensor) or ()), *(match(parts[1], aten.add.Tensor) or ())
    products: list[Any] = [match(term, aten.mul.Tensor) for term in terms]
    if len(products) != 4 or not all(products):
        return None
    (a, cos), (b, sin), *others = map(tuple, products)
    first, width = sliced_columns(a), shape_of(node)[-1]
    if not first or set(others) != {(b, cos), (a, sin)} or shape_of(first[0]) != shape_of(node):
        return None
    is_split = (first[1:], sliced_columns(b)) == ((0, width / 2), (first[0], width / 2, width))
    return _Rope(first[0], cos, sin, False, True) if is_split else None


def _table(rewriter: Rewriter, table: Node, halved: bool) -> Node:
    """[tokens, rotary], made once for all layers."""
    if "by_token" not in table.meta:
        rows = rewriter.rows(table)
        tokens, width = shape_of(rows)
        whole = (
            rewriter.call(rows, (tokens, 2 * width), torch.cat, [rows] * 2, 1) if halved else rows
        )
        table.meta["by_token"] = whole
    return table.meta["by_token"]
