"""Opens a folder or hub id as config, shards and an empty model. No code from it is ever run."""

import os
import sys
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers

from nvfp4kit.checkpoint.contents import Contents, read_contents
from nvfp4kit.checkpoint.folder import is_hub_id, locate, read_json, side_files, write_json
from nvfp4kit.checkpoint.quant_config import quantization_of
from nvfp4kit.checkpoint.shards import Shards, open_shards
from nvfp4kit.errors import CheckpointError, first_line
from nvfp4kit.kernels.ops import FLOATS

# Settings in a config with which transformers would download and run a kernel.
_KERNEL_SETTINGS = ("attn_implementation", "experts_implementation")
MOST_LAYERS = 4096


@dataclass(frozen=True)
class Source:
    name: str  # as the user gave it
    hub_id: str | None
    folder: Path
    settings: dict[str, Any]  # config.json
    shards: Shards

    @classmethod
    def open(cls, model: str | os.PathLike[str]) -> "Source":
        name, folder = os.fspath(model), locate(model)
        settings = read_json(folder / "config.json")
        return cls(name, name if is_hub_id(model) else None, folder, settings, open_shards(folder))

    @cached_property
    def quantization(self) -> Any:
        return quantization_of(self.folder, self.settings)

    @cached_property
    def contents(self) -> Contents:
        """Of a quantized checkpoint. Any other is refused."""
        return read_contents(self.name, self.quantization, self.shards.headers)

    @property
    def paths(self) -> list[Path]:
        """All that an output must not replace."""
        return [self.folder, *self.shards.files, *side_files(self.folder)]

    @property
    def stamp(self) -> list[list[Any]]:
        """Changes when its weights or its config do."""
        files = [*self.shards.files, self.folder / "config.json"]
        return [[path.name, path.stat().st_size, path.stat().st_mtime_ns] for path in files]

    @property
    def dtype(self) -> torch.dtype:
        """The type that config.json gives, if the kernels have it."""
        return self.config.dtype if self.config.dtype in FLOATS else torch.float32

    @cached_property
    def config(self) -> Any:
        """The transformers config, as if the model were not quantized."""
        kind = self.settings.get("model_type")
        if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
            raise CheckpointError(
                f"{self.name} has the model_type {kind!r}, which transformers "
                f"{transformers.__version__} does not know. Code in a checkpoint is never run."
            )
        try:
            with tempfile.TemporaryDirectory() as scratch:
                write_json(Path(scratch) / "config.json", _plain(self.settings))
                config = transformers.AutoConfig.from_pretrained(scratch, trust_remote_code=False)
        except Exception as error:  # Each config class validates in its own way.
            reason = " ".join(str(error).split())
            raise CheckpointError(f"{self.name} has an invalid config.json: {reason}") from error
        config.name_or_path = self.name
        return config

    @cached_property
    def model_class(self) -> Any:
        names = self.config.architectures or []
        found = getattr(transformers, str(names[0]), None) if names else None
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
        if not names and type(self.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)]
        raise CheckpointError(
            f"{self.name} has the architecture {names}, which transformers does not know. "
            "Code in a checkpoint is never run."
        )

    @cached_property
    def skeleton(self) -> Any:
        """The model on the meta device."""
        config, model_class = self.config, self.model_class
        try:
            with torch.device("meta"):
                return model_class(type(config).from_dict(config.to_dict()))
        except Exception as error:
            reason = first_line(error)
            raise CheckpointError(f"cannot build {self.name} from its config: {reason}") from error


def _plain(settings: dict[str, Any]) -> dict[str, Any]:
    if isinstance(layers := settings.get("num_hidden_layers"), int) and layers > MOST_LAYERS:
        raise ValueError(f"{layers} layers are over the limit of {MOST_LAYERS}")
    return {
        key: _plain(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if key != "quantization_config" and not key.lstrip("_").startswith(_KERNEL_SETTINGS)
    }


def position_limit(config: Any) -> int:
    """The most tokens that a sequence may have."""
    return getattr(config.get_text_config(), "max_position_embeddings", None) or sys.maxsize


def is_causal(model: Any) -> bool:
    """Whether it is a decoder that predicts each next token."""
    writes = isinstance(model, transformers.GenerationMixin) and model.get_output_embeddings()
    return bool(writes) and not model.config.is_encoder_decoder


def check_tokens(source: Source, largest: int) -> None:
    if largest >= (vocabulary := source.config.get_text_config().vocab_size):
        raise CheckpointError(
            f"{source.name} has {vocabulary} tokens, but its tokenizer gives {largest}"
        )


def load_tokenizer(folder: Path, config: Any) -> Any:
    # Given no files, transformers would make up a tokenizer with an empty vocabulary.
    if not any(any(folder.glob(name)) for name in ("tokenizer*", "vocab.*", "*.model")):
        raise CheckpointError(f"{config.name_or_path} has no tokenizer files")
    try:
        return transformers.AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=False
        )
    except Exception as error:  # The tokenizers library raises bare Exceptions.
        reason = first_line(error)
        raise CheckpointError(
            f"cannot read the tokenizer of {config.name_or_path}: {reason}"
        ) from error
