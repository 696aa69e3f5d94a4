"""Takes the source and the quantized model through the calibration rows together, layer by layer.

Each chunk of rows is an ordinary forward pass in a coroutine, on a batch that holds the rows twice:
first for the source and then for the quantized model. It stops at each new group of layers. When
all chunks have stopped the group is quantized, and they go on through it. So every layer runs only
once for each model, no weight is needed beyond that group's, and nothing is assumed about blocks.
"""

from collections.abc import Callable, Container, Mapping
from contextlib import ExitStack
from typing import NamedTuple

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from nvfp4kit.calibration.model import OffloadedModel
from nvfp4kit.calibration.stored import Decoded
from nvfp4kit.kernels.moe import combine
from nvfp4kit.models.head import head_input
from nvfp4kit.models.layers import Group, Layer
from nvfp4kit.runtime.moe import Experts

# An expert sees at least this many tokens for each of its inputs. Those that the router did not
# send it count for BORROWED_WEIGHT of an average one.
EXPERT_TOKENS, BORROWED_WEIGHT = 4, 0.1


class Inputs(NamedTuple):
    """What one chunk brings to a group."""

    group: Group
    exact: Tensor  # [tokens, K], in the source
    drifted: Tensor  # and in the quantized model
    weights: Tensor  # [tokens]
    borrowed: int  # how many of an expert's tokens were routed elsewhere
    stream: Tensor | None  # [2, tokens, N]: the residual stream in both, if the group adds to it


# Gives each of a group's layers as it is in the source, and as it is quantized.
Solver = Callable[[Group, list[Inputs]], dict[str, tuple[Tensor, Decoded]]]


class _Chunk(greenlet):
    def __init__(
        self,
        hollow: OffloadedModel,
        ids: Tensor,
        weights: Mapping[str, Tensor],
        share: float,
        writers: Container[str],
    ) -> None:
        super().__init__()
        self._hollow, self._ids, self._weights, self._share = hollow, ids, weights, share
        self._layers: dict[str, tuple[Tensor, Decoded]] = {}
        self._writers, self.stream = writers, None
        self._routed: tuple[Tensor, int] | None = None

    def run(self) -> None:
        hidden = head_input(self._hollow.model, self._ids.repeat(2, 1))
        if self._hollow.head_group:
            self._stop(self._hollow.head_group, hidden.flatten(0, -2))

    def _token_weights(self, unit: str) -> Tensor:
        known = self._weights.get(unit)
        return torch.ones_like(self._ids, dtype=torch.float32).flatten() if known is None else known

    def _stop(self, group: Group, x: Tensor) -> None:
        weights, borrowed = self._routed or (self._token_weights(group.unit), 0)
        exact, drifted = x[: len(weights)], x[len(weights) :]
        if len(x) != 2 * len(weights):  # The model has chosen tokens in some way of its own.
            exact, drifted, weights = x, x, x.new_ones(len(x), dtype=torch.float32)
        self._layers = {}
        stream = self.stream if group.name in self._writers and exact is not drifted else None
        self._layers = self.parent.switch(Inputs(group, exact, drifted, weights, borrowed, stream))

    def linear(self, layer: Layer, x: Tensor, bias: Tensor | None) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        if layer.name not in self._layers:
            self._stop(self._hollow.group_of[layer.name], rows)
        (source, quantized), half = self._layers[layer.name], len(rows) // 2
        y = rows.new_empty(len(rows), layer.shape[0])
        torch.mm(rows[:half], source.T, out=y[:half])
        torch.mm(quantized.rounded(rows[half:]), quantized.weight.T, out=y[half:])
        return (y if bias is None else y.add_(bias)).view(*x.shape[:-1], -1)

    def mixture(self, module: Experts, x: Tensor, choices: Tensor, shares: Tensor) -> Tensor:
        """Both models follow the source's choice of experts, which keeps their tokens in pairs."""
        x, count = x.view(2, -1, x.shape[-1]), len(x) // 2
        choices, shares = choices[:count], shares[:count]
        weights = self._token_weights(self._hollow.mixtures[module])[:, None] * shares.abs()
        least = min(int(EXPERT_TOKENS * x.shape[-1] * self._share) + 1, count)
        outputs = x.new_zeros(2, choices.numel(), x.shape[-1])
        for number in range(module.num_experts):
            (places,) = (choices.flatten() == number).nonzero(as_tuple=True)
            lacking = max(least - len(places), 0)
            spare = torch.arange(lacking, device=x.device) * count // max(lacking, 1)
            tokens = torch.cat([places // choices.shape[1], spare])
            filler = (BORROWED_WEIGHT * weights.mean()).expand(lacking)
            self._routed = torch.cat([weights.flatten()[places], filler]), lacking
            y = module.expert(number, x[:, tokens].flatten(0, 1))
            outputs[:, places] = y.view(2, len(tokens), -1)[:, : len(places)]
        self._routed = None
        return combine(outputs.flatten(0, 1), shares.repeat(2, 1))


@torch.no_grad()
def run_in_lockstep(
    hollow: OffloadedModel,
    rows: Tensor,
    weights: Mapping[str, Tensor],
    writers: Mapping[str, str],
    solve: Solver,
) -> None:
    """`weights` says for some units how much each token [rows, tokens] counts."""
    chunks, start = [], hollow.processes.part(len(rows)).start
    for ids in hollow.chunks(rows, 2, 16):
        own = {u: w[start : start + len(ids)].flatten().to(ids.device) for u, w in weights.items()}
        chunks.append(_Chunk(hollow, ids, own, len(ids) / len(rows), writers))
        start += len(ids)

    def note_stream(_: nn.Module, args: tuple[Tensor, ...]) -> None:
        getcurrent().stream = args[0].reshape(2, -1, args[0].shape[-1])

    linear, mixture = lambda *a: getcurrent().linear(*a), lambda *a: getcurrent().mixture(*a)
    with hollow.running(linear, mixture), ExitStack() as hooks:
        for norm in set(writers.values()):
            hooks.enter_context(
                hollow.model.get_submodule(norm).register_forward_pre_hook(note_stream)
            )
        try:
            waiting = {chunk: chunk.switch() for chunk in chunks}
            while waiting := {chunk: x for chunk, x in waiting.items() if not chunk.dead}:
                group = next(iter(waiting.values())).group
                here = [chunk for chunk, inputs in waiting.items() if inputs.group is group]
                layers = solve(group, [waiting[chunk] for chunk in here])
                for chunk in here:
                    waiting[chunk] = chunk.switch(layers)
        finally:
            for chunk in chunks:
                chunk.throw()
