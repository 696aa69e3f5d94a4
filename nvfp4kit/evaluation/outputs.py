"""Scores encoders, encoder-decoders and chats with images by how their outputs match the source's:
the cosine and the nearest neighbours of embeddings, or the KL of logits."""

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from nvfp4kit.calibration.batches import batches_of
from nvfp4kit.data.text import Text
from nvfp4kit.errors import CheckpointError, InputError, NVFP4KitError, first_line
from nvfp4kit.evaluation.reference import Reference
from nvfp4kit.evaluation.scores import Scores
from nvfp4kit.evaluation.tokens import mean_and_error, quantile
from nvfp4kit.invariance.model import no_invariance_warning
from nvfp4kit.kernels import devices
from nvfp4kit.kernels.divergence import divergence
from nvfp4kit.kernels.sizes import ceil_div
from nvfp4kit.loading.load import load_source
from nvfp4kit.loading.offload import FastOnCPU
from nvfp4kit.models import outputs
from nvfp4kit.models.source import Source
from nvfp4kit.reporting.progress import Progress, counter

NEIGHBOURS, MOST_QUERIES = 10, 2048


def warn_if_seen(source: Source, text: Text) -> None:
    if source.contents.scheme.record.get("calibration_sha256") == text.digest:
        message = f"{source.name} was calibrated on {text.name}, which flatters its score"
        warnings.warn(message, stacklevel=3)


@torch.inference_mode(False)
@torch.no_grad()
def score_outputs(
    source: Source, original: Source | None, text: Text, most: int | None, device: torch.device,
    dtype: torch.dtype | str, quantize_activations: bool, progress: Progress,
) -> Scores:  # fmt: skip
    """On the text's first `most` inputs, or all. Both models run each batch in turn."""
    if original is None:
        raise InputError(f"scoring {source.name} needs the original model as the reference")
    if most is not None and most < 1:
        raise InputError(f"at least 1 input must be scored, not {most}")
    if source.model_class is not original.model_class:
        raise InputError(f"{source.name} and {original.name} are different kinds of model")
    warn_if_seen(source, text)
    batches = batches_of(original, text, None, None, most)
    pooling = outputs.pooling_of(original.folder)
    dtype = devices.choose_dtype(source.dtype if dtype == "auto" else dtype)
    advance, found = counter(progress, "Scoring", len(batches)), []
    with devices.on_device(device), no_invariance_warning():
        model = load_source(source, device, dtype, quantize_activations)
        reference = Reference(original, device).model()
        for batch in batches:
            kind, ours, _ = _run(source, model, batch, dtype, pooling)
            with FastOnCPU():
                truth = _run(original, reference, batch, torch.float32, pooling).values
            if ours.shape != truth.shape:
                raise InputError(f"{source.name} and {original.name} give outputs of other shapes")
            pair = torch.stack([ours, truth], 1) if kind == "embeddings" else None
            found.append((divergence(ours, truth) if pair is None else pair).cpu())
            advance(1)
    figures = _of_embeddings(torch.cat(found)) if kind == "embeddings" else _of_logits(found)
    return Scores(
        kind=kind, perplexity=None, reference_perplexity=None, reference=original.name,
        reference_revision=original.commit, data=text.name, device=device.type,
        window=max(batch["input_ids"].shape[1] for batch in batches),
        windows=sum(map(outputs.count_inputs, batches)),
        tokens=sum(map(outputs.count_tokens, batches)), dtype=devices.dtype_name(dtype),
        rounded_activations=any(getattr(m, "rounds_inputs", False) for m in model.modules()),
        **figures,
    )  # fmt: skip


def _run(
    source: Source, model: PreTrainedModel, batch: outputs.Batch, dtype: torch.dtype, pooling: str
) -> outputs.Outputs:
    try:
        found = outputs.outputs_of(model, outputs.on_device(batch, model.device, dtype), pooling)
    except (NVFP4KitError, OSError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # Each architecture can fail in a way of its own.
        raise InputError(f"{source.name} fails on this data: {first_line(error)}") from error
    if not (found.values < torch.inf).all():
        raise CheckpointError(f"{source.name} gives NaN or infinite outputs")
    return found


def _of_logits(batches: list[Tensor]) -> dict[str, Any]:
    """Each batch has a row of `divergence` for each prediction."""
    _, _, kl, agrees = torch.cat(batches).T
    kl = kl.clamp(min=0)
    mean, error = mean_and_error(kl, list(map(len, batches)))
    return {
        "kl": mean, "kl_error": error, "kl_median": quantile(kl, 0.5), "kl_p99": quantile(kl, 0.99),
        "kl_max": kl.max().item(), "top1_agreement": agrees.double().mean().item(),
    }  # fmt: skip


def _of_embeddings(pairs: Tensor) -> dict[str, Any]:
    """`pairs` is [inputs, 2, width]: the checkpoint's, and the reference's."""
    ours, truth = F.normalize(pairs.double(), dim=2).unbind(1)
    cosines = (ours * truth).sum(1)
    mean, error = mean_and_error(cosines, [1] * len(cosines))
    found = {"kl": None, "cosine": mean, "cosine_error": error, "cosine_min": cosines.min().item()}
    if count := min(NEIGHBOURS, (len(pairs) - 1) // 2):
        found |= {"neighbours": count, "neighbour_agreement": shared_neighbours(ours, truth, count)}
    return found


def shared_neighbours(ours: Tensor, truth: Tensor, count: int) -> float:
    """The share of an input's `count` nearest others that are as near in `truth` too. A tie, as
    between repeated inputs, agrees. Both hold unit vectors."""
    shares = []
    for queries in torch.arange(0, len(ours), ceil_div(len(ours), MOST_QUERIES)).split(64):
        guess, real = ((x[queries] @ x.T).scatter(1, queries[:, None], -2) for x in (ours, truth))
        least = real.topk(count).values[:, -1:] - 1e-6
        shares.append(real.gather(1, guess.topk(count).indices) >= least)
    return torch.cat(shares).double().mean().item()
