"""The loop that takes requests to their ends, and the memory that it keeps between calls."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from nvfp4kit.errors import InputError
from nvfp4kit.generation import fallback
from nvfp4kit.generation.graphs import upload
from nvfp4kit.generation.program import forget, program_of
from nvfp4kit.generation.requests import Request
from nvfp4kit.generation.runner import Runner
from nvfp4kit.generation.sampling import Choice, Row
from nvfp4kit.generation.scheduler import MOST_ROWS, Limits, Pages, Piece, Scheduler, pages_for
from nvfp4kit.generation.speculation import ModelDrafter, NGramDrafter
from nvfp4kit.kernels.devices import free_bytes, on_device

# The most tokens in a step, which bounds its activations.
STEP_TOKENS = {"cuda": 8192, "cpu": 2048}
BATCH_SIZE = {"cuda": 512, "cpu": 64}
# The share of the free memory that the cache may take, unless the caller says otherwise.
MEMORY_SHARE = {"cuda": 0.9, "cpu": 0.5}
# On these the host queues a step before it has read the tokens of the one before.
RUNS_AHEAD = {"cuda"}
# The cache starts with room for this many new tokens a request, and grows as they come.
FIRST_TOKENS = 256


class Options(NamedTuple):
    max_batch_size: int | None = None
    max_cache_bytes: int | None = None
    draft: PreTrainedModel | Literal["ngram"] | NGramDrafter | None = None
    reuse_cache: bool = False


# Each model keeps its last runner. A call takes it out while it runs, so threads share none, and
# one that an error or Ctrl-C has interrupted is never used again.
_runners: WeakKeyDictionary[nn.Module, Runner] = WeakKeyDictionary()


def free_cache(model: PreTrainedModel) -> None:
    """Give back the KV cache and the graphs that `generate` has kept for this model."""
    _runners.pop(model, None)
    forget(model)
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def drop_prefixes(model: nn.Module) -> None:
    """Forget the keys and values that `reuse_cache` has kept, but not the graphs."""
    for owner, runner in list(_runners.items()):
        if owner is model or model in owner.modules() or owner in model.modules():
            runner.prefixes = {}


def _weights_version(model: nn.Module) -> int:
    """Rises with each change in place, such as an optimizer's step."""
    return sum(x._version for x in (*model.parameters(), *model.buffers()) if not x.is_inference())


def _take_runner(model: PreTrainedModel) -> Runner | None:
    runner, program = _runners.pop(model, None), program_of(model)
    if runner and runner.program is program:
        return runner
    return None if program is None else Runner(program)


def run(
    model: PreTrainedModel, requests: Sequence[Request], options: Options,
    advance: Callable[[int], None],
) -> None:  # fmt: skip
    """Finish the requests. `advance` is told of new tokens, and of those that a stop has saved."""
    device = model.device
    batch_size = options.max_batch_size or BATCH_SIZE[device.type]
    # A runner outlives the call, so its tensors must be usable outside inference mode.
    with on_device(device), torch.inference_mode(False), torch.no_grad():
        runner = _take_runner(model)
        reach = runner.program.reach + 1 if runner else 0  # The last token is never fed back.
        if runner and (within := [r for r in requests if r.end <= reach and not r.images]):
            drafter = _drafter(model, runner, options)
            runners = [runner, drafter.runner] if isinstance(drafter, ModelDrafter) else [runner]
            held = sum(each.cache.nbytes for each in runners)
            version = _weights_version(model) if options.reuse_cache else None
            if version != runner.weights_version:
                runner.prefixes = {}
            pages, limits = _plan(within, runners, batch_size, _budget(model, options, held))
            pages.adopt(runner.prefixes)
            _Loop(model, runner, Scheduler(within, pages, limits), drafter, advance).run(within)
            runner.prefixes = pages.prefixes() if options.reuse_cache else {}
            runner.weights_version = version
            if len(runners) > 1:
                runners[1].prefixes = {}
                _runners[options.draft] = runners[1]  # type: ignore[index]
            _runners[model] = runner
        if beyond := [request for request in requests if not request.finished]:
            fallback.run(model, beyond, batch_size, _budget(model, options), advance)


def _budget(model: PreTrainedModel, options: Options, held: int = 0) -> int:
    """The bytes that a cache may take, of which it has `held` already."""
    if options.max_cache_bytes:
        return options.max_cache_bytes
    config, kind = model.config.get_text_config(), model.device.type
    # A rough bound on a full step's activations and logits.
    values = 16 * STEP_TOKENS[kind] * config.hidden_size + 8 * MOST_ROWS * config.vocab_size
    free = free_bytes(model.device) + held
    return int(max(MEMORY_SHARE[kind] * free - values * model.dtype.itemsize, free / 4))


def _drafter(model: PreTrainedModel, runner: Runner, options: Options) -> NGramDrafter | None:
    """A recurrent state cannot take back a wrong guess, so such a model does without drafts."""
    if options.draft is None or runner.program.states:
        return None
    if isinstance(options.draft, NGramDrafter):
        return options.draft
    if isinstance(options.draft, str):
        return NGramDrafter(runner.device)
    own = _take_runner(options.draft) if options.draft.device == runner.device else None
    if own is None or own.program.states:
        raise InputError(
            f"a draft model must come from nvfp4kit.load, be on {runner.device}, and have only "
            f"attention layers and no hooks, which this {type(options.draft).__name__} does not"
        )
    return ModelDrafter(options.draft, own, model.config.get_text_config().vocab_size)


