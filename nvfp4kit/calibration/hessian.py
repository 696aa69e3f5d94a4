"""The Hessian of a layer's output error, and the gradient that earlier layers' errors add to it.

With x the inputs in the quantized model, x* those in the source, and w_t the Fisher weights:

    hessian = sum_t w_t x_t x_t^T                                  [K, K]
    drift   = sum_t w_t (W x*_t - W x_t + r*_t - r_t) x_t^T        [N, K]

r is the residual stream, for layers that add to it. Adding drift @ hessian^-1 to W would undo the
error so far as well as this layer can.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from nvfp4kit.calibration.products import Multiplier, add_moments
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
    times_weight = Multiplier(weight.T)

    def add(batch: Inputs, share: float) -> None:
        x, root = batch.quantized, batch.weights.sqrt().to(batch.quantized.dtype)[:, None]
        error = None
        if share:
            error = batch.source - x
            error = times_weight(error) if per_token else error
            if batch.residual is not None:
                error += batch.residual[0] - batch.residual[1]
            error *= root * share
        add_moments(hessian, drift, x * root, error)

    # Tokens at position 0 are summed apart, or their massive activations would drown the rest.
    firsts = []
    for batch in batches:
        batch = batch._replace(quantized=round_inputs(batch.quantized))
        (places,) = batch.first.nonzero(as_tuple=True)
        if len(places):
            firsts.append(batch.at(places))
        if len(places) < len(batch.first):
            add(batch._replace(weights=batch.weights.masked_fill(batch.first, 0)), drift_shares[1])
    later_diagonal = hessian.diagonal().clone()
    if firsts:
        add(_joined(firsts), drift_shares[0])
    for total in (hessian, drift, later_diagonal):
        processes.sum(total)
    hessian = hessian.tril_().add_(hessian.tril(-1).T)
    return Statistics(hessian, later_diagonal, drift, not per_token)


def _joined(batches: list[Inputs]) -> Inputs:
    """A residual that one of them lacks is taken as equal in both models."""
    residual = next((x.residual for x in batches if x.residual is not None), None)
    if residual is not None:
        zeros = [residual.new_zeros(2, len(x.weights), residual.shape[2]) for x in batches]
        pairs = zip(batches, zeros, strict=True)
        residual = torch.cat([zero if x.residual is None else x.residual for x, zero in pairs], 1)
    parts = zip(*((x.source, x.quantized, x.weights, x.first) for x in batches), strict=True)
    source, quantized, weights, first = map(torch.cat, parts)
    return Inputs(batches[0].group, source, quantized, weights, first, 0, residual)
