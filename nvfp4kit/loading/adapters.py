"""Puts a saved LoRA adapter on a loaded model, unmerged, through PEFT."""

import warnings
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from nvfp4kit.checkpoint.folder import read_json
from nvfp4kit.checkpoint.shards import open_shards
from nvfp4kit.errors import CheckpointError
from nvfp4kit.models.source import ADAPTER_WEIGHTS


def with_adapter(model: PreTrainedModel, config_file: Path) -> Any:
    """A PeftModel. PEFT itself would only warn of an adapter that does not fit."""
    folder, settings = config_file.parent, read_json(config_file)
    failure = f"the adapter in {folder} cannot be loaded"
    try:
        import peft
    except ImportError:
        raise CheckpointError(f"{failure} without peft. Run `pip install peft`.") from None
    if settings.get("peft_type") != "LORA":
        raise CheckpointError(f"{failure}: its peft_type is {settings.get('peft_type')!r}")
    if settings.get("megatron_config"):  # PEFT would import whichever module the file names.
        raise CheckpointError(f"{failure}: it sets megatron_config")
    open_shards(folder, *ADAPTER_WEIGHTS)  # It refuses a damaged file, or a pickle that holds code.
    try:
        with warnings.catch_warnings(action="ignore"):
            config = peft.LoraConfig.from_pretrained(str(folder))
            config.inference_mode = True
            tuned = peft.get_peft_model(model, config)
            keys = tuned.load_adapter(str(folder), tuned.active_adapter, torch_device="cpu")
    except (ValueError, TypeError, RuntimeError, KeyError) as error:
        raise CheckpointError(f"{failure}: {' '.join(str(error).split())[:300]}") from error
    if keys.unexpected_keys:
        raise CheckpointError(f"{failure}: the model has no {keys.unexpected_keys[0]}")
    if keys.missing_keys:
        raise CheckpointError(f"{failure}: it has no {keys.missing_keys[0]}")
    return tuned.eval()
