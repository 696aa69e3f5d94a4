"""The Hessian of a layer's output error, and the gradient that earlier layers' errors add to it.

With x the inputs in the quantized model, x* those in the source, and w_t the Fisher weights:

    hessian = sum_t w_t x_t x_t^T                                  [K, K]
    drift   = sum_t w_t (W x*_t - W x_t + r*_t - r_t) x_t^T        [N, K]

r is the residual stream, for layers that add to it. Adding drift @ hessian^-1 to W would undo the
error so far as well as this layer can.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from nvfp4kit.calibration.model import matmul
from nvfp4kit.calibration.replay import Inputs, Rounding
from nvfp4kit.distributed import ProcessGroup


class Statistics(NamedTuple):
    hessian: Tensor
    later_diagonal: Tensor  # the Hessian's diagonal without the tokens at position 0
    drift: Tensor
    of_inputs: bool  # whether the drift is [K, K], and still has to be multiplied by W


def accumulate(
    weight: Tensor, batches: list[Inputs], round_inputs: Rounding,
    drift_shares: tuple[float, float], processes: ProcessGroup,
) -> Statistics:  # fmt: skip
    """`drift_shares` multiply the drift of tokens at position 0, and of later ones."""
    n, k = weight.shape
    # Applying W to each token is needed for the residual, and is less work where N is far below K.
    per_token = batches[0].residual is not None or 2 * n < k
    hessian = weight.new_zeros(k, k, dtype=torch.float32)
    drift = weight.new_zeros(n if per_token else k, k, dtype=torch.float32)
    later_diagonal = hessian.new_zeros(k)
    edges = sorted({*range(0, k, max(k // 256 * 64, 128)), k})
    for batch in batches:
        x = round_inputs(batch.quantized)
        root = batch.weights.sqrt().to(weight.dtype)[:, None]
        weighted = x * root
        for start, end in pairwise(edges):  # only the lower triangle
            hessian[start:, start:end] += _product(weighted[:, start:], weighted[:, start:end])
        later_diagonal += (~batch.first).float() @ weighted.square().float()
        if any(drift_shares):
            error = matmul(batch.source - x, weight.T) if per_token else batch.source - x
            if batch.residual is not None:
                error += batch.residual[0] - batch.residual[1]
            shares = torch.where(batch.first, *drift_shares).to(root.dtype)[:, None]
            drift += _product(error.mul_(root * shares), weighted)
    for total in (hessian, drift, later_diagonal):
        processes.sum(total)
    hessian = hessian.tril_().add_(hessian.tril(-1).T)
    return Statistics(hessian, later_diagonal, drift, not per_token)


def _product(a: Tensor, b: Tensor) -> Tensor:
    """a.T @ b in FP32."""
    return matmul(a.T, b) if a.dtype == torch.float32 else torch.mm(a.T, b, out_dtype=torch.float32)
