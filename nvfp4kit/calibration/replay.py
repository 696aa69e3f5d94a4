"""Layer-by-layer replay: the source and the quantized model go through the rows together.

Each batch is an ordinary forward pass in a coroutine, on its rows twice over: first for the source
and then for the quantized model. It stops at each new group of layers. When all batches have
stopped the group is quantized, and they go on through it. So every layer runs only once for each
model, no weight is needed beyond that group's, and nothing is assumed about blocks.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import IO, NamedTuple, Self

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from nvfp4kit.calibration.batches import size_of, total_tokens, twice
from nvfp4kit.calibration.model import OffloadedModel, Rows
from nvfp4kit.calibration.paging import BATCH_TOKENS, Pager, replay_bytes
from nvfp4kit.calibration.products import Multiplier
from nvfp4kit.checkpoint.shards import CPU
from nvfp4kit.formats.spec import Format
from nvfp4kit.kernels.devices import free_bytes, release_cached
from nvfp4kit.loading.offload import FastOnCPU
from nvfp4kit.models.layers import Group, Layer
from nvfp4kit.models.outputs import MASKS, Batch
from nvfp4kit.models.source import is_causal
from nvfp4kit.runtime.linear import linear_type
from nvfp4kit.runtime.moe import Experts, mix

# An expert sees at least this many tokens for each of its inputs. Those that the router did not
# send it count for BORROWED_WEIGHT of an average one.
EXPERT_TOKENS, BORROWED_WEIGHT = 4, 0.1
# What a row of one token counts for. With more, the first prediction improves and the rest suffer.
FIRST_TOKEN_WEIGHT = 0.25
# A token and its twin are nearer than this share of the distance between two different tokens.
PAIRED = 0.8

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

    def at(self, places: Tensor | slice) -> Self:
        """For some of the tokens."""
        return self._replace(
            source=self.source[places], quantized=self.quantized[places],
            weights=self.weights[places], first=self.first[places],
            residual=None if self.residual is None else self.residual[:, places],
        )  # fmt: skip


# Gives each of a group's layers as it is in the source, and as it is quantized.
Solver = Callable[[Group, list[Inputs]], dict[str, tuple[Tensor, FakeQuantized]]]


class _TokenRows(NamedTuple):
    """Rows of tokens, from number `start` on."""

    ids: Tensor
    start: int
    fisher: Mapping[str, Tensor]

    def doubled(self) -> Tensor:
        return self.ids.repeat(2, 1)

    def tokens(self, unit: str, x: Tensor) -> tuple[Tensor, Tensor]:
        """For the first half of x: each token's weight, and whether it is at position 0."""
        ids, known = self.ids, self.fisher.get(f"tokens/{unit}")
        weights = torch.ones_like(ids) if known is None else known[self.start :][: len(ids)]
        weights = weights.flatten().to(ids.device, torch.float32)
        first = torch.arange(ids.numel(), device=ids.device) % ids.shape[1] == 0
        return weights * FIRST_TOKEN_WEIGHT if ids.shape[1] == 1 else weights, first

    def checked(self, inputs: Inputs) -> Inputs:
        return inputs


