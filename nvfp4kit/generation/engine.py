"""The loop that takes requests to their ends, and the memory that it keeps between calls."""

import sys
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
from nvfp4kit.generation.pages import Pages, pages_for
from nvfp4kit.generation.prefill import ImageReader
from nvfp4kit.generation.program import forget, program_of
from nvfp4kit.generation.requests import Request
from nvfp4kit.generation.runner import Runner
from nvfp4kit.generation.sampling import Choice, Row
from nvfp4kit.generation.scheduler import MOST_ROWS, Limits, Piece, Scheduler, turn
from nvfp4kit.generation.snapshots import MOST_SNAPSHOTS, Snapshots, worth_keeping
from nvfp4kit.generation.speculation import ModelDrafter, NGramDrafter
from nvfp4kit.kernels.devices import free_bytes, on_device

# The most tokens in a step, which bounds its activations.
STEP_TOKENS = {"cuda": 8192, "cpu": 2048}
BATCH_SIZE = {"cuda": 512, "cpu": 64}
# Larger matmuls are quicker by the token, but not by enough to pay for preempting requests.
ROOMY_BATCH_SIZE = {"cuda": 1024, "cpu": 64}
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
        if model in owner.modules() or owner in model.modules():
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
    # A runner outlives the call, so its tensors must be usable outside inference mode.
    with on_device(device), torch.inference_mode(False), torch.no_grad():
        runner = _take_runner(model)
        reach = runner.program.reach + 1 if runner else 0  # The last token is never fed back.
        if runner and (within := [request for request in requests if request.end <= reach]):
            _run_steps(model, runner, within, options, advance)
            _runners[model] = runner
        if beyond := [request for request in requests if not request.finished]:
            batch_size = options.max_batch_size or BATCH_SIZE[device.type]
            fallback.run(model, beyond, batch_size, _budget(model, options), advance)


def _run_steps(
    model: PreTrainedModel, runner: Runner, requests: list[Request], options: Options,
    advance: Callable[[int], None],
) -> None:  # fmt: skip
    """Requests with images are left unfinished if the steps cannot go on from those."""
    version = _weights_version(model) if options.reuse_cache else None
    if version != runner.weights_version:
        runner.prefixes = {}
    last, runner.prefill = runner.prefill if runner.prefixes else None, None
    images = ImageReader(model, runner.program, runner.cache, advance, last)
    first = min((request for request in requests if request.images), key=turn, default=None)
    if first and not images.can_read(first):
        requests = [request for request in requests if not request.images]
    if not requests:
        return
    drafter = _drafter(model, runner, options)
    runners = [runner, drafter.runner] if isinstance(drafter, ModelDrafter) else [runner]
    budget = _budget(model, options, sum(each.cache.nbytes for each in runners))
    batch_size = options.max_batch_size or _batch_size(requests, runners, budget)
    pages, limits, snapshots = _plan(requests, runners, batch_size, budget, options.reuse_cache)
    pages.adopt(runner.prefixes)
    if snapshots and runner.prefixes:
        snapshots.slots.adopt({k: x for k, x in runner.snapshots.items() if k < snapshots.count})
    scheduler = Scheduler(requests, pages, limits, snapshots, images)
    _Loop(runner, scheduler, drafter, advance).run(requests)
    runner.prefixes = pages.prefixes() if options.reuse_cache else {}
    runner.prefill = images.last if runner.prefixes else None
    runner.snapshots = snapshots.slots.prefixes() if snapshots else {}
    runner.weights_version = version
    if len(runners) > 1:
        runners[1].prefixes = {}
        _runners[options.draft] = runners[1]  # type: ignore[index]


def _budget(model: PreTrainedModel, options: Options, held: int = 0) -> int:
    """The bytes that a cache may take, of which it has `held` already."""
    if options.max_cache_bytes:
        return options.max_cache_bytes
    config, kind = model.config.get_text_config(), model.device.type
    # A rough bound on a full step's activations and logits.
    values = 16 * STEP_TOKENS[kind] * config.hidden_size + 8 * MOST_ROWS * config.vocab_size
    free = free_bytes(model.device) + held
    return int(max(MEMORY_SHARE[kind] * free - values * model.dtype.itemsize, free / 4))


def _batch_size(requests: Sequence[Request], runners: Sequence[Runner], budget: int) -> int:
    """The larger default, if that many requests can run to their ends with room to spare."""
    kind = runners[0].device.type
    needs = sorted(pages_for(request.end - 1) for request in requests)[-ROOMY_BATCH_SIZE[kind] :]
    taken = sum(sum(needs) * r.cache.page_bytes + len(needs) * r.cache.slot_bytes for r in runners)
    return (ROOMY_BATCH_SIZE if taken <= 0.75 * budget else BATCH_SIZE)[kind]


