"""Makes a whole transformers model batch-invariant, and names what it cannot vouch for."""

import inspect
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from nvfp4kit.invariance import modules
from nvfp4kit.invariance.forward import InvariantForward, is_container
from nvfp4kit.invariance.sequences import follow_own_sequences
from nvfp4kit.models.layers import is_standard_experts
from nvfp4kit.runtime import attention
from nvfp4kit.runtime.linear import QuantizedLinear

# These look up rows, or do exactly rounded arithmetic element by element.
_INVARIANT = (
    QuantizedLinear, modules.DenseLinear, modules.DenseConv1D, modules.LayerNorm,
    modules.RMSNorm, modules.Activation, nn.Embedding, nn.Dropout, nn.Identity, nn.ReLU, nn.Tanh,
)  # fmt: skip
_outer = threading.local()


class InvarianceWarning(UserWarning):
    """Some layers of a loaded model may give results that depend on the batch."""


def no_invariance_warning() -> AbstractContextManager[object]:
    """For loads whose caller never sees the model, and is promised nothing of it."""
    return warnings.catch_warnings(action="ignore", category=InvarianceWarning)


def make_invariant(model: PreTrainedModel) -> None:
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if name and (replacement := modules.invariant_replacement(module)):
            model.set_submodule(name, replacement.train(module.training))
    if _can_take_our_attention(model):
        attention.register()
        model.set_attn_implementation(attention.NAME)
    _number_real_tokens(model)
    follow_own_sequences(model)
    _wrap(model)
    _warn(outside_guarantee(model))


def _warn(outside: list[str]) -> None:
    if outside:
        message = f"these layers are outside the batch-invariance guarantee: {'; '.join(outside)}"
        warnings.warn(message, InvarianceWarning, stacklevel=2)


def _is_rope(module: nn.Module) -> bool:
    return "Rotary" in type(module).__name__


def _unwrapped(parent: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The modules that `parent` calls, which have code of their own and no InvariantForward."""
    for name, child in parent.named_children():
        forward = vars(child).get("forward")
        if isinstance(child, _INVARIANT) or _is_rope(child):
            continue
        if is_container(child):
            yield from ((f"{name}.{inner}", found) for inner, found in _unwrapped(child))
        elif not isinstance(forward, InvariantForward) or forward.module() is not child:
            yield name, child


def _wrap(module: nn.Module) -> None:
    for _, child in _unwrapped(module):
        _wrap(child)
    override = vars(module).get("forward")
    if isinstance(override, InvariantForward):  # A shallow copy has the original's.
        override = override.override
    forward = module.forward = InvariantForward(module, _wrap_new_children, override)
    forward.refresh()


def _wrap_new_children(parent: nn.Module) -> None:
    """Such as adapters and a resized head, which arrive after `load`."""
    for name, child in _unwrapped(parent):
        added = "forward" not in vars(child)
        _wrap(child)
        if added:
            _warn(_outside(child, f"{type(parent).__name__}.{name}"))


def _can_take_our_attention(model: PreTrainedModel) -> bool:
    # Hybrids with recurrent layers use the attention interface too, without declaring it.
    layer_types = getattr(model.config.get_text_config(), "layer_types", None) or ()
    declared = model._supports_attention_backend or "linear_attention" in layer_types
    return declared and model._can_set_attn_implementation()


def _number_real_tokens(model: PreTrainedModel) -> None:
    """As `generate` does. Given no positions, a plain forward pass would count the padding."""
    config, base = model.config, model.base_model
    if not model.can_generate() or config.is_encoder_decoder:
        return
    decoder = base if config.get_text_config() is config else model.get_decoder()
    takes_positions = "position_ids" in inspect.signature(decoder.forward).parameters
    skips = any(hasattr(type(m), "create_position_ids_from_input_ids") for m in model.modules())
    if takes_positions and not skips:
        decoder.register_forward_pre_hook(skip_padding, with_kwargs=True)
        if decoder is not base:
            base.register_forward_pre_hook(_note_mask, with_kwargs=True)


def _note_mask(_: nn.Module, __: Any, kwargs: dict[str, Any]) -> None:
    """A multimodal model gives its decoder masks, and maybe positions, of its own making."""
    if not torch.compiler.is_compiling():
        _outer.mask = kwargs.get("attention_mask") if kwargs.get("position_ids") is None else None


def skip_padding(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    mask: Any = args[1] if len(args) > 1 else kwargs.get("attention_mask")
    given = kwargs.get("position_ids")
    outer = None if torch.compiler.is_compiling() else vars(_outer).pop("mask", None)
    mask = mask if getattr(mask, "ndim", 0) == 2 else outer
    # One row of positions that the caller did not give is the outer model's plain count.
    counted = given is None or (outer is not None and given.shape[:-1] == (1,))
    if not counted or getattr(mask, "ndim", 0) != 2 or len(args) > 2:
        return None
    tokens = [*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")]
    if (length := next((x.shape[1] for x in tokens if x is not None), None)) is None:
        return None
    positions = (mask.long().cumsum(1) - 1).clamp(min=0)[:, mask.shape[1] - length :]
    if given is not None:  # It may start from 1.
        positions = positions + given[:, -1:] - (mask.shape[1] - 1)
    return args, kwargs | {"position_ids": positions}


def outside_guarantee(model: PreTrainedModel) -> list[str]:
    """The layers whose results may depend on the batch, with layer numbers as `*`."""
    ours = model.config.get_text_config()._attn_implementation == attention.NAME
    return ([] if ours else [f"attention ({type(model).__name__} keeps its own)"]) + _outside(model)


def _outside(root: nn.Module, prefix: str = "") -> list[str]:
    reasons = ((name, _why_outside(module)) for name, module in root.named_modules(prefix=prefix))
    found = (f"{re.sub(r'[.][0-9]+', '.*', name)} ({reason})" for name, reason in reasons if reason)
    return list(dict.fromkeys(found))


def _why_outside(module: nn.Module) -> str | None:
    if isinstance(module, _INVARIANT) or is_container(module):
        return None
    kind = type(module).__name__
    forward = vars(module).get("forward")
    if _is_rope(module):
        return None
    own = {name for name, _ in module.named_parameters(recurse=False)}
    # Attention's sinks, and the biases of its compressors, go only through ops that we cover.
    if module._modules and own <= {"sinks", "position_bias"}:
        return None
    # The mode covers all the ops of these.
    known = "Router" in kind or kind == "ReLUSquaredActivation" or is_standard_experts(module)
    covered = forward is not None and (known or modules.invariant_replacement(module))
    return None if covered else kind