class _OwnBatch(NamedTuple):
    """Its layers may see sequences of several lengths, so each is matched to a mask by its size."""

    batch: Batch
    number: int
    fisher: Mapping[str, Tensor]
    is_causal: bool

    def doubled(self) -> Batch:
        return twice(self.batch)

    def tokens(self, unit: str, x: Tensor) -> tuple[Tensor, Tensor]:
        count = len(x) // 2
        masks = [self.batch[key] != 0 for key in MASKS if key in self.batch]
        masks = [mask for mask in masks if mask.ndim == 2 and mask.numel() == count]
        real = torch.stack([x.flatten() for x in masks] or [torch.ones(count, dtype=torch.bool)])
        weights = self.fisher.get(f"tokens/{self.number}/{unit}/{count}", 1.0) * real.any(0)
        first = torch.zeros(count, dtype=torch.bool)
        if self.is_causal and (ids := self.batch.get("input_ids")) is not None:
            mask = masks[0] if masks else torch.ones_like(ids, dtype=torch.bool)
            first = (mask.cumsum(1) == 1).flatten() if mask.numel() == count else first
        return weights.to(x.device), first.to(x.device)

    def checked(self, inputs: Inputs) -> Inputs:
        """Without padding. A model that puts time first, or reorders tokens, has not kept them in
        pairs: its halves are then as far apart as any two tokens, and say nothing of drift."""
        _, source, quantized, weights, _, _, residual = inputs
        if residual is not None and residual.shape[1] != len(source):
            residual = None
        if (source - quantized).norm() > PAIRED * (source - source.flip(0)).norm():
            every = torch.ones_like(weights)
            return Inputs(inputs.group, quantized, quantized, every, every == 0, 0, None)
        return inputs._replace(residual=residual).at(slice(None) if weights.all() else weights > 0)


class _BothModels:
    """A layer that takes the source's tokens, and after them the quantized model's."""

    def __init__(self, source: Tensor, quantized: FakeQuantized) -> None:
        self._source, self._quantized = Multiplier(source.T), Multiplier(quantized.weight.T)
        self._round_inputs, self._outputs = quantized.round_inputs, len(source)

    def __call__(self, rows: Tensor) -> Tensor:
        half, y = len(rows) // 2, rows.new_empty(len(rows), self._outputs)
        self._source(rows[:half], y[:half])
        self._quantized(self._round_inputs(rows[half:]), y[half:])
        return y


