"""`verify`: checks bit for bit that a model's logits do not depend on how tokens reach it."""

import inspect
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal

import torch
from pydantic import BaseModel
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from nvfp4kit.arguments import check_arguments
from nvfp4kit.checkpoint.hub import at_revision
from nvfp4kit.errors import InputError, first_line
from nvfp4kit.generation.api import generate
from nvfp4kit.invariance.model import outside_guarantee
from nvfp4kit.kernels.devices import dtype_name
from nvfp4kit.loading.load import load
from nvfp4kit.models.source import position_limit
from nvfp4kit.reporting.progress import Progress, silent

Trace = dict[tuple[str, int], Tensor]  # by label, and by which of its calls in a pass
LOGITS = "logits"
_PADDING = 21
_NEW_TOKENS = 8  # enough for a step to be recorded and then replayed


class Check(BaseModel):
    name: str
    passed: bool
    first_difference: str | None  # the first module whose output has other bits, or an error


class Verification(BaseModel):
    passed: bool
    checks: list[Check]
    outside_guarantee: list[str]
    tokens: int
    dtype: str
    device: str


@dataclass
class _Way:
    """One way for the tokens under test to reach the model."""

    ids: Tensor  # the whole batch
    chunks: int | list[int]  # how many of its columns go in with each call
    row: int = 0  # of the tokens under test
    mask: Tensor | None = None  # 0 for the padding around them


@check_arguments
def verify(
    model: str | os.PathLike[str] | nn.Module,
    *,
    revision: str | None = None,
    tokens: int = 48,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | str | None = None,
    activations: Literal["int8"] | None = None,
    kv_cache: Literal["fp8", "nvfp4"] | None = None,
    progress: Progress = silent,
) -> Verification:
    """Run seeded random tokens alone, then batched, padded, in chunks and one by one. Then check
    that `generate` and `model.generate` give the logits of a plain forward pass.

    `model` is a checkpoint, or any causal language model that is loaded already.
    """
    if not isinstance(model, nn.Module):
        model = at_revision(model, revision)
        loaded = load(model, device, dtype, activations=activations, kv_cache=kv_cache)
        return _verify(loaded, tokens, progress)
    if any(option is not None for option in (revision, device, dtype, activations, kv_cache)):
        raise InputError(
            "revision, device, dtype, activations and kv_cache are for a checkpoint. Move a loaded "
            "model with `.to()`."
        )
    return _verify(model, tokens, progress)


