"""Makes `save_pretrained` write a whole checkpoint, and saved adapters load again."""

import math
import os
import shutil
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from nvfp4kit.checkpoint.folder import CARD, SOURCE_CARD
from nvfp4kit.checkpoint.side_files import copy_side_files, is_tokenizer_file
from nvfp4kit.errors import CheckpointError
from nvfp4kit.models.rounding import nearest
from nvfp4kit.models.source import load_tokenizer
from nvfp4kit.runtime.callers import running_method
from nvfp4kit.runtime.fusion import sharing_a_scale
from nvfp4kit.runtime.linear import AWQLinear, NVFP4Linear
from nvfp4kit.runtime.moe import Experts

# transformers no longer writes these, but lets them overrule a tokenizer that is saved later.
_LEGACY = "special_tokens_map.json", "added_tokens.json"


def complete_checkpoint(model: PreTrainedModel, *given: Any) -> None:
    """A hook before `state_dict`. Within `save_pretrained` it adds the tokenizer, processor and
    licence of the folder that the model came from, and replaces none that the target has."""
    _, call = running_method(("save_pretrained",), model)
    if call.get("self") is not model or "save_directory" not in call:
        return
    _share_scales(model)
    source = getattr(model, "checkpoint_folder", None)
    if source and source.is_dir() and call.get("save_on_this_rank", call.get("is_main_process")):
        _add_side_files(model, source, Path(call["save_directory"]))


def keep_experts_apart(model: PreTrainedModel) -> None:
    """PEFT would load each expert's saved adapter into a stack, which a packed model lacks, and
    so lose it. It takes the rules for that from transformers, which has none for custom code.
    Saving is not affected: it goes by `is_remote_code` and by the rules that loading used."""
    if any(isinstance(module, Experts) for module in model.modules()):
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                module.is_custom_code = partial(bool, True)


def _share_scales(model: PreTrainedModel) -> None:
    """A merged adapter may have made one of some fused siblings outgrow their tensor scale. The
    others follow it, which is exact, as the scales differ by a power of two."""
    for group in sharing_a_scale(model, NVFP4Linear, AWQLinear):
        scales = [layer.packed_weight().global_scale.item() for layer in group]
        for layer, scale in zip(group, scales, strict=True):
            if scale > min(scales) and math.frexp(scale / min(scales))[0] == 0.5:
                old = layer.packed_weight()
                layer.take(nearest(old, old.dequantize(), 0.0, min(scales)))


def _add_side_files(model: PreTrainedModel, source: Path, target: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        copy_side_files(source, scratch)
        # The card's figures are those of the weights as they were loaded.
        if (scratch / CARD).exists() and not (scratch / SOURCE_CARD).exists():
            (scratch / CARD).rename(scratch / SOURCE_CARD)
        (scratch / CARD).unlink(missing_ok=True)
        has_tokenizer = any(map(is_tokenizer_file, target.iterdir()))
        if not has_tokenizer and any((scratch / file).exists() for file in _LEGACY):
            with suppress(CheckpointError):
                load_tokenizer(scratch, model.config).save_pretrained(scratch)
                for file in _LEGACY:
                    (scratch / file).unlink(missing_ok=True)
        for path in list(scratch.iterdir()):
            is_replaced = has_tokenizer and is_tokenizer_file(path)
            if not (is_replaced or os.path.lexists(target / path.name)):
                shutil.move(path, target / path.name)
