"""`evaluate`: perplexity and KL of a saved checkpoint, through the packed runtime."""

import math
import os
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from nvfp4kit.checkpoint import quant_config
from nvfp4kit.checkpoint.folder import is_hub_id
from nvfp4kit.checkpoint.store import Store
from nvfp4kit.data.text import Text, read_text
from nvfp4kit.errors import CheckpointError, InputError, OutputError, check_arguments
from nvfp4kit.evaluation.reference import Reference
from nvfp4kit.evaluation.scores import Memory, Scores
from nvfp4kit.evaluation.statistics import mean_and_error, quantile
from nvfp4kit.evaluation.tasks import Tasks
from nvfp4kit.evaluation.tokens import Tally, take_tally
from nvfp4kit.evaluation.windows import Window, checked_length, token_windows
from nvfp4kit.invariance.model import no_invariance_warning
from nvfp4kit.kernels.devices import choose_device, choose_dtype, dtype_name, on_device
from nvfp4kit.loading.load import load_source
from nvfp4kit.models.source import Source, check_tokens, is_causal, load_tokenizer, position_limit
from nvfp4kit.models.views import open_dense
from nvfp4kit.reporting.progress import Progress, counter, silent


@check_arguments
def evaluate(
    checkpoint: str | os.PathLike[str],
    reference: str | os.PathLike[str] | None = None,
    *,
    data: str | os.PathLike[str] | None = None,
    window: int | None = None,
    windows: int | None = None,
    stride: int | None = None,
    layers: bool = False,
    tasks: str | Sequence[str | os.PathLike[str]] = (),
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | str = torch.float32,
    quantize_activations: bool = True,
    progress: Progress = silent,
) -> Scores:
    """Score a checkpoint on a text or JSON Lines file, on "wikitext2", or on the built-in sample.

    `reference` defaults to the hub model that the checkpoint was made from; without one, only the
    perplexity is measured. The text is cut into windows of `window` tokens (1,024, or the model's
    limit if that is less), which slide if there is a `stride`. The first `windows` are scored.
    `layers` adds each layer's error and share of the damage, and `tasks` runs those of
    lm-evaluation-harness on both models.
    """
    text, source = read_text(data), Source.open(checkpoint)
    quant_config.layout_of(source.name, source.quantization)
    recorded = quant_config.record_of(source.quantization).get("source")
    if reference is None and is_hub_id(str(recorded or "")):
        reference = recorded
    if layers and reference is None:
        raise InputError("scoring each layer needs the original model as the reference")
    original = None if reference is None else open_dense(reference)
    scorer = Scorer(source, original, text, (window, windows, stride), layers, tasks, device, dtype)
    scorer.check(source)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            store = Store(Path(scratch), durable=False)
            return scorer.score(source, quantize_activations, store, progress)[0]
    except OSError as error:
        raise OutputError(f"cannot keep the reference's results: {error}") from error


