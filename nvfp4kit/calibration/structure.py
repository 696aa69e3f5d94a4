"""How a model's layers are wired, found by running it on a few tokens and not from their names.

Scaling one channel of a tensor changes the loss by the sum over tokens of value times gradient.
Where those sums are the same at one module's output and at some layers' input, a scale on the one
is undone by its inverse on the other, so the model does not change if both are applied.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import product
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nvfp4kit.calibration.batches import shortened
from nvfp4kit.calibration.model import OffloadedModel
from nvfp4kit.invariance import modules
from nvfp4kit.models.layers import Group, Layer
from nvfp4kit.models.outputs import Batch

TOKENS, TOLERANCE, LOOK_BACK = 8, 1e-3, 6
HEAD_WIDTHS, MOST_REPEATS = range(8, 513, 8), 64


class Norm(NamedTuple):
    module: str
    offset: float  # it scales by this plus its weight


class Feed(NamedTuple):
    """A norm or a layer whose output, channel by channel, reaches these groups and nothing else."""

    producer: Norm | Layer
    readers: list[Group]
    # The readers' inputs are `heads` runs of `width` channels, each repeated so often, as GQA
    # repeats the values. Those are the producer's last outputs: a fused layer has others first.
    heads: int
    repeats: int
    width: int

    def spread(self, x: Tensor) -> Tensor:
        """For each input of the readers, its channel's element of x."""
        return x.view(self.heads, 1, -1).expand(-1, self.repeats, -1).flatten()

    def summed(self, x: Tensor) -> Tensor:
        """For each channel, the sum of x over the inputs that it reaches."""
        return x.view(self.heads, self.repeats, -1).sum(1).flatten()


class Structure(NamedTuple):
    feeds: list[Feed]
    # The layers whose output is added to the residual stream, and the norm that last read that.
    writers: dict[str, str]
    # By name, the groups whose layers read different inputs, as in cross-attention: their parts.
    apart: Mapping[str, list[Group]] = MappingProxyType({})


class _Call(NamedTuple):
    producer: Norm | Layer
    x: Tensor
    y: Tensor
    storage: Tensor  # x itself and no copy. Layers that read one tensor share its address.


_Place = tuple[Norm | Layer, str]  # with "in" or "out"


def find_structure(
    model: OffloadedModel, feeds: bool = True, batch: Batch | None = None
) -> Structure:
    """The model must run in FP32: a router that also reads a norm changes the sums very little.

    Only smoothing needs the `feeds`, which take a backward pass. Without a `batch`, the model
    is given random tokens.
    """
    calls = dict[Norm | Layer, _Call]()  # the first of each
    sums = defaultdict[_Place, list[Tensor]](list)  # for each call

    read_by = defaultdict[tuple[float, float], set[str]](set)  # the modules with weights

    def watch(place: _Place, x: Tensor) -> Tensor:
        value, x = x.detach().clone(), x.clone()
        if x.requires_grad:
            x.register_hook(lambda grad: sums[place].append((value * grad).flatten(0, -2).sum(0)))
        return x

    def record(producer: Norm | Layer, x: Tensor, y: Tensor) -> Tensor:
        x = x.detach()
        calls.setdefault(producer, _Call(producer, x.clone(), y.detach().clone(), x))
        return watch((producer, "out"), y)

    def after_norm(norm: Norm, _: nn.Module, args: tuple[Tensor, ...], y: Tensor) -> Tensor:
        return record(norm, args[0], y) if args else y

    def note_reader(
        name: str, _: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]
    ) -> None:
        for x in (*args, *keywords.values()):
            if isinstance(x, Tensor) and x.is_floating_point() and x.numel():
                read_by[_extremes(x)].add(name)

    def linear(layer: Layer, x: Tensor, bias: Tensor | None) -> Tensor:
        if layer.expert:
            return model.source_linear(layer, x, bias)
        return record(layer, x, model.source_linear(layer, watch((layer, "in"), x), bias))

    generator = torch.Generator().manual_seed(0)
    inputs: Tensor | Batch
    if batch is None:
        inputs = torch.randint(len(model.head.module.weight), (1, TOKENS), generator=generator)
        inputs = inputs.to(model.device)
    else:
        inputs = shortened(batch, TOKENS)
    with ExitStack() as hooks, model.running(linear), model.differentiable(TOKENS):
        for name, module in model.model.named_modules():
            if feeds and (hasattr(module, "weight") or list(module.parameters(recurse=False))):
                note = partial(note_reader, name)
                hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
            if twin := modules.invariant_norm(module):
                norm = Norm(name, getattr(twin, "offset", 0.0))
                hooks.enter_context(module.register_forward_hook(partial(after_norm, norm)))
        hidden = model.hidden_states(inputs)
        if feeds:
            model.backward(hidden, torch.randn(hidden.shape, generator=generator).to(hidden))
    once = {place: totals[0] for place, totals in sums.items() if len(totals) == 1}
    ordered = list(calls.values())
    apart = {} if batch is None else _apart(model.groups, calls)
    # A reader that only makes a choice, as sparse attention's indexer does, passes no gradient.
    found = [
        feed
        for feed in _feeds(model, ordered, once)
        if read_by[_extremes(calls[feed.producer].y)]
        <= {layer.module for group in feed.readers for layer in group.layers}
    ]
    return Structure(found, _writers(ordered), apart)


