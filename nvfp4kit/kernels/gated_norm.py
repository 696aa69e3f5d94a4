"""The gated RMSNorm after a recurrence: over groups of a row, times an activation of the gate.

Mamba-2 applies the gate before the norm, and delta nets after it. All is in FP32, rounded once.
"""

from typing import Any

from torch import Tensor

from nvfp4kit.errors import InputError
from nvfp4kit.kernels.activations import activation_torch
from nvfp4kit.kernels.norms import rms_norm_torch
from nvfp4kit.kernels.ops import as_rows, backward_of, body, check, library_op, like_input
from nvfp4kit.kernels.scan import by_token


def gated_norm_torch(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float, group: int, name: str, gate_first: bool
) -> Tensor:
    factor = activation_torch(gate.float(), name)
    y = x.float() * factor if gate_first else x.float()
    y = rms_norm_torch(y.unflatten(-1, (-1, group)), None, eps).flatten(-2)
    y = y * weight.float().repeat(x.shape[-1] // len(weight))
    return (y if gate_first else y * factor).to(x.dtype)


def gated_norm_rows(x: Tensor, gate: Any, weight: Tensor, *rest: Any) -> Tensor:
    """For [rows, length], along which the weight repeats. The gate may be a SplitSum."""
    return body("gated_norm", x).normalize(
        x.contiguous(), by_token(gate), weight.contiguous(), *rest
    )


@library_op(like_input, backward_of(gated_norm_torch))
def _gated_norm(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float, group: int, name: str, gate_first: bool
) -> Tensor:
    if not x.numel():
        return like_input(x)
    rest = weight, eps, group, name, gate_first
    return gated_norm_rows(as_rows(x), as_rows(gate), *rest).view(x.shape)


def gated_norm(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float, group: int, name: str, gate_first: bool
) -> Tensor:
    """`name` is that of the gate's activation."""
    check("gated_norm", x, gate, weight)
    if gate.shape != x.shape or x.shape[-1] % len(weight) or len(weight) % group:
        raise InputError(
            f"gated_norm cannot take x {list(x.shape)}, a gate {list(gate.shape)} and a weight of "
            f"{len(weight)} in groups of {group}"
        )
    return _gated_norm(x, gate, weight, eps, group, name, gate_first)