def _plan(
    requests: Sequence[Request], runners: Sequence[Runner], batch_size: int, budget: int
) -> tuple[Pages, Limits]:
    """Size the caches for these requests, within the budget."""
    device, caches = runners[0].device, [runner.cache for runner in runners]
    page_bytes, slot_bytes = sum(cache.page_bytes for cache in caches), caches[0].slot_bytes
    longest = max(requests, key=lambda request: request.end)
    least = pages_for(longest.end - 1) * page_bytes
    if least + 2 * slot_bytes > budget:
        raise fallback.cannot_fit(longest, least + 2 * slot_bytes, budget)
    batch_size = min(batch_size, len(requests))
    if slot_bytes:  # A step works on copies of the states, so they get a third at most.
        batch_size = max(min(batch_size, min(budget // 3, budget - least) // slot_bytes - 1), 1)

    room = (budget - (batch_size + 1) * slot_bytes) // page_bytes

    def pages(new_tokens: int) -> int:
        """The most that a batch takes, if each request adds up to that many tokens."""
        needs = sorted(pages_for(min(r.end - 1, r.prompt_length + new_tokens)) for r in requests)
        return min(sum(needs[-batch_size:]), room)

    def grow(count: int) -> None:
        for runner in runners:
            runner.resize(count)

    most, count, slots = pages(longest.end), caches[0].pages, batch_size + 1 if slot_bytes else 0
    # The last call's cache and graphs serve again, unless they are far larger than this one needs.
    fits = count * page_bytes + caches[0].slots * slot_bytes <= budget
    if not (fits and count <= 4 * most + 64 and slots <= caches[0].slots <= 4 * slots):
        count = 0
    if not (count and runners[0].prefixes):  # A cache that is reused grows in place, when it must.
        count = max(count, pages(FIRST_TOKENS) // min(batch_size, 2))  # Prompts may share pages.
    for runner in runners:
        runner.longest = longest.end
        if runner.cache.pages != count or runner.cache.slots < slots or not fits:
            runner.resize(0)
            runner.resize(count, slots)
    tokens = max(STEP_TOKENS[device.type], batch_size)
    limits = Limits(batch_size, tokens, recurrent=slot_bytes > 0, tight=most == room)
    return Pages(count, max(most, count), grow), limits


class _Loop:
    def __init__(
        self, model: PreTrainedModel, runner: Runner, scheduler: Scheduler,
        drafter: NGramDrafter | None, advance: Callable[[int], None],
    ) -> None:  # fmt: skip
        self._model, self._runner, self._scheduler = model, runner, scheduler
        self._drafter, self._advance = drafter, advance
        self._queued: Choice | None = None  # whose tokens have not been read

    def run(self, requests: Sequence[Request]) -> None:
        # A repetition penalty needs every token so far, on the host.
        penalized = any(request.settings.repetition_penalty != 1 for request in requests)
        runs_ahead = self._runner.device.type in RUNS_AHEAD and not penalized
        while True:
            self._draft()
            if not (pieces := self._scheduler.step()) and not self._queued:
                return
            choice = self._launch(pieces) if pieces else None
            self._deliver()
            self._queued = choice
            drafted = [piece for piece in pieces if piece.drafted]
            if drafted or not runs_ahead:
                self._deliver()
            for piece in drafted:
                owner = piece.owner
                accepted = len(owner.request.ids) - owner.computed - 1
                owner.computed += accepted
                owner.request.wanted += accepted
                self._drafter.judge(piece, accepted)  # type: ignore[union-attr]

    def _draft(self) -> None:
        """A draft follows the newest token, so the host stops running ahead when one is likely."""
        running = self._scheduler.running
        if self._drafter and (not self._queued or self._drafter.drafts(running)):
            self._deliver()
            for owner, draft in self._drafter.drafts(running).items():
                owner.draft = draft

    def _launch(self, pieces: Sequence[Piece]) -> Choice | None:
        if self._drafter:
            self._drafter.complete(pieces)
        logits, rows = self._runner.logits(self._model, pieces, self._pending(pieces)), []
        for piece in pieces:
            request, first = piece.owner.request, piece.start + len(piece.ids) + 1 - piece.rows
            for index in range(piece.rows):
                draft = piece.ids[1 : index + 1].tolist() if piece.drafted else ()
                rows.append(Row(request, first + index, draft))
        return Choice(logits, rows) if rows else None

    def _pending(self, pieces: Sequence[Piece]) -> Tensor | None:
        """The tokens of the queued step that this one continues from."""
        if not (self._queued and pieces[0].pending):
            return None
        places = {row.request: index for index, row in enumerate(self._queued.rows)}
        order = [places[piece.owner.request] for piece in pieces if piece.pending]
        if order == list(range(len(order))):
            return self._queued.tokens[: len(order)]
        return self._queued.tokens[upload(self._runner.device, np.array(order))[0]]

    def _deliver(self) -> None:
        choice, self._queued = self._queued, None
        if choice:
            self._advance(choice.deliver())
