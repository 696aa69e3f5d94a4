"""Rewrites a trace by pattern, so that a step takes fewer launches.

A fused kernel gives the bits of the ops that it replaces, so a pattern that does not match costs
only time. No pattern looks through a tensor that is written in place.
"""

from functools import partial

from torch import Tensor
from torch.fx import Node

from nvfp4kit.generation.attention import CacheLayer
from nvfp4kit.generation.fusion import attention, matmuls, moe, norms, recurrent
from nvfp4kit.generation.fusion.rewriter import Rewriter, merge_repeats, out_of_place, simplify
from nvfp4kit.generation.tracing import Trace, prune


def fuse(trace: Trace, cache: Node, states: Node) -> tuple[list[CacheLayer], list[Tensor]]:
    """Returns the layers of the KV cache and the kinds of recurrent state, which the graph now
    takes as `cache` and `states`."""
    rewriter, layers, kinds = Rewriter(trace), list[CacheLayer](), list[Tensor]()
    out_of_place(rewriter)
    rewriter.apply(simplify)
    rewriter.apply(matmuls.quantized)
    merge_repeats(rewriter)
    prune(trace)
    rewriter.apply(matmuls.lora)
    matmuls.join_siblings(rewriter)
    rewriter.apply(partial(attention.attention, cache=cache, layers=layers))
    rewriter.apply(partial(recurrent.in_slots, states=states, kinds=kinds))
    rewriter.apply(recurrent.gated_norm)
    rewriter.apply(matmuls.gated)
    rewriter.apply(norms.add_norm)
    rewriter.apply(norms.norm_add)
    rewriter.apply(moe.shared_expert)
    rewriter.apply(simplify)
    rewriter.apply(matmuls.split_heads)
    rewriter.apply(recurrent.split_inputs)
    rewriter.apply(matmuls.glu)
    rewriter.apply(simplify)
    prune(trace)
    rewriter.apply(norms.norm_to_int8)
    rewriter.apply(matmuls.defer_sums)
    rewriter.apply(moe.defer_combine)
    prune(trace)
    return layers, kinds
