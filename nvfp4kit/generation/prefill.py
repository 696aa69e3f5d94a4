"""Reads a prompt with images by the model's own forward pass, and hands it over to the engine.

Each family places images in its own way: with masks, positions on several axes, or features added
in several layers. What follows them is plain text, which the traced step can take. So we watch the
kernels that the pass calls, and copy their keys, values and states into the paged cache.
"""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from nvfp4kit.errors import InputError, first_line
from nvfp4kit.generation.attention import PagedStep
from nvfp4kit.generation.cache import PagedCache
from nvfp4kit.generation.fusion.recurrent import StepStates
from nvfp4kit.generation.pages import pages_for
from nvfp4kit.generation.program import Program
from nvfp4kit.generation.requests import Request
from nvfp4kit.generation.sampling import Choice, Row
from nvfp4kit.generation.scheduler import MOST_ROWS
from nvfp4kit.invariance.positions import offsets_of
from nvfp4kit.kernels.convolution import window_of
from nvfp4kit.kernels.ops import watching
from nvfp4kit.kernels.paged import PAGE, Sequences, write_cache
from nvfp4kit.kernels.scan import Runs

_verdicts: WeakKeyDictionary[Program, bool] = WeakKeyDictionary()


class Prefill:
    """What one prompt leaves. It holds no reference to the model."""

    def __init__(self, model: PreTrainedModel, program: Program, request: Request) -> None:
        assert request.images
        self.images = request.images
        # The tower comes first, so the last calls are the decoder's.
        self._keys: deque[tuple[Tensor, Tensor]] = deque(maxlen=len(program.layers))
        self._states: deque[Tensor] = deque(maxlen=len(program.states))
        self._unrounded: deque[tuple[Tensor, Tensor]] = deque(maxlen=2)
        inputs = self.images.inputs(model.device, model.dtype)
        self.is_scored = request.wanted < request.prompt_length
        if program.selects_rows and not self.is_scored:
            inputs["logits_to_keep"] = 1
        try:
            with watching(self._note):
                output = model(**inputs, use_cache=True, return_dict=True)
        except ValueError as error:  # as when the text holds more placeholders than images
            reason = first_line(error)
            raise InputError(f"the model cannot read prompt {request.index}: {reason}") from error
        self.logits = output.logits[0] if self.is_scored else output.logits[0, -1:].clone()
        self._cache = output.get(program.cache_name)
        offsets = offsets_of(self._cache)
        self.offset = 0 if offsets is None else int(offsets)

    def _note(self, name: str, args: Any, result: Any) -> None:
        if name == "round_kv":  # The cache rounds them itself.
            self._unrounded.append((result, args[0]))
        elif name == "attention":
            k, v = (next((x for y, x in self._unrounded if y is z), z) for z in args[1:3])
            if not any(k.is_set_to(a) and v.is_set_to(b) for a, b in self._keys):  # KV sharing
                self._keys.append((k, v))
        elif name == "scan":
            self._states.append(result[1][0].clone())
        elif name == "causal_conv":
            window = window_of(len(args[1]), args[4])
            self._states.append(F.pad(args[0][-window:], (0, 0, window, 0))[-window:])

    def is_continued_by(self, model: PreTrainedModel, program: Program) -> bool:
        """Whether a step after this prompt gives the model's own logits. With cross-attention, or
        tokens that the ids do not show, it does not."""
        count, device = len(self.images.ids), program.device
        wanted = [(1, x.key_heads, count, x.key_width) for x in program.layers]
        shapes = [k.shape for k, _ in self._keys], [state.shape for state in self._states]
        if shapes != (wanted, [state.shape for state in program.states]):
            return False
        cache, pages = PagedCache(program.layers, program.states, device), pages_for(count + 1)
        cache.resize(pages)
        cache.make_slots(1)
        self.write(cache, range(pages), 0, 0, count)
        token, place, row, runs = (
            torch.tensor(x, device=device)
            for x in (self.images.ids[-1:], [count], [0], [[0, 1, 1, 0, 0]])
        )
        starts, lengths, table = (
            torch.tensor(x, dtype=torch.int32, device=device)
            for x in ([0, 1], [count + 1], [list(range(pages))])
        )
        view = PagedStep(cache.layers, place, Sequences(starts, lengths, table, 1))
        found = program(
            token, place + self.offset, row, view, StepStates(cache.states, Runs(runs, 1))
        )
        return torch.equal(
            found, model(input_ids=token[None], **{program.cache_name: self._cache}).logits[0]
        )

    def drop_cache(self) -> None:
        """transformers' copy of the keys, which only `is_continued_by` needs."""
        self._cache = None

    def tokens_for(self, request: Request) -> int:
        """How many of the request's first tokens this has read. 0 unless that covers its images."""
        images: Any = request.images
        if images.digest != self.images.digest:
            return 0
        if request.wanted < request.prompt_length and not self.is_scored:
            return 0
        if images.ids == self.images.ids:
            return len(images.ids)
        pairs = zip(images.ids[: request.wanted - 1], self.images.ids, strict=False)
        count = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        # A recurrent state is known at the prompt's end alone.
        return count if count >= (len(self.images.ids) if self._states else images.end) else 0

    def write(
        self, cache: PagedCache, pages: Sequence[int], slot: int, start: int, stop: int
    ) -> None:
        """The keys of those tokens go to a request's pages, and the states to its slot."""
        for pool, state in zip(cache.states, self._states, strict=True):
            pool[slot] = state
        if start < stop:
            places = torch.arange(start, stop, device="cpu")
            slots = torch.tensor(pages, device="cpu")[places // PAGE] * PAGE + places % PAGE
            slots = slots.to(self.logits.device)
            for layer, halves in zip(cache.layers, self._keys, strict=True):
                k, v = (x[0, :, start:stop].transpose(0, 1).contiguous() for x in halves)
                write_cache(layer, k, v, slots)


class ImageReader:
    """The scheduler's `Reader`. It keeps the last prefill, which serves a prompt's other samples,
    other questions about the same images, and a chat's next turn."""

    def __init__(
        self, model: PreTrainedModel, program: Program, cache: PagedCache,
        advance: Callable[[int], None], last: Prefill | None,
    ) -> None:  # fmt: skip
        self._model, self._program, self._cache, self._advance = model, program, cache, advance
        self.last: Any = last

    def can_read(self, request: Request) -> bool:
        """Whether the engine can go on from this model's images, as one request shows."""
        if self._program not in _verdicts:
            self.last = Prefill(self._model, self._program, request)
            _verdicts[self._program] = self.last.is_continued_by(self._model, self._program)
            self.last.drop_cache()
        return _verdicts[self._program]

    def read(self, request: Request) -> int:
        if not (count := self.last and self.last.tokens_for(request)):
            self.last = None  # so that two are never held
            self.last, count = Prefill(self._model, self._program, request), request.prompt_length
            self.last.drop_cache()
        request.offset = self.last.offset
        while request.wanted <= count:
            places = range(request.wanted, min(request.wanted + MOST_ROWS, count + 1))
            logits = self.last.logits[places[0] - count - 1 :][: len(places)]
            request.wanted = places.stop
            self._advance(Choice(logits, [Row(request, place) for place in places]).deliver())
        return count

    def write(self, pages: list[int], slot: int, start: int, stop: int) -> None:
        self.last.write(self._cache, pages, slot, start, stop)
