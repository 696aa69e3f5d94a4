"""Quantized matmuls: siblings joined, with LoRA and gated activations, and split-K sums left to
their readers."""

from collections import defaultdict
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from nvfp4kit.formats.fp8 import FP8Tensor
from nvfp4kit.formats.nvfp4 import NVFP4Tensor
from nvfp4kit.generation.attention import attend
from nvfp4kit.generation.fusion.norms import fused_norms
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
from nvfp4kit.kernels.activations import activation_of_rows, gated_activation
from nvfp4kit.kernels.dense import SplitSum
from nvfp4kit.kernels.gemm import Weight, can_join, glu_matmul, joined_matmul
from nvfp4kit.kernels.inputs import fp4_inputs, fp8_inputs, int8_inputs
from nvfp4kit.kernels.int8 import Int8Weight
from nvfp4kit.kernels.lora import add_lora
from nvfp4kit.kernels.moe import combine_with


def quantized(rewriter: Rewriter, node: Any) -> Node | None:
    """Spell the matmuls of constant NVFP4 and FP8 weights in one way."""
    held = rewriter.trace.constants
    rounding: tuple[Any, ...] = ()
    if args := match(node, ours.nvfp4_matmul.default):
        x, *weight, bias, scale, steps, _ = args
        if steps:
            weight, rounding = [*weight[:2], steps, weight[2]], (int8_inputs, x)
        elif scale:
            rounding = fp4_inputs, x, scale
    elif args := match(node, ours.fp8_matmul.default):
        x, *weight, bias, scale, rounds = args
        rounding = (fp8_inputs, x, scale) if rounds else ()
        if shape_of(weight[1])[:1] != shape_of(weight[0])[:1]:  # one scale for the whole tensor
            return None
    else:
        return None
    if not all(part in held and held[part].is_contiguous() for part in (*weight, bias) if part):
        return None
    x = rewriter.call(x, shape_of(x), *rounding) if rounding else x
    return rewriter.call(
        node, shape_of(node), _quantized_matmul, x, weight, bias, shape_of(node)[1:]
    )


def join_siblings(rewriter: Rewriter) -> None:
    """One matmul for weights that take the same input and lie end to end, as q, k and v do."""
    by_input, held = defaultdict(list), rewriter.trace.constants
    for node in rewriter.trace.graph.find_nodes(op="call_function", target=_quantized_matmul):
        x, weight, *_ = node.args
        by_input[x, held[weight[0]].untyped_storage().data_ptr()].append(node)
    for (x, _), group in by_input.items():
        nodes = sorted(group, key=lambda node: held[node.args[1][0]].data_ptr())
        weights, biases, _ = zip(*(node.args[1:] for node in nodes), strict=True)
        by_row = max(len(weights[0]) - 1, 2)  # All but NVFP4's tensor scale, which is last.
        stacked = [_end_to_end([held[own[kind]] for own in weights]) for kind in range(by_row)]
        widths = tuple(shape_of(node)[1] for node in nodes)
        if (
            len(nodes) == 1
            or any(whole is None for whole in stacked)
            or any(width % 16 for width in widths)
            or len({tuple(map(rewriter.trace.value, own[by_row:])) for own in weights}) > 1
            or not (set(biases) == {None} or set(biases) <= held.keys())
            or not can_join(widths, shape_of(x)[1], held[weights[0][0]])
        ):
            continue
        with rewriter.trace.graph.inserting_before(min(nodes)):
            copied = [held[bias] for bias in biases if bias]
            bias = rewriter.trace.derive(copied, partial(torch.cat, copied)) if copied else None
            weight = [*map(rewriter.trace.constant, stacked), *weights[0][by_row:]]  # type: ignore[arg-type]
            joined = rewriter.call(
                x, (shape_of(x)[0], sum(widths)), _quantized_matmul, x, weight, bias, widths
            )
            for index, node in enumerate(nodes):
                own = rewriter.columns(joined, sum(widths[:index]), widths[index])
                node.replace_all_uses_with(own)


def gated(rewriter: Rewriter, node: Node) -> Node | None:
    """activation(gate) * up: SwiGLU, GeGLU and output gates."""
    for activated, up in operands(node, aten.mul.Tensor):
        args = match(activated, ours.activation.default)
        if args and shape_of(activated) == shape_of(up) and len(activated.users) == 1:
            gate, up = rewriter.rows(args[0]), rewriter.rows(up)
            fused = rewriter.call(node, shape_of(up), gated_activation, gate, up, args[1])
            return rewriter.reshape(fused, shape_of(node))
    return None


