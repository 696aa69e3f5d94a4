"""Finds the layers whose results depend on padding or on the cache, by running the model.

One batch holds the same tokens twice: padded in its first row, and with more after them in its
second. A decoder then takes one step, in which the first row reaches a token that the second had
in its prompt.
"""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

TOKENS, PADDING = 4, 3
CACHE_NAMES = "cache", "cache_params", "past_key_values"


class Probe(NamedTuple):
    """FP32 outputs for the same tokens, which an invariant model gives the same bits."""

    padded: Tensor
    plain: Tensor

    @property
    def agrees(self) -> bool:
        return _same(self.padded, self.plain)

    def is_near(self, other: "Probe | None") -> bool:
        """Within what BF16's rounding adds up to, and far from what a wrong mask gives."""
        if other is None:
            return False
        return all((a - b).norm() < 0.05 * a.norm() for a, b in zip(self, other, strict=True))


def _same(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a.nan_to_num(), b.nan_to_num())


def is_decoder(model: PreTrainedModel) -> bool:
    """With or without its head."""
    causal = model.can_generate() or any(getattr(m, "is_causal", 0) for m in model.modules())
    return causal and not model.config.is_encoder_decoder


def decoder_of(model: PreTrainedModel) -> Any:
    """The stack of blocks that reads text, without a head or a vision tower."""
    is_text_only = model.config.get_text_config() is model.config
    return model.base_model if is_text_only else model.get_decoder()


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True


def run(model: PreTrainedModel) -> Probe | None:
    """None if the model does not run on text alone."""
    # Its code may fail in any way on inputs that it was not made for, or without some block.
    for shortening in (_one_block_of_each_kind, nullcontext):
        with _evaluating(model), suppress(Exception), shortening(model):
            return _run_decoder(model) if is_decoder(model) else _run_encoder(model)
    return None


def _blocks(model: PreTrainedModel) -> Any:
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    children = decoder_of(model).children()
    return next((x for x in children if isinstance(x, nn.ModuleList) and len(x) == count), ())


def first_block_inputs(model: PreTrainedModel) -> dict[str, Any]:
    """Its keywords, when the decoder is asked to use a cache. No block runs."""
    found = {}

    def stop(_: nn.Module, __: Any, kwargs: dict[str, Any]) -> None:
        found.update(kwargs)
        raise StopIteration

    with _evaluating(model), suppress(Exception), ExitStack() as hook:
        hook.enter_context(_blocks(model)[0].register_forward_pre_hook(stop, with_kwargs=True))
        ids, mask = _batch(model)
        decoder_of(model)(input_ids=ids, attention_mask=mask, use_cache=True)
    return found


def cache_name(module: nn.Module) -> str:
    taken = inspect.signature(module.forward).parameters
    return next((name for name in CACHE_NAMES if name in taken), CACHE_NAMES[-1])


