"""Makes a whole transformers model batch-invariant, and names what it cannot vouch for."""

import inspect
import re
import threading
import warnings
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from nvfp4kit.invariance import modules
from nvfp4kit.invariance.mode import set_batch_invariant_mode
from nvfp4kit.invariance.routers import fuse_router
from nvfp4kit.models.code import source_of
from nvfp4kit.runtime import attention
from nvfp4kit.runtime.linear import QuantizedLinear
from nvfp4kit.runtime.moe import Experts

# These look up rows, or do exactly rounded arithmetic element by element.
_INVARIANT = (
    QuantizedLinear, modules.DenseLinear, modules.DenseConv1D, modules.LayerNorm,
    modules.RMSNorm, modules.Activation, nn.Embedding, nn.Dropout, nn.Identity, nn.ReLU, nn.Tanh,
)  # fmt: skip
_DIRECT = re.compile(
    r"(F|functional|torch)\.(linear|matmul|bmm|softmax|silu|gelu|sigmoid)\(|\.(mean|sigmoid)\(| @ "
)
_entered = threading.local()


class InvarianceWarning(UserWarning):
    """Some layers of a loaded model may give results that depend on the batch."""


def no_invariance_warning() -> AbstractContextManager[object]:
    """For loads whose caller never sees the model, and is promised nothing of it."""
    return warnings.catch_warnings(action="ignore", category=InvarianceWarning)


def make_invariant(model: Any) -> None:
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if name and (stand_in := modules.invariant_replacement(module)):
            model.set_submodule(name, stand_in.train(module.training))
        fuse_router(module)
    for block in _calls_torch(model).values():
        block.register_forward_pre_hook(enter_mode)
        block.register_forward_hook(leave_mode, always_call=True)
    if _can_take_our_attention(model):
        attention.register()
        model.set_attn_implementation(attention.NAME)
    if _counts_positions_from_zero(model):
        model.base_model.register_forward_pre_hook(skip_padding, with_kwargs=True)
    if outside := outside_guarantee(model):
        message = f"these layers are outside the batch-invariance guarantee: {'; '.join(outside)}"
        warnings.warn(message, InvarianceWarning, stacklevel=5)


def _calls_torch(model: nn.Module) -> dict[str, nn.Module]:
    """The parts of blocks that reduce or route by calling torch directly. They get the mode."""
    return {
        name: module
        for name, module in model.named_modules()
        if any(isinstance(child, Experts) for child in module.children())
        or (re.search(r"\.\d", name) and module._modules and _DIRECT.search(_forward_code(module)))
    }


def _forward_code(module: nn.Module) -> str:
    kind: Any = type(module)
    return source_of(kind.forward) if kind.__module__.startswith("transformers.") else ""


def enter_mode(*_: Any) -> None:
    mode = set_batch_invariant_mode(True)
    mode.__enter__()
    vars(_entered).setdefault("modes", []).append(mode)


def leave_mode(*_: Any) -> None:
    if getattr(_entered, "modes", None):
        _entered.modes.pop().__exit__(None, None, None)


def _can_take_our_attention(model: Any) -> bool:
    """Attention sinks change the softmax, and the kernel has none."""
    sinks = any(getattr(module, "sinks", None) is not None for module in model.modules())
    # Hybrids with recurrent layers use the attention interface too, without declaring it.
    layer_types = getattr(model.config.get_text_config(), "layer_types", None) or ()
    declared = model._supports_attention_backend or "linear_attention" in layer_types
    return declared and model._can_set_attn_implementation() and not sinks


def _counts_positions_from_zero(model: Any) -> bool:
    config = model.config
    return (
        model.can_generate()
        and config.get_text_config() is config
        and not config.is_encoder_decoder
        and "position_ids" in inspect.signature(model.base_model.forward).parameters
        and not any(hasattr(m, "create_position_ids_from_input_ids") for m in model.modules())
    )


def skip_padding(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """Number only real tokens, as `generate` does. A plain forward pass would count the padding."""
    mask, tokens = (
        kwargs.get("attention_mask"),
        [*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")],
    )
    if kwargs.get("position_ids") is not None or getattr(mask, "ndim", 0) != 2 or len(args) > 2:
        return None
    length = next(given.shape[1] for given in tokens if given is not None)
    positions = (mask.long().cumsum(1) - 1).clamp(min=0)  # type: ignore[union-attr]
    return args, kwargs | {"position_ids": positions[:, positions.shape[1] - length :]}


def outside_guarantee(model: Any) -> list[str]:
    """The layers whose results may depend on the batch, with layer numbers as `*`."""
    found, under_mode = [], _calls_torch(model)
    if model.config.get_text_config()._attn_implementation != attention.NAME:
        found.append(f"attention ({type(model).__name__} keeps its own)")
    for name, module in model.named_modules():
        kind, routes = type(module).__name__, name.rpartition(".")[0] in under_mode
        if "Rotary" in kind:
            if re.search("dynamic|longrope", str(getattr(module, "rope_type", ""))):
                found.append(f"{name} (its frequencies follow the longest sequence)")
        elif (
            isinstance(module, _INVARIANT)
            or (routes and "Router" in kind)
            or kind == "ReLUSquaredActivation"
        ):
            continue
        elif list(module.parameters(recurse=False)) or not (
            module._modules or hasattr(module, "__len__")
        ):
            found.append(f"{re.sub(r'[.][0-9]+', '.*', name)} ({kind})")
    return list(dict.fromkeys(found))