def _verify(model: PreTrainedModel, tokens: int, progress: Progress) -> Verification:
    generates = hasattr(model, "can_generate") and model.can_generate()
    if not generates or model.config.is_encoder_decoder:
        raise InputError(f"verify takes a causal language model, not a {type(model).__name__}")
    config = model.config.get_text_config()
    longest = position_limit(config) - _PADDING
    if not 4 <= tokens <= longest:
        raise InputError(f"this model can be verified on 4 to {longest} tokens, not {tokens}")
    generator, ordinary = torch.Generator().manual_seed(0), _ordinary_tokens(model)
    shape = 9, tokens + _PADDING
    pool = ordinary[torch.randint(len(ordinary), shape, generator=generator, device="cpu")]
    pool = pool.to(model.device)
    ids = pool[:, :tokens]  # Row 0 is under test.
    alone = _Way(ids[:1], tokens)
    ways = {
        "the same call again": alone,
        "first in a batch of 2": _Way(ids[:2], tokens),
        "last in a batch of 9": _Way(ids.roll(8, 0), tokens, row=8),
        "left padding": _padded(pool, tokens, _PADDING),
        "right padding": _padded(pool, tokens, 0),
        "chunked prefill": _Way(ids[:1], tokens // 3 + 1),
        "token by token": _Way(ids[:1], 1),
        "left padding, then token by token": _padded(pool, tokens, _PADDING, steps=3),
    }
    wanted = cache(lambda: _trace(model, alone, False)[LOGITS, 0])
    finders = {
        name: partial(_first_difference, model, alone, way, wanted) for name, way in ways.items()
    }
    prompts = [pool[0, :tokens], pool[1, : tokens + _PADDING - _NEW_TOKENS], pool[2, :3]]
    finders |= {
        "generate": partial(_generation_difference, model, _ours, prompts[:1]),
        "generate in a batch of 3": partial(_generation_difference, model, _ours, prompts),
        "model.generate in a batch of 3": partial(_generation_difference, model, _theirs, prompts),
    }
    checks: list[Check] = []
    for name, find in finders.items():
        progress("Verifying", len(checks), len(finders))
        try:
            culprit = find()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # A model that cannot take its tokens this way fails the check.
            culprit = f"it raises {type(error).__name__}: {first_line(error)}"
        checks.append(Check(name=name, passed=culprit is None, first_difference=culprit))
    progress("Verifying", len(checks), len(finders))
    return Verification(
        passed=all(check.passed for check in checks),
        checks=checks,
        outside_guarantee=outside_guarantee(model),
        tokens=tokens,
        dtype=dtype_name(model.dtype),
        device=model.device.type,
    )


def _ordinary_tokens(model: PreTrainedModel) -> Tensor:
    """All but those that stand for padding, an image and so on."""
    config = model.config.get_text_config()
    settings = (vars(model.config) | vars(config)).items()
    special = [
        x for name, x in settings if re.search("_token_(id|index)$", name) and type(x) is int
    ]
    tokens = torch.arange(config.vocab_size, device="cpu")
    return tokens[~torch.isin(tokens, tokens.new_tensor(special))]


def _padded(pool: Tensor, tokens: int, left: int, steps: int = 0) -> _Way:
    """Beside longer neighbours. The last `steps` columns go in one at a time."""
    ids = pool[:3].roll((1, left), (0, 1))
    mask = torch.ones_like(ids)
    mask[1, :left] = mask[1, left + tokens :] = 0
    return _Way(ids, [ids.shape[1] - steps] + [1] * steps, row=1, mask=mask)


def _ours(model: PreTrainedModel, prompts: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The first prompt's new tokens, and their logits."""
    first, *_ = generate(
        model, prompts, max_new_tokens=_NEW_TOKENS, stop_tokens=(), return_logits=True
    )
    return prompts[0].new_tensor(first.tokens), first.logits


def _theirs(model: PreTrainedModel, prompts: list[Tensor]) -> tuple[Tensor, Tensor]:
    ids, mask = (
        pad_sequence(rows, batch_first=True, padding_side="left")
        for rows in (prompts, [torch.ones_like(prompt) for prompt in prompts])
    )
    found = model.generate(
        input_ids=ids, attention_mask=mask, max_new_tokens=_NEW_TOKENS, max_length=None,
        do_sample=False, num_beams=1, num_return_sequences=1, eos_token_id=None, pad_token_id=0,
        disable_compile=True, output_logits=True, return_dict_in_generate=True,
    )  # fmt: skip
    return found.sequences[0, ids.shape[1] :], torch.stack(found.logits)[:, 0]


@torch.no_grad()
def _generation_difference(
    model: PreTrainedModel, run: Callable[..., tuple[Tensor, Tensor]], prompts: list[Tensor]
) -> str | None:
    tokens, found = run(model, prompts)
    ids, start = torch.cat([prompts[0], tokens[:-1]])[None], len(prompts[0])
    whole = model(input_ids=ids).logits[0, -len(tokens) :].float().cpu()
    for step, logits in enumerate(x.float().cpu() for x in found):
        if torch.equal(logits, whole[step]):
            continue
        # With LongRoPE, later tokens can change the frequencies of earlier ones.
        if not torch.equal(
            logits, model(input_ids=ids[:, : start + step]).logits[0, -1].float().cpu()
        ):
            return f"the logits of new token {step + 1}"
    return None


@torch.no_grad()
def _trace(model: PreTrainedModel, way: _Way, hooked: bool) -> Trace:
    """The logits of the tokens under test and, if `hooked`, what flowed between the modules."""
    seen: dict[tuple[str, int], list[Tensor]] = defaultdict(list)
    calls = Counter[str]()
    accepted = inspect.signature(model.forward).parameters
    cache_name = next((n for n in ("cache", "cache_params") if n in accepted), "past_key_values")

    def note(label: str, _: nn.Module, *args_and_output: Any) -> None:
        """As a pre-hook it notes the first input, and as a hook the first output."""
        value = args_and_output[-1]
        value = value[0] if isinstance(value, tuple) and value else value
        if not (isinstance(value, Tensor) and value.is_floating_point()):
            return
        if value.shape[:-1] == (ids.numel(),):  # as a router takes its tokens
            value = value.unflatten(0, ids.shape)
        if value.ndim > 2 and value.shape[:2] == ids.shape:
            real = slice(None) if mask is None else mask[way.row, -ids.shape[1] :].cpu() == 1
            seen[label, calls[label]].append(value[way.row].to("cpu", copy=True)[real])
            calls[label] += 1

    with ExitStack() as hooks:
        # An input that differs, after equal outputs so far, is the doing of the enclosing module.
        whole = type(model).__name__
        for name, module in model.named_modules() if hooked else ():
            parent, _, child = name.rpartition(".")
            before = partial(note, f"{parent or whole} (before {child})")
            hooks.enter_context(module.register_forward_pre_hook(before))
            hooks.enter_context(module.register_forward_hook(partial(note, name or whole)))
        past, end = None, 0
        for ids in way.ids.split(way.chunks, 1):
            calls.clear()
            end += ids.shape[1]
            mask = None if way.mask is None else way.mask[:, :end]
            output = model(input_ids=ids, attention_mask=mask, use_cache=True, **{cache_name: past})
            note(LOGITS, model, output.logits)
            past = output.get(cache_name)
    # What grows with the cache, such as an indexer's scores, cannot be compared.
    alike = {label: x for label, x in seen.items() if len({part.shape[1:] for part in x}) == 1}
    return {label: torch.cat(parts) for label, parts in alike.items()}


def _first_difference(
    model: PreTrainedModel, alone: _Way, way: _Way, logits: Callable[[], Tensor]
) -> str | None:
    """Hooks switch off shortcuts such as grouped experts, so they only find the culprit."""
    if torch.equal(_trace(model, way, False)[LOGITS, 0], logits()):
        return None
    wanted, found = _trace(model, alone, True), _trace(model, way, True)
    comparable = (key for key in wanted if key in found and found[key].shape == wanted[key].shape)
    return next((key[0] for key in comparable if not torch.equal(wanted[key], found[key])), LOGITS)