def _drafter(model: PreTrainedModel, runner: Runner, options: Options) -> NGramDrafter | None:
    if options.draft is None:
        return None
    if isinstance(options.draft, NGramDrafter):
        return options.draft
    if isinstance(options.draft, str):
        return NGramDrafter(runner.device)
    own = _take_runner(options.draft) if options.draft.device == runner.device else None
    if own is None:
        raise InputError(
            f"a draft model must come from nvfp4kit.load, be on {runner.device}, and run in the "
            f"engine, which this {type(options.draft).__name__} does not"
        )
    return ModelDrafter(options.draft, own, model.config.get_text_config().vocab_size)


def _plan(
    requests: Sequence[Request], runners: Sequence[Runner], batch_size: int, budget: int,
    for_later: bool,
) -> tuple[Pages, Limits, Snapshots | None]:  # fmt: skip
    """Size the caches for these requests, within the budget."""
    device, caches = runners[0].device, [runner.cache for runner in runners]
    page_bytes = sum(cache.page_bytes for cache in caches)
    # A draft model has two slots for each of the main model's.
    slot_bytes = sum(cache.slot_bytes * each for each, cache in enumerate(caches, 1))
    longest = max(requests, key=lambda request: request.end)
    least = pages_for(longest.end - 1) * page_bytes + slot_bytes
    if least > budget:
        raise fallback.cannot_fit(longest, least, budget)
    batch_size, snapshots = min(batch_size, len(requests)), None
    if caches[0].slot_bytes:
        wanted = worth_keeping(requests, for_later)
        count = MOST_SNAPSHOTS if for_later else min(len(wanted), MOST_SNAPSHOTS)
        snapshots = Snapshots(min(count, (budget - least) // slot_bytes // 4), wanted)
    kept = snapshots.count if snapshots else 0
    if slot_bytes:  # A slot is of no use without pages to go with it.
        usual = sum(pages_for(request.end - 1) for request in requests) // len(requests) // 2
        others = (budget - least - kept * slot_bytes) // (slot_bytes + usual * page_bytes)
        batch_size = min(batch_size, others + 1)
    slots = kept + batch_size if slot_bytes else 0
    room = (budget - slots * slot_bytes) // page_bytes if page_bytes else sys.maxsize

    def pages(new_tokens: int) -> int:
        """The most that a batch takes, if each request adds up to that many tokens."""
        needs = sorted(pages_for(min(r.end - 1, r.prompt_length + new_tokens)) for r in requests)
        return min(sum(needs[-batch_size:]), room)

    def grow(count: int) -> None:
        for runner in runners:
            runner.resize(count)

    most, count = pages(longest.end), caches[0].pages
    # The last call's cache and graphs serve again, unless they are far larger than this one needs.
    held = sum(cache.slots * cache.slot_bytes for cache in caches)
    fits = max(count, most) * page_bytes + held <= budget and held <= 4 * slots * slot_bytes
    if not (fits and count <= 4 * most + 64):
        count = 0
    if not (count and runners[0].prefixes):  # A cache that is reused grows in place, when it must.
        count = max(count, pages(FIRST_TOKENS) // min(batch_size, 2))  # Prompts may share pages.
    for each, runner in enumerate(runners, 1):
        runner.longest = longest.end
        if runner.cache.pages != count or runner.cache.slots < slots * each or not fits:
            runner.resize(0)
            runner.resize(count, slots * each)
    tokens = max(STEP_TOKENS[device.type], batch_size)
    limits = Limits(batch_size, tokens, tight=most == room)
    return Pages(count, max(most, count), grow), limits, snapshots


class _Loop:
    def __init__(
        self, runner: Runner, scheduler: Scheduler, drafter: NGramDrafter | None,
        advance: Callable[[int], None],
    ) -> None:  # fmt: skip
        self._runner, self._scheduler = runner, scheduler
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
                accepted = len(piece.owner.request.ids) - piece.known - 1
                self._scheduler.accept(piece.owner, accepted)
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
        logits, rows = self._runner.logits(pieces, self._pending(pieces)), []
        for piece in pieces:
            request, first = piece.owner.request, piece.start + len(piece.ids) + 1 - piece.rows
            for index in range(piece.rows):
                draft = piece.ids[-piece.drafted :][:index].tolist() if piece.drafted else ()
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
