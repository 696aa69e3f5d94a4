"""Our kernels in the form of the functions that transformers' recurrent layers call.

Those have the signatures of the packages fla, mamba_ssm and causal_conv1d, whose argument names
are kept here. A function returns NotImplemented for arguments that it cannot serve.
"""

import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nvfp4kit.kernels.activations import gated_activation, gated_activation_torch
from nvfp4kit.kernels.convolution import causal_conv, causal_conv_torch
from nvfp4kit.kernels.scan import Recurrence, scan, scan_torch

_ACTIVATIONS = {None: None, "silu": "silu", "swish": "silu"}
_NO_LIMIT = 0.0, math.inf


class LayerCall(threading.local):
    """What a layer knows, and does not pass to its functions."""

    mask: Tensor | None = None  # [batch, tokens], 0 for padding
    cached: Any = None  # the layer's part of the cache
    earlier: tuple[Tensor, ...] = ()  # its recurrent state before this call, by head
    dt_limit: tuple[float, float] = _NO_LIMIT


call = LayerCall()


def _skipping(x: Tensor, value: float) -> Tensor:
    """[batch, tokens, ...] with the value for padding that leaves a state as it is."""
    if call.mask is None or call.mask.shape != x.shape[:2]:
        return x
    return x.masked_fill((call.mask == 0).view(*x.shape[:2], *[1] * (x.ndim - 2)), value)


def _floats(*tensors: Tensor | None) -> list[Any]:
    return [x if x is None else x.float() for x in tensors]


