"""How a model's layers are wired, found by running it on a few tokens and not from their names.

Scaling one channel of a tensor changes the loss by the sum over tokens of value times gradient.
Where those sums are the same at one module's output and at some layers' input, a scale on the one
is undone by its inverse on the other, so the model does not change if both are applied.
"""

from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nvfp4kit.calibration.model import OffloadedModel
from nvfp4kit.invariance import modules
from nvfp4kit.models.layers import Group, Layer

TOKENS, TOLERANCE, LOOK_BACK = 8, 1e-3, 6


class Norm(NamedTuple):
    module: str
    offset: float  # it scales by this plus its weight


class Feed(NamedTuple):
    """A norm or a layer whose output, channel by channel, reaches these groups and nothing else."""

    producer: Norm | Layer
    readers: list[Group]


class Structure(NamedTuple):
    feeds: list[Feed]
    # The layers whose output is added to the residual stream, and the norm that last read that.
    writers: dict[str, str]


class _Call(NamedTuple):
    producer: Norm | Layer
    x: Tensor
    y: Tensor
    address: int  # of x, which layers that read the same tensor share


def find_structure(model: OffloadedModel, feeds: bool = True) -> Structure:
    """The model must run in FP32: a router that also reads a norm changes the sums very little.

    Only smoothing needs the `feeds`, which take a backward pass.
    """
    calls, sums, held = dict[Any, _Call](), dict[Any, Tensor](), list[Tensor]()
    repeats = defaultdict[Any, int](int)

    def watch(key: Any, x: Tensor) -> Tensor:
        def note(value: Tensor, gradient: Tensor) -> None:
            sums[key] = (value * gradient).flatten(0, -2).sum(0)
            repeats[key] += 1

        if (x := x.clone()).requires_grad:
            x.register_hook(partial(note, x.detach().clone()))
        return x

    def record(producer: Norm | Layer, x: Tensor, y: Tensor) -> Tensor:
        held.append(x.detach())  # so that no other tensor gets its address
        calls.setdefault(
            producer, _Call(producer, x.detach().clone(), y.detach().clone(), x.data_ptr())
        )
        return watch((producer, "out"), y)

    def linear(layer: Layer, x: Tensor, bias: Tensor | None) -> Tensor:
        if layer.expert:
            return model.source_linear(layer, x, bias)
        return record(layer, x, model.source_linear(layer, watch((layer, "in"), x), bias))

    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(len(model.head.module.weight), (1, TOKENS), generator=generator).to(
        model.device
    )
    with ExitStack() as stack, model.running(linear), model.differentiable(TOKENS):
        for norm, module in _norms(model):
            hook = partial(lambda norm, _, args, y: record(norm, args[0], y) if args else y, norm)
            stack.enter_context(module.register_forward_hook(hook))
        hidden = model.hidden_states(ids)
        if feeds:
            model.backward(hidden, torch.randn(hidden.shape, generator=generator).to(hidden))
    once = {key: total for key, total in sums.items() if repeats[key] == 1}
    return Structure(_feeds(model, list(calls.values()), once), _writers(list(calls.values())))


def _norms(model: OffloadedModel) -> list[tuple[Norm, Any]]:
    named = [(n, m) for n, m in model.model.named_modules() if "Norm" in type(m).__name__]
    known = [(name, module, modules.invariant_replacement(module)) for name, module in named]
    return [(Norm(name, getattr(twin, "offset", 0.0)), m) for name, m, twin in known if twin]


def _same(a: Tensor, b: Tensor) -> bool:
    return a.numel() == b.numel() and bool(
        (a.flatten() - b.flatten()).norm() < TOLERANCE * b.norm()
    )


def _feeds(model: OffloadedModel, calls: list[_Call], sums: dict[Any, Tensor]) -> list[Feed]:
    readers, feeds = defaultdict[int, list[Layer]](list), []
    for call in calls:
        if isinstance(call.producer, Layer):
            readers[call.address].append(call.producer)
    order = [call.producer for call in calls]
    for layers in readers.values():
        groups = list({g.name: g for g in (model.group_of[x.name] for x in layers)}.values())
        whole = sum(len(group.layers) for group in groups) == len(layers)
        if whole and all((layer, "in") in sums for layer in layers):
            total, at = torch.stack([sums[x, "in"] for x in layers]).sum(0), order.index(layers[0])
            earlier = reversed(order[max(at - LOOK_BACK, 0) : at])
            same = (x for x in earlier if (x, "out") in sums and _same(sums[x, "out"], total))
            feeds += [Feed(producer, groups)] if (producer := next(same, None)) else []
    return feeds


def _writers(calls: list[_Call]) -> dict[str, str]:
    found = {}
    for at, call in enumerate(calls):
        if isinstance(call.producer, Layer):
            before, after = (
                [
                    c
                    for c in near
                    if isinstance(c.producer, Norm) and c.x.shape[-1] == call.y.shape[-1]
                ]
                for near in (calls[max(at - 2 * LOOK_BACK, 0) : at], calls[at : at + LOOK_BACK])
            )
            fits = before and after and before[-1].x.numel() == after[0].x.numel()
            if fits and _same(after[0].x.flatten() - before[-1].x.flatten(), call.y):
                found[call.producer.name] = before[-1].producer.module
    return found
