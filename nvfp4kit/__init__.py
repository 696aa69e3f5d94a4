"""Compress models to NVFP4 and run them, still packed, on batch-invariant kernels.

Names resolve on first use, so importing the package does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nvfp4kit.errors import NVFP4KitError

if TYPE_CHECKING:
    from nvfp4kit import kernels
    from nvfp4kit.kernels.quantize import quantize_tensor
    from nvfp4kit.tensor import NVFP4Tensor

_HOMES = {
    "NVFP4Tensor": "tensor",
    "quantize_tensor": "kernels.quantize",
}

__all__ = [
    "NVFP4KitError",
    "NVFP4Tensor",
    "kernels",
    "quantize_tensor",
]


def __getattr__(name: str) -> Any:
    if name == "kernels":
        return import_module("nvfp4kit.kernels")
    if name not in _HOMES:
        raise AttributeError(f"module 'nvfp4kit' has no attribute {name!r}")
    return getattr(import_module(f"nvfp4kit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
