"""Builds an ordinary transformers model around a checkpoint's quantized and dense tensors."""

from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from nvfp4kit.checkpoint.contents import canonical_key
from nvfp4kit.checkpoint.layers import Quantized
from nvfp4kit.formats.spec import KV_SCALES, Format
from nvfp4kit.generation.steps import add_fast_steps
from nvfp4kit.invariance.model import make_invariant
from nvfp4kit.kernels.devices import choose_dtype
from nvfp4kit.loading.assembly import assemble, dense_state
from nvfp4kit.models.layers import Layer, match_quantized
from nvfp4kit.models.source import Source
from nvfp4kit.runtime.fusion import join_siblings
from nvfp4kit.runtime.linear import linear_type


def build(
    source: Source,
    weights: Mapping[str, Quantized],
    dense: Mapping[str, Tensor],
    dtype: torch.dtype | str | None,
    rounded: Container[Format] = (),
) -> Any:
    """`weights` is by layer and `dense` by key. Layers whose format is in `rounded` round
    their inputs. Only `finish` makes the model ready to run."""

    def make(layer: Layer, bias: Tensor | None) -> nn.Module:
        weight, scale = weights[layer.name]
        format = weight.format
        rounds = format in rounded and (scale is not None or not format.needs_input_scale)
        return linear_type(format)(weight, bias, scale, rounds)

    dtype = choose_dtype(source.dtype if dtype is None or dtype == "auto" else dtype)
    shapes = {name: quantized.weight.shape for name, quantized in weights.items()}
    match = match_quantized(source.skeleton, source.shards.entries, shapes, list(dense))
    layers = [layer for layer in match.layers if layer.name in shapes]
    model = assemble(source, layers, dense_state(source, match, dense), dtype, make)
    owners = {layer.name.rpartition(".")[0]: layer.module.rpartition(".")[0] for layer in layers}
    for key, scale in dense.items():
        owner, _, leaf = canonical_key(key).rpartition(".")
        if leaf in KV_SCALES:  # Only `save_pretrained` reads these.
            model.get_submodule(owners.get(owner, owner)).register_buffer(leaf, scale)
    return model


def finish(model: Any, device: torch.device) -> Any:
    model.to(device).eval()
    join_siblings(model)
    make_invariant(model)
    add_fast_steps(model)
    return model
