"""Finds the linear layers whose weight a model computes with itself, as Mamba does with `dt_proj`.

Packing one would gain nothing at run time, since it would be dequantized for each use.
"""

import inspect
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel


class _Finished(Exception):
    """Ends the forward pass early."""


class _Watcher(TorchFunctionMode):
    """Notes the weights that go into an op outside their own layer's call."""

    def __init__(self, paths: dict[int, str]) -> None:
        super().__init__()
        self.paths = paths  # by the weight's id
        self.read: set[str] = set()
        self.running: str | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor | tuple) and not isinstance(result, torch.Size):
            found = {self.paths.get(id(x)) for x in tree_leaves((args, kwargs))}
            self.read |= {path for path in found if path and path != self.running}
        return result


def read_directly(skeleton: PreTrainedModel, paths: Iterable[str]) -> set[str]:
    """Those of the decoder's layers whose weight a forward pass on the meta device reads.

    The pass stops once a module of each class that may do so has run, or where it cannot go on
    without values. A read that it misses still gives the right result, through dequantization.
    """
    reached = set(skeleton.get_decoder().modules())  # by tokens alone, unlike a vision tower
    places = {x: _place(skeleton, x) for x in paths if skeleton.get_submodule(x) in reached}
    suspects = {path: place for path, place in places.items() if _names_weight(place[0])}
    if not suspects:
        return set()
    layers = {path: skeleton.get_submodule(path) for path in suspects}
    watcher = _Watcher({id(layer.weight): path for path, layer in layers.items()})
    waiting = {owner for owner, _ in suspects.values()}

    def ran(owner: nn.Module, *_: Any) -> None:
        waiting.discard(type(owner))
        if not waiting:
            raise _Finished

    def enter(path: str | None, *_: Any) -> None:
        watcher.running = path

    with ExitStack() as hooks, suppress(Exception), torch.device("meta"), torch.no_grad():
        for path, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(enter, path)))
            hooks.enter_context(layer.register_forward_hook(partial(enter, None)))
        for owner in (module for module in skeleton.modules() if type(module) in waiting):
            hooks.enter_context(owner.register_forward_hook(ran))
        with watcher:
            skeleton.eval()(input_ids=torch.zeros(1, 2, dtype=torch.long))
    read = {places[path] for path in watcher.read}
    return {path for path, place in suspects.items() if place in read}


def _place(model: nn.Module, path: str) -> tuple[type, str]:
    parent, _, child = path.rpartition(".")
    return type(model.get_submodule(parent)), child


@cache
def _names_weight(owner: type) -> bool:
    """Whether `forward`, or a function that it calls by name, uses any attribute named `weight`.
    Most classes do not, which spares their models the pass."""
    functions = [inspect.unwrap(owner.forward)]  # type: ignore[attr-defined]
    for function in functions:
        names = getattr(getattr(function, "__code__", None), "co_names", ())
        if "weight" in names:
            return True
        for name in names:
            called = getattr(owner, name, None) or function.__globals__.get(name)
            own = inspect.isfunction(called) and called.__module__ == function.__module__
            if own and inspect.unwrap(called) not in functions:
                functions.append(inspect.unwrap(called))
    return False
