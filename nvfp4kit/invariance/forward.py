"""Runs a module's own code, under the batch-invariant mode if it turns out to need that."""

import inspect
from collections.abc import Callable
from typing import Any
from unittest.mock import ANY
from weakref import ref

import torch
from torch import Tensor, nn

from nvfp4kit.invariance.lora import lora_forward
from nvfp4kit.invariance.mode import call_in_mode, call_outside_mode, uncovered_on
from nvfp4kit.invariance.recurrent import recurrent_forward
from nvfp4kit.invariance.warning import describe, warn_outside
from nvfp4kit.runtime.fingerprint import snapshot, still_equal
from nvfp4kit.runtime.moe import kernel_forward


class InvariantForward:
    """A module's `forward`, set on the instance.

    The mode costs microseconds for each torch call, and most modules only move data between
    their children. So a module runs under it once for prefill and once for decoding, and stays
    under it only if it called an op that the mode replaces. That starts afresh when the module's
    attributes, children or class change, and then `on_change` is called with the module.
    """

    def __init__(
        self, module: nn.Module, on_change: Callable[[nn.Module], None],
        override: Callable[..., Any] | None = None, name: str = "",
    ) -> None:  # fmt: skip
        """`override` is a `forward` that the instance had already. `name` is for warnings."""
        # A cycle would keep a dropped model's memory until the next garbage collection.
        self.module: Callable[[], Any] = ref(module)
        self.on_change, self.override, self.name = on_change, override, name
        self.kernel: Callable[..., Any] | None = None  # does the work of the class's forward
        self._class_forward: Any = None
        self._snapshot: Any = None
        self._watched: list[Any] = []
        self._needs_mode: dict[bool, bool] = {}  # by whether the input is a single token
        self.calls: dict[bool, set[str]] = {}  # the ops that the mode has noted, in the same way

    def __reduce__(self) -> tuple[Any, ...]:
        """In a copy or a pickle of the module, this belongs to the new module."""
        return type(self), (self.module(), self.on_change, self.override, self.name)

    @property
    def __signature__(self) -> inspect.Signature:
        """transformers reads it to learn which inputs a module takes."""
        module = self.module()
        return inspect.signature(self.override or type(module).forward.__get__(module))

    def refresh(self) -> None:
        """Start afresh from the module as it is now."""
        module = self.module()
        self.on_change(module)
        self.kernel = None if self.override else call_outside_mode(_kernel_forward, module)
        self._needs_mode, self.calls = {}, {}
        self._class_forward = type(module).forward
        self._watched = _containers(module)
        state = vars(module)
        self._snapshot = snapshot([state, self._watched])
        # Weights may change freely, and so may the config of a module that has children.
        for name in ("_parameters", "_buffers"):
            self._snapshot[0][name] = state[name]
        if module._modules and "config" in state:
            self._snapshot[0]["config"] = state["config"]
        if "forward" in state:  # Holding it would be a cycle.
            self._snapshot[0]["forward"] = ANY

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        compiling = torch.compiler.is_compiling()
        forward = type(module).forward
        if not compiling and not (
            forward is self._class_forward
            and still_equal(self._snapshot, [module.__dict__, self._watched])
        ):
            self.refresh()
        run = self.override or self.kernel or forward
        given = args if self.override else (module, *args)
        if compiling:
            needed = any(self._needs_mode.values())
            return call_in_mode(run, *given, **kwargs)[0] if needed else run(*given, **kwargs)
        first = args[0] if args else next(iter(kwargs.values()), None)
        decoding = isinstance(first, Tensor) and first.ndim > 1 and first.shape[1] == 1
        if self._needs_mode.get(decoding) is False or (module.training and _recomputes(module)):
            if torch._C._len_torch_function_stack():
                return call_outside_mode(run, *given, **kwargs)
            return run(*given, **kwargs)
        output, calls = call_in_mode(run, *given, **kwargs)
        if not calls <= self.calls.setdefault(decoding, set()):
            known = self.uncovered()
            self.calls[decoding] |= calls
            if (found := self.uncovered()) and found != known:
                warn_outside([found])
        if decoding not in self._needs_mode:
            self._needs_mode[decoding] = bool(calls) or self._may_compute(module)
        return output

    def watch_again(self) -> None:
        """After a run whose few tokens may not have reached every branch."""
        self._needs_mode = {}

    def _may_compute(self, module: nn.Module) -> bool:
        """Whatever one call of it shows: a leaf is there for that, as are parameters that a KV
        compressor uses only once a group of tokens is whole. A multimodal model has code that only
        images reach."""
        is_multimodal = hasattr(module, "get_image_features")
        return is_multimodal or (
            not self.kernel and bool(module._parameters or not module._modules)
        )

    def uncovered(self) -> str | None:
        """A description of the module, if it has called ops that the mode does not cover."""
        names = ", ".join(sorted(filter(uncovered_on, set().union(*self.calls.values()))))
        return describe(self.name, self.module(), f"calls {names}") if names else None


def _kernel_forward(module: nn.Module) -> Callable[..., Any] | None:
    return kernel_forward(module) or recurrent_forward(module) or lora_forward(module)


def _recomputes(module: nn.Module) -> bool:
    """Whether its class's `forward` checkpoints activations. The backward pass would then run its
    code again without the mode, and must find the same ops."""
    is_on = getattr(module, "gradient_checkpointing", False) and torch.is_grad_enabled()
    return is_on and type(module).forward.__code__.co_name == "forward_with_checkpointing"


def is_container(module: nn.Module) -> bool:
    """Such as a ModuleList, which is never called."""
    return type(module).forward is nn.Module.forward


def _containers(module: nn.Module) -> list[Any]:
    """The tables of children that the module reaches without calling another module."""
    found = [child for child in module.children() if is_container(child)]
    for container in found:
        found += filter(is_container, container.children())
    return [container._modules for container in found]
