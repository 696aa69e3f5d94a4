"""`generate`: prompts to text, where a prompt's text depends only on the prompt and its seed."""

import secrets
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from nvfp4kit.arguments import check_arguments
from nvfp4kit.errors import InputError, PromptTooLong
from nvfp4kit.generation import engine
from nvfp4kit.generation.requests import MOST_NEW_TOKENS, Completion, Request, Settings
from nvfp4kit.generation.text import (
    Prompt,
    TextStream,
    as_python,
    encode,
    is_text,
    processor_of,
    split_prompts,
    tokenizer_of,
)
from nvfp4kit.models.source import position_limit
from nvfp4kit.reporting.progress import Progress, counter, silent

if TYPE_CHECKING:
    from transformers import ProcessorMixin

MOST_SAMPLES = 1 << 16
# A prompt's pixels may take 100 MB. Those beyond this many bytes are made again in their turn.
HELD_IMAGE_BYTES = 1 << 30
Array = Tensor | np.ndarray
NO_ADAPTER = "__base__"  # PEFT's name for it
# The active adapter is state of the model, so calls that may switch or rely on it take turns.
_switching = threading.RLock()


@check_arguments
def generate(
    model: "PreTrainedModel",  # or a wrapper of one, such as PEFT's
    prompts: "Prompt | Sequence[Prompt]",
    *,
    tokenizer: PreTrainedTokenizerBase | None = None,
    processor: "ProcessorMixin | None" = None,
    max_new_tokens: int | Sequence[int] | Array = 128,
    temperature: float | Sequence[float | None] | Array | None = None,
    top_k: int | Sequence[int | None] | Array | None = None,
    top_p: float | Sequence[float | None] | Array | None = None,
    min_p: float | Sequence[float | None] | Array | None = None,
    repetition_penalty: float | Sequence[float] | Array = 1.0,
    seed: int | Sequence[int | None] | Array | None = 0,
    n: int | Sequence[int] | None = None,
    chat: bool | Sequence[bool] = False,
    stop_tokens: int | str | Iterable[Any] | None = None,
    stop: str | Sequence[str | Sequence[str]] | None = None,
    return_logits: bool | Sequence[bool] = False,
    logprobs: bool | Sequence[bool] = False,
    top_logprobs: int | Sequence[int] = 0,
    prompt_logprobs: bool | Sequence[bool] = False,
    adapter: str | Sequence[str | None] | None = None,
    draft: "PreTrainedModel | Literal['ngram'] | None" = None,
    max_batch_size: int | None = None,
    max_cache_bytes: int | None = None,
    reuse_cache: bool = False,
    stream: Callable[[int, str], Any] | None = None,
    on_finish: Callable[[int, Completion], Any] | None = None,
    progress: Progress = silent,
) -> Any:
    """Continue one prompt, giving a Completion, or a list of prompts, giving a list of them.

    A prompt is a string, a list of chat messages, or token ids. `chat` sends strings through the
    chat template too. `tokenizer` defaults to the checkpoint's; with token ids and none at hand,
    `text` stays empty. A `temperature` above 0 samples. It defaults to 1 if `top_k`, `top_p` or
    `min_p` is given, and otherwise to 0, which is greedy. With `n`, a list of that many samples
    stands in the place of each Completion. `stop_tokens` replaces the model's end-of-text tokens,
    so `()` never stops early. The settings from `max_new_tokens` to `adapter` may each be a list
    with one value for each prompt; for `stop_tokens` and `stop` that is a list of lists.

    A message's content may hold images, which go through `processor`, by default the checkpoint's.

    `draft`, `max_batch_size` and `max_cache_bytes` change the speed and the memory, never a result.
    With `reuse_cache`, a prompt that begins as an earlier such call's prompt and answer did is not
    read again. Call `free_cache` first if weights have been written through `.data` since.
    `stream` is called with a completion's index and each new piece of its text, and may raise
    StopIteration to end it there. `on_finish` is called with the index and the whole completion.
    """
    _check_engine_options(model, draft, max_batch_size, max_cache_bytes)
    given, single = split_prompts(prompts)
    each = _for_each_prompt(
        len(given), max_new_tokens=max_new_tokens, temperature=temperature, top_k=top_k,
        top_p=top_p, min_p=min_p, repetition_penalty=repetition_penalty, seed=seed, n=n, chat=chat,
        stop_tokens=stop_tokens, stop=stop, return_logits=return_logits, logprobs=logprobs,
        top_logprobs=top_logprobs, prompt_logprobs=prompt_logprobs, adapter=adapter,
    )  # fmt: skip
    if processor is not None and not hasattr(processor, "image_processor"):
        raise InputError(f"processor must be one for images, not {type(processor).__name__}")
    tokenizer = getattr(processor, "tokenizer", None) if tokenizer is None else tokenizer
    if tokenizer is None:
        needed = any(map(is_text, given)) or stream is not None or any(own["stop"] for own in each)
        tokenizer = tokenizer_of(model, required=needed)
    vocabulary, limit = model.config.get_text_config().vocab_size, position_limit(model.config)
    requests: list[Request] = []
    by_adapter: dict[str | None, list[Request]] = defaultdict(list)
    counts: list[int] = []
    stop_ids: dict[str, frozenset[int]] = {}
    placeholder, held = getattr(model.config, "image_token_id", None), 0
    for_images = (lambda: processor or processor_of(model)), placeholder
    for index, (prompt, own) in enumerate(zip(given, each, strict=True)):
        with _about_prompt(index):
            ids, images = encode(prompt, tokenizer, own.pop("chat"), vocabulary, *for_images)
            if images and (held := held + images.nbytes) > HELD_IMAGE_BYTES:
                images.release()
            if len(ids) >= limit:
                raise PromptTooLong(
                    f"a prompt of {len(ids)} tokens leaves no room in the model's {limit}"
                )
            if own["max_new_tokens"] <= MOST_NEW_TOKENS:
                own["max_new_tokens"] = min(own["max_new_tokens"], limit - len(ids))
            if (stops := repr(own["stop_tokens"])) not in stop_ids:
                stop_ids[stops] = _stop_ids(model, tokenizer, own["stop_tokens"])
            own["stop_tokens"] = stop_ids[stops]
            seeds, group = _seeds(own.pop("seed"), own.pop("n")), by_adapter[own.pop("adapter")]
            if own["temperature"] is None:
                own["temperature"] = float(
                    any(own[x] is not None for x in ("top_k", "top_p", "min_p"))
                )
            settings = Settings(**{name: value for name, value in own.items() if value is not None})
        counts.append(len(seeds))
        for entropy in seeds:
            text = None if tokenizer is None else TextStream(tokenizer, ids)
            show = stream and partial(stream, len(requests))
            requests.append(Request(index, ids.tolist(), settings, entropy, text, show, images))
            requests[-1].on_finish = on_finish and partial(on_finish, len(requests) - 1)
            group.append(requests[-1])
    has_adapters = hasattr(model, "disable_adapter")
    known = {None, NO_ADAPTER, *model.peft_config} if has_adapters else {None}
    if unknown := by_adapter.keys() - known:
        raise InputError(f"the model has no adapter named {unknown.pop()!r}")
    advance = counter(progress, "Generating", sum(r.settings.max_new_tokens for r in requests))
    options = engine.Options(max_batch_size, max_cache_bytes, draft, reuse_cache)
    for name, group in by_adapter.items():
        with _switching if has_adapters else nullcontext(), _active(model, name):
            engine.run(model, group, options, advance)
    done = (request.completion for request in requests)
    results = list(done) if n is None else [list(islice(done, count)) for count in counts]
    return results[0] if single else results


