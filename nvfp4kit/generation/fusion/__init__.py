"""Rewrites a trace by pattern, so that a step takes fewer launches.

A fused kernel gives the bits of the ops that it replaces, so a pattern that does not match costs
only time. No pattern looks through a tensor that is written in place.
"""

from collections.abc import Callable
from functools import partial

from torch.fx import Node

from nvfp4kit.generation.attention import CacheLayer
from nvfp4kit.generation.fusion import attention, matmuls, moe, norms
from nvfp4kit.generation.fusion.rewriter import Rewriter, merge_repeats, simplify
from nvfp4kit.generation.tracing import Trace


def fuse(trace: Trace, cache: Node, prune: Callable[[], None]) -> list[CacheLayer]:
    """Returns the layers of the KV cache, which the graph now takes as `cache`."""
    rewriter, layers = Rewriter(trace), list[CacheLayer]()
    rewriter.apply(simplify)
    rewriter.apply(matmuls.quantized)
    merge_repeats(rewriter)
    prune()
    rewriter.apply(matmuls.lora)
    matmuls.join_siblings(rewriter)
    rewriter.apply(partial(attention.attention, cache=cache, layers=layers))
    rewriter.apply(matmuls.gated)
    rewriter.apply(norms.add_norm)
    rewriter.apply(norms.norm_add)
    rewriter.apply(moe.shared_expert)
    rewriter.apply(simplify)
    rewriter.apply(matmuls.split_heads)
    rewriter.apply(matmuls.glu)
    rewriter.apply(simplify)
    prune()
    rewriter.apply(matmuls.defer_sums)
    rewriter.apply(moe.defer_combine)
    prune()
    return layers
