"""The weighted sum of an MoE block, joined with a shared expert's output or left to its reader."""

from typing import Any

from torch import Tensor
from torch.fx import Node

from nvfp4kit.generation.fusion.norms import fused_norms
from nvfp4kit.generation.fusion.rewriter import (
    Rewriter,
    aten,
    match,
    operands,
    ours,
    shape_of,
    source,
)
from nvfp4kit.kernels.moe import Stack, combine_with, combined_matmul


def shared_expert(rewriter: Rewriter, node: Node) -> Node | None:
    """combine(outputs, weights) + shared."""
    for routed, shared in operands(node, aten.add.Tensor):
        args = match(source(routed), ours.combine.default)
        if args and shape_of(routed) == shape_of(shared) and len(routed.users) == 1:
            shared = rewriter.reshape(shared, shape_of(source(routed)))
            total = rewriter.call(node, shape_of(shared), combine_with, shared, *args)
            return rewriter.reshape(total, shape_of(node))
    return None


def defer_combine(rewriter: Rewriter, node: Node) -> Node | None:
    """The experts' last matmul weighs its outputs, and the next norm adds them as it loads."""
    args = match(node, ours.combine.default)
    product = args and match(args[0], ours.grouped_matmul.default)
    if not product or product[9] or len(args[0].users) > 1:
        return None
    if not all(user.target is fused_norms and node not in user.args[1:] for user in node.users):
        return None
    return rewriter.call(node, shape_of(node), _combined_matmul, args[1], *product[:9])


def _combined_matmul(weights: Tensor, x: Tensor, choices: Tensor, *stack: Any) -> Any:
    return combined_matmul(x, Stack(*stack), choices, weights)
