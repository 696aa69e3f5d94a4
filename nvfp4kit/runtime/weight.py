"""What a quantized layer gives as its `.weight`, for code that was written for `nn.Linear`."""

from dataclasses import replace
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from nvfp4kit.errors import InputError
from nvfp4kit.formats.base import QuantizedTensor
from nvfp4kit.kernels.dequantize import dequantize
from nvfp4kit.models.rounding import with_change
from nvfp4kit.runtime.callers import running_method

_METADATA = frozenset({
    "shape", "dtype", "device", "layout", "ndim", "requires_grad", "grad", "grad_fn", "is_leaf",
    "is_cpu", "is_cuda", "is_meta", "is_nested", "is_sparse", "size", "dim", "numel", "__len__",
    "is_floating_point", "is_complex", "get_device", "__hash__",
})  # fmt: skip
_WRITES = frozenset({"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"})
# For each of PEFT's layers that is merged, the weights from before, in the CPU's memory.
_unmerged: WeakKeyDictionary[nn.Module, list[QuantizedTensor]] = WeakKeyDictionary()


class PackedWeight(Tensor):
    """A tensor with no memory. Torch's functions get the layer's weight, dequantized each time,
    and it has the attributes of the layer's QuantizedTensor too.

    Only PEFT's merging may write to it. Any other write would be rounded away without notice.
    """

    layer: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "layer":
            raise AttributeError(name)
        return getattr(self.layer.packed_weight(), name)

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return sum(x.nbytes for x in _tensors(self.layer.packed_weight()).values())

    @property
    def values(self) -> Tensor:  # type: ignore[override]
        return self.layer.packed_weight().values

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.layer.packed_weight().dequantize(dtype)

    def _dense(self) -> Tensor:
        return dequantize(self.layer.packed_weight(), self.dtype)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """A cast dequantizes, and a move to another device does not."""
        if any(isinstance(x, torch.dtype | Tensor) for x in (*args, *kwargs.values())):
            return self._dense().to(*args, **kwargs)
        device = torch.empty(0, device=self.device).to(*args, **kwargs).device
        return self if device == self.device else _copy(self.layer.packed_weight(), device)

    def __reduce_ex__(self, protocol: Any) -> Any:
        packed = self.layer.packed_weight()
        return type(packed), tuple(vars(packed).values())

    def __deepcopy__(self, memo: Any) -> Any:
        return _copy(self.layer.packed_weight(), self.device)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        name = func.__self__.__name__ if name == "__get__" else name
        own = args[0] if args else kwargs.get("tensor")  # as torch.nn.init passes it
        if isinstance(own, PackedWeight):
            if name in _METADATA:
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **kwargs)
            if name == "data" or (
                name == "requires_grad_" and False in (*args[1:], *kwargs.values())
            ):
                return own
            if name in _WRITES or (name.endswith("_") and not name.endswith("__")):
                return own._write(name, func, args[1:], kwargs)
        if isinstance(kwargs.get("out"), PackedWeight):
            raise _refusal(name)
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        given = args, kwargs or {}
        args, kwargs = tree_map_only(PackedWeight, PackedWeight._dense, given)
        return func(*args, **kwargs)

    def _write(self, name: str, func: Any, args: Any, kwargs: Any) -> Tensor:
        layer = self.layer
        if name == "__set__" and (args[0] is False or getattr(args[0], "layer", None) is layer):
            return self  # `requires_grad = False`, or the assignment that ends `data += x`
        method, call = running_method(("merge", "unmerge"), layer)
        if not method:
            raise _refusal(name)
        earlier, old = _unmerged.setdefault(call["self"], []), layer.packed_weight()
        if method == "unmerge" and earlier:  # Subtracting would leave the rounding errors behind.
            layer.take(earlier.pop())
            return self
        dense = dequantize(old, torch.float32)
        func(dense, *tree_map_only(Tensor, Tensor.detach, args), **kwargs)
        new = with_change(old, dense.float())
        if method == "merge":
            earlier.append(_copy(old, torch.device("cpu")))
        layer.take(new)
        return self


def weight_of(layer: Any, dtype: torch.dtype) -> PackedWeight:
    packed = layer.packed_weight()
    device = next(iter(_tensors(packed).values())).device
    kind = _subclass(layer._type)
    weight = Tensor._make_wrapper_subclass(kind, packed.shape, dtype=dtype, device=device)
    weight.layer = layer
    weight._is_hf_initialized = True
    return weight


@cache
def _subclass(plain: Any) -> Any:
    """One that counts as a `plain` too, so that the kernels take it."""
    return plain.register(type(plain.__name__, (PackedWeight,), {}))


def _tensors(packed: QuantizedTensor) -> dict[str, Tensor]:
    return {name: x for name, x in vars(packed).items() if isinstance(x, Tensor)}


def _copy(packed: Any, device: torch.device) -> QuantizedTensor:
    return replace(packed, **{k: x.to(device, copy=True) for k, x in _tensors(packed).items()})


def _refusal(name: str) -> InputError:
    return InputError(
        f"a packed weight cannot be changed in place, as by {name}. Use nvfp4kit.update_weights."
    )
