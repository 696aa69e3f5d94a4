"""Linear layers that hold quantized weights. They keep no dense copy."""

from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from itertools import accumulate
from operator import attrgetter
from typing import Any, Self

import torch
from torch import Tensor, nn

from nvfp4kit import kernels
from nvfp4kit.arguments import check_arguments
from nvfp4kit.checkpoint.layers import from_parts
from nvfp4kit.errors import InputError
from nvfp4kit.formats.base import QuantizedTensor
from nvfp4kit.formats.nvfp4 import NVFP4Tensor
from nvfp4kit.formats.spec import FP8, NVFP4, NVFP4_AWQ, PRE_SCALE, Format
from nvfp4kit.kernels.dense import autocast
from nvfp4kit.kernels.gemm_fp8 import w8a8_matmul
from nvfp4kit.kernels.int8 import row_steps
from nvfp4kit.kernels.quantize import Method, quantize_tensor
from nvfp4kit.runtime.fingerprint import snapshot, still_equal
from nvfp4kit.runtime.weight import PackedWeight, weight_of


def absent_weight(dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """An empty tensor that transformers' initializers pass over."""
    weight = torch.empty(0, 0, dtype=dtype, device=device)
    weight._is_hf_initialized = True  # type: ignore[attr-defined]
    return weight


class Seal:
    """Vouches for many layers without a look at each. A layer breaks it when it is changed or
    hooked, or hands out a tensor."""

    def __init__(self, layers: Iterable["QuantizedLinear"], tables: list[Any], marks: Any) -> None:
        """`tables` are the `_modules` that hold the layers, and `marks` is any other state."""
        self._intact = [True]  # Layers get only this, since the seal itself would make a cycle.
        for layer in layers:
            layer._intact = self._intact
        self._tables = tables
        self._snapshot = snapshot([tables, marks])

    def holds(self, marks: Any) -> bool:
        return bool(self._intact) and still_equal(self._snapshot, [self._tables, marks])


def _breaking_seal(method: Callable[..., Any]) -> Any:
    @wraps(method)
    def call(layer: "QuantizedLinear", *args: Any, **kwargs: Any) -> Any:
        result = method(layer, *args, **kwargs)  # First, since a failed `getattr` is harmless.
        if layer._intact:
            layer._intact.clear()
        return result

    return call


class QuantizedLinear(nn.Linear):
    """`nn.Linear` with a weight in any format, which it dequantizes for each call. Its subclasses
    have kernels instead. Its `state_dict` is in the compressed-tensors layout."""

    bias: Any
    transposed = False  # whether it stands for a Conv1D, whose dense weight is [inputs, outputs]
    _dtype: torch.dtype
    _type: Any
    _fields: dict[str, Any]
    _held: tuple[str, ...] = ()
    _intact: list[bool] | None = None  # of its Seal
    __getattr__ = _breaking_seal(nn.Module.__getattr__)
    __setattr__ = _breaking_seal(nn.Module.__setattr__)
    register_forward_hook = _breaking_seal(nn.Module.register_forward_hook)
    register_forward_pre_hook = _breaking_seal(nn.Module.register_forward_pre_hook)

    def __init__(
        self, weight: QuantizedTensor | tuple[int, int], bias: Tensor | None = None,
        input_scale: Tensor | None = None, rounds_inputs: bool = False,
        dtype: torch.dtype = torch.float32,
    ) -> None:  # fmt: skip
        """Given only a shape, it waits for `set_weight`. `dtype` is that of the model around it."""
        nn.Module.__init__(self)
        shape = weight if isinstance(weight, tuple) else weight.shape
        # Plain attributes skip nn.Module's checks, which add up over thousands of experts.
        vars(self).update(out_features=shape[0], in_features=shape[1], _dtype=dtype, bias=None)
        if bias is not None:
            self.bias = bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias)
        if not isinstance(weight, tuple):
            self.set_weight(weight, input_scale, rounds_inputs)

    def set_weight(
        self, weight: QuantizedTensor, input_scale: Tensor | None, rounds_inputs: bool
    ) -> None:
        self.take(weight)
        self._buffers[weight.format.input_scale] = input_scale
        self.rounds_inputs = rounds_inputs

    def take(self, weight: QuantizedTensor) -> None:
        """Hold its tensors as buffers: in place, where this layer has them already."""
        weight = weight.layer.packed_weight() if isinstance(weight, PackedWeight) else weight
        fields = {name: x for name, x in vars(weight).items() if not isinstance(x, Tensor)}
        names = tuple(name for name in vars(weight) if name not in fields)
        vars(self).update(_type=type(weight), _fields=fields, _held=names)
        for name, given in self.buffers_for(weight).items():
            held = self._buffers.get(name)
            self._buffers[name] = given if held is None or held.is_meta else held.copy_(given)
            self._non_persistent_buffers_set.add(name)

    def buffers_for(self, weight: Any) -> dict[str, Tensor]:
        found = {name: getattr(weight, name) for name in self._held}
        if "row_steps" in self._buffers:
            found["row_steps"] = row_steps(getattr(weight, "unscaled", weight))
        return found

    def use_int8(self) -> None:
        """For an NVFP4 weight: multiply as `kernels.int8_matmul` does from now on."""
        self.rounds_inputs, self._buffers["row_steps"] = False, None
        self.take(self.packed_weight())

    def packed_weight(self) -> Any:
        held = self._buffers
        return self._type(**{name: held[name] for name in self._held}, **self._fields)

    @property
    @_breaking_seal
    def weight(self) -> Any:
        """The packed weight. Torch's functions take it as the dense one, dequantized each time."""
        if not self._held:
            return absent_weight(self._dtype, "cpu")
        if torch.compiler.is_compiling():
            return self.packed_weight()
        return weight_of(self, self._dtype)

    @weight.setter
    def weight(self, value: Any) -> None:
        self.weight.data = value

    @staticmethod
    def round_inputs(x: Tensor, scale: Tensor | None) -> Tensor:
        """x as a server would quantize it for this format's tensor cores, dequantized again."""
        raise InputError("this format has no activation quantization")

    @staticmethod
    def matmul(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
        return kernels.linear(x, weight.dequantize(x.dtype), bias)

    def rounded(self, x: Tensor) -> Tensor:
        if not self.rounds_inputs:
            return x
        return self.round_inputs(x, self._buffers[self._type.format.input_scale])

    def forward(self, x: Tensor) -> Tensor:
        return self.matmul(self.rounded(autocast(x)), self.packed_weight(), self.bias)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, rounds_inputs={self.rounds_inputs}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow `.to()` to another device, but never to another type."""

        held = {id(tensor): tensor for tensor in self._buffers.values() if tensor is not None}
        if not held:
            return super()._apply(fn, recurse)
        probe = fn(next(iter(held.values())).new_empty(0, dtype=self._dtype))
        self._dtype = probe.dtype if probe.is_floating_point() else self._dtype

        def keeping_types(tensor: Tensor) -> Tensor:
            if id(tensor) in held and fn(tensor.new_empty(0)).dtype != tensor.dtype:
                return tensor.to(probe.device)
            return fn(tensor)

        return super()._apply(keeping_types, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        parts = self.packed_weight().parts() if self._held else {}
        destination.update({prefix + part: x for part, x in parts.items()})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        _, _, missing_keys, _, error_messages = rest
        format = self._type.format
        stored = {p: state_dict.pop(prefix + p) for p in format.parts if prefix + p in state_dict}
        super()._load_from_state_dict(state_dict, prefix, *rest)
        missing_keys += [prefix + part for part in format.parts if part not in stored]
        if len(stored) < len(format.parts):
            return
        weight = from_parts(prefix.rstrip("."), format, stored).weight
        if weight.shape != (shape := (self.out_features, self.in_features)):
            error_messages.append(f"{prefix}weight is {weight.shape}, not {shape}")
            return
        self.take(weight)


class NVFP4Linear(QuantizedLinear):
    """`nn.Linear` with an NVFP4 weight."""

    code_tiles: Tensor
    scale_tiles: Tensor
    global_scale: Tensor
    input_global_scale: Tensor
    round_inputs = staticmethod(kernels.round_to_nvfp4)  # type: ignore[assignment]
    matmul = staticmethod(kernels.nvfp4_matmul)

    @classmethod
    @check_arguments
    def from_linear(cls, layer: nn.Module, method: Method = "search") -> Self:
        """Quantize an `nn.Linear`, or GPT-2's `Conv1D`, on its own device. It is not changed."""
        if not (isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D"):
            raise InputError(f"from_linear takes a Linear or Conv1D, not {type(layer).__name__}")
        weight: Any = layer.weight if isinstance(layer, nn.Linear) else layer.weight.T
        bias: Any = layer.bias
        if bias is not None:
            bias = nn.Parameter(bias.detach().clone(), bias.requires_grad)
        return cls(quantize_tensor(weight, method), bias, dtype=weight.dtype)

    def forward(self, x: Tensor) -> Tensor:
        if (steps := self._buffers.get("row_steps")) is not None:
            return kernels.int8_matmul(autocast(x), self.packed_weight(), self.bias, steps)
        scale = self._buffers["input_global_scale"] if self.rounds_inputs else None
        return self.matmul(autocast(x), self.packed_weight(), self.bias, scale)

    def packed_weight(self) -> NVFP4Tensor:
        """Spelled out, since the general form costs a microsecond more on each call."""
        held: Any = self._buffers
        tiles = held["code_tiles"], held["scale_tiles"]
        return NVFP4Tensor(*tiles, held["global_scale"], **self._fields)


class FP8Linear(QuantizedLinear):
    """`nn.Linear` with an FP8 weight. Without an input scale, each token is rounded on its own."""

    round_inputs = staticmethod(kernels.round_to_fp8)
    matmul = staticmethod(kernels.fp8_matmul)

    def forward(self, x: Tensor) -> Tensor:
        if not self.rounds_inputs:
            return super().forward(x)
        scale = self._buffers[FP8.input_scale]
        return w8a8_matmul(autocast(x), self.packed_weight(), self.bias, scale)


class AWQLinear(QuantizedLinear):
    """`nn.Linear` with an NVFP4 weight, whose input is scaled by channel before it is rounded."""

    round_inputs = staticmethod(kernels.round_to_nvfp4)  # type: ignore[assignment]

    def rounded(self, x: Tensor) -> Tensor:
        factors: Any = self._buffers[PRE_SCALE]
        return super().rounded(x * factors.to(x.dtype))

    def matmul(self, x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:  # type: ignore[override]
        if (steps := self._buffers.get("row_steps")) is not None:
            return kernels.int8_matmul(x, weight.unscaled, bias, steps)
        return kernels.nvfp4_matmul(x, weight.unscaled, bias)


_methods = attrgetter("__call__", "forward", "matmul", "rounded", "round_inputs", "packed_weight")
_OWN_METHODS = _methods(NVFP4Linear), _methods(FP8Linear)


def has_own_code() -> bool:
    """Whether these classes are unpatched, so that a shortcut may call their kernels for them."""
    return (_methods(NVFP4Linear), _methods(FP8Linear)) == _OWN_METHODS


def linear_type(format: Format) -> type[QuantizedLinear]:
    kinds = {NVFP4: NVFP4Linear, FP8: FP8Linear, NVFP4_AWQ: AWQLinear}
    return kinds.get(format, QuantizedLinear)


def end_to_end(layers: Sequence[NVFP4Linear], name: str) -> Tensor:
    """The layers' buffers end to end. Each layer is left holding its own rows of the result."""
    parts: list[Any] = [layer._buffers[name] for layer in layers]
    whole = parts[0]._base
    heights = [part.shape[0] for part in parts]
    if whole is not None and whole.shape == (sum(heights), *parts[0].shape[1:]):
        starts = accumulate((part.nbytes for part in parts[:-1]), initial=whole.data_ptr())
        if list(starts) == [part.data_ptr() for part in parts]:
            return whole
    with torch.inference_mode(False):
        whole = torch.cat(parts)
        for layer, view in zip(layers, whole.split(heights), strict=True):
            layer._buffers[name] = view
    return whole
