"""Rewrites a trace by pattern, so that a step takes fewer launches.

A fused kernel gives the bits of the ops that it replaces, so a pattern that does not match costs
only time. No pattern looks through a tensor that is written in place.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from nvfp4kit.formats.fp8 import FP8Tensor
from nvfp4kit.formats.nvfp4 import NVFP4Tensor
from nvfp4kit.generation.cache import CacheLayer, attend
from nvfp4kit.generation.tracing import Trace, Untraceable, is_mutated
from nvfp4kit.kernels.activations import gated_activation
from nvfp4kit.kernels.dense import SplitSum
from nvfp4kit.kernels.gemm import can_join, glu_matmul, joined_matmul
from nvfp4kit.kernels.lora import add_lora
from nvfp4kit.kernels.norms import Norm, norm_add_norm
from nvfp4kit.runtime.attention import KV_FORMATS

aten, ours = torch.ops.aten, torch.ops.nvfp4kit
_RESHAPES = {
    aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default, aten.squeeze.dim,
    aten.alias.default, aten.detach.default, torch.reshape,
}  # fmt: skip
_BY_BITS = {format.bits: format for format in KV_FORMATS.values()}
_SPLITS = {aten.split.Tensor, aten.split_with_sizes.default}


def _shape(node: Node) -> tuple[int, ...]:
    return node.meta["shape"]


def _match(node: Any, op: Any) -> Any:
    """The arguments of `node`, if it is a call of `op` that may be computed elsewhere."""
    if not isinstance(node, Node) or node.target != op:
        return None
    return None if any(map(is_mutated, (node, *node.all_input_nodes))) else node.args


def _source(node: Any) -> Any:
    """The same elements in the same order, in whatever shape they were computed."""
    return args[0] if (args := _match(node, torch.reshape)) else node


def _operands(node: Any, op: Any) -> Iterator[tuple[Node, Node]]:
    """Both orders of a commutative op's operands, if they have one type."""
    args = _match(node, op)
    if args and not node.kwargs and all(isinstance(arg, Node) for arg in args):
        first, second = args
        if first.meta.get("dtype") == second.meta.get("dtype"):
            yield from ((first, second), (second, first))


def _columns(node: Any, step: int = 1) -> tuple[Node, int, int] | None:
    """What `node` is a slice of along the last axis, and from where to where."""
    if not (args := _match(node, aten.slice.Tensor)) or (*args[4:], 1)[0] != step:
        return None
    whole, (axis, start, stop) = args[0], (*args, None, None, None)[1:4]
    if axis not in (-1, len(_shape(whole)) - 1) or Node in (type(start), type(stop)):
        return None
    return whole, *slice(start, stop).indices(_shape(whole)[-1])[:2]


