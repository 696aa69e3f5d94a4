"""Builds an ordinary transformers model around a checkpoint's quantized and dense tensors."""

from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from nvfp4kit.checkpoint import layout, modelopt, naming
from nvfp4kit.fp8 import FP8Tensor
from nvfp4kit.kernels.devices import choose_dtype
from nvfp4kit.models.layers import Layer, match_quantized
from nvfp4kit.models.source import Source
from nvfp4kit.runtime.assembly import assemble, dense_state
from nvfp4kit.runtime.fusion import join_siblings
from nvfp4kit.runtime.invariant_model import make_invariant
from nvfp4kit.runtime.modules import FP8Linear, NVFP4Linear
from nvfp4kit.runtime.steps import add_fast_steps


def build(
    source: Source,
    weights: Mapping[str, layout.Quantized],
    dense: Mapping[str, Tensor],
    dtype: torch.dtype | str | None,
    rounded: Container[int] = (),
) -> Any:
    """`weights` is by layer and `dense` by key. Layers whose width in bits is in `rounded` round
    their inputs. Only `finish` makes the model ready to run."""

    def make(layer: Layer, bias: Tensor | None) -> nn.Module:
        weight, scale = weights[layer.name]
        if isinstance(weight, FP8Tensor):
            return FP8Linear(weight, bias, scale, 8 in rounded)
        return NVFP4Linear(weight, bias, scale, 4 in rounded and scale is not None)

    dtype = choose_dtype(source.dtype if dtype is None or dtype == "auto" else dtype)
    shapes = {name: quantized.weight.shape for name, quantized in weights.items()}
    match = match_quantized(source.skeleton, source.shards.entries, shapes, list(dense))
    layers = [layer for layer in match.layers if layer.name in shapes]
    model = assemble(source, layers, dense_state(source, match, dense), dtype, make)
    owners = {layer.name.rpartition(".")[0]: layer.module.rpartition(".")[0] for layer in layers}
    for key, scale in dense.items():
        owner, _, leaf = modelopt.restored_key(key).rpartition(".")
        if leaf in naming.CACHE_SCALES:  # Only `save_pretrained` reads these.
            model.get_submodule(owners.get(owner, owner)).register_buffer(leaf, scale)
    return model


def finish(model: Any, device: torch.device) -> Any:
    model.to(device).eval()
    join_siblings(model)
    make_invariant(model)
    add_fast_steps(model)
    return model
