"""A callable that is set on one module, in the place of a method of its class."""

from collections.abc import Callable
from typing import Any
from weakref import ref

from torch import nn


class Method:
    def __init__(self, module: nn.Module) -> None:
        self.module: Callable[[], Any] = ref(module)  # A cycle would keep a dropped model's memory.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module(),)
