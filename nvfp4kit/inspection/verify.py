"""`verify`: checks bit for bit that a model's logits do not depend on how tokens reach it."""

import inspect
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor

from nvfp4kit.errors import InputError
from nvfp4kit.invariance.model import outside_guarantee
from nvfp4kit.kernels.devices import dtype_name
from nvfp4kit.loading.load import load
from nvfp4kit.models.source import position_limit
from nvfp4kit.reporting.progress import Progress, silent

# Calls the model on a batch, given the row and the columns in it that hold the tokens under test.
# It returns the cache.
Feed = Callable[..., Any]
Trace = dict[str, Tensor]
LOGITS = "logits"
_PADDING = 21


class Check(BaseModel):
    name: str
    passed: bool
    first_difference: str | None  # the first module whose output has other bits


class Verification(BaseModel):
    passed: bool
    checks: list[Check]
    outside_guarantee: list[str]
    tokens: int
    dtype: str
    device: str


def verify(
    model: Any,
    *,
    tokens: int = 48,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    progress: Progress = silent,
) -> Verification:
    """Run seeded random tokens alone, then batched, padded, in chunks and one by one.

    `model` is a checkpoint, or any causal language model that is loaded already.
    """
    if isinstance(model, str | os.PathLike):
        model = load(model, device, dtype)
    config = model.config.get_text_config()
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise InputError(f"verify takes a causal language model, not a {type(model).__name__}")
    longest = position_limit(config) - _PADDING
    if not 4 <= tokens <= longest:
        raise InputError(f"this model can be verified on 4 to {longest} tokens, not {tokens}")
    generator = torch.Generator().manual_seed(0)
    pool = torch.randint(
        config.vocab_size, (9, tokens + _PADDING), generator=generator, device="cpu"
    )
    pool = pool.to(model.device)
    alone = _trace(model, partial(_batched, pool, tokens, 1, 0))
    ways = {
        "the same call again": partial(_batched, pool, tokens, 1, 0),
        "first in a batch of 2": partial(_batched, pool, tokens, 2, 0),
        "last in a batch of 9": partial(_batched, pool, tokens, 9, 8),
        "left padding": partial(_padded, pool, tokens, _PADDING),
        "right padding": partial(_padded, pool, tokens, 0),
        "chunked prefill": partial(_stepped, pool, tokens, max(tokens // 3 + 1, 2)),
        "token by token": partial(_stepped, pool, tokens, 1),
        "left padding, then token by token": partial(_padded, pool, tokens, _PADDING, steps=3),
    }
    checks: list[Check] = []
    for name, way in ways.items():
        progress("Verifying", len(checks), len(ways))
        culprit = _first_difference(alone, _trace(model, way))
        checks.append(Check(name=name, passed=culprit is None, first_difference=culprit))
    progress("Verifying", len(checks), len(ways))
    return Verification(
        passed=all(check.passed for check in checks),
        checks=checks,
        outside_guarantee=outside_guarantee(model),
        tokens=tokens,
        dtype=dtype_name(model.dtype),
        device=model.device.type,
    )


def _batched(pool: Tensor, tokens: int, size: int, place: int, feed: Feed) -> None:
    feed(pool[:size, :tokens].roll(place, 0), place, slice(None))


def _padded(pool: Tensor, tokens: int, left: int, feed: Feed, steps: int = 0) -> None:
    """Beside longer neighbours. The last `steps` columns go in one at a time."""
    ids, mask = pool[:3].roll(1, 0).roll(left, 1), torch.ones_like(pool[:3])
    mask[1, :left] = mask[1, left + tokens :] = 0
    end = ids.shape[1] - steps
    cache = feed(ids[:, :end], 1, slice(left, left + tokens), attention_mask=mask[:, :end])
    for at in range(end, ids.shape[1]):
        cache = feed(ids[:, at : at + 1], 1, slice(None), cache, attention_mask=mask[:, : at + 1])


def _stepped(pool: Tensor, tokens: int, step: int, feed: Feed) -> None:
    cache = None
    for chunk in pool[:1, :tokens].split(step, 1):
        cache = feed(chunk, 0, slice(None), cache)


def _trace(model: Any, way: Callable[[Feed], None]) -> Trace:
    """What flowed between modules for the tokens under test, in the order of the first call."""
    seen: dict[str, list[Tensor]] = defaultdict(list)
    accepted = inspect.signature(model.forward).parameters
    cache_name = next((n for n in ("cache", "cache_params") if n in accepted), "past_key_values")

    def feed(ids: Tensor, row: int, columns: slice, cache: Any = None, **options: Any) -> Any:
        def note(label: str, value: Any) -> None:
            value = value[0] if isinstance(value, tuple) and value else value
            per_token = isinstance(value, Tensor) and value.shape[:-1] == ids.shape
            if per_token and value.is_floating_point():
                seen[label].append(value[row, columns].to("cpu", copy=True))

        with ExitStack() as hooks, torch.no_grad():
            for hook in _watch(model, note):
                hooks.enter_context(hook)
            output = model(ids, use_cache=True, **{cache_name: cache}, **options)
        note(LOGITS, output.logits)
        return output.get(cache_name)

    way(feed)
    return {label: torch.cat(parts) for label, parts in seen.items()}


def _watch(model: Any, note: Callable[[str, Any], None]) -> Iterator[Any]:
    """An input that differs, after equal outputs so far, is the doing of the enclosing module."""
    whole = type(model).__name__
    for name, module in model.named_modules():
        parent, _, child = name.rpartition(".")
        before, after = f"{parent or whole} (before {child})", name or whole
        yield module.register_forward_pre_hook(lambda _, args, label=before: note(label, args))
        yield module.register_forward_hook(lambda _, __, y, label=after: note(label, y))


def _first_difference(wanted: Trace, found: Trace) -> str | None:
    if torch.equal(wanted[LOGITS], found[LOGITS]):
        return None
    comparable = (
        label for label in wanted if label in found and found[label].shape == wanted[label].shape
    )
    return next((name for name in comparable if not torch.equal(wanted[name], found[name])), LOGITS)
