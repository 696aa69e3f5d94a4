"""Norms with the residual adds beside them."""

import operator
from typing import Any

from torch import Tensor
from torch.fx import Node

from nvfp4kit.generation.fusion.rewriter import Rewriter, aten, match, operands, ours, shape_of
from nvfp4kit.kernels.inputs import int8_inputs
from nvfp4kit.kernels.norms import Norm, norm_add_norm


def rms_norm(node: Any) -> tuple[Node, tuple[Any, ...]] | None:
    """An RMSNorm's input, and the fields of its `Norm`."""
    if not (args := match(node, ours.norm.default)):
        return None
    x, weight, bias, eps, offset, centered = args
    return None if centered or bias is not None else (x, (weight, eps, offset))


def fused_norms(
    x: Any, first: Any, residual: Tensor, second: Any, gain: Tensor | None = None,
    to_int8: bool = False,
) -> tuple[Any, Tensor]:  # fmt: skip
    return norm_add_norm(x, first and Norm(*first), residual, Norm(*second), gain, to_int8)


def _before_gain(node: Any) -> tuple[Any, Node | None]:
    """What `node` is one number times, as Gemma 4's blocks end, and that number."""
    for x, gain in operands(node, aten.mul.Tensor):
        if shape_of(gain) == (1,) and len(x.users) == 1:
            return x, gain
    return node, None


def add_norm(rewriter: Rewriter, node: Node) -> Node | None:
    """The residual add before a norm, and the norm before that add where there is one."""
    args = match(node, ours.norm.default)
    summed, gain = _before_gain(args[0]) if rms_norm(node) else (args and args[0], None)
    terms = next(operands(summed, aten.add.Tensor), None)
    if not terms or shape_of(terms[0]) != shape_of(terms[1]) or shape_of(terms[0])[-1] == 1:
        return None
    total, (residual, x) = args[0], sorted(terms)
    if min(total.users) is not node:  # The sum is now made here, too late for such a user.
        return None
    if second := rms_norm(node):
        x, first = rms_norm(x) or (x, None)
        rest = rewriter.rows(x), first, rewriter.rows(residual), second[1], gain
        y, added = rewriter.pair(rest[0], fused_norms, *rest)
    else:
        x, residual = rewriter.rows(x), rewriter.rows(residual)
        y, added = rewriter.pair(x, ours.add_norm.default, x, residual, *args[1:])
    total.replace_all_uses_with(rewriter.reshape(added, shape_of(total)))
    return rewriter.reshape(y, shape_of(node))


def norm_add(rewriter: Rewriter, node: Node) -> Node | None:
    """A post-norm block's norm and residual add. The kernel's second norm goes unused."""
    for normed, residual in operands(node, aten.add.Tensor):
        found = rms_norm(normed)
        if found and len(normed.users) == 1 and shape_of(normed) == shape_of(residual):
            rest = rewriter.rows(found[0]), found[1], rewriter.rows(residual), (None, 1.0, 0.0)
            return rewriter.reshape(rewriter.pair(rest[0], fused_norms, *rest)[1], shape_of(node))
    return None


def norm_to_int8(rewriter: Rewriter, node: Node) -> Node | None:
    """A norm whose only readers are INT8 matmuls quantizes its rows itself."""
    args = match(node, int8_inputs)
    item = args and len(args[0].users) == 1 and match(args[0], operator.getitem)
    if not (item and item[1] == 0 and match(item[0], fused_norms)):
        return None
    item[0].update_kwarg("to_int8", True)
    return args[0]