def _padding_first(x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """[batch, channels, tokens], which end with those of the mask, with zeros in front in place of
    its padding. Also the index that gathers the tokens from there into their own order."""
    real = torch.nn.functional.pad(mask != 0, (x.shape[2] - mask.shape[1], 0), value=True)
    order = real.byte().argsort(dim=1, stable=True)
    moved = x.masked_fill(~real[:, None], 0).gather(2, order[:, None].expand_as(x))
    return moved, order.argsort(1)[:, None].expand_as(x)


class Functions(NamedTuple):
    conv: Callable[..., Tensor]
    scan: Callable[..., tuple[Tensor, Tensor]]
    gated: Callable[..., Tensor]

    def convolve(
        self, hidden_states: Tensor, weight: Tensor, bias: Tensor | None = None,
        activation: str | None = None, dilation: int = 1, conv_state: Tensor | None = None,
    ) -> Any:  # fmt: skip
        """Of [batch, channels, tokens], after `conv_state`, which then moves on."""
        if activation not in _ACTIVATIONS:
            return NotImplemented
        x, (batch, _, tokens), places = hidden_states, hidden_states.shape, None
        if conv_state is not None:
            x = torch.cat([conv_state, x], 2)
        if call.mask is not None and call.mask.shape[1] <= x.shape[2]:
            x, places = _padding_first(x, call.mask)
            # The layer has already put its last inputs in the cache, padding included.
            held = list(getattr(call.cached, "conv_states", {}).values())
            if len(held) == 1 and conv_state is None and not call.cached.record_past:
                conv_state = held[0]
        if conv_state is not None:
            conv_state.copy_(x[:, :, -conv_state.shape[2] :])
        rest = weight.T.contiguous(), bias, _ACTIVATIONS[activation], dilation, batch
        y = self.conv(x.mT.flatten(0, 1), *rest).view(x.mT.shape).mT
        y = y if places is None else y.gather(2, places)
        return y if tokens == y.shape[2] else y[:, :, -tokens:]

    def _scan(self, tensors: Any, rest: Any, initial: Tensor | None) -> tuple[Tensor, Tensor]:
        """`tensors` are a Recurrence's first five fields, as [batch, tokens, ...]."""
        q, k, v, *gates = tensors
        flat = (
            x if x is None else x.flatten(0, 1) for x in (q.to(v.dtype), k.to(v.dtype), v, *gates)
        )
        if initial is not None:  # The cache overwrites it before any backward pass.
            initial = initial.to(torch.float32, copy=torch.is_grad_enabled())
        y, final = self.scan(Recurrence._make((*flat, *rest, False)), len(v), initial)
        return y.view(v.shape), final

    def delta_rule(
        self, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor,
        initial_state: Tensor | None = None, output_final_state: bool = False,
        use_qk_l2norm_in_kernel: bool = False, chunk_size: int = 0,
    ) -> Any:  # fmt: skip
        """A state is [batch, heads, K, V] here."""
        if not use_qk_l2norm_in_kernel or (g.ndim == 4 and g.shape != key.shape):
            return NotImplemented
        gates = _skipping(g if g.ndim == 4 else g[..., None], 0), _skipping(beta[..., None], 0)
        initial = initial_state if initial_state is None else initial_state.mT
        y, final = self._scan((query, key, value, *gates), (None,) * 3 + _NO_LIMIT, initial)
        return y, final.mT if output_final_state else None

    def mamba2(
        self, hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor,
        D: Tensor | None = None, dt_bias: Tensor | None = None, dt_softplus: bool = False,
        initial_states: Tensor | None = None, dt_limit: Any = _NO_LIMIT,
        return_final_states: bool = False, chunk_size: int = 0,
    ) -> Any:  # fmt: skip
        if not dt_softplus or (D is not None and D.ndim > 1):
            return NotImplemented
        tensors = C, B, hidden_states, _skipping(dt[..., None], -math.inf), None
        rest = *_floats(A if A.ndim == 2 else A[:, None], dt_bias, D), *map(float, dt_limit)
        found = self._scan(tensors, rest, initial_states)
        return found if return_final_states else found[0]

    def mamba2_step(
        self, state: Tensor, hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor,
        D: Tensor | None = None, dt_bias: Tensor | None = None, dt_softplus: bool = False,
        z: Tensor | None = None,
    ) -> Any:  # fmt: skip
        """What belongs to a head comes expanded. transformers limits dt only when it has several
        tokens, and we do it for one too."""
        if D is None or dt_bias is None or not dt_softplus:
            return NotImplemented
        if any(x.stride(-1) and x.shape[-1] > 1 for x in (dt, A, A[..., 0], D, dt_bias)):
            return NotImplemented
        y, final = self.mamba2(
            hidden_states[:, None], dt[:, None, :, 0], A[:, 0, 0], B[:, None], C[:, None], D[:, 0],
            dt_bias[:, 0], True, state, call.dt_limit, True,
        )  # fmt: skip
        state.copy_(final)
        return y[:, 0] if z is None else self.gated(z.to(y.dtype), y[:, 0], "silu")

    def mamba(
        self, hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor,
        D: Tensor | None = None, z: Tensor | None = None, delta_bias: Tensor | None = None,
        delta_softplus: bool = False, return_last_state: bool = False, use_mambapy: bool = False,
        use_associative_scan: bool = False, state: Tensor | None = None,
    ) -> Any:  # fmt: skip
        """Tokens are on the last axis, and each channel is a head. transformers starts from zeros
        whenever it has several tokens, and we go on from the cache."""
        if not delta_softplus:
            return NotImplemented
        if state is None and call.earlier:
            state, call.earlier = call.earlier[0], call.earlier[1:]
        y, final = self.mamba2(
            hidden_states.mT[..., None], dt.mT, A, B.mT[:, :, None], C.mT[:, :, None], D,
            delta_bias, True, state if state is None else state[:, :, None], _NO_LIMIT, True,
        )  # fmt: skip
        y = y.squeeze(3) if z is None else self.gated(z.mT.to(y.dtype), y.squeeze(3), "silu")
        return (y.mT, final.squeeze(2)) if return_last_state else y.mT

    def mamba_step(
        self, state: Tensor, hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor,
        D: Tensor | None = None, dt_bias: Tensor | None = None, dt_softplus: bool = False,
        z: Tensor | None = None,
    ) -> Any:  # fmt: skip
        if not dt_softplus:
            return NotImplemented
        y, final = self.mamba(
            hidden_states[..., None], dt[..., None], A, B[..., None], C[..., None], D,
            z if z is None else z[..., None], dt_bias, True, True, state=state,
        )  # fmt: skip
        state.copy_(final)
        return y[..., 0]


KERNELS = Functions(causal_conv, scan, gated_activation)
TWINS = Functions(causal_conv_torch, scan_torch, gated_activation_torch)
