"""A mixture's experts, in place of transformers' stacked ones."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn


class Experts(nn.Module):
    """Each expert is a gated MLP of any layers, under their stored names. They run one by one."""

    def __init__(
        self,
        experts: Sequence[Mapping[str, nn.Module]],
        names: Mapping[str, str],
        act_fn: nn.Module,
    ) -> None:
        """`names` gives the keys of each expert's "gate", "up" and "down" layer."""
        super().__init__()
        self.num_experts, self.act_fn = len(experts), act_fn
        self._names = [names[role] for role in ("gate", "up", "down")]
        for number, layers in enumerate(experts):
            self.add_module(str(number), nn.ModuleDict(layers))

    def expert(self, number: int, x: Tensor) -> Tensor:
        gate, up, down = (self.get_submodule(f"{number}.{name}") for name in self._names)
        return down(self.act_fn(gate(x)) * up(x)).to(x.dtype)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        picked, order = top_k_index.flatten().sort(stable=True)
        counts = torch.bincount(picked, minlength=self.num_experts).tolist()
        routed = hidden_states[order // top_k_index.shape[1]].split(counts)
        outputs = [self.expert(number, x) if len(x) else x for number, x in enumerate(routed)]
        return combine(torch.cat(outputs)[order.argsort()], top_k_weights)


def combine(outputs: Tensor, weights: Tensor) -> Tensor:
    """Each token adds its experts' outputs in its own order of choice, whoever shares them."""
    weighted = outputs.unflatten(0, weights.shape).float() * weights[..., None].float()
    return sum(weighted.unbind(1)[1:], weighted[:, 0]).to(outputs.dtype)


class NVFP4Experts(Experts):
    """Experts whose layers are all NVFP4Linear."""
