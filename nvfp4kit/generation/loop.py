"""The two ways to produce tokens: a fused decoder in a CUDA graph, and transformers' own loop."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from nvfp4kit.generation.decoder import Decoder, fingerprint, is_fusable
from nvfp4kit.generation.graphs import Replayed
from nvfp4kit.generation.sampling import Sampler, checked
from nvfp4kit.kernels.devices import on_device

# Prompts are read in pieces of at most this many tokens, which bounds their activations.
PREFILL_TOKENS = 8192
# Up to this many, launching the kernels takes longer than running them, so they get a graph.
REPLAYED_TOKENS, MOST_GRAPHS = 1024, 16


class Job(NamedTuple):
    prompts: list[Tensor]
    steps: int
    sampler: Sampler
    draws: Tensor  # [prompts, steps]
    keep_logits: bool
    # Takes one token for each prompt, and their logits if kept. Returns whether all have ended.
    emit: Callable[[list[int], Tensor | None], bool]


class _Session:
    """A decoder and the tensors of one step, which stay in place so that a graph can replay it."""

    def __init__(self, model: PreTrainedModel, batch: int, capacity: int, sampler: Sampler) -> None:
        self._sampler, self._decoder = sampler, Decoder(model, batch, capacity)
        self._device = device = model.device
        self._counters = torch.zeros(2, batch, 1, dtype=torch.long, device=device)
        self._positions, self._step = self._counters
        self._tokens = self._counters.new_zeros(batch, 1)
        self._chosen = self._counters.new_zeros(capacity, batch)
        self._reader = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._draws = torch.zeros(batch, capacity, dtype=torch.float64, device=device)
        self._graphs: defaultdict[Any, Replayed] = defaultdict(Replayed)
        self.shape = batch, capacity, sampler
        self.fingerprint = fingerprint(model)

    def run(self, job: Job) -> None:
        self._decoder.cache.zero_()
        self._step.zero_()
        self._draws[:, : job.steps] = job.draws
        self._positions.copy_(torch.tensor([[len(prompt) - 1] for prompt in job.prompts]))
        last = [torch.cat(parts) for parts in zip(*self._prefill(job.prompts), strict=True)]
        logits = self._choose(*last)
        for step in range(job.steps):
            kept, more = logits.clone() if job.keep_logits else None, step + 1 < job.steps
            if self._reader is None:
                tokens = self._chosen[step].tolist()
            else:
                # The next step is queued first and the copy runs beside it, so the GPU never waits.
                self._reader.wait_stream(torch.cuda.current_stream())
                logits = self._graphs["step"](self._device, self._advance) if more else logits
                with torch.cuda.stream(self._reader):
                    tokens = self._chosen[step].tolist()
            if job.emit(checked(tokens), kept):
                break
            if self._reader is None and more:
                logits = self._graphs["step"](self._device, self._advance)
        if self._reader is not None:
            torch.cuda.current_stream().synchronize()

    def _prefill(self, prompts: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """The state after each prompt's last token. Later tokens overwrite what padding leaves."""
        for first, group in _groups(prompts):
            ids = pad_sequence(group, batch_first=True).to(self._device)
            if ids.is_cuda and ids.numel() <= min(REPLAYED_TOKENS, PREFILL_TOKENS - 32):
                ids = F.pad(ids, (0, -ids.shape[1] % 32))  # so that more prompts share a graph
            for start in range(0, ids.shape[1], PREFILL_TOKENS):
                piece = ids[:, start : start + PREFILL_TOKENS]
                x, residual = self._read(piece, start, first)
            ends = [row * piece.shape[1] + len(p) - 1 - start for row, p in enumerate(group)]
            # Indexing by a list would copy it to the GPU, and wait for the whole prefill to do so.
            yield (
                torch.stack([x[end] for end in ends]),
                torch.stack([residual[end] for end in ends]),
            )

    def _read(self, ids: Tensor, start: int, first: int) -> tuple[Tensor, Tensor]:
        positions = torch.arange(start, start + ids.shape[1], device=self._device)
        read, shape = partial(self._decoder.hidden, first=first), (first, *ids.shape)
        has_room = shape in self._graphs or len(self._graphs) < MOST_GRAPHS
        if ids.is_cuda and has_room and ids.numel() <= REPLAYED_TOKENS:
            read = partial(self._graphs[shape], self._device, read)
        return read(ids, positions.repeat(len(ids), 1))

    def _choose(self, x: Tensor, residual: Tensor) -> Tensor:
        logits = self._decoder.logits(x, residual)
        draws = self._draws.gather(1, self._step) if self._sampler.temperature else self._draws
        tokens = self._sampler.choose(logits, draws)
        self._chosen.T.scatter_(1, self._step, tokens)
        # The next step is queued before the host can see NO_TOKEN, and must not look that up.
        torch.clamp(tokens, min=0, out=self._tokens)
        return logits

    def _advance(self) -> Tensor:
        self._counters += 1
        return self._choose(*self._decoder.hidden(self._tokens, self._positions))


