"""The short causal convolution of recurrent layers: a filter for each channel, and an activation.

x        [tokens, channels]   sequence after sequence
weight   [taps, channels]     the last tap is the token's own

Taps are added to the bias in order, in FP32, and the result is rounded once.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from nvfp4kit.kernels.activations import activation_torch
from nvfp4kit.kernels.ops import backward_of, body, library_op, like_input
from nvfp4kit.kernels.scan import Runs, by_token


def causal_conv_torch(
    x: Tensor, weight: Tensor, bias: Tensor | None, name: str | None, dilation: int, batch: int
) -> Tensor:
    padded = F.pad(x.float().unflatten(0, (batch, -1)), (0, 0, (len(weight) - 1) * dilation, 0))
    y: Any = 0 if bias is None else bias.float()
    for tap, factors in enumerate(weight.float()):
        y = y + padded.narrow(1, tap * dilation, len(x) // batch) * factors
    return (activation_torch(y, name) if name else y).flatten(0, 1).to(x.dtype)


def _run(x: Any, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    bias = bias if bias is None else bias.contiguous()
    return body("convolution", weight).convolve(by_token(x), weight.contiguous(), bias, *rest)


@library_op(like_input, backward_of(causal_conv_torch))
def _causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, name: str | None, dilation: int, batch: int
) -> Tensor:
    return _run(x, weight, bias, name, dilation, batch, None, None) if x.numel() else like_input(x)


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, name: str | None, dilation: int, batch: int
) -> Tensor:
    """For `batch` sequences of one length, with zeros before each. `name` is the activation's."""
    return _causal_conv(x, weight, bias, name, dilation, batch)


def window_of(taps: int, dilation: int) -> int:
    """How many tokens a filter spans, and so how many a state holds."""
    return (taps - 1) * dilation + 1


def causal_conv_in_place(
    x: Any, weight: Tensor, bias: Tensor | None, name: str | None, dilation: int, states: Tensor,
    runs: Runs,
) -> Tensor:  # fmt: skip
    """For runs of any lengths, whose last inputs are in `states` [slots, window, channels]."""
    return _run(x, weight, bias, name, dilation, len(runs.table), states, runs)
