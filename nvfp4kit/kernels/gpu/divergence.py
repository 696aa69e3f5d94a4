"""KL divergence in two passes over each pair of rows, the second from L2."""

import triton
import triton.language as tl
from torch import Tensor

from nvfp4kit.kernels import divergence as definition
from nvfp4kit.kernels.gpu.launch import await_inputs, launch

LOWEST, BLOCK = tl.constexpr(definition.LOWEST), tl.constexpr(4096)


@triton.jit
def _logits(Row: tl.tensor, at: tl.tensor, length: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.load(Row + at, at < length, LOWEST), LOWEST, tl.PropagateNan.ALL)


@triton.jit
def _rows(
    Guess: tl.tensor, Truth: tl.tensor, Out: tl.tensor, length: tl.tensor, ARCH: tl.constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    Guess, Truth, Out = Guess + row * length, Truth + row * length, Out + row * 4
    lowest, zeros = tl.full((BLOCK,), LOWEST, tl.float32), tl.zeros((BLOCK,), tl.float32)
    tops_q, tops_p, together, sums_q, sums_p, gaps = lowest, lowest, lowest, zeros, zeros, zeros
    await_inputs(ARCH)
    for start in range(0, length, BLOCK):
        tops_q = tl.maximum(tops_q, _logits(Guess, start + columns, length))
        tops_p = tl.maximum(tops_p, _logits(Truth, start + columns, length))
    top_q, top_p = tl.max(tops_q, 0), tl.max(tops_p, 0)
    for start in range(0, length, BLOCK):
        q = _logits(Guess, start + columns, length) - top_q
        p = _logits(Truth, start + columns, length) - top_p
        sums_q, sums_p, gaps = sums_q + tl.exp(q), sums_p + tl.exp(p), gaps + tl.exp(p) * (p - q)
        together = tl.maximum(together, p + q)
    sum_q, sum_p = tl.sum(sums_q, 0).to(tl.float64), tl.sum(sums_p, 0).to(tl.float64)
    tl.store(Out, top_q + tl.log(sum_q))
    tl.store(Out + 1, top_p + tl.log(sum_p))
    tl.store(Out + 2, tl.sum(gaps, 0) / sum_p + tl.log(sum_q / sum_p))
    tl.store(Out + 3, tl.where(tl.max(together, 0) == 0, 1.0, 0.0))


def divergence(guess: Tensor, truth: Tensor, out: Tensor) -> None:
    launch(_rows, (len(guess),), guess.device, guess, truth, out, guess.shape[1], num_warps=16)