class _Batch(greenlet):
    def __init__(
        self, model: OffloadedModel, data: _TokenRows | _OwnBatch, share: float,
        writers: Container[str], group_of: Mapping[str, Group],
    ) -> None:  # fmt: skip
        """`data` holds that `share` of all the tokens."""
        super().__init__()
        self._model, self._data, self._share, self._group_of = model, data, share, group_of
        self._layers = dict[str, _BothModels]()
        self._writers = writers
        self.residual = None
        self._routed: tuple[Tensor, Tensor, int] | None = None

    def run(self) -> None:
        hidden = self._model.hidden_states(self._data.doubled())
        if self._model.head_group:
            self._stop(self._model.head_group, hidden.flatten(0, -2))
        self.residual, self._layers = None, {}

    def wanted(self, inputs: Inputs | None) -> list[Tensor | None]:
        """What it is sure to read again, while it waits with these inputs."""
        return [] if inputs is None else [inputs.source, inputs.quantized, self.residual]

    def _stop(self, group: Group, x: Tensor) -> None:
        unit = self._model.group_of[group.name].unit
        weights, first, borrowed = self._routed or (*self._data.tokens(unit, x), 0)
        if len(x) == 2 * len(weights):
            residual = self.residual if group.name in self._writers else None
            source, quantized = x.tensor_split(2)
            inputs = Inputs(group, source, quantized, weights, first, borrowed, residual)
            inputs = self._data.checked(inputs)
        else:  # The model has chosen tokens in some way of its own, so they are not in pairs.
            weights = x.new_ones(len(x), dtype=torch.float32)
            inputs = Inputs(group, x, x, weights, weights == 0, borrowed, None)
        self._layers = {}  # so that the last group's weights are freed while this batch waits
        self._layers = self.parent.switch(inputs)

    def linear(self, layer: Layer, x: Tensor, bias: Tensor | None) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        if layer.name not in self._layers:
            self._stop(self._group_of[layer.name], rows)
        y = self._layers[layer.name](rows)
        return (y if bias is None else y.add_(bias)).view(*x.shape[:-1], -1)

    def moe(self, module: Experts, x: Tensor, choices: Tensor, routing: Tensor) -> Tensor:
        """Both models follow the source's choice of experts, which keeps their tokens in pairs."""
        count = len(x) // 2
        choices, routing = choices[:count], routing[:count]
        weights, first = self._data.tokens(self._model.experts[module], x)
        weights = weights[:, None] * routing.abs()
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
                self._routed = own, first[pairs // top_k], lacking
                taken = rows[:, pairs // (choices.numel() // rows.shape[1])]
                y = module.expert(number, taken.flatten(0, 1))
                found[:, places] = y.view(2, len(pairs), -1)[:, : len(places)]
            self._routed = None
            return found.flatten(0, 1)

        return mix(module, module.form, outputs, x, choices.repeat(2, 1), routing.repeat(2, 1))


class WeightedRows(NamedTuple):
    ids: Rows
    fisher: dict[str, Tensor]  # from `measure_fisher`, or empty


@torch.no_grad()
def replay(
    model: OffloadedModel, data: Sequence[WeightedRows], writers: Mapping[str, str], solve: Solver,
    groups: list[Group], scratch: IO[bytes],
) -> None:  # fmt: skip
    """`writers` gives, for layers that add to the residual stream, the norm that last read it.
    The layers of each of the `groups` read one input. What memory cannot hold goes to `scratch`."""
    group_of = {layer.name: group for group in groups for layer in group.layers}
    parts = list[tuple[_TokenRows | _OwnBatch, int]]()
    for rows, fisher in data:
        start = model.processes.part(len(rows)).start
        if isinstance(rows, Tensor):
            for ids in model.batches(rows, *BATCH_TOKENS.values()):
                parts.append((_TokenRows(ids, start, fisher), ids.numel()))
                start += len(ids)
        else:
            for number, own in enumerate(model.processes.share(rows), start):
                parts.append((_OwnBatch(own, number, fisher, is_causal(model.model)), size_of(own)))
    total = sum(total_tokens(rows.ids) for rows in data)
    batches = [_Batch(model, part, size / total, writers, group_of) for part, size in parts]

    def note_residual(_: nn.Module, args: tuple[Tensor, ...]) -> None:
        getcurrent().residual = args[0].reshape(2, -1, args[0].shape[-1])

    def in_batch(method: str, *args: object) -> Tensor:
        return getattr(getcurrent(), method)(*args)

    release_cached(model.device)
    tokens = sum(size for _, size in parts)
    sizes = replay_bytes(groups, model.source.config, tokens, model.device, model.dtype)
    dense = list(model.model.parameters())  # such as the embeddings, which can wait too
    held = sum(x.nbytes for x in dense)
    free = free_bytes(model.device) + held
    pager = Pager(model.device, sizes.room(free, model.device), scratch)
    waiting = dict[_Batch, Inputs]()

    def go_on(batch: _Batch, *layers: object) -> None:
        pager.resume(batch.wanted(waiting.pop(batch, None)))
        if (inputs := batch.switch(*layers)) is not None:
            waiting[batch] = inputs
        pager.suspend(batch.wanted(inputs))

    with model.running(partial(in_batch, "linear"), partial(in_batch, "moe")), ExitStack() as hooks:
        for norm in map(model.model.get_submodule, set(writers.values())):
            hooks.enter_context(norm.register_forward_pre_hook(note_residual))
        hooks.callback(release_cached, model.device, pinned=True)
        if sizes.paged_out(held, free, model.device):
            hooks.enter_context(pager).adopt(dense)
        if model.device == CPU:
            hooks.enter_context(FastOnCPU())
        try:
            for batch in batches:
                go_on(batch)
            while left := [batch for batch in batches if batch in waiting]:
                group = waiting[left[0]].group
                here = [batch for batch in left if waiting[batch].group is group]
                pairs = solve(group, [waiting[batch] for batch in here])
                layers = {name: _BothModels(*pair) for name, pair in pairs.items()}
                for batch in here:
                    go_on(batch, layers)
                del layers, pairs
        finally:
            for batch in batches:
                batch.throw()
