"""A source model in plain transformers, some of whose linear layers hold no weight."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nvfp4kit.loading.assembly import assemble, dense_state
from nvfp4kit.models.layers import Layer, Match
from nvfp4kit.models.source import Source

# Takes a layer, its input and its bias.
Linear = Callable[[Layer, Tensor, Tensor | None], Tensor]


def zero_output(layer: Layer, x: Tensor, _: Tensor | None) -> Tensor:
    """For a pass that only looks at what follows the blocks."""
    return x.new_zeros(*x.shape[:-1], layer.shape[0])


class _Slot(nn.Module):
    def __init__(self, run: list[Linear], layer: Layer, bias: Tensor | None, like: Tensor) -> None:
        super().__init__()
        self._run, self.layer, self.bias = run, layer, bias
        self.weight = like  # Some models ask it for its type.

    def forward(self, x: Tensor) -> Tensor:
        return self._run[0](self.layer, x, self.bias)


def load_offloaded(
    source: Source, match: Match, layers: list[Layer], run: list[Linear], dtype: torch.dtype,
    device: torch.device,
) -> Any:  # fmt: skip
    """Each of `layers` calls `run[0]`, which the caller may change."""
    keys = sorted(match.targets.keys() - {layer.key for layer in layers})
    dense = dense_state(source, match, {key: source.shards.read_exact(key) for key in keys})
    make = partial(_Slot, run, like=torch.empty(0, dtype=dtype, device=device))
    # Only eager attention applies a soft cap in every version of transformers.
    capped = getattr(source.config.get_text_config(), "attn_logit_softcapping", None)
    model = assemble(
        source, layers, dense, dtype, make, attn_implementation="eager" if capped else None
    )
    return model.to(device).eval().requires_grad_(False)
