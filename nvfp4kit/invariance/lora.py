"""Runs PEFT's LoRA layers as `AdaptedLinear`, which has the bits of their own code.

That code takes nine ops for each layer, most of them over FP32 copies of the activations.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from nvfp4kit.kernels.dense import autocast
from nvfp4kit.kernels.lora import AdaptedLinear
from nvfp4kit.kernels.ops import FLOATS, is_traced
from nvfp4kit.runtime.fingerprint import has_global_hooks, has_own_forward, is_hooked
from nvfp4kit.runtime.linear import FP8Linear, NVFP4Linear, has_own_code


def lora_forward(module: nn.Module) -> Callable[..., Any] | None:
    """A `forward` for the module, if it is PEFT's LoRA around a quantized layer."""
    kind = type(module)
    if (kind.__module__, kind.__name__) != ("peft.tuners.lora.layer", "Linear"):
        return None
    is_ours = type(module._modules.get("base_layer")) in (NVFP4Linear, FP8Linear)
    return _forward if is_ours and has_own_forward(module) else None


def _weight_of(layer: Any) -> Tensor | None:
    """Of one of the adapter's two layers, unless anything has been done to it."""
    if type(layer) is not nn.Linear or layer._forward_hooks or layer._forward_pre_hooks:
        return None
    is_patched = getattr(vars(layer).get("forward"), "override", True) is not None
    return (
        None if is_patched or layer._parameters["bias"] is not None else layer._parameters["weight"]
    )


def _forward(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    parts, names = layer._modules, layer.active_adapters
    name, base = names[0] if len(names) == 1 else None, parts["base_layer"]
    a, b = (_weight_of(parts[part]._modules.get(name)) for part in ("lora_A", "lora_B"))
    if (
        a is None or b is None or a.dtype != b.dtype or a.dtype not in FLOATS or args or kwargs
        or layer.disable_adapters or layer.merged or name in layer.lora_variant
        or not layer.cast_input_dtype_enabled or is_traced(x, a, b) or x.ndim < 2 or not x.numel()
        or is_hooked(base) or has_global_hooks() or not has_own_code()
        or (base.bias is not None and base.bias.requires_grad)
    ):  # fmt: skip
        return type(layer).forward(layer, x, *args, **kwargs)
    rows, dropout = x.flatten(0, -2), parts["lora_dropout"][name]
    is_idle = type(dropout) is nn.Identity or (type(dropout) is nn.Dropout and not dropout.training)
    dropped = None if is_idle else dropout(rows.to(a.dtype))
    adapter = autocast(a), autocast(b), layer.scaling[name]
    y = AdaptedLinear.apply(rows, dropped, *adapter, base.forward, base.packed_weight())
    return y.view(*x.shape[:-1], -1)
