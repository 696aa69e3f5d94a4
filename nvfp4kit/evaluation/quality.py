"""`evaluate`: perplexity and KL of a saved checkpoint, through the packed runtime."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from nvfp4kit.arguments import StrPath, check_arguments
from nvfp4kit.calibration.batches import takes_images
from nvfp4kit.checkpoint.hub import at_revision, is_hub_id
from nvfp4kit.checkpoint.store import Store
from nvfp4kit.data.text import Text, read_text
from nvfp4kit.errors import CheckpointError, InputError, OutputError
from nvfp4kit.evaluation.answers import Answers
from nvfp4kit.evaluation.outputs import score_outputs, warn_if_seen
from nvfp4kit.evaluation.reference import Reference
from nvfp4kit.evaluation.scores import Memory, Scores
from nvfp4kit.evaluation.tasks import TaskNames, Tasks
from nvfp4kit.evaluation.tokens import (
    TokenScores,
    by_position,
    mean_and_error,
    quantile,
    score_tokens,
)
from nvfp4kit.evaluation.windows import Window, bos_placement, checked_length, token_windows
from nvfp4kit.invariance.model import no_invariance_warning
from nvfp4kit.kernels.devices import (
    choose_device,
    choose_dtype,
    dtype_name,
    on_device,
    release_cached,
)
from nvfp4kit.loading.load import load_source
from nvfp4kit.models.source import Source, check_tokens, is_causal, load_tokenizer, position_limit
from nvfp4kit.models.views import open_dense
from nvfp4kit.reporting.progress import Progress, counter, silent
from nvfp4kit.runtime.activations import use_int8
from nvfp4kit.runtime.attention import quantize_kv_cache


@check_arguments
def evaluate(
    checkpoint: StrPath,
    reference: StrPath | None = None,
    *,
    revision: str | None = None,
    data: StrPath | None = None,
    window: int | None = None,
    windows: int | None = None,
    stride: int | None = None,
    layers: bool = False,
    answers: int | None = None,
    prompts: StrPath | None = None,
    tasks: TaskNames = (),
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | str = torch.float32,
    quantize_activations: bool = True,
    activations: Literal["int8"] | None = None,
    kv_cache: Literal["fp8", "nvfp4"] | None = None,
    progress: Progress = silent,
) -> Scores:
    """Score a checkpoint on a text or JSON Lines file, on "wikitext2", or on the built-in sample.

    `reference` defaults to the hub model that the checkpoint was made from, at that commit; without
    one, only the perplexity is measured. `revision` is the checkpoint's, or if that is a folder,
    the reference's. The text is cut into windows of `window` tokens (1,024, or the model's limit
    if that is less), which slide if there is a `stride`. The first `windows` are scored.
    `layers` adds each layer's error and sensitivity, and `tasks` runs those of
    lm-evaluation-harness on both models. `answers` compares that many greedy answers with the
    reference's: to pieces of the text, or to the requests in the file `prompts`. With
    `activations`, the model is also scored without them, to give the KL that they add.

    Encoders, encoder-decoders and records with images are scored by their outputs, which needs a
    reference: the cosine of embeddings, or the KL of logits. `windows` then counts inputs.
    """
    if is_hub_id(checkpoint):
        checkpoint, revision = at_revision(checkpoint, revision), None
    source = Source.open(checkpoint)
    text = read_text(data, images=takes_images(source))
    reference = _reference_of(source, reference, revision)
    if layers and reference is None:
        raise InputError("scoring each layer needs the original model as the reference")
    if (answers is not None or prompts is not None) and reference is None:
        raise InputError("comparing answers needs the original model as the reference")
    original = None if reference is None else open_dense(reference)
    if text.has_images or not is_causal(source.skeleton):
        only = {"window": window, "stride": stride, "layers": layers, "answers": answers}
        only |= {"prompts": prompts, "tasks": tasks, "kv_cache": kv_cache}  # type: ignore[dict-item]
        only |= {"activations": activations}  # type: ignore[dict-item]
        if name := next((name for name, value in only.items() if value), None):
            raise InputError(f"{name} is for causal language models on plain text")
        return score_outputs(
            source, original, text, windows, choose_device(device), dtype, quantize_activations,
            progress,
        )  # fmt: skip
    scorer = Scorer(
        source, original, text, window=window, windows=windows, stride=stride, layers=layers,
        tasks=tasks, device=device, dtype=dtype, kv_cache=kv_cache, answers=answers,
        prompts=prompts, activations=activations,
    )  # fmt: skip
    return scorer.score_once(source, quantize_activations, progress)


def _reference_of(source: Source, given: StrPath | None, revision: str | None) -> StrPath | None:
    record = source.contents.scheme.record
    recorded, commit = record.get("source"), record.get("source_revision")
    if given in (None, recorded) and isinstance(recorded, str) and is_hub_id(recorded):
        return at_revision(recorded, revision or (str(commit) if commit else None))
    if given is None and revision:
        raise InputError(f"{source.name} is a folder and names no hub model, so it has no revision")
    return None if given is None else at_revision(given, revision)


def evaluate_sources(
    checkpoint: Source, original: Source, *, device: torch.device, progress: Progress = silent
) -> Scores:
    """`evaluate` with its defaults, for a checkpoint and a dense model that are open already."""
    text = read_text(None)
    if not is_causal(original.skeleton):
        return score_outputs(
            checkpoint, original, text, None, device, torch.float32, True, progress
        )
    scorer = Scorer(checkpoint, original, text, device=device)
    return scorer.score_once(checkpoint, True, progress)


@contextmanager
def _scratch_store() -> Iterator[Store]:
    try:
        with tempfile.TemporaryDirectory() as scratch:
            yield Store(Path(scratch), durable=False)
    except OSError as error:
        raise OutputError(f"cannot keep the reference's results: {error}") from error


class Scorer:
    """One text, cut for one model, against which any number of its checkpoints are scored."""

    def __init__(
        self, model: Source, original: Source | None, text: Text, *, window: int | None = None,
        windows: int | None = None, stride: int | None = None, layers: bool = False,
        tasks: TaskNames = (), device: torch.device | str | int | None = None,
        dtype: torch.dtype | str = torch.float32, kv_cache: str | None = None,
        answers: int | None = None, prompts: StrPath | None = None, activations: str | None = None,
    ) -> None:  # fmt: skip
        self._kv_cache, self._activations = kv_cache, activations
        self._text, self._most, self._stride, self._layers = text, windows, stride, layers
        self._model = original or model
        self.device = choose_device(device)
        self.dtype = choose_dtype(model.dtype if dtype == "auto" else dtype)
        limit = position_limit(model.config)
        self._length = checked_length(model.name, limit, window, windows, stride)
        self.tokenizer, self.windows = self._tokenize(self._model)
        self.counts = [window.scored for window in self.windows]
        self._reference = Reference(original, self.device) if original else None
        self._tasks = Tasks(tasks) if tasks else None
        self._answers = None
        if answers is not None or prompts is not None:
            self._answers = Answers(answers, prompts, self.windows, self._model, self.tokenizer)

    def _tokenize(self, source: Source) -> tuple[PreTrainedTokenizerBase, list[Window]]:
        if not is_causal(source.skeleton):
            kind = type(source.skeleton).__name__
            raise InputError(
                f"{source.name} is a {kind}, and only causal language models can be compared"
            )
        tokenizer = load_tokenizer(source.folder, source.config)
        windows = token_windows(self._text, tokenizer, self._length, self._most, self._stride)
        check_tokens(source, max(int(window.ids.max()) for window in windows))
        return tokenizer, windows

    def check(self, source: Source) -> None:
        """Refuse a checkpoint that cannot be compared, and warn of one that has seen the text."""
        if source is not self._model:
            theirs = self._tokenize(source)[1]
            sizes = {x.config.get_text_config().vocab_size for x in (source, self._model)}
            same = (torch.equal(a.ids, b.ids) for a, b in zip(theirs, self.windows, strict=False))
            if len(sizes) > 1 or len(theirs) != len(self.windows) or not all(same):
                raise InputError(f"{source.name} and {self._model.name} have different tokenizers")
        warn_if_seen(source, self._text)

    def score_once(self, source: Source, quantize_activations: bool, progress: Progress) -> Scores:
        self.check(source)
        with _scratch_store() as store:
            return self.score(source, quantize_activations, store, progress)[0]

    def score(
        self, source: Source, quantize_activations: bool, store: Store, progress: Progress
    ) -> tuple[Scores, TokenScores]:
        """The reference runs first, unless the store has its results, and is gone by the time that
        the checkpoint is loaded."""
        reference = self._reference
        windows, before = self.windows, None
        with on_device(self.device), torch.inference_mode(False):
            if reference:
                reference.run(windows, store, counter(progress, "Reference", len(windows)))
            release_cached(self.device)
            with no_invariance_warning():
                model = load_source(source, self.device, self.dtype, quantize_activations)
            if self._kv_cache:
                quantize_kv_cache(model, self._kv_cache)
            if self._activations:
                if reference:
                    advance = counter(progress, "Scoring without INT8", len(windows))
                    before = score_tokens(model, windows, reference, store, advance).kl
                use_int8(model)
            advance = counter(progress, "Scoring", len(windows))
            tokens = score_tokens(model, windows, reference, store, advance)
            scores = self._summary(source, model, tokens)
            if before is not None:
                scores.kl_added, scores.kl_added_error = mean_and_error(
                    tokens.kl - before, self.counts
                )
            if self._tasks:
                scores.tasks = self._tasks.run(model, self.tokenizer)
            written = self._answers.write(model, progress) if self._answers else []
            del model
            if self._answers and reference:
                with _scratch_store() as states:
                    scores.shared_tokens = self._answers.compare(
                        written, reference, states, progress
                    )
            if self._tasks and scores.tasks and reference:
                self._tasks.add_reference(scores.tasks, reference.model, self.tokenizer, store)
            if self._layers and reference:
                from nvfp4kit.evaluation.layers import score_layers

                rounds = quantize_activations and not self._activations
                scores.layers = score_layers(
                    source, reference.source, windows, rounds, self.device, progress
                )
        return scores, tokens

    def _summary(self, source: Source, model: PreTrainedModel, tokens: TokenScores) -> Scores:
        loss, loss_error = mean_and_error(tokens.loss, self.counts)
        kl, kl_error = mean_and_error(tokens.kl, self.counts)
        reference_loss = tokens.reference_loss.double().mean().item()
        for culprit, value in ((source, loss), (self._model, reference_loss), (source, kl)):
            if not value < 700:  # It is NaN, or so large that its exponential overflows.
                raise CheckpointError(
                    f"{culprit.name} gives NaN or infinite logits on {self._text.name}"
                )
        held = sum(x.numel() * source.dtype.itemsize for x in model.parameters())
        memory = Memory(
            disk_bytes=sum(path.stat().st_size for path in source.shards.files),
            resident_bytes=held + sum(x.nbytes for x in model.buffers()),
            peak_bytes=int(tokens.peak_bytes),
        )
        scores = Scores(
            perplexity=math.exp(loss), reference_perplexity=None, kl=None, reference=None,
            data=self._text.name, window=self._length, windows=len(self.windows),
            tokens=len(tokens.loss), dtype=dtype_name(self.dtype), device=self.device.type,
            stride=self._stride, log_likelihood=-loss * len(tokens.loss), memory=memory,
            perplexity_error=loss_error and math.exp(loss) * loss_error,
            rounded_activations=any(getattr(m, "rounds_inputs", False) for m in model.modules()),
            bos=bos_placement(self.tokenizer, self._stride),
            kv_scales_ignored=source.contents.scheme.kv_scales and not self._kv_cache,
            kv_cache=self._kv_cache, activations=self._activations,
        )  # fmt: skip
        if self._reference:
            scores.reference, scores.reference_revision = self._model.name, self._model.commit
            scores.reference_perplexity = math.exp(reference_loss)
            scores.kl, scores.kl_error = kl, kl_error
            scores.kl_median, scores.kl_p99 = quantile(tokens.kl, 0.5), quantile(tokens.kl, 0.99)
            scores.kl_by_position = by_position(tokens.kl, self.windows)
            scores.kl_max = tokens.kl.max().item()
            scores.kl_first_token = tokens.first_kl.max().item()
            scores.top1_agreement = tokens.top1_agrees.double().mean().item()
        return scores