class _Rewriter:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace

    def apply(self, rule: Callable[[Node], Node | None]) -> None:
        """Put what `rule` returns in the place of each node that it knows."""
        graph = self.trace.graph
        for node in [node for node in graph.nodes if node.op == "call_function" and node.users]:
            with graph.inserting_before(node):
                if (better := rule(node)) is not None and better is not node:
                    node.replace_all_uses_with(better)

    def call(self, like: Node, shape: tuple[int, ...], function: Any, *args: Any) -> Node:
        node = self.trace.call(function, *args)
        node.meta.update(shape=shape, dtype=like.meta["dtype"])
        return node

    def reshape(self, node: Node, shape: tuple[int, ...]) -> Node:
        node = node.args[0] if node.target is torch.reshape else node  # type: ignore[assignment]
        if _shape(node) == shape:
            return node
        sizes = [self.trace.symbolic(size) for size in shape]
        reshaped = self.call(node, shape, torch.reshape, node, sizes)
        reshaped.meta["base"] = node.meta["base"]
        return reshaped

    def rows(self, node: Node, kept: int = 1) -> Node:
        """With all axes but the last `kept` made one."""
        shape = torch.Size(_shape(node))
        return self.reshape(node, (shape[:-kept].numel(), *shape[-kept:]))

    def columns(self, node: Node, start: int, width: int) -> Node:
        shape = (*_shape(node)[:-1], width)
        return self.call(node, shape, aten.slice.Tensor, node, -1, start, start + width)

    def pair(self, like: Node, function: Any, *args: Any) -> list[Node]:
        both = self.trace.call(function, *args)
        return [self.call(like, _shape(like), operator.getitem, both, index) for index in (0, 1)]

    def simplify(self, node: Any) -> Node | None:
        """Spell each kind of view in one way, and drop the ops that change nothing."""
        if node.target in _RESHAPES:
            return self.reshape(node.args[0], _shape(node))
        if (args := _match(node, aten.mul.Tensor)) and args[1] == 1:
            return args[0] if args[0].meta["dtype"] == node.meta["dtype"] else None
        if args := _match(node, aten.cat.default):
            filled = [part for part in args[0] if 0 not in _shape(part)]
            alone = len(filled) == 1 and filled[0].meta["dtype"] == node.meta["dtype"]
            return filled[0] if alone else None
        if (args := _match(node, operator.getitem)) and args[0].target in _SPLITS:
            (whole, sizes, *_), index = args[0].args, args[1]
            before: Any = [sizes] * index if isinstance(sizes, int | Node) else sizes[:index]
            if _shape(whole)[:-1] == _shape(node)[:-1] and Node not in map(type, before):
                unsplit = _shape(whole) == _shape(node) or is_mutated(whole)
                return None if unsplit else self.columns(whole, sum(before), _shape(node)[-1])
        return None

    def merge_repeats(self) -> None:
        """Common subexpression elimination. Sibling layers each quantize the same input."""
        seen: dict[Any, Node] = {}

        def first_of_its_kind(node: Any) -> Node | None:
            if node.target is ours.round_inputs.default:
                key: Any = node.args[0], self.trace.value(node.args[1]), node.args[2]
            else:
                key = str(node.args), str(node.kwargs)
            if _match(node, node.target) is None or "writes" in node.meta:
                return None
            return seen.setdefault((node.target, key), node)

        self.apply(first_of_its_kind)

    def quantized(self, node: Any) -> Node | None:
        """Spell the matmuls of constant NVFP4 and FP8 weights in one way."""
        held = self.trace.constants
        if args := _match(node, ours.nvfp4_matmul.default):
            x, *weight, bias, _ = args
        elif args := _match(node, ours.fp8_matmul.default):
            x, *weight, bias = args
            if _shape(weight[1])[:1] != _shape(weight[0])[:1]:  # one scale for the whole tensor
                return None
        else:
            return None
        if not all(part in held and held[part].is_contiguous() for part in (*weight, bias) if part):
            return None
        return self.call(node, _shape(node), _quantized_matmul, x, weight, bias, _shape(node)[1:])

    def join_siblings(self) -> None:
        """One matmul for weights that take the same input and lie end to end, as q, k and v do."""
        by_input, held = defaultdict(list), self.trace.constants
        for node in self.trace.graph.find_nodes(op="call_function", target=_quantized_matmul):
            x, weight, *_ = node.args
            by_input[x, held[weight[0]].untyped_storage().data_ptr()].append(node)
        for (x, _), group in by_input.items():
            nodes = sorted(group, key=lambda node: held[node.args[1][0]].data_ptr())
            weights, biases, _ = zip(*(node.args[1:] for node in nodes), strict=True)
            stacked = [_end_to_end([held[weight[kind]] for weight in weights]) for kind in (0, 1)]
            widths = tuple(_shape(node)[1] for node in nodes)
            if (
                len(nodes) == 1
                or any(whole is None for whole in stacked)
                or any(width % 16 for width in widths)
                or len({tuple(map(self.trace.value, weight[2:])) for weight in weights}) > 1
                or not (set(biases) == {None} or set(biases) <= held.keys())
                or not can_join(widths, _shape(x)[1], held[weights[0][0]])
            ):
                continue
            with self.trace.graph.inserting_before(min(nodes)):
                bias = biases[0] and self.trace.call(torch.cat, list(biases))
                weight = [*map(self.trace.constant, stacked), *weights[0][2:]]  # type: ignore[arg-type]
                joined = self.call(
                    x, (_shape(x)[0], sum(widths)), _quantized_matmul, x, weight, bias, widths
                )
                for index, node in enumerate(nodes):
                    own = self.columns(joined, sum(widths[:index]), widths[index])
                    node.replace_all_uses_with(own)

    def gated(self, node: Node) -> Node | None:
        """activation(gate) * up: SwiGLU, GeGLU and output gates."""
        for activated, up in _operands(node, aten.mul.Tensor):
            args = _match(activated, ours.activation.default)
            if args and _shape(activated) == _shape(up) and len(activated.users) == 1:
                gate, up = self.rows(args[0]), self.rows(up)
                fused = self.call(node, _shape(up), gated_activation, gate, up, args[1])
                return self.reshape(fused, _shape(node))
        return None

    def add_norm(self, node: Node) -> Node | None:
        """The residual add before a norm, and the norm before that add where there is one."""
        args = _match(node, ours.norm.default)
        terms = next(_operands(args and args[0], aten.add.Tensor), None)
        if not terms or _shape(terms[0]) != _shape(terms[1]) or _shape(terms[0])[-1] == 1:
            return None
        total, (residual, x) = args[0], sorted(terms)
        if min(total.users) is not node:  # The sum is now made here, too late for such a user.
            return None
        if second := _rms_norm(node):
            x, first = _rms_norm(x) or (x, None)
            rest = self.rows(x), first, self.rows(residual), second[1]
            y, added = self.pair(rest[0], _norm_add_norm, *rest)
        else:
            x, residual = self.rows(x), self.rows(residual)
            y, added = self.pair(x, ours.add_norm.default, x, residual, *args[1:])
        total.replace_all_uses_with(self.reshape(added, _shape(total)))
        return self.reshape(y, _shape(node))

    def norm_add(self, node: Node) -> Node | None:
        """A post-norm block's norm and residual add. The kernel's second norm goes unused."""
        for normed, residual in _operands(node, aten.add.Tensor):
            found = _rms_norm(normed)
            if found and len(normed.users) == 1 and _shape(normed) == _shape(residual):
                rest = self.rows(found[0]), found[1], self.rows(residual), (None, 1.0, 0.0)
                return self.reshape(self.pair(rest[0], _norm_add_norm, *rest)[1], _shape(node))
        return None

    def lora(self, node: Node) -> Node | None:
        """y + B(A(x)) * scaling, rounded to y's type, as PEFT computes it."""
        total = _before_cast(node)
        if not (args := _match(total, aten.add.Tensor)) or total.kwargs:
            return None
        y, update = _source(args[0]), args[1]
        update, scaling = _match(update, aten.mul.Tensor) or (update, 1.0)
        second = _dense_linear(update)
        first = second and _dense_linear(second[0])
        if not (
            first and second and _match(y, _quantized_matmul) and type(scaling) in (int, float)
        ):
            return None
        # The kernel adds in place, so nothing else may read y.
        alone = len(y.users) == len(args[0].users) == 1 and _shape(args[0]) == _shape(update)
        x, is_cast = _source(_before_cast(first[0])), node.meta["dtype"] == y.meta["dtype"]
        if not (alone and is_cast and x.meta["dtype"] == y.meta["dtype"]):
            return None
        rest = y, self.rows(x), first[1], second[1], float(scaling)
        return self.reshape(self.call(y, _shape(y), _add_lora, *rest), _shape(node))

    def split_heads(self, node: Any) -> Node | None:
        """Take q, k and v straight from the matmuls that make them."""
        if node.target is attend:
            heads = list(node.args[2])
            for index, part in enumerate(heads):
                if found := _product_columns(part):
                    heads[index] = self.call(part, _shape(part), _heads, *found, *_shape(part)[1:])
            node.update_arg(2, heads)
        return None

    def glu(self, node: Node) -> Node | None:
        """A gated activation of the two halves of one matmul, in that matmul's epilogue."""
        args = _match(node, gated_activation)
        gate, up = map(_product_columns, args[:2]) if args else (None, None)
        if not (gate and up) or gate != (up[0], 0) or _shape(up[0])[1] != 2 * up[1]:
            return None
        is_half = _shape(node)[1] == up[1]
        return self.call(node, _shape(node), _glu, *up[0].args, args[2]) if is_half else None

    def defer_sums(self, node: Node) -> Node | None:
        """Leave the parts of a split-K matmul for its only readers to add as they load them."""
        if not _match(node, _quantized_matmul) or not all(
            user.target in (_heads, _norm_add_norm) and node not in user.args[1:]
            for user in node.users
        ):
            return None
        return self.call(node, _shape(node), _quantized_matmul, *node.args, True)

    def by_token(self, heads: Node) -> Node:
        """[batch, heads, tokens, width] as [tokens, heads, width]."""
        if (args := _swapped(heads)) is None:
            batch, count, tokens, width = _shape(heads)
            args = self.call(heads, (batch, tokens, count, width), torch.transpose, heads, 1, 2)
        return self.rows(args, 2)

    def unnormed(self, heads: Node) -> tuple[Node, Any]:
        """As `by_token`, from before the RMSNorm of each head if there is one, and that norm."""
        if found := _rms_norm(heads):
            return self.by_token(found[0]), found[1]
        if found := _rms_norm(_swapped(heads)):
            return self.rows(found[0], 2), found[1]
        return self.by_token(heads), None

    def attention(self, node: Any, cache: Node, layers: list[CacheLayer]) -> Node | None:
        """QK-norm, RoPE and attention, as a write to the KV cache and attention over it."""
        if node.target is not ours.attention.default:
            return None
        q, k, v, mask, _, _, causal, window, scale, softcap = node.args
        if mask is not None or not causal or _shape(q)[2] != _shape(k)[2] or is_mutated(node):
            raise Untraceable("its attention is not plain causal attention")
        sizes = _shape(k)[1], _shape(k)[3], _shape(v)[3]
        rounded: Any = ()
        keys, values = (_match(half, ours.round_kv.default) for half in (k, v))
        if keys and values and keys[1] == values[1]:  # The cache rounds them as it stores them.
            k, v, rounded = keys[0], values[0], (_BY_BITS[keys[1]], keys[2], values[2])
        layers.append(CacheLayer(*sizes, k.meta["dtype"], *rounded))
        angles: tuple[Any, ...] = None, None, False
        if (first := _rope(q)) and (second := _rope(k)) and first[1:] == second[1:]:
            q, k = first.x, second.x
            angles = self.rows(first.cos), self.rows(first.sin), first.interleaved
        heads, norms = zip(*map(self.unnormed, (q, k, v)), strict=True)
        shape = (*_shape(heads[0])[:2], _shape(v)[3])
        rest = heads, angles, norms, (window or None, scale, softcap or None)
        attended = self.call(node, shape, attend, cache, len(layers) - 1, *rest)
        return self.reshape(attended, _shape(node))


