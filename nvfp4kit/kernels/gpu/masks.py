"""Summarizes each row of an attention mask as the span of keys that it lets through."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nvfp4kit.kernels.gpu.launch import await_inputs, launch


@triton.jit(do_not_specialize=["heads", "queries", "keys"])
def _kernel(
    Mask: tl.tensor, Spans: tl.tensor, strides: tl.tuple, heads: tl.tensor, queries: tl.tensor,
    keys: tl.tensor, lowest: tl.tensor, BLOCK: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    Mask += row // queries * strides[0] + row % queries * strides[2]
    await_inputs(ARCH)
    ends, plain = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32)
    firsts = ends + keys
    for _ in range(heads):
        for start in range(0, keys, BLOCK):
            at = start + tl.arange(0, BLOCK)
            given = tl.load(Mask + at.to(tl.int64) * strides[3], mask=at < keys)
            if given.dtype.is_floating():
                seen, unchanged = given.to(tl.float32) > lowest, given == 0
            else:
                seen, unchanged = given != 0, given != 0
            firsts = tl.minimum(firsts, tl.where(seen & (at < keys), at, keys))
            ends = tl.maximum(ends, tl.where(seen & (at < keys), at + 1, 0))
            plain += (unchanged & (at < keys)).to(tl.int32)
        Mask += strides[1]
    first, end = tl.min(firsts, 0), tl.max(ends, 0)
    tl.store(Spans + row * 3, first)
    tl.store(Spans + row * 3 + 1, end)
    tl.store(Spans + row * 3 + 2, tl.sum(plain, 0) != tl.maximum(end - first, 0) * heads)


def mask_spans(mask: Tensor) -> Tensor:
    batch, heads, queries, keys = mask.shape
    spans = mask.new_empty((batch, queries, 3), dtype=torch.int32)
    lowest = torch.finfo(mask.dtype).min if mask.is_floating_point() else 0.0
    launch(
        _kernel, (batch * queries,), mask.device,
        mask, spans, mask.stride(), heads, queries, keys, lowest, BLOCK=2048,
    )  # fmt: skip
    return spans
