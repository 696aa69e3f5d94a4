"""Finds the `Routing` that a model's router computes, by running it on a probe. Any other router
keeps its own code, with our top-k."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nvfp4kit.kernels.routing import SCORES, Routing, route, select_torch, top_k
from nvfp4kit.runtime.fingerprint import is_hooked

_GIVEN = "given"  # A bias on the choice that is no tensor of the router's, but its second argument.
_TOKENS, _INPUTS = 64, 32


class StableTopK(TorchFunctionMode):
    """Within it, `topk` takes the earliest of equal scores, and always sorts."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_stable_topk if func in (torch.topk, Tensor.topk) else func)(*args, **kwargs or {})


def _stable_topk(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    values, places = top_k((input if largest else -input).movedim(dim, -1), k)
    values = values if largest else -values
    return torch.return_types.topk((values.movedim(-1, dim), places.movedim(-1, dim)))


def with_stable_top_k(router: nn.Module, *args: Any, **kwargs: Any) -> Any:
    with nullcontext() if torch.compiler.is_compiling() else StableTopK():
        return type(router).forward(router, *args, **kwargs)


def _route(
    routing: Routing, source: str | None, router: Any, hidden_states: Tensor, *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    if source == _GIVEN:
        choice_bias = (*args, *kwargs.values(), None)[0]
    else:
        choice_bias = getattr(router, source) if source else None
    x = hidden_states.reshape(-1, router.weight.shape[1])
    return route(x, router.weight, router._parameters.get("bias"), choice_bias, routing)


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def fused_router(router: nn.Module) -> Callable[..., Any] | None:
    """A `forward` that is one op, if the probe shows that op to do just what the router does."""
    tensors = dict[str, Tensor](router.named_parameters()) | dict(router.named_buffers())
    weight = tensors.pop("weight", None)
    arguments = list(inspect.signature(type(router).forward).parameters)
    others = [name for name in tensors if name != "bias"] + [_GIVEN for _ in arguments[2:]]
    if (
        weight is None
        or weight.ndim != 2
        or len(others) > 1
        or any(x.shape != weight.shape[:1] or "." in name for name, x in tensors.items())
        or any(map(is_hooked, router.children()))
    ):
        return None
    generator, (count, width) = torch.Generator().manual_seed(0), weight.shape
    random = partial(torch.randn, generator=generator, device="cpu", dtype=torch.float32)
    x, weight = random(_TOKENS, min(width, _INPUTS)), random(count, min(width, _INPUTS)) / 5
    # Some rows have only tiny scores, where an epsilon in the sum would show. The bias makes
    # many scores negative, which shows whether dropped groups count as zero.
    x[:, 0], weight[:, 0] = torch.linspace(-8, 1, _TOKENS, device="cpu"), 1
    values = {name: random(count) / 4 - 0.2 for name in ("bias", *others)}
    logits = x @ weight.T + (values["bias"] if "bias" in tensors else 0)
    x, values["weight"] = (nn.functional.pad(t, (0, width - t.shape[1])) for t in (x, weight))

    def probe(rows: Tensor) -> Any:
        twin, cast = copy.copy(router), {name: t.to(rows.dtype) for name, t in values.items()}
        for table in ("_parameters", "_buffers"):
            held = vars(router)[table]
            vars(twin)[table] = {name: t if t is None else cast[name] for name, t in held.items()}
        return type(router).forward(twin, rows, *(cast[_GIVEN] for _ in arguments[2:]))

    try:
        found, weights, choices = probe(x)
        wide = [t.dtype != torch.bfloat16 for t in probe(x[:1].bfloat16())[:2]]
        by_expert = torch.zeros_like(logits).scatter(1, choices, weights)
    except (TypeError, ValueError, RuntimeError, IndexError):  # It takes or gives other things.
        return None
    if found.shape != logits.shape or not found.allclose(logits, 1e-4, 1e-4):
        return None
    for routing, source in product(_candidates(router, choices.shape[1], count), [*others, None]):
        wanted, picked = select_torch(logits, values[source] if source else None, routing)
        scale = float(f"{weights.sum() / wanted.sum():.6g}")
        if by_expert.gather(1, picked).allclose(wanted * scale, 1e-4, 0):
            routing = routing._replace(scale=scale, wide_logits=wide[0], wide_weights=wide[1])
            return partial(_route, routing, source)
    return None


def _candidates(router: nn.Module, k: int, count: int) -> Iterator[Routing]:
    """The numbers of groups, and of those kept, are among the router's own settings."""
    numbers = sorted({x for x in vars(router).values() if type(x) is int and 0 < x < count})
    groupings = [(1, 1, 2)] + [
        (groups, kept, top)
        for groups, kept, top in product(numbers, numbers, (2, 1))
        if kept < groups and count % groups == 0 and count // groups * kept >= k
    ]
    for grouping, score, normalized in product(groupings, SCORES, (True, False)):
        yield Routing(k, score, normalized, 1.0, *grouping)
