"""Tells whether anything about a model has changed since a shortcut, such as a graph, was made.

A snapshot is a nest of plain containers that compares equal to the live state while that stands.
One `==` then checks thousands of values, in C.
"""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

# Module attributes that no forward pass reads. Comparing them by identity alone saves time.
_UNREAD = frozenset(
    name for name in vars(nn.Module()) if "state_dict" in name or "backward" in name
)


class _SameTensor:
    """Equal to a tensor until it is written to, resized or given other memory."""

    def __init__(self, tensor: Tensor) -> None:
        self._versioned = not tensor.is_inference()
        self._marks = self._marks_of(tensor)

    def _marks_of(self, tensor: Any) -> tuple[Any, ...]:
        return id(tensor), tensor.data_ptr(), tensor.shape, self._versioned and tensor._version

    def __eq__(self, other: object) -> bool:
        return id(other) == self._marks[0] and self._marks_of(other) == self._marks


class _SameConfig:
    def __init__(self, config: PreTrainedConfig) -> None:
        self._settings = snapshot(vars(config))

    def __eq__(self, other: object) -> bool:
        return self._settings == getattr(other, "__dict__", None)


def snapshot(value: Any) -> Any:
    """A copy for `still_equal`. Modules and other objects in it are compared by identity."""
    if isinstance(value, dict):
        return {key: x if key in _UNREAD else snapshot(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(snapshot, value))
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


def is_hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def has_global_hooks() -> bool:
    return bool(torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)


def _namespaces(classes: Iterable[type]) -> list[Mapping[str, Any]]:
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


class Fingerprint:
    """A model's modules, attributes, configs, hooks, tensors and code, as they are now.

    A write through `.data` leaves no trace on a tensor. That is harmless to a shortcut that reads
    the tensor's memory each time. Pass as `copied` those whose values it has copied or compared:
    `matches` then compares them too, and so waits for their device.

    A module whose `state_summary()` is not None answers with it for itself and its children.
    """

    def __init__(self, model: nn.Module, copied: Iterable[Tensor] = ()) -> None:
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

    def matches(self, model: nn.Module) -> bool:
        modules = [model, *self._below]
        return (
            still_equal(self._states, list(map(vars, modules)))
            and self._types == list(map(type, modules))
            and still_equal(self._code, self._namespaces)
            and all(still_equal(x, module.state_summary()) for module, x in self._summaries.items())
            and (self._values is None or torch.equal(self._values, torch.cat(self._copied)))
        )
