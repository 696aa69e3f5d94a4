"""`evaluate`: perplexity and KL of a saved checkpoint, through the packed runtime."""

import math
import os
import warnings
from collections.abc import Iterator
from itertools import groupby, repeat
from typing import Any

import torch
from torch import Tensor

from nvfp4kit import kernels
from nvfp4kit.checkpoint import quant_config
from nvfp4kit.checkpoint.folder import is_hub_id
from nvfp4kit.data import read_text, token_windows
from nvfp4kit.errors import CheckpointError, InputError
from nvfp4kit.evaluation.logits import logit_slices
from nvfp4kit.evaluation.reference import load_reference
from nvfp4kit.evaluation.scores import Scores
from nvfp4kit.kernels.devices import choose_device, dtype_name
from nvfp4kit.models.source import Source, check_tokens, is_causal, load_tokenizer, position_limit
from nvfp4kit.models.views import open_dense
from nvfp4kit.progress import Progress, silent
from nvfp4kit.runtime.invariant_model import quiet_guarantee
from nvfp4kit.runtime.loading import load_source

WINDOW = 1024
# For each kind of device: tokens in a batch of windows, and logits in a slice.
_BUDGETS = {"cpu": (1024, 52 << 20), "cuda": (8192, 256 << 20)}


def evaluate(
    checkpoint: str | os.PathLike[str],
    reference: str | os.PathLike[str] | None = None,
    *,
    data: str | os.PathLike[str] | None = None,
    window: int | None = None,
    windows: int | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str = torch.float32,
    quantize_activations: bool = True,
    progress: Progress = silent,
) -> Scores:
    """Score a checkpoint on a UTF-8 text file, or on the built-in sample.

    `reference` defaults to the hub model that the checkpoint was made from; without one, only the
    perplexity is measured. The text is cut into windows of `window` tokens (1,024, or the model's
    limit if that is less), of which the first `windows` are scored.
    """
    text, device, source = read_text(data), choose_device(device), Source.open(checkpoint)
    quant_config.layout_of(source.name, source.quantization)
    _check_causal(source)
    record = quant_config.record_of(source.quantization)
    if reference is None and is_hub_id(str(record.get("source") or "")):
        reference = record["source"]
    if record.get("calibration_sha256") == text.digest:
        warnings.warn(
            f"{source.name} was calibrated on {text.name}, which flatters its score", stacklevel=2
        )
    original = None if reference is None else open_dense(reference)
    window = _checked_window(source, window, windows)
    rows = token_windows(text, load_tokenizer(source.folder, source.config), window, windows)
    vocabulary = source.config.get_text_config().vocab_size
    check_tokens(source, max(int(row.max()) for row in rows))
    if original:
        _check_causal(original)
        theirs = token_windows(
            text, load_tokenizer(original.folder, original.config), window, windows
        )
        alike = len(rows) == len(theirs) and all(map(torch.equal, rows, theirs))
        if not alike or original.config.get_text_config().vocab_size != vocabulary:
            raise InputError(f"{source.name} and {original.name} have different tokenizers")

    progress("Scoring", 0, len(rows))
    with quiet_guarantee():
        model = load_source(source, device, dtype, quantize_activations)
    truth = load_reference(original, device) if original else None
    totals, done = torch.zeros(3, dtype=torch.float64, device=device), 0
    batch_tokens, slice_logits = _BUDGETS[device.type]
    for ids in _batches(rows, batch_tokens):
        totals += _sums(model, truth, ids.to(device), max(slice_logits // vocabulary, 1))
        progress("Scoring", done := done + len(ids), len(rows))
    tokens = sum(len(row) - 1 for row in rows)
    loss, reference_loss, kl = (totals / tokens).tolist()
    for name, value in ((source.name, loss), (reference, reference_loss + kl)):
        if not value < 700:
            raise CheckpointError(f"{name} gives NaN or infinite logits on {text.name}")
    return Scores(
        perplexity=math.exp(loss),
        reference_perplexity=math.exp(reference_loss) if original else None,
        kl=kl if original else None,
        reference=original.name if original else None,
        data=text.name,
        window=window,
        windows=len(rows),
        tokens=tokens,
        dtype=dtype_name(model.dtype),
        device=device.type,
        rounded_activations=any(getattr(m, "rounds_inputs", False) for m in model.modules()),
    )


def _check_causal(source: Source) -> None:
    if not is_causal(source.skeleton):
        kind = type(source.skeleton).__name__
        raise InputError(
            f"{source.name} is a {kind}, and only causal language models can be scored"
        )


def _checked_window(source: Source, window: int | None, windows: int | None) -> int:
    limit = position_limit(source.config)
    window = min(WINDOW, limit) if window is None else window
    if window < 2:
        raise InputError(f"a window needs at least 2 tokens, not {window}")
    if window > limit:
        raise InputError(
            f"a window of {window} tokens is over the {limit} that {source.name} takes"
        )
    if windows is not None and windows < 1:
        raise InputError(f"at least 1 window must be scored, not {windows}")
    return window


def _batches(rows: list[Tensor], tokens: int) -> Iterator[Tensor]:
    """Windows of equal length together, so that nothing is padded."""
    for length, same in groupby(rows, len):
        yield from torch.stack(list(same)).split(max(tokens // length, 1))


@torch.inference_mode()
def _sums(model: Any, reference: Any, ids: Tensor, rows: int) -> Tensor:
    """The model's loss, the reference's loss and the KL between them, summed over a batch."""
    totals = torch.zeros(3, dtype=torch.float64, device=ids.device)
    guesses = logit_slices(model, ids, rows)
    truths = repeat(None) if reference is None else logit_slices(reference, ids, rows)
    for targets in ids[:, 1:].reshape(-1, 1).split(rows):
        guess = kernels.log_softmax(next(guesses).float())
        totals[0] -= guess.gather(1, targets).double().sum()
        if (truth := next(truths)) is not None:
            truth = kernels.log_softmax(truth)
            totals[1] -= truth.gather(1, targets).double().sum()
            totals[2] -= kernels.row_sum(guess.sub_(truth).mul_(truth.exp_())).double().sum()
    return totals
