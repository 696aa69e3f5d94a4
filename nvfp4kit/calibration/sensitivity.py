"""Each layer's sensitivity: the KL that quantizing it alone would cost, from one backward pass.

To second order, an error e in a layer's output costs (g . e)^2 / 2, where g is the gradient there
for labels sampled from the model. So the Fisher matrix stands in for the Hessian of the KL.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nvfp4kit.calibration.batches import total_tokens
from nvfp4kit.calibration.fisher import backpropagate
from nvfp4kit.calibration.model import OffloadedModel, Rows
from nvfp4kit.models.layers import Layer

# A layer's output once it is quantized, without its bias, for the source's input.
QuantizedOutput = Callable[[Layer, Tensor], Tensor]


class Sensitivity(NamedTuple):
    kl: float  # a token
    error: float  # of the layer's output, relative to its norm


def measure_sensitivity(
    model: OffloadedModel, rows: Rows, seed: int, quantized: QuantizedOutput,
    advance: Callable[[int], None],
) -> dict[str, Sensitivity]:  # fmt: skip
    # For each layer: the KL, and the squared norms of the error and of the output.
    totals = torch.zeros(len(model.group_of), 3, device=model.device)
    sums = dict(zip(model.group_of, totals, strict=True))

    @torch.no_grad()
    def error_of(layer: Layer, x: Tensor, y: Tensor) -> Tensor:
        error = quantized(layer, x) - y
        sums[layer.name][1:] += torch.stack([z.norm(dtype=torch.float32) for z in (error, y)]) ** 2
        return error

    def linear(layer: Layer, x: Tensor, bias: Tensor | None) -> Tensor:
        def note(products: Tensor) -> None:
            sums[layer.name][0] += products.float().square().sum() / 2

        # The error is added times zero. The gradient of that zero is g . e, for each token.
        zero = x.new_zeros(*x.shape[:-1], 1, requires_grad=True)
        zero.register_hook(note)
        y = model.source_linear(layer, x, None)
        return (y if bias is None else y + bias).addcmul(zero, error_of(layer, x, y))

    def at_head(hidden: Tensor) -> None:
        """The KL itself is at hand here, for a sample of the tokens."""
        if group := model.head_group:
            head = model.head
            x = hidden[:: -(-len(hidden) // model.head.rows)]
            error = error_of(group.layers[0], x, F.linear(x, head.module.weight))
            truth = head.logits(x).log_softmax(-1, torch.float32)
            guess = head.finish(head.module(x) + error).log_softmax(-1, torch.float32)
            kl = F.kl_div(guess, truth.exp(), reduction="batchmean")
            sums[group.name][0] += kl * len(hidden)

    backpropagate(model, rows, seed, advance, linear, at_head=at_head)
    return {
        name: Sensitivity(kl / total_tokens(rows), (error / max(norm, 1e-30)) ** 0.5)
        for name, (kl, error, norm) in zip(sums, model.processes.sum(totals).tolist(), strict=True)
    }
