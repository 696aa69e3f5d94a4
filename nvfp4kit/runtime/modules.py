"""Linear layers that hold quantized weights. They keep no dense copy."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from nvfp4kit import kernels
from nvfp4kit.checkpoint import layout, naming
from nvfp4kit.errors import InputError
from nvfp4kit.fp8 import FP8Tensor
from nvfp4kit.kernels.dense import autocast
from nvfp4kit.kernels.quantize import Method, quantize_tensor
from nvfp4kit.tensor import NVFP4Tensor


class QuantizedLinear(nn.Module):
    """Its `state_dict` is in the compressed-tensors layout."""

    _HELD: ClassVar[tuple[str, ...]]  # the weight's tensors
    _PARTS: ClassVar[tuple[str, ...]]  # and their stored form
    _INPUT_SCALE: ClassVar[str]

    def __init__(
        self, weight: Any, bias: Tensor | None = None, input_scale: Tensor | None = None,
        rounds_inputs: bool = False,
    ) -> None:  # fmt: skip
        super().__init__()
        self.out_features, self.in_features = weight.shape
        for name in self._HELD:
            self.register_buffer(name, getattr(weight, name), persistent=False)
        self.register_buffer(self._INPUT_SCALE, input_scale)
        self.bias = bias if bias is None or isinstance(bias, nn.Parameter) else nn.Parameter(bias)
        self.rounds_inputs = rounds_inputs

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, rounds_inputs={self.rounds_inputs}"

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
        weight: Any = self.weight
        destination.update({prefix + part: x for part, x in layout.to_stored(weight).items()})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        _, _, missing_keys, _, error_messages = rest
        stored = {p: state_dict.pop(prefix + p) for p in self._PARTS if prefix + p in state_dict}
        super()._load_from_state_dict(state_dict, prefix, *rest)
        missing_keys += [prefix + part for part in self._PARTS if part not in stored]
        if len(stored) < len(self._PARTS):
            return
        weight = layout.from_stored(prefix.rstrip("."), stored).weight
        if weight.shape != (shape := (self.out_features, self.in_features)):
            error_messages.append(f"{prefix}weight is {weight.shape}, not {shape}")
            return
        self._take(weight)

    def _take(self, weight: Any) -> None:
        for name in self._HELD:
            held, given = getattr(self, name), getattr(weight, name)
            setattr(self, name, given if held.is_meta else held.copy_(given))


class NVFP4Linear(QuantizedLinear):
    """`nn.Linear` with an NVFP4 weight."""

    _HELD = "code_tiles", "scale_tiles", "global_scale"
    _PARTS, _INPUT_SCALE = naming.PARTS, naming.INPUT_SCALE
    code_tiles: Tensor
    scale_tiles: Tensor
    global_scale: Tensor
    input_global_scale: Tensor

    def __init__(self, weight: NVFP4Tensor, *others: Any, **named: Any) -> None:
        super().__init__(weight, *others, **named)
        self._multiplier = weight.multiplier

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
        held, shape = self._buffers, (self.out_features, self.in_features)
        tensors: Any = held["code_tiles"], held["scale_tiles"], held["global_scale"]
        return NVFP4Tensor(tensors[0], tensors[1], tensors[2], shape, self._multiplier)

    def rounded(self, x: Tensor) -> Tensor:
        return kernels.round_to_nvfp4(x, self.input_global_scale) if self.rounds_inputs else x

    def forward(self, x: Tensor) -> Tensor:
        return kernels.nvfp4_matmul(self.rounded(autocast(x)), self.weight, self.bias)

    def _take(self, weight: Any) -> None:
        super()._take(weight)
        self._multiplier = None


class FP8Linear(QuantizedLinear):
    """`nn.Linear` with an FP8 weight. Without an input scale, each token is rounded on its own."""

    _HELD = "values", "scales"
    _PARTS, _INPUT_SCALE = naming.FP8_PARTS, naming.FP8_INPUT_SCALE
    values: Tensor
    scales: Tensor
    input_scale: Tensor | None

    @property
    def weight(self) -> FP8Tensor:
        return FP8Tensor(self.values, self.scales)

    def forward(self, x: Tensor) -> Tensor:
        x = (
            kernels.round_to_fp8(autocast(x), self.input_scale)
            if self.rounds_inputs
            else autocast(x)
        )
        return kernels.fp8_matmul(x, self.weight, self.bias)


def end_to_end(layers: Sequence[NVFP4Linear], name: str) -> Tensor:
    """The layers' buffers end to end. Each layer is left holding its own rows of the result."""
    parts = [getattr(layer, name) for layer in layers]
    whole = parts[0]._base
    if whole is not None and whole.shape[0] == sum(map(len, parts)):
        views = whole.split([len(part) for part in parts])
        if all(
            a.data_ptr() == b.data_ptr() and a.shape == b.shape
            for a, b in zip(views, parts, strict=True)
        ):
            return whole
    with torch.inference_mode(False):
        whole, start = torch.cat(parts), 0
        for layer, part in zip(layers, parts, strict=True):
            setattr(layer, name, whole[start : (start := start + len(part))])
    return whole
