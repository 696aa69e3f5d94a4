"""What the patterns share: matching nodes, making new ones, and one spelling for each view."""

import operator
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch.fx import Node

from nvfp4kit.generation.tracing import Trace, is_mutated
from nvfp4kit.kernels.inputs import fp4_inputs, fp8_inputs

aten, ours = torch.ops.aten, torch.ops.nvfp4kit
_RESHAPES = {
    aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default, aten.squeeze.dim,
    aten.alias.default, aten.detach.default, torch.reshape,
}  # fmt: skip
_IN_PLACE = {aten.mul_.Tensor: aten.mul.Tensor, aten.add_.Tensor: aten.add.Tensor}
_SPLITS = {aten.split.Tensor, aten.split_with_sizes.default}


def shape_of(node: Node) -> tuple[int, ...]:
    return node.meta["shape"]


def match(node: Any, op: Any) -> Any:
    """The arguments of `node`, if it is a call of `op` that may be computed elsewhere."""
    if not isinstance(node, Node) or node.target != op:
        return None
    return None if any(map(is_mutated, (node, *node.all_input_nodes))) else node.args


def source(node: Any) -> Any:
    """The same elements in the same order, in whatever shape they were computed."""
    return args[0] if (args := match(node, torch.reshape)) else node


def operands(node: Any, op: Any) -> Iterator[tuple[Node, Node]]:
    """Both orders of a commutative op's operands, if they have one type."""
    args = match(node, op)
    if args and not node.kwargs and all(isinstance(arg, Node) for arg in args):
        first, second = args
        if first.meta.get("dtype") == second.meta.get("dtype"):
            yield from ((first, second), (second, first))


def sliced_columns(node: Any, step: int = 1) -> tuple[Node, int, int] | None:
    """What `node` is a slice of along the last axis, and from where to where."""
    if not (args := match(node, aten.slice.Tensor)) or (*args[4:], 1)[0] != step:
        return None
    whole, (axis, start, stop) = args[0], (*args, None, None, None)[1:4]
    if axis not in (-1, len(shape_of(whole)) - 1) or Node in (type(start), type(stop)):
        return None
    return whole, *slice(start, stop).indices(shape_of(whole)[-1])[:2]


def before_cast(node: Node) -> Node:
    args = match(node, aten._to_copy.default)
    return args[0] if args and set(node.kwargs) == {"dtype"} else node


class Rewriter:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace

    def apply(self, rule: Callable[[Self, Node], Node | None]) -> None:
        """Put what `rule` returns in the place of each node that it knows."""
        graph = self.trace.graph
        for node in [node for node in graph.nodes if node.op == "call_function" and node.users]:
            with graph.inserting_before(node):
                if (better := rule(self, node)) is not None and better is not node:
                    node.replace_all_uses_with(better)

    def call(self, like: Node, shape: tuple[int, ...], function: Any, *args: Any) -> Node:
        node = self.trace.call(function, *args)
        node.meta.update(shape=shape, dtype=like.meta["dtype"])
        return node

    def reshape(self, node: Node, shape: tuple[int, ...]) -> Node:
        node = node.args[0] if node.target is torch.reshape else node  # type: ignore[assignment]
        if shape_of(node) == shape:
            return node
        sizes = [self.trace.symbolic(size) for size in shape]
        reshaped = self.call(node, shape, torch.reshape, node, sizes)
        reshaped.meta["base"] = node.meta["base"]
        return reshaped

    def rows(self, node: Node, kept: int = 1) -> Node:
        """With all axes but the last `kept` made one."""
        shape = torch.Size(shape_of(node))
        return self.reshape(node, (shape[:-kept].numel(), *shape[-kept:]))

    def columns(self, node: Node, start: int, width: int) -> Node:
        shape = (*shape_of(node)[:-1], width)
        return self.call(node, shape, aten.slice.Tensor, node, -1, start, start + width)

    def pair(self, like: Node, function: Any, *args: Any) -> list[Node]:
        both = self.trace.call(function, *args)
        return [self.call(like, shape_of(like), operator.getitem, both, index) for index in (0, 1)]


def simplify(rewriter: Rewriter, node: Any) -> Node | None:
    """Spell each kind of view in one way, and drop the ops that change nothing."""
    if node.target in _RESHAPES:
        return rewriter.reshape(node.args[0], shape_of(node))
    if (args := match(node, aten.mul.Tensor)) and args[1] == 1:
        return args[0] if args[0].meta["dtype"] == node.meta["dtype"] else None
    # A bound that is a plain number would cut a longer step than the traced one.
    if (args := match(node, aten.slice.Tensor)) and Node in map(type, args[2:4]):
        is_whole = all(type(x) is Node or x in (None, 0, sys.maxsize) for x in args[2:4])
        return args[0] if is_whole and shape_of(args[0]) == shape_of(node) else None
    if args := match(node, aten.cat.default):
        filled = [part for part in args[0] if 0 not in shape_of(part)]
        alone = len(filled) == 1 and filled[0].meta["dtype"] == node.meta["dtype"]
        return filled[0] if alone else None
    if (args := match(node, operator.getitem)) and args[0].target in _SPLITS:
        (whole, sizes, *_), index = args[0].args, args[1]
        before: Any = [sizes] * index if isinstance(sizes, int | Node) else sizes[:index]
        if shape_of(whole)[:-1] == shape_of(node)[:-1] and Node not in map(type, before):
            unsplit = shape_of(whole) == shape_of(node) or is_mutated(whole)
            return None if unsplit else rewriter.columns(whole, sum(before), shape_of(node)[-1])
    return None


def out_of_place(rewriter: Rewriter) -> None:
    """Spell `x *= y` as `x = x * y` where nothing else reads x, so that patterns can match."""
    writers = [node for node in rewriter.trace.graph.nodes if "writes" in node.meta]
    writes = Counter(node.meta["writes"] for node in writers)
    for node in writers:
        x, types = node.meta["writes"], {arg.meta.get("dtype") for arg in node.all_input_nodes}
        is_fresh = x.op == "call_function" and list(x.users) == [node] and writes[x] == 1
        if node.target in _IN_PLACE and is_fresh and len(types) == 1:
            node.target = _IN_PLACE[node.target]
            del node.meta["writes"], x.meta["mutated"]


def merge_repeats(rewriter: Rewriter) -> None:
    """Common subexpression elimination. Sibling layers each quantize the same input."""
    seen: dict[Any, Node] = {}

    def first_of_its_kind(_: Rewriter, node: Any) -> Node | None:
        if node.target in (ours.round_inputs.default, fp4_inputs, fp8_inputs):
            key: Any = node.args[0], rewriter.trace.value(node.args[1]), *node.args[2:]
        else:
            key = str(node.args), str(node.kwargs)
        if match(node, node.target) is None or "writes" in node.meta:
            return None
        return seen.setdefault((node.target, key), node)

    rewriter.apply(first_of_its_kind)