def _end_to_end(parts: list[Tensor]) -> Tensor | None:
    if any(a.data_ptr() + a.nbytes != b.data_ptr() for a, b in pairwise(parts)):
        return None
    return parts[0].as_strided((sum(map(len, parts)), *parts[0].shape[1:]), parts[0].stride())


def _weight(x: Tensor, parts: list[Tensor], widths: tuple[int, ...]) -> NVFP4Tensor | FP8Tensor:
    if len(parts) == 2:
        return FP8Tensor(*parts)
    codes, scales, global_scale = parts
    return NVFP4Tensor(codes, scales, global_scale, (sum(widths), x.shape[1]))


def _quantized_matmul(
    x: Tensor,
    parts: list[Tensor],
    bias: Tensor | None,
    widths: tuple[int, ...],
    defer: bool = False,
) -> Tensor | SplitSum:
    return joined_matmul(x, _weight(x, parts, widths), bias, widths[0], defer)


def _glu(
    x: Tensor, parts: list[Tensor], bias: Tensor | None, widths: tuple[int, ...], name: str
) -> Tensor:
    return glu_matmul(x, _weight(x, parts, widths), bias, widths[0], name)


def _heads(product: Tensor | SplitSum, start: int, count: int, width: int) -> Tensor | SplitSum:
    if isinstance(product, SplitSum):
        return product.heads(start, count, width)
    return product[:, start : start + count * width].view(-1, count, width)


