"""Finds a running method, for what transformers and PEFT do without offering a hook."""

import inspect
from collections.abc import Container
from typing import Any

from torch import nn


def running_method(names: Container[str], module: nn.Module) -> tuple[str, dict[str, Any]]:
    """The name and local variables of the innermost call of a method with one of these names, on
    `module` or on a module around it. Both are empty if there is none."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name in names:
            owner = frame.f_locals.get("self")
            if isinstance(owner, nn.Module) and any(x is module for x in owner.modules()):
                return frame.f_code.co_name, dict(frame.f_locals)
    return "", {}