class Scorer:
    """One text, cut for one model, against which any number of its checkpoints are scored."""

    def __init__(
        self, model: Source, original: Source | None, text: Text,
        cuts: tuple[int | None, int | None, int | None], layers: bool, tasks: str | Sequence[str],
        device: torch.device | str | None, dtype: torch.dtype | str,
    ) -> None:  # fmt: skip
        """`cuts` is the window, the most windows and the stride."""
        self._text, (window, self._most, self._stride), self._layers = text, cuts, layers
        self.device, self.dtype = (
            choose_device(device),
            choose_dtype(model.dtype if dtype == "auto" else dtype),
        )
        self.window = checked_length(
            model.name, position_limit(model.config), window, self._most, self._stride
        )
        self._model = original or model
        self.tokenizer, self.windows = self._cut(self._model)
        self._reference = Reference(original, self.device) if original else None
        self._tasks = Tasks(tasks) if tasks else None

    def _cut(self, source: Source) -> tuple[Any, list[Window]]:
        if not is_causal(source.skeleton):
            kind = type(source.skeleton).__name__
            raise InputError(
                f"{source.name} is a {kind}, and only causal language models can be scored"
            )
        tokenizer = load_tokenizer(source.folder, source.config)
        windows = token_windows(self._text, tokenizer, self.window, self._most, self._stride)
        check_tokens(source, max(int(window.ids.max()) for window in windows))
        return tokenizer, windows

    @property
    def counts(self) -> list[int]:
        return [window.scored for window in self.windows]

    def check(self, source: Source) -> None:
        """Refuse a checkpoint that cannot be compared, and warn of one that has seen the text."""
        quant_config.layout_of(source.name, source.quantization)
        if source is not self._model:
            theirs = self._cut(source)[1]
            sizes = {x.config.get_text_config().vocab_size for x in (source, self._model)}
            same = (torch.equal(a.ids, b.ids) for a, b in zip(theirs, self.windows, strict=False))
            if len(sizes) > 1 or len(theirs) != len(self.windows) or not all(same):
                raise InputError(f"{source.name} and {self._model.name} have different tokenizers")
        if (
            quant_config.record_of(source.quantization).get("calibration_sha256")
            == self._text.digest
        ):
            message = f"{source.name} was calibrated on {self._text.name}, which flatters its score"
            warnings.warn(message, stacklevel=3)

    def score(
        self, source: Source, rounds: bool, store: Store, progress: Progress
    ) -> tuple[Scores, Tally]:
        """The reference runs first, unless the store has its results, and is gone by the time that
        the checkpoint is loaded."""
        with on_device(self.device), torch.inference_mode(False):
            if reference := self._reference:
                reference.run(
                    self.windows, store, counter(progress, "Reference", len(self.windows))
                )
            truth = (reference.head, store) if reference else None
            with no_invariance_warning():
                model = load_source(source, self.device, self.dtype, rounds)
            tally = take_tally(
                model, self.windows, truth, counter(progress, "Scoring", len(self.windows))
            )
            scores = self._summary(source, model, tally)
            if self._tasks:
                scores.tasks = self._tasks.run(model, self.tokenizer)
            del model
            if self._tasks and scores.tasks and reference:
                self._tasks.add_reference(scores.tasks, reference.model, self.tokenizer, store)
            if self._layers and reference:
                from nvfp4kit.evaluation.layers import score_layers

                scores.layers = score_layers(
                    source, reference.source, self.windows, rounds, self.device, progress
                )
        return scores, tally

    def _summary(self, source: Source, model: Any, tally: Tally) -> Scores:
        (loss, loss_error), (kl, kl_error) = (
            mean_and_error(x, self.counts) for x in (tally.loss, tally.kl)
        )
        reference_loss = tally.reference_loss.double().mean().item()
        for name, value in (
            (source.name, loss),
            (self._model.name, reference_loss),
            (source.name, kl),
        ):
            if not value < 700:
                raise CheckpointError(f"{name} gives NaN or infinite logits on {self._text.name}")
        held = sum(x.numel() * source.dtype.itemsize for x in model.parameters())
        memory = Memory(
            disk_bytes=sum(path.stat().st_size for path in source.shards.files),
            resident_bytes=held + sum(x.nbytes for x in model.buffers()),
            peak_bytes=int(tally.peak_bytes),
        )
        scores = Scores(
            perplexity=math.exp(loss), reference_perplexity=None, kl=None, reference=None,
            data=self._text.name, window=self.window, windows=len(self.windows),
            tokens=len(tally.loss), dtype=dtype_name(self.dtype), device=self.device.type,
            stride=self._stride, log_likelihood=-loss * len(tally.loss), memory=memory,
            perplexity_error=loss_error and math.exp(loss) * loss_error,
            rounded_activations=any(getattr(m, "rounds_inputs", False) for m in model.modules()),
        )  # fmt: skip
        if self._reference:
            scores.reference, scores.reference_perplexity = (
                self._model.name,
                math.exp(reference_loss),
            )
            scores.kl, scores.kl_error = kl, kl_error
            scores.kl_median, scores.kl_p99 = quantile(tally.kl, 0.5), quantile(tally.kl, 0.99)
            scores.top1_agreement = tally.agree.double().mean().item()
        return scores
