"""Tells whether anything about a model has changed since a shortcut, such as a graph, was made.

A snapshot is a nest of plain containers that compares equal to the live state while that stands.
One `==` then checks thousands of values, in C.
"""

import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

# Module attributes that no forward pass reads. Comparing them by identity alone saves time.
_UNREAD = frozenset(
    filter(re.compile("state_dict|backward|hooks_|_set$").search, vars(nn.Module()))
)
_LIBRARIES = (
    "nvfp4kit",
    "transformers",
    "torch",
    "kernels",
    "peft",
    "typing",
    "typing_extensions",
    "dataclasses",
)


class _SameTensor:
    """Equal to a tensor until it is written to, resized or given other memory."""

    __slots__ = "_address", "_id", "_shape", "_version"

    def __init__(self, tensor: Tensor) -> None:
        self._id, self._address, self._shape = id(tensor), tensor.data_ptr(), tensor.shape
        # An optimizer writes to matrices at each step, and no shortcut depends on their values.
        is_free = tensor.is_inference() or (isinstance(tensor, nn.Parameter) and tensor.ndim > 1)
        self._version = None if is_free else tensor._version

    def __eq__(self, other: Any) -> bool:
        return (
            id(other) == self._id
            and other.data_ptr() == self._address
            and other.shape == self._shape
            and (self._version is None or other._version == self._version)
        )


class _SameConfig:
    def __init__(self, config: PreTrainedConfig) -> None:
        self._settings = snapshot(vars(config))

    def __eq__(self, other: object) -> bool:
        return self._settings == getattr(other, "__dict__", None)


def snapshot(value: Any) -> Any:
    """A copy for `still_equal`. Modules and other objects in it are compared by identity."""
    if isinstance(value, dict):
        return {key: x if key in _UNREAD else snapshot(x) for key, x in value.items()}
    if isinstance(value, list):
        return list(map(snapshot, value))
    if isinstance(value, tuple):
        # A NamedTuple stays one, or `==` would ask the live side first, whose tensors are slow.
        items = map(snapshot, value)
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    if isinstance(value, set):
        return set(value)
    if isinstance(value, Tensor):
        return _SameTensor(value)
    return _SameConfig(value) if isinstance(value, PreTrainedConfig) else value


def still_equal(before: Any, live: Any) -> bool:
    try:
        return bool(before == live)
    except (RuntimeError, ValueError, AttributeError):  # An array has taken a number's place.
        return False


def is_unpatched(function: Any, home: str) -> bool:
    """Whether a function found in the Python module `home` is one that the libraries put there."""
    origin = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
    if origin.startswith("transformers.models.") and origin != home:
        return False
    wrapped = getattr(function, "__wrapped__", None)
    return origin.partition(".")[0] in _LIBRARIES and (not wrapped or is_unpatched(wrapped, home))


def has_own_forward(module: nn.Module) -> bool:
    return is_unpatched(type(module).forward, type(module).__module__)


def is_hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def has_global_hooks() -> bool:
    return bool(torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)


def _namespaces(classes: Iterable[type]) -> list[Mapping[Any, Any]]:
    """Where the code of these classes can be patched or hooked."""
    bases = {base for kind in classes for base in kind.__mro__[:-1]}
    homes = {base.__module__ for base in bases} | {"torch.nn.functional", "nvfp4kit.kernels"}
    return [
        *map(vars, bases),
        *(vars(sys.modules[home]) for home in homes if home in sys.modules),
        AttentionInterface._global_mapping,
        AttentionMaskInterface._global_mapping,
        torch_module._global_forward_hooks,
        torch_module._global_forward_pre_hooks,
    ]


class Derived(NamedTuple):
    """A shortcut's own tensor, which it has computed from some of the model's."""

    tensor: Tensor
    sources: list[Tensor]
    compute: Callable[[], Tensor]


class Fingerprint:
    """A model's modules, attributes, configs, hooks, tensors and code, as they are now.

    A write through `.data` leaves no trace on a tensor. That is harmless to a shortcut that reads
    the tensor's memory each time. Pass as `copied` those whose values it has copied or compared:
    `matches` then compares them too, and so waits for their device.

    A module whose `state_summary()` is not None answers with it for itself and its children.
    """

    def __init__(
        self, model: nn.Module, copied: Iterable[Tensor] = (), derived: Iterable[Derived] = ()
    ) -> None:
        self._derived = list(derived)
        copied = [*copied, *(x for each in self._derived for x in each.sources)]
        modules: list[Any] = [model]
        self._summaries = {}
        for module in modules:
            for child in module.children():
                if hasattr(type(child), "state_summary") and (summary := child.state_summary()):
                    self._summaries[child] = snapshot(summary)
                else:
                    modules.append(child)
        self._below = modules[1:]  # Without the model, which may be this object's weak key.
        self._types = list(map(type, modules))
        self._states = snapshot(list(map(vars, modules)))
        self._namespaces = _namespaces({*self._types, *map(type, self._summaries)})
        self._code = list(map(dict, self._namespaces))
        self._copied = [tensor.detach().flatten() for tensor in copied]
        self._values = torch.cat(self._copied) if self._copied else None
        _live.add(self)

    def _accept(self, addresses: set[int]) -> None:
        for tensor, sources, compute in self._derived:  # in the order in which they were made
            # The storage, since the tensor may be a view that repeats its elements.
            tensor.untyped_storage().copy_(compute().untyped_storage())
            addresses = addresses | {x.data_ptr() for x in sources}
        if self._values is not None:
            known = self._values.split(list(map(len, self._copied)))
            pairs = zip(self._copied, known, strict=True)
            self._values = torch.cat([x if x.data_ptr() in addresses else old for x, old in pairs])

    def matches(self, model: nn.Module) -> bool:
        modules = [model, *self._below]
        return (
            still_equal(self._states, list(map(vars, modules)))
            and self._types == list(map(type, modules))
            and still_equal(self._code, self._namespaces)
            and all(still_equal(x, module.state_summary()) for module, x in self._summaries.items())
            and (self._values is None or torch.equal(self._values, torch.cat(self._copied)))
        )


_live: WeakSet[Fingerprint] = WeakSet()


def accept_values(model: nn.Module, tensors: Iterable[Tensor]) -> None:
    """Bring the model's shortcuts up to date with its values, by deriving their tensors again.
    The caller vouches that no comparison of these `tensors` would now go another way."""
    addresses, modules = {tensor.data_ptr() for tensor in tensors}, set(model.modules())
    for fingerprint in list(_live):
        if not modules.isdisjoint(fingerprint._below):
            fingerprint._accept(addresses)