def _groups(prompts: list[Tensor]) -> Iterator[tuple[int, list[Tensor]]]:
    """Runs of prompts that are worth padding to one length, and where each run starts."""
    first = longest = real = 0
    for index, prompt in enumerate(prompts):
        padded = max(longest, len(prompt)) * (index - first + 1)
        if index > first and (padded > PREFILL_TOKENS or padded > 1.25 * (real + len(prompt)) + 16):
            yield first, prompts[first:index]
            first, longest, real = index, 0, 0
        longest, real = max(longest, len(prompt)), real + len(prompt)
    yield first, prompts[first:]


# Each model keeps its last session. A call takes it out while it runs, so threads share none.
_sessions: WeakKeyDictionary[Any, _Session] = WeakKeyDictionary()
_sessions_lock = threading.Lock()


def _take_session(model: PreTrainedModel, job: Job) -> _Session | None:
    """The model's last session if it still fits, else a new one, or None if it cannot be fused."""
    if (
        model._forward_hooks
        or model._forward_pre_hooks
        or torch.is_autocast_enabled(model.device.type)
    ):
        return None
    capacity = -(-(max(map(len, job.prompts)) + job.steps) // 256) * 256
    shape = len(job.prompts), capacity, job.sampler
    with _sessions_lock:
        session = _sessions.pop(model, None)
        if session and session.shape == shape and session.fingerprint.matches(model):
            return session
        del session  # Its cache goes before the next is made.
        return _Session(model, *shape) if is_fusable(model) else None


def _run_general(model: PreTrainedModel, job: Job) -> None:
    """transformers keeps the cache and the masks. The choice of token stays ours."""
    ids, mask = (
        pad_sequence(rows, batch_first=True, padding_side="left").to(model.device)
        for rows in (job.prompts, [torch.ones_like(prompt) for prompt in job.prompts])
    )
    draws, ended = iter(job.draws.to(model.device).split(1, 1)), False

    def choose(_: Tensor, scores: Tensor) -> Tensor:
        nonlocal ended
        logits = scores.to(model.dtype)
        tokens = job.sampler.choose(logits, next(draws))
        ended = job.emit(checked(tokens.flatten().tolist()), logits if job.keep_logits else None)
        return torch.full_like(scores, -torch.inf).scatter(1, tokens, 0.0)

    def stop(ids: Tensor, _: Any, **__: Any) -> Tensor:
        return ids.new_full((len(ids),), ended, dtype=torch.bool)

    # Everything that the checkpoint's own settings could add to the loop is switched off.
    kept = ("bos_token_id", "decoder_start_token_id", "transformers_version")
    off = {k: None for k in model.generation_config.to_diff_dict() if k not in kept and k[0] != "_"}
    plain = {"do_sample": False, "num_beams": 1, "use_cache": True, "pad_token_id": 0}
    model.generate(
        input_ids=ids, attention_mask=mask, logits_processor=[choose], stopping_criteria=[stop],
        **off | plain | {"max_new_tokens": job.steps, "eos_token_id": None},
    )  # fmt: skip


def run(model: PreTrainedModel, job: Job) -> None:
    # A session outlives the call, so its tensors must be usable outside inference mode.
    with on_device(model.device), torch.inference_mode(False), torch.no_grad():
        if (session := _take_session(model, job)) is None:
            return _run_general(model, job)
        session.run(job)
    with _sessions_lock:
        _sessions[model] = session
