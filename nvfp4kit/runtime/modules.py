"""Modules that hold packed weights. They keep no dense copy."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from nvfp4kit.checkpoint import layout
from nvfp4kit.errors import InputError
from nvfp4kit.kernels import nvfp4_matmul
from nvfp4kit.kernels.dense import autocast
from nvfp4kit.kernels.quantize import Method, quantize_tensor
from nvfp4kit.tensor import NVFP4Tensor

_BUFFERS = ("code_tiles", "scale_tiles", "global_scale")


class NVFP4Linear(nn.Module):
    """`nn.Linear` with an NVFP4 weight. Its `state_dict` is in the compressed-tensors layout."""

    code_tiles: Tensor
    scale_tiles: Tensor
    global_scale: Tensor

    def __init__(self, weight: NVFP4Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        for name in _BUFFERS:
            self.register_buffer(name, getattr(weight, name), persistent=False)
        self.bias = bias if bias is None or isinstance(bias, nn.Parameter) else nn.Parameter(bias)

    @classmethod
    def from_linear(cls, layer: Any, method: Method = "search") -> Self:
        """Quantize an `nn.Linear`, or GPT-2's `Conv1D`, on its own device. It is not changed."""
        if not (isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D"):
            raise InputError(f"from_linear takes a Linear or Conv1D, not {type(layer).__name__}")
        weight = layer.weight if isinstance(layer, nn.Linear) else layer.weight.T
        bias = layer.bias
        if bias is not None:
            bias = nn.Parameter(bias.detach().clone(), bias.requires_grad)
        return cls(quantize_tensor(weight, method), bias)

    @property
    def weight(self) -> NVFP4Tensor:
        shape = self.out_features, self.in_features
        return NVFP4Tensor(self.code_tiles, self.scale_tiles, self.global_scale, shape)

    def forward(self, x: Tensor) -> Tensor:
        return nvfp4_matmul(autocast(x), self.weight, self.bias)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow `.to()` to another device, but never to another type."""

        def keeping_types(tensor: Tensor) -> Tensor:
            if not any(tensor is held for held in self._buffers.values()):
                return fn(tensor)
            probe = fn(tensor.new_empty(0))
            return fn(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)

        return super()._apply(keeping_types, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for part, tensor in layout.to_stored(self.weight).items():
            destination[prefix + part] = tensor

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        _, _, missing_keys, _, error_messages = rest
        stored = {p: state_dict.pop(prefix + p) for p in layout.PARTS if prefix + p in state_dict}
        super()._load_from_state_dict(state_dict, prefix, *rest)
        missing_keys += [prefix + part for part in layout.PARTS if part not in stored]
        if len(stored) < len(layout.PARTS):
            return
        weight = layout.from_stored(prefix.rstrip("."), stored)
        if weight.shape != self.weight.shape:
            error_messages.append(f"{prefix}weight is {weight.shape}, not {self.weight.shape}")
            return
        for name in _BUFFERS:
            held, given = getattr(self, name), getattr(weight, name)
            setattr(self, name, given if held.is_meta else held.copy_(given))


class NVFP4Experts(nn.Module):
    """A mixture's experts, each a gated MLP of packed layers under its stored names."""

    def __init__(
        self,
        experts: Sequence[Mapping[str, NVFP4Linear]],
        names: Mapping[str, str],
        act_fn: nn.Module,
    ) -> None:
        """`names` gives the keys of each expert's "gate", "up" and "down" layer."""
        super().__init__()
        self.num_experts, self.act_fn = len(experts), act_fn
        self._names = [names[role] for role in ("gate", "up", "down")]
        for number, layers in enumerate(experts):
            self.add_module(str(number), nn.ModuleDict(layers))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Each token adds its experts' outputs in its own order of choice, whoever shares them."""
        tokens, choices = top_k_index.shape
        picked, order = top_k_index.flatten().sort(stable=True)
        counts = torch.bincount(picked, minlength=self.num_experts).tolist()
        outputs = hidden_states.new_zeros(tokens * choices, hidden_states.shape[-1])
        for number, places in enumerate(order.split(counts)[: self.num_experts]):
            if len(places):
                gate, up, down = (self.get_submodule(f"{number}.{name}") for name in self._names)
                x = hidden_states[places // choices]
                outputs[places] = down(self.act_fn(gate(x)) * up(x)).to(outputs.dtype)
        weighted = outputs.view(tokens, choices, -1).float() * top_k_weights[..., None].float()
        return sum(weighted.unbind(1)[1:], weighted[:, 0]).to(hidden_states.dtype)