def _norm_add_norm(x: Any, first: Any, residual: Tensor, second: Any) -> tuple[Tensor, Tensor]:
    return norm_add_norm(x, first and Norm(*first), residual, Norm(*second))


def _add_lora(y: Tensor, *rest: Any) -> Tensor:
    add_lora(y, *rest)
    return y


def _product_columns(node: Node) -> tuple[Node, int] | None:
    """The quantized matmul of which each of `node`'s rows is a run of columns, and the first."""
    own, (rows, *sizes) = _source(node), _shape(node)
    whole, start, _ = _columns(own) or (own, 0, 0)
    product, width = _source(whole), torch.Size(sizes).numel()
    if _match(product, _quantized_matmul) and (_shape(product)[0], _shape(own)[-1]) == (
        rows,
        width,
    ):
        return product, start
    return None


def _before_cast(node: Node) -> Node:
    args = _match(node, aten._to_copy.default)
    return args[0] if args and set(node.kwargs) == {"dtype"} else node


def _dense_linear(node: Any) -> tuple[Node, Node] | None:
    """x and the weight of `kernels.linear(x, weight)`."""
    args = _match(_source(node), ours.matmul.default)
    transposed = args and args[2:] == (None, True) and _match(_source(args[1]), aten.t.default)
    return (_source(args[0]), transposed[0]) if transposed else None