def lora(rewriter: Rewriter, node: Node) -> Node | None:
    """y + B(A(x)) * scaling, rounded to y's type, as PEFT computes it."""
    total = before_cast(node)
    if not (args := match(total, aten.add.Tensor)) or total.kwargs:
        return None
    y, update = source(args[0]), args[1]
    update, scaling = match(update, aten.mul.Tensor) or (update, 1.0)
    second = _dense_linear(update)
    first = second and _dense_linear(second[0])
    if not (first and second and match(y, _quantized_matmul) and type(scaling) in (int, float)):
        return None
    # The kernel adds in place, so nothing else may read y.
    alone = len(y.users) == len(args[0].users) == 1 and shape_of(args[0]) == shape_of(update)
    x, is_cast = source(before_cast(first[0])), node.meta["dtype"] == y.meta["dtype"]
    if not (alone and is_cast and x.meta["dtype"] == y.meta["dtype"]):
        return None
    rows = rewriter.reshape(x, (shape_of(y)[0], shape_of(first[1])[1]))  # x may be in heads.
    rest = y, rows, first[1], second[1], float(scaling)
    return rewriter.reshape(rewriter.call(y, shape_of(y), _add_lora, *rest), shape_of(node))


def split_heads(rewriter: Rewriter, node: Any) -> Node | None:
    """Take q, k and v straight from the matmuls that make them."""
    if node.target is attend:
        node.update_arg(2, [straight_from_product(rewriter, part) for part in node.args[2]])
    return None


def straight_from_product(rewriter: Rewriter, node: Node) -> Node:
    """If its rows are columns of a quantized matmul, as [rows, heads, width] or their SplitSum."""
    found, sizes = _product_columns(node), (1, *shape_of(node)[1:])[-2:]
    return rewriter.call(node, shape_of(node), _heads, *found, *sizes) if found else node


def glu(rewriter: Rewriter, node: Node) -> Node | None:
    """A gated activation of the two halves of one matmul, in that matmul's epilogue. A plain one
    takes the matmul's own rows, so that it can add split-K parts."""
    args = match(node, ours.activation.default)
    if args and match(product := source(args[0]), _quantized_matmul):
        rows = rewriter.call(node, shape_of(product), activation_of_rows, product, args[1])
        return rewriter.reshape(rows, shape_of(node))
    args = match(node, gated_activation)
    gate, up = map(_product_columns, args[:2]) if args else (None, None)
    if not (gate and up) or gate != (up[0], 0) or shape_of(up[0])[1] != 2 * up[1]:
        return None
    is_half = shape_of(node)[1] == up[1]
    return rewriter.call(node, shape_of(node), _glu, *up[0].args, args[2]) if is_half else None


def defer_sums(rewriter: Rewriter, node: Node) -> Node | None:
    """Leave the parts of a split-K matmul for its only readers to add as they load them."""
    readers = _heads, fused_norms, combine_with, activation_of_rows
    if not match(node, _quantized_matmul) or not all(
        user.target in readers and node not in user.args[1:] for user in node.users
    ):
        return None
    return rewriter.call(node, shape_of(node), _quantized_matmul, *node.args, True)


def _end_to_end(parts: list[Tensor]) -> Tensor | None:
    if any(a.data_ptr() + a.nbytes != b.data_ptr() for a, b in pairwise(parts)):
        return None
    return parts[0].as_strided((sum(map(len, parts)), *parts[0].shape[1:]), parts[0].stride())


def _weight(x: Tensor, parts: list[Tensor], widths: tuple[int, ...]) -> Weight:
    if len(parts) == 2:
        return FP8Tensor(*parts)
    kind: Any = NVFP4Tensor if len(parts) == 3 else Int8Weight
    return kind(*parts, (sum(widths), x.shape[1]))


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


def _add_lora(y: Tensor, *rest: Any) -> Tensor:
    add_lora(y, *rest)
    return y


def _product_columns(node: Node) -> tuple[Node, int] | None:
    """The quantized matmul of which each of `node`'s rows is a run of columns, and the first."""
    own, (rows, *sizes) = source(node), shape_of(node)
    whole, start, _ = sliced_columns(own) or (own, 0, 0)
    product, width = source(whole), torch.Size(sizes).numel()
    if match(product, _quantized_matmul) and (shape_of(product)[0], shape_of(own)[-1]) == (
        rows,
        width,
    ):
        return product, start
    return None


def _dense_linear(node: Any) -> tuple[Node, Node] | None:
    """x and the weight of `kernels.linear(x, weight)`."""
    args = match(source(node), ours.matmul.default)
    transposed = args and args[2:] == (None, True) and match(source(args[1]), aten.t.default)
    return (source(args[0]), transposed[0]) if transposed else None