@contextmanager
def _one_block_of_each_kind(model: PreTrainedModel) -> Iterator[None]:
    """The others hand on their input, which spares `load` nearly all of the probe's time."""
    config, blocks, chosen = model.config.get_text_config(), _blocks(model), dict[Any, nn.Module]()

    def forward(block: nn.Module, kind: Any, own: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = args[0] if args else kwargs.get("hidden_states")
        if chosen.get(kind, block) is not block:
            return given
        if isinstance(output := own(*args, **kwargs), Tensor) and isinstance(given, Tensor):
            chosen[kind] = block
        return output

    with ExitStack() as patches:
        for block, named in zip_longest(blocks, getattr(config, "layer_types", None) or ()):
            if block is not None:
                stand_in = partial(forward, block, (named, _kind(block, 2)), block.forward)
                patches.enter_context(patch.object(block, "forward", stand_in))
        yield


def _kind(module: nn.Module, depth: int) -> tuple[Any, ...]:
    flags = (value for value in vars(module).values() if isinstance(value, bool | str))
    return type(module), *flags, *(_kind(child, depth - 1) for child in module.children() if depth)


def _batch(model: PreTrainedModel) -> tuple[Tensor, Tensor]:
    """Special tokens lie at the ends of a vocabulary, so these come from its middle."""
    config = model.config.get_text_config()
    tokens = torch.arange(TOKENS + PADDING, device=model.device) + config.vocab_size // 3
    mask = torch.stack([tokens >= tokens[PADDING], tokens >= 0])
    ids = torch.stack([tokens.roll(PADDING), tokens])
    return ids.where(mask, padding_token(model)), mask.long()


def padding_token(model: PreTrainedModel) -> int:
    """Some layers skip only this token, or read it and find zeros."""
    config = model.config.get_text_config()
    pad = getattr(config, "pad_token_id", None) or 0
    return pad if 0 <= pad < config.vocab_size else 0


def _run_decoder(model: PreTrainedModel) -> Probe:
    ids, mask = _batch(model)
    output = model(input_ids=ids, attention_mask=mask, use_cache=True, return_dict=True)
    padded, plain = output[0][0, PADDING:], output[0][1]
    if (cache := next(filter(None, map(output.get, CACHE_NAMES)), None)) is not None:
        inputs = {"attention_mask": torch.cat([mask, mask[:, -1:]], 1), cache_name(model): cache}
        step = model(input_ids=ids[[1, 1], TOKENS, None], use_cache=True, **inputs)
        padded = torch.cat([padded, step[0][0]])
    return Probe(padded.float(), plain[: len(padded)].float())


def _run_encoder(model: PreTrainedModel) -> Probe:
    """Its padding goes on the right, and later tokens would change earlier ones."""
    ids, mask = (x.flip(1) for x in _batch(model))
    outputs = []
    for cut in (slice(None), (slice(1), slice(TOKENS))):
        inputs = {"input_ids": ids[cut], "attention_mask": mask[cut]}
        if model.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = inputs["input_ids"][:, :TOKENS]
        outputs.append(model(**inputs)[0][0, :TOKENS].float())
    return Probe(*outputs)


def culprits(model: PreTrainedModel) -> list[str]:
    """The modules in whose own code the two rows part. Each difference is put right where it is
    found, so that what follows is judged on equal inputs."""
    found, plain = [], dict[tuple[str, bool], list[Tensor]]()

    def compare(name: str, is_output: bool, value: Any) -> Any:
        x = value[0] if type(value) is tuple and value else value
        if not (isinstance(x, Tensor) and x.is_floating_point() and x.ndim > 2 and len(x) == 2):
            return None
        waiting = plain.setdefault((name, is_output), [])  # A module may be called several times.
        if x.shape[1] == TOKENS + PADDING:
            own, wanted = slice(PADDING, None), x[1, :TOKENS]
            waiting.append(x[1, TOKENS : TOKENS + 1].clone())
        elif x.shape[1] == 1 and waiting and waiting[0].shape == x.shape[1:]:
            own, wanted = slice(None), waiting.pop(0)
        else:
            return None
        if _same(x[0, own], wanted):
            return None
        found.append(name if is_output else _caller(model, name))
        x = x.clone()
        x[0, own] = wanted
        return (x, *value[1:]) if isinstance(value, tuple) else x

    def before(name: str, _: nn.Module, args: Any) -> Any:
        return compare(name, False, args)

    def after(name: str, _: nn.Module, __: Any, output: Any) -> Any:
        return compare(name, True, output)

    with ExitStack() as hooks:
        for name, module in model.named_modules() if is_decoder(model) else ():
            hooks.enter_context(module.register_forward_pre_hook(partial(before, name)))
            hooks.enter_context(module.register_forward_hook(partial(after, name)))
        run(model)
    return list(dict.fromkeys(found)) or [""]


def _caller(model: nn.Module, name: str) -> str:
    parent = name.rpartition(".")[0]
    is_list = isinstance(model.get_submodule(parent), nn.ModuleList | nn.ModuleDict)
    return _caller(model, parent) if is_list else parent