@contextmanager
def _about_prompt(index: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        error.prompt = index
        raise


def _generates(model: Any) -> bool:
    return hasattr(model, "generate") and hasattr(model, "config")


def _check_engine_options(
    model: Any, draft: Any, batch_size: int | None, budget: int | None
) -> None:
    if not _generates(model):
        raise InputError(f"model must be a loaded language model, not {type(model).__name__}")
    if not (_generates(draft) or draft is None or (isinstance(draft, str) and draft == "ngram")):
        raise InputError(f"draft must be 'ngram' or a loaded language model, not {draft!r:.40}")
    for name, value in (("max_batch_size", batch_size), ("max_cache_bytes", budget)):
        if value is not None and value < 1:
            raise InputError(f"{name} must be 1 or more, not {value}")


def _for_each_prompt(count: int, **settings: Any) -> list[dict[str, Any]]:
    for name, given in settings.items():
        value = as_python(given)
        if name in ("stop", "stop_tokens"):  # One prompt's are themselves a list.
            value = _as_tuple(value)
            nested = value and any(isinstance(each, list | tuple | Set | range) for each in value)
            value = list(map(_as_tuple, value)) if nested else [value] * count
        elif isinstance(value, str) or not isinstance(value, Sequence):
            value = [value] * count
        elif isinstance(given, Array) and not all(isinstance(x, int | float) for x in value):
            raise InputError(f"{name} must be one number for each prompt, not {value!r:.40}")
        if len(value) != count:
            raise InputError(f"{name} has {len(value)} values for {count} prompt(s)")
        settings[name] = list(map(as_python, value))
    return [dict(zip(settings, own, strict=True)) for own in zip(*settings.values(), strict=True)]


def _as_tuple(stops: Any) -> Any:
    if stops is None:
        return None
    is_one = isinstance(stops, str) or not isinstance(stops, Iterable)
    return (stops,) if is_one else tuple(map(as_python, stops))


def _seeds(seed: int | None, n: int | None) -> list[Any]:
    """One for each sample. The first sample is what the prompt gives without `n`."""
    if seed is not None and (type(seed) is not int or seed < 0):
        raise InputError(f"seed must be a whole number from 0 up, not {seed}")
    if n is not None and not 1 <= n <= MOST_SAMPLES:
        raise InputError(f"n must be 1 to {MOST_SAMPLES}, not {n}")
    seed = secrets.randbits(128) if seed is None else seed
    return [seed, *(np.random.SeedSequence(seed, spawn_key=[i]) for i in range(1, n or 1))]


def _stop_ids(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, given: Iterable[Any] | None
) -> frozenset[int]:
    if given is None:
        ends = model.generation_config.eos_token_id
        ends = ends if isinstance(ends, list) else [ends]
        ends = [*ends, getattr(tokenizer, "eos_token_id", None)]
        return frozenset(end for end in ends if end is not None)
    stops = set()
    for stop in given:
        if type(stop) not in (int, str):
            raise InputError(f"stop_tokens must be token ids or strings, not {stop!r}")
        ids = [stop]
        if isinstance(stop, str):
            reader: Any = tokenizer_of(model, required=True) if tokenizer is None else tokenizer
            ids = reader.encode(stop, add_special_tokens=False)
        if len(ids) != 1:
            raise InputError(f"a stop token must be one token, but {stop!r} is {len(ids)}")
        stops.add(ids[0])
    return frozenset(stops)


@contextmanager
def _active(model: Any, adapter: str | None) -> Iterator[None]:
    """Switch to one of a PeftModel's adapters, and back. None leaves the model as it is."""
    if adapter is None:
        yield
        return
    # PEFT also makes the adapter that it switches to trainable, and freezes the others.
    before, trained = model.active_adapter, {x: x.requires_grad for x in model.parameters()}
    try:
        with model.disable_adapter() if adapter == NO_ADAPTER else nullcontext():
            if adapter != NO_ADAPTER:
                model.set_adapter(adapter)
            yield
    finally:
        model.set_adapter(before)
        for parameter, flag in trained.items():
            parameter.requires_grad_(flag)
