"""Layer-by-layer replay: the source and the quantized model go through the rows together.

Each batch is an ordinary forward pass in a coroutine, on its rows twice over: first for the source
and then for the quantized model. It stops at each new group of layers. When all batches have
stopped the group is quantized, and they go on through it. So every layer runs only once for each
model, no weight is needed beyond that group's, and nothing is assumed about blocks.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple, Self

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from nvfp4kit.calibration.model import OffloadedModel, matmul
from nvfp4kit.formats.spec import Format
from nvfp4kit.models.layers import Group, Layer
from nvfp4kit.runtime.linear import linear_type
from nvfp4kit.runtime.moe import Experts, mix

# An expert sees at least this many tokens for each of its inputs. Those that the router did not
# send it count for BORROWED_WEIGHT of an average one.
EXPERT_TOKENS, BORROWED_WEIGHT = 4, 0.1
# What a row of one token counts for. With more, the first prediction improves and the rest suffer.
FIRST_TOKEN_WEIGHT = 0.25

Rounding = Callable[[Tensor], Tensor]


def input_rounding(format: Format, scale: Tensor | None, activations: bool) -> Rounding:
    """What a server does to the input of a layer in this format."""
    if not activations:
        return nn.Identity()
    return lambda x: linear_type(format).round_inputs(x, scale)


class FakeQuantized(NamedTuple):
    """A quantized layer as a dense one, for passes that run or train it."""

    weight: Tensor
    round_inputs: Rounding = nn.Identity()

    @classmethod
    def of(
        cls, parts: Mapping[str, Tensor], format: Format, dtype: torch.dtype, activations: bool
    ) -> Self:
        rounding = input_rounding(format, parts.get(format.input_scale), activations)
        return cls(format.tensor_type.decode(parts).to(dtype), rounding)


def parts_of(
    layer: Layer, tensors: Mapping[str, Tensor], device: torch.device
) -> dict[str, Tensor]:
    """One layer's share of its group's tensors, by the last part of their keys."""
    prefix = f"{layer.name}."
    return {
        k.removeprefix(prefix): x.to(device) for k, x in tensors.items() if k.startswith(prefix)
    }


class Inputs(NamedTuple):
    """What one batch brings to a group."""

    group: Group
    source: Tensor  # [tokens, K]
    quantized: Tensor  # the same tokens in the model as it is quantized so far
    weights: Tensor  # [tokens]: Fisher weights
    first: Tensor  # [tokens]: whether each is at position 0
    borrowed: int  # how many of an expert's tokens were routed elsewhere
    residual: Tensor | None  # [2, tokens, N]: the residual stream in both, if the group adds to it


# Gives each of a group's layers as it is in the source, and as it is quantized.
Solver = Callable[[Group, list[Inputs]], dict[str, tuple[Tensor, FakeQuantized]]]


class _Batch(greenlet):
    def __init__(
        self, model: OffloadedModel, ids: Tensor, start: int, fisher: Mapping[str, Tensor],
        share: float, writers: Container[str],
    ) -> None:  # fmt: skip
        """`ids` are the rows from `start` on, and hold that `share` of all the tokens."""
        super().__init__()
        self._model, self._ids, self._fisher, self._share = model, ids, fisher, share
        self._rows = slice(start, start + len(ids))
        self._first = torch.arange(ids.numel(), device=ids.device) % ids.shape[1] == 0
        self._layers: dict[str, tuple[Tensor, FakeQuantized]] = {}
        self._writers = writers
        self.residual = None
        self._routed: tuple[Tensor, Tensor, int] | None = None

    def run(self) -> None:
        hidden = self._model.hidden_states(self._ids.repeat(2, 1))
        if self._model.head_group:
            self._stop(self._model.head_group, hidden.flatten(0, -2))

    def _token_weights(self, unit: str) -> Tensor:
        known = self._fisher.get(f"tokens/{unit}")
        weights = torch.ones_like(self._ids) if known is None else known[self._rows]
        weights = weights.flatten().to(self._ids.device, torch.float32)
        return weights * FIRST_TOKEN_WEIGHT if self._ids.shape[1] == 1 else weights

    def _stop(self, group: Group, x: Tensor) -> None:
        weights, first, borrowed = self._routed or (self._token_weights(group.unit), self._first, 0)
        if len(x) == 2 * len(weights):
            residual = self.residual if group.name in self._writers else None
            source, quantized = x.tensor_split(2)
            inputs = Inputs(group, source, quantized, weights, first, borrowed, residual)
        else:  # The model has chosen tokens in some way of its own, so they are not in pairs.
            weights = x.new_ones(len(x), dtype=torch.float32)
            inputs = Inputs(group, x, x, weights, weights == 0, borrowed, None)
        self._layers = {}  # so that the last group's weights are freed while this batch waits
        self._layers = self.parent.switch(inputs)

    def linear(self, layer: Layer, x: Tensor, bias: Tensor | None) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        if layer.name not in self._layers:
            self._stop(self._model.group_of[layer.name], rows)
        source, quantized = self._layers[layer.name]
        half = len(rows) // 2
        ours = matmul(quantized.round_inputs(rows[half:]), quantized.weight.T)
        y = torch.cat([matmul(rows[:half], source.T), ours])
        return (y if bias is None else y.add_(bias)).view(*x.shape[:-1], -1)

    def moe(self, module: Experts, x: Tensor, choices: Tensor, routing: Tensor) -> Tensor:
        """Both models follow the source's choice of experts, which keeps their tokens in pairs."""
        count = len(x) // 2
        choices, routing = choices[:count], routing[:count]
        weights = self._token_weights(self._model.experts[module])[:, None] * routing.abs()
        least = min(int(EXPERT_TOKENS * x.shape[-1] * self._share) + 1, count)
        top_k = choices.shape[1]

        def outputs(rows: Tensor, _: Tensor) -> Tensor:
            rows = rows.view(2, -1, rows.shape[-1])  # for each token, or for each pair
            found = rows.new_zeros(2, choices.numel(), rows.shape[-1])
            for number in range(module.num_experts):
                (places,) = (choices.flatten() == number).nonzero(as_tuple=True)
                lacking = max(least - len(places), 0)
                spare = torch.arange(lacking, device=x.device) * count // max(lacking, 1)
                pairs = torch.cat([places, spare * top_k])
                filler = (BORROWED_WEIGHT * weights.mean()).expand(lacking)
                own = torch.cat([weights.flatten()[places], filler])
                self._routed = own, self._first[pairs // top_k], lacking
                taken = rows[:, pairs // (choices.numel() // rows.shape[1])]
                y = module.expert(number, taken.flatten(0, 1))
                found[:, places] = y.view(2, len(pairs), -1)[:, : len(places)]
            self._routed = None
            return found.flatten(0, 1)

        return mix(module, module.form, outputs, x, choices.repeat(2, 1), routing.repeat(2, 1))


class WeightedRows(NamedTuple):
    ids: Tensor  # [rows, tokens]
    fisher: dict[str, Tensor]  # from `measure_fisher`, or empty


@torch.no_grad()
def replay(
    model: OffloadedModel, data: Sequence[WeightedRows], writers: Mapping[str, str], solve: Solver
) -> None:
    """`writers` gives, for layers that add to the residual stream, the norm that last read it."""
    batches = []
    total = sum(rows.ids.numel() for rows in data)
    for rows, fisher in data:
        start = model.processes.part(len(rows)).start
        for ids in model.batches(rows, 1024, 8192):
            batches.append(_Batch(model, ids, start, fisher, ids.numel() / total, writers))
            start += len(ids)

    def note_residual(_: nn.Module, args: tuple[Tensor, ...]) -> None:
        getcurrent().residual = args[0].reshape(2, -1, args[0].shape[-1])

    def in_batch(method: str, *args: object) -> Tensor:
        return getattr(getcurrent(), method)(*args)

    with model.running(partial(in_batch, "linear"), partial(in_batch, "moe")), ExitStack() as hooks:
        for norm in map(model.model.get_submodule, set(writers.values())):
            hooks.enter_context(norm.register_forward_pre_hook(note_residual))
        try:
            waiting = {batch: batch.switch() for batch in batches}
            while waiting := {batch: x for batch, x in waiting.items() if not batch.dead}:
                group = next(iter(waiting.values())).group
                here = [batch for batch, inputs in waiting.items() if inputs.group is group]
                layers = solve(group, [waiting[batch] for batch in here])
                for batch in here:
                    waiting[batch] = batch.switch(layers)
        finally:
            for batch in batches:
                batch.throw()
