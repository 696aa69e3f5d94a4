"""Makes the modules that sentence-transformers puts after a packed model batch-invariant."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nvfp4kit.invariance.forward import InvariantForward
from nvfp4kit.invariance.mode import set_batch_invariant_mode
from nvfp4kit.invariance.positions import skip_padding
from nvfp4kit.kernels.sizes import power_of_two
from nvfp4kit.runtime.linear import QuantizedLinear


def follow_packed_model(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """A hook for torch to call whenever a module is given a child."""
    is_theirs = type(child).__module__.startswith("sentence_transformers.")
    if child is None or not (is_theirs and isinstance(parent, nn.Sequential)):
        return
    if "forward" not in vars(child) and (_is_packed(child) or _is_packed(parent)):
        kind = _EncoderForward if _is_packed(child) else _PoolingForward
        child.forward = kind(child, _unchanged)


def _is_packed(module: nn.Module) -> bool:
    return any(isinstance(x, QuantizedLinear) for x in module.modules())


def _unchanged(_: nn.Module) -> None:
    pass


class _EncoderForward(InvariantForward):
    """It calls the model's `forward` directly, past the hook that leaves padding uncounted."""

    def __call__(self, features: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        for model in module.children():
            is_hooked = skip_padding in model._forward_pre_hooks.values()
            if is_hooked and (numbered := skip_padding(model, (), dict(features))):
                features.update(numbered[1])
        return type(module).forward(module, features, *args, **kwargs)


class _PoolingForward(InvariantForward):
    def __call__(self, features: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        with set_batch_invariant_mode(), _OverRealTokens(features.get("attention_mask")):
            return type(module).forward(module, features, *args, **kwargs)


class _OverRealTokens(TorchFunctionMode):
    """The invariant mode's sums follow a row's length, which here includes its padding."""

    def __init__(self, mask: Tensor | None) -> None:
        super().__init__()
        self._mask = mask

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.sum, Tensor.sum) and self._mask is not None:
            x, dim = args[0], args[1] if len(args) > 1 else kwargs.get("dim")
            if dim == 1 and x.shape[:2] == self._mask.shape and x.is_floating_point():
                total = _sum_of_tokens(x, self._mask).to(kwargs.get("dtype") or x.dtype)
                return total if kwargs.get("keepdim") else total[:, 0]
        return func(*args, **kwargs)


def _sum_of_tokens(x: Tensor, mask: Tensor) -> Tensor:
    """Pairwise summation from the first real token on. Padding, which is zero, comes last and
    changes no partial sum."""
    order = (mask == 0).int().argsort(dim=1, stable=True)
    x = x.float().take_along_dim(order.view(*order.shape, *[1] * (x.ndim - 2)), 1)
    x = F.pad(x, (*[0, 0] * (x.ndim - 2), 0, power_of_two(x.shape[1]) - x.shape[1]))
    while x.shape[1] > 1:
        x = x[:, ::2] + x[:, 1::2]
    return x
