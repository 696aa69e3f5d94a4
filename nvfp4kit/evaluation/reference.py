"""The source model in plain transformers and FP32, which scores are measured against."""

import copy
from typing import Any

import torch
from torch import nn

from nvfp4kit.errors import CheckpointError
from nvfp4kit.kernels.devices import free_bytes
from nvfp4kit.models.layers import match_layers
from nvfp4kit.models.source import Source
from nvfp4kit.runtime.assembly import quiet_transformers


def load_reference(source: Source, device: torch.device) -> Any:
    """Where FP32 would not fit, weights stay mapped from disk and each is widened as it is used."""
    if source.quantization:
        raise CheckpointError(f"the reference {source.name} is quantized. Give the original model.")
    match_layers(source.skeleton, source.shards.entries)
    wide_bytes = sum(4 * entry.numel for entry in source.shards.entries.values())
    fits = wide_bytes < 0.6 * min(free_bytes(device), free_bytes(torch.device("cpu")))
    # Only eager attention applies a soft cap in every version of transformers.
    capped = getattr(source.config.get_text_config(), "attn_logit_softcapping", None)
    with quiet_transformers():
        model = source.model_class.from_pretrained(
            source.folder,
            config=copy.deepcopy(source.config),
            dtype=torch.float32 if fits else _stored_dtype(source),
            attn_implementation="eager" if capped else None,
            generation_config=source.skeleton.generation_config,
            use_safetensors=True,
            use_kernels=False,
        )
    if fits:
        return model.to(device).eval()
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(
                module,
                name,
                buffer.to(device, torch.float32 if buffer.is_floating_point() else None),
            )
        _widen_on_use(module, device)
    return model.eval()


def _stored_dtype(source: Source) -> torch.dtype:
    """The type that loses nothing of any parameter."""
    types = {
        e.dtype for e in source.shards.entries.values() if e.dtype.is_floating_point and e.shape
    }
    return types.pop() if len(types) == 1 else torch.float32


def _widen_on_use(module: nn.Module, device: torch.device) -> None:
    stored = [(parameter, parameter.data) for parameter in module.parameters(recurse=False)]

    def widen(*_: Any) -> None:
        for parameter, data in stored:
            parameter.data = data.to(device).float()

    def restore(*_: Any) -> None:
        for parameter, data in stored:
            parameter.data = data

    module.register_forward_pre_hook(widen)
    module.register_forward_hook(restore, always_call=True)