def _extremes(x: Tensor) -> tuple[float, float]:
    """They tell a tensor from any other, whatever its shape has become."""
    return x.min().item(), x.max().item()


def _apart(groups: list[Group], calls: Mapping[Norm | Layer, _Call]) -> dict[str, list[Group]]:
    found = {}
    for group in (group for group in groups if all(layer in calls for layer in group.layers)):
        parts = defaultdict[Layer, list[Layer]](list)
        for layer in group.layers:
            first = next((x for x in parts if torch.equal(calls[x].x, calls[layer].x)), layer)
            parts[first].append(layer)
        if len(parts) > 1:
            found[group.name] = [group._replace(layers=layers) for layers in parts.values()]
    return found


def _same(a: Tensor, b: Tensor) -> bool:
    if a.numel() != b.numel():
        return False
    return bool((a.flatten() - b.flatten()).norm() < TOLERANCE * b.norm())


def _feeds(model: OffloadedModel, calls: list[_Call], sums: dict[_Place, Tensor]) -> Iterator[Feed]:
    readers = defaultdict[int, list[Layer]](list)
    for call in calls:
        if isinstance(call.producer, Layer):
            readers[call.storage.data_ptr()].append(call.producer)
    order = [call.producer for call in calls]
    for layers in readers.values():
        groups = list({g.name: g for g in (model.group_of[x.name] for x in layers)}.values())
        whole = sum(len(group.layers) for group in groups) == len(layers)
        if whole and all((layer, "in") in sums for layer in layers):
            total = torch.stack([sums[layer, "in"] for layer in layers]).sum(0)
            near = reversed(order[: order.index(layers[0])][-LOOK_BACK:])
            for feed in (x for producer in near for x in _wirings(producer, groups, len(total))):
                made, read = sums.get((feed.producer, "out")), feed.summed(total)
                is_norm = isinstance(feed.producer, Norm)
                if made is not None and _same(made if is_norm else made[-len(read) :], read):
                    yield feed
                    break


def _wirings(producer: Norm | Layer, readers: list[Group], inputs: int) -> Iterator[Feed]:
    yield Feed(producer, readers, 1, 1, inputs)
    if isinstance(producer, Layer):
        for width, repeats in product(HEAD_WIDTHS, range(2, MOST_REPEATS + 1)):
            if inputs % (width * repeats) == 0:
                yield Feed(producer, readers, inputs // width // repeats, repeats, width)


def _writers(calls: list[_Call]) -> dict[str, str]:
    """A writer's output is the difference between the inputs of the norms before and after it."""

    def norms(near: list[_Call], width: int) -> list[_Call]:
        return [c for c in near if isinstance(c.producer, Norm) and c.x.shape[-1] == width]

    found = {}
    for at, (layer, _, y, _) in enumerate(calls):
        if isinstance(layer, Layer):
            before = norms(calls[:at][-2 * LOOK_BACK :], y.shape[-1])
            after = norms(calls[at:][:LOOK_BACK], y.shape[-1])
            fits = before and after and before[-1].x.numel() == after[0].x.numel()
            if fits and _same(after[0].x.flatten() - before[-1].x.flatten(), y):
                found[layer.name] = before[-1].producer.module
    return found