def _rms_norm(node: Any) -> tuple[Node, tuple[Any, ...]] | None:
    """An RMSNorm's input, and the fields of its `Norm`."""
    if not (args := _match(node, ours.norm.default)):
        return None
    x, weight, bias, eps, offset, centered = args
    return None if centered or bias is not None else (x, (weight, eps, offset))


def _swapped(heads: Node) -> Node | None:
    args = _match(heads, aten.transpose.int)
    return args[0] if args and {axis % 4 for axis in args[1:]} == {1, 2} else None


def _halves(node: Any) -> Any:
    """The two tensors that `node` joins along the last axis."""
    args = _match(node, aten.cat.default)
    return args[0] if args and len(args[0]) == 2 and args[1:] in ((-1,), (3,)) else None


def _turned(node: Node) -> tuple[Node, bool] | None:
    """The x of RoPE's rotate_half(x), and whether its pairs are interleaved."""
    width, stacked = _shape(node)[-1], _match(_source(node), aten.stack.default)
    parts = stacked[0] if stacked and stacked[1:] == (-1,) else _halves(node)
    negated = parts and len(parts) == 2 and _match(parts[0], aten.neg.default)
    if not (negated and (args := _match(parts[1], aten.slice.Tensor))):
        return None
    x, found = (
        args[0],
        (_columns(parts[1], 2 if stacked else 1), _columns(negated[0], 2 if stacked else 1)),
    )
    ranges = ((0, width), (1, width)) if stacked else ((0, width / 2), (width / 2, width))
    matches = _shape(x) == _shape(node) and found == tuple((x, *own) for own in ranges)
    return (x, bool(stacked)) if matches else None


class _Rope(NamedTuple):
    x: Node
    cos: Node
    sin: Node
    interleaved: bool


def _rope(node: Node) -> _Rope | None:
    """x * cos + rotate_half(x) * sin, in x's type or in FP32, on all of each head or its start."""
    if (parts := _halves(node)) and (found := _rope(parts[0])) and (rest := _columns(parts[1])):
        whole, start, stop = rest
        covers = _columns(found.x) == (whole, 0, start) and stop == _shape(whole)[-1]
        return found._replace(x=whole) if covers else None
    (batch, _, tokens, width), total = _shape(node), _before_cast(node)
    for straight, crossed in _operands(total, aten.add.Tensor):
        first, second = _match(straight, aten.mul.Tensor), _match(crossed, aten.mul.Tensor)
        if not (first and second and (turned := _turned(second[0])) and turned[0] is first[0]):
            continue
        tables, x = (first[1], second[1]), _before_cast(first[0]) if total is not node else first[0]
        wanted = (batch, 1, tokens, width), total.meta["dtype"]
        if (
            all(isinstance(t, Node) and (_shape(t), t.meta["dtype"]) == wanted for t in tables)
            and x.meta["dtype"] == node.meta["dtype"]
            and wanted[1] in (node.meta["dtype"], torch.float32)
        ):
            return _Rope(x, *tables, turned[1])
    return None


def fuse(trace: Trace, cache: Node, prune: Callable[[], None]) -> list[CacheLayer]:
    """Returns the layers of the KV cache, which the graph now takes as `cache`."""
    rewriter, layers = _Rewriter(trace), list[CacheLayer]()
    rewriter.apply(rewriter.simplify)
    rewriter.merge_repeats()
    rewriter.apply(rewriter.quantized)
    prune()
    rewriter.apply(rewriter.lora)
    rewriter.join_siblings()
    rewriter.apply(lambda node: rewriter.attention(node, cache, layers))
    rewriter.apply(rewriter.gated)
    rewriter.apply(rewriter.add_norm)
    rewriter.apply(rewriter.norm_add)
    rewriter.apply(rewriter.simplify)
    rewriter.apply(rewriter.split_heads)
    rewriter.apply(rewriter.glu)
    prune()
    rewriter.apply(rewriter.defer_sums)
    prune()
    return layers
