"""Compress models to NVFP4 and run them, still packed, on batch-invariant kernels.

Names resolve on first use, so importing the package does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nvfp4kit.errors import NVFP4KitError as NVFP4KitError

if TYPE_CHECKING:
    from nvfp4kit import kernels as kernels
    from nvfp4kit.comparison.runner import compare as compare
    from nvfp4kit.conversion.in_memory import quantize_model as quantize_model
    from nvfp4kit.conversion.pipeline import quantize as quantize
    from nvfp4kit.conversion.relayout import convert as convert
    from nvfp4kit.evaluation.quality import evaluate as evaluate
    from nvfp4kit.formats.nvfp4 import NVFP4Tensor as NVFP4Tensor
    from nvfp4kit.generation.api import generate as generate
    from nvfp4kit.generation.engine import free_cache as free_cache
    from nvfp4kit.inspection.inspect import inspect as inspect
    from nvfp4kit.inspection.verify import verify as verify
    from nvfp4kit.invariance.mode import set_batch_invariant_mode as set_batch_invariant_mode
    from nvfp4kit.kernels.norms import TokenMixing as TokenMixing
    from nvfp4kit.kernels.quantize import quantize_tensor as quantize_tensor
    from nvfp4kit.loading.load import load as load
    from nvfp4kit.loading.register import register as register
    from nvfp4kit.loading.update import update_weights as update_weights
    from nvfp4kit.recipe.schema import Recipe as Recipe
    from nvfp4kit.runtime.linear import NVFP4Linear as NVFP4Linear
    from nvfp4kit.runtime.moe import NVFP4Experts as NVFP4Experts

__version__ = "0.3.0"

_HOMES = {
    "NVFP4Experts": "runtime.moe",
    "NVFP4Linear": "runtime.linear",
    "NVFP4Tensor": "formats.nvfp4",
    "Recipe": "recipe.schema",
    "TokenMixing": "kernels.norms",
    "compare": "comparison.runner",
    "convert": "conversion.relayout",
    "inspect": "inspection.inspect",
    "evaluate": "evaluation.quality",
    "free_cache": "generation.engine",
    "generate": "generation.api",
    "load": "loading.load",
    "quantize": "conversion.pipeline",
    "quantize_model": "conversion.in_memory",
    "quantize_tensor": "kernels.quantize",
    "register": "loading.register",
    "set_batch_invariant_mode": "invariance.mode",
    "update_weights": "loading.update",
    "verify": "inspection.verify",
}

__all__ = sorted([*_HOMES, "NVFP4KitError", "kernels"])


def __getattr__(name: str) -> Any:
    if name == "kernels":
        return import_module("nvfp4kit.kernels")
    if name not in _HOMES:
        raise AttributeError(f"module 'nvfp4kit' has no attribute {name!r}")
    return getattr(import_module(f"nvfp4kit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
