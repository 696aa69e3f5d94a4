"""What any kind of model gives for one of its own batches: logits or embeddings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from nvfp4kit.checkpoint.folder import CONFIG, module_folders, optional_json
from nvfp4kit.errors import CheckpointError

Batch = dict[str, Any]  # the keywords of a forward pass
MASKS = "attention_mask", "decoder_attention_mask"
_POOLINGS = {"cls": "pooling_mode_cls_token", "lasttoken": "pooling_mode_lasttoken"}


class Outputs(NamedTuple):
    kind: Literal["decoder", "classifier", "embeddings"]
    values: Tensor  # [predictions, classes] of logits, or [inputs, width] of embeddings
    states: Tensor  # the same, but for embeddings that are pooled: [tokens, width], before that


def on_device(batch: Batch, device: torch.device, dtype: torch.dtype) -> Batch:
    def move(x: Tensor) -> Tensor:
        return x.to(device, dtype if x.is_floating_point() else None)

    return torch.utils._pytree.tree_map_only(Tensor, move, batch)


def count_inputs(batch: Batch) -> int:
    values = (batch.get("input_ids"), *batch.values())
    return next(len(x) for x in values if isinstance(x, Tensor) and x.ndim)


def count_tokens(batch: Batch) -> int:
    """Without padding. It is 0 for a batch of images or sound alone."""
    masks = [batch.get(name) for name in MASKS]
    ids = [batch.get(name) for name in ("input_ids", "decoder_input_ids")]
    return sum(
        int(mask.count_nonzero()) if mask is not None and mask.shape == x.shape else x.numel()
        for x, mask in zip(ids, masks, strict=True)
        if x is not None
    )


def pooling_of(folder: Path) -> str:
    """As sentence-transformers' files state it: `cls`, `lasttoken`, or else `mean`."""
    for name in module_folders(folder):
        settings = optional_json(folder / name / CONFIG, dict)
        for mode, key in _POOLINGS.items():
            if settings.get(key) or settings.get("pooling_mode") == mode:
                return mode
    return "mean"


def forward(model: PreTrainedModel, batch: Batch) -> Any:
    options = {"use_cache": False} if model.can_generate() else {}
    return model(**batch, **options, return_dict=True)


def outputs_of(model: PreTrainedModel, batch: Batch, pooling: str = "mean") -> Outputs:
    """Leaves out padding, and the places of images."""
    found = forward(model, batch)
    if "start_logits" in found:
        logits = torch.cat([found["start_logits"], found["end_logits"]]).float()
        real = _real(model, batch, found["start_logits"]).repeat(2, 1)
        logits = logits.masked_fill(~real, -1e30)
        return Outputs("classifier", logits, logits)
    if "logits" in found:
        logits = found["logits"]
        logits = logits[_real(model, batch, logits)] if logits.ndim == 3 else logits
        logits = logits.movedim(1, -1).flatten(0, -2).float()  # A segmenter has classes first.
        if logits.shape[1] == 1 or model.config.problem_type == "multi_label_classification":
            logits = F.pad(logits.reshape(-1, 1), (1, 0))  # A sigmoid is a softmax against 0.
        decodes = model.get_output_embeddings() is not None and model.can_generate()
        return Outputs("decoder" if decodes else "classifier", logits, logits)
    if pooled := [found[name] for name in ("text_embeds", "image_embeds") if name in found]:
        embeddings = torch.cat(pooled).float()
        return Outputs("embeddings", embeddings, embeddings)
    return _pooled(model, batch, found, pooling)


def _pooled(model: PreTrainedModel, batch: Batch, found: Mapping[str, Any], mode: str) -> Outputs:
    states = found.get("last_hidden_state", found.get("pooler_output"))
    if states is None or states.ndim not in (2, 3):
        raise CheckpointError(f"{type(model).__name__} gives neither logits nor embeddings")
    states = states.float().view(len(states), -1, states.shape[-1])
    taken = real = _real(model, batch, states)
    if mode != "mean":
        taken = real & (real.cumsum(1) == (1 if mode == "cls" else real.sum(1, keepdim=True)))
    sums = states.masked_fill(~taken[..., None], 0).sum(1)
    return Outputs("embeddings", sums / taken.sum(1, keepdim=True).clamp(min=1), states[real])


def _real(model: PreTrainedModel, batch: Batch, output: Tensor) -> Tensor:
    """[inputs, positions]: which places of the output belong to text."""
    real = output.new_ones(output.shape[:2], dtype=torch.bool)
    mask, ids = batch.get(MASKS["decoder_input_ids" in batch]), batch.get("input_ids")
    if mask is not None and mask.shape == real.shape:
        real &= mask != 0
    image = getattr(model.config, "image_token_id", None)
    if image is not None and ids is not None and ids.shape == real.shape:
        real &= (ids != image) & (ids.roll(-1, 1) != image)
    return real
