"""A source model in plain transformers, some of whose linear layers hold no weight."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from nvfp4kit import kernels
from nvfp4kit.loading.building import LoadPlan, from_pretrained
from nvfp4kit.models.layers import Layer
from nvfp4kit.models.source import Source
from nvfp4kit.runtime.linear import absent_weight

# Takes a layer, its input and its bias.
Linear = Callable[[Layer, Tensor, Tensor | None], Tensor]


def zero_output(layer: Layer, x: Tensor, _: Tensor | None) -> Tensor:
    """For a pass that only looks at what follows the blocks."""
    return x.new_zeros(*x.shape[:-1], layer.shape[0])


class FastOnCPU(TorchFunctionMode):
    """Gives FP32 linear layers and plain causal attention to our dense kernels. On AMD's CPUs,
    torch's own reach less than half of their speed."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        wanted = func is F.linear or func is F.scaled_dot_product_attention
        if wanted and len(args) > 1 and args[0].is_cpu and args[0].dtype == torch.float32:
            if func is F.linear:
                return kernels.linear(*args, **kwargs)
            given = {key for key, x in kwargs.items() if isinstance(x, Tensor) or x}
            # Unless there are as many queries as keys, torch aligns the mask otherwise than we do.
            square = len(args) == 3 and args[0].ndim == 4 and args[0].shape[2] == args[1].shape[2]
            if square and given - {"scale", "enable_gqa"} == {"is_causal"}:
                return kernels.attention(*args, causal=True, scale=kwargs.get("scale"))
        return func(*args, **kwargs)


class _OffloadedLinear(nn.Module):
    def __init__(self, linear: Linear, layer: Layer, bias: Tensor | None, like: Tensor) -> None:
        super().__init__()
        self.linear, self.layer, self.bias = linear, layer, bias
        self.weight = like  # Some models ask it for its type or device.

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(self.layer, x, self.bias)


def set_linear(model: nn.Module, linear: Linear) -> None:
    """Change what the offloaded layers call."""
    for module in model.modules():
        if isinstance(module, _OffloadedLinear):
            module.linear = linear


def load_offloaded(
    source: Source, layers: list[Layer], linear: Linear, dtype: torch.dtype, device: torch.device
) -> PreTrainedModel:
    """Each of `layers` calls `linear`."""
    keys = sorted(source.match.targets.keys() - {layer.key for layer in layers})
    dense = {key: source.shards.read_exact(key) for key in keys}
    make = partial(_OffloadedLinear, linear, like=absent_weight(dtype, device))
    plan = LoadPlan(layers=layers, make=make)
    # Only eager attention applies a soft cap in every version of transformers.
    capped = getattr(source.config.get_text_config(), "attn_logit_softcapping", None)
    attention = "eager" if capped else None
    model = from_pretrained(source, source.match, plan, dense, dtype, attn_implementation=attention)
    return model.to(device).eval().requires_grad_(False)
