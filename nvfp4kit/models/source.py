"""Opens a folder or hub id as config, shards and an empty model. No code from it is ever run."""

import os
import sys
import tempfile
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers

from nvfp4kit import __version__
from nvfp4kit.checkpoint.contents import Contents, read_contents
from nvfp4kit.checkpoint.folder import CONFIG, fingerprint, locate, read_json, write_json
from nvfp4kit.checkpoint.headers import PICKLE, SINGLE
from nvfp4kit.checkpoint.hub import at_revision, is_hub_id, split_revision
from nvfp4kit.checkpoint.modelopt import SIDE_FILE
from nvfp4kit.checkpoint.naming import natural
from nvfp4kit.checkpoint.quant_config import quantization_of
from nvfp4kit.checkpoint.shards import Shards, open_shards
from nvfp4kit.checkpoint.side_files import (
    copy_tokenizer,
    is_document,
    is_tokenizer_file,
    left_behind,
    side_files,
    with_tokenizer,
    without_private,
)
from nvfp4kit.errors import CheckpointError, NVFP4KitError, first_line
from nvfp4kit.kernels.ops import FLOATS

if TYPE_CHECKING:  # Importing these takes seconds, which a plain error should not wait for.
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

    from nvfp4kit.models.layers import Match

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"
# Settings in a config with which transformers would download and run a kernel.
_KERNEL_SETTINGS = ("attn_implementation", "experts_implementation")
MOST_LAYERS = 4096


@dataclass(frozen=True)
class Source:
    name: str  # as the user gave it, less any revision
    hub_id: str | None
    folder: Path
    settings: dict[str, Any]  # config.json
    shards: Shards
    adapter: Path | None = None  # the config of a PEFT adapter for these weights

    @classmethod
    def open(cls, model: str | os.PathLike[str], *, with_adapter: bool = True) -> "Source":
        """`with_adapter=False` is for a checkpoint that we have just written, in a folder where the
        user may keep an adapter."""
        hub_id = split_revision(str(model))[0] if is_hub_id(model) else None
        name = hub_id or os.fspath(model)
        folder = locate(model)
        adapter = folder / ADAPTER_CONFIG if (folder / ADAPTER_CONFIG).exists() else None
        if adapter and not (folder / CONFIG).exists():
            return cls._below(name, adapter, hub_id is not None)
        try:
            settings = without_private(read_json(folder / CONFIG))
        except RecursionError:
            raise CheckpointError(f"{folder / CONFIG} is nested too deeply") from None
        shards = open_shards(folder)
        return cls(name, hub_id, folder, settings, shards, adapter if with_adapter else None)

    @classmethod
    def _below(cls, name: str, adapter: Path, is_from_hub: bool) -> "Source":
        """The model that an adapter's config names, with the adapter's tokenizer if it has one."""
        stated, own = read_json(adapter), adapter.parent
        base, revision = stated.get("base_model_name_or_path"), stated.get("revision")
        try:
            if not (isinstance(base, str) and base.isprintable() and base):
                raise CheckpointError(f"{ADAPTER_CONFIG} has no base_model_name_or_path")
            if is_from_hub and not is_hub_id(base):  # It must not pull in the user's own files.
                raise CheckpointError(f"an adapter from the hub may not name the folder {base}")
            if not (is_from_hub or Path(base).exists()) and (own.parent / base).is_dir():
                base = str(own.parent / base)
            base = at_revision(base, str(revision)) if revision and is_hub_id(base) else base
            if (locate(base) / ADAPTER_CONFIG).exists():
                raise CheckpointError(f"{base} has an adapter of its own")
            source = cls.open(base)
        except NVFP4KitError as error:
            raise CheckpointError(
                f"{name} holds only an adapter, and its model cannot be opened: {error}"
            ) from error
        folder = source.folder
        if any(map(is_tokenizer_file, side_files(own))):
            folder = with_tokenizer(folder, partial(copy_tokenizer, own))
        return cls(name, None, folder, source.settings, source.shards, adapter)

    @property
    def commit(self) -> str | None:
        """The revision that was read, if it is from the hub."""
        return self.folder.name if self.hub_id else None

    @cached_property
    def quantization(self) -> Any:
        return quantization_of(self.folder, self.settings)

    @cached_property
    def contents(self) -> Contents:
        """Of a quantized checkpoint. Any other is refused."""
        contents = read_contents(self.name, self.quantization, self.shards.headers)
        if self.adapter:
            raise CheckpointError(
                f"{self.name} has an adapter beside its packed weights, which would not be "
                "applied. `generate` applies it, and `quantize` merges it."
            )
        return contents

    @cached_property
    def _other_files(self) -> list[Path]:
        """Every file of the model that holds no weights."""
        indexes = [self.folder / f"{name}.index.json" for name in (SINGLE, PICKLE)]
        configs = [self.folder / CONFIG, self.folder / SIDE_FILE, *indexes, self.adapter]
        configs += [self.adapter.with_name(name) for name in ADAPTER_WEIGHTS if self.adapter]
        return [path for path in configs if path and path.is_file()] + side_files(self.folder)

    @property
    def paths(self) -> list[Path]:
        """All that an output must not replace."""
        return [self.folder, *self.shards.files, *self._other_files]

    @property
    def left_behind(self) -> list[str]:
        """What is in the folder, but has no part in an output."""
        return left_behind(self.folder, [*self.shards.files, *self._other_files])

    @property
    def stamp(self) -> list[Any]:
        """Changes with anything of the model's that could change a result, and with our version."""
        weights = [[x.name, x.stat().st_size, x.stat().st_mtime_ns] for x in self.shards.files]
        others = [[x.name, fingerprint(x)] for x in self._other_files if not is_document(x)]
        return [__version__, *weights, *others]

    @property
    def dtype(self) -> torch.dtype:
        """The type that config.json gives, if the kernels have it."""
        return self.config.dtype if self.config.dtype in FLOATS else torch.float32

    @cached_property
    def config(self) -> "PreTrainedConfig":
        """The transformers config, as if the model were not quantized."""
        kind = self.settings.get("model_type")
        if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
            raise CheckpointError(
                f"{self.name} has the model_type {kind!r}, which transformers "
                f"{transformers.__version__} does not know. Code in a checkpoint is never run."
            )
        try:
            with tempfile.TemporaryDirectory() as scratch:
                write_json(Path(scratch) / CONFIG, _plain(self.settings))
                config = transformers.AutoConfig.from_pretrained(scratch, trust_remote_code=False)
        except Exception as error:  # Each config class validates in its own way.
            reason = " ".join(str(error).split())
            raise CheckpointError(f"{self.name} has an invalid config.json: {reason}") from error
        config.name_or_path = self.name
        return config

    @cached_property
    def model_class(self) -> "type[PreTrainedModel]":
        names = self.config.architectures or []
        name = str(names[0]) if names else ""
        if (found := getattr(transformers, name, None)) is None:
            # transformers may spell a published name with underscores, as Kimi_K25 for KimiK25.
            alike = (x for x in transformers.__all__ if x.replace("_", "") == name)
            found = getattr(transformers, next(alike, ""), None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
        if not names and type(self.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)]
        raise CheckpointError(
            f"{self.name} has the architecture {names}, which transformers does not know. "
            "Code in a checkpoint is never run."
        )

    @cached_property
    def skeleton(self) -> "PreTrainedModel":
        """The model on the meta device."""
        config, model_class = self.config, self.model_class
        try:
            with torch.device("meta"):
                return model_class(type(config).from_dict(config.to_dict()))
        except Exception as error:
            reason = first_line(error)
            raise CheckpointError(f"cannot build {self.name} from its config: {reason}") from error

    @cached_property
    def match(self) -> "Match":
        """The layers of a dense checkpoint, and each tensor's place in the skeleton."""
        from nvfp4kit.models.layers import match_layers

        entries = self.shards.entries
        keys = sorted(entries, key=natural)
        return match_layers(self.skeleton, {key: entries[key] for key in keys})

    @cached_property
    def packed_match(self) -> "Match":
        """The same for a quantized checkpoint, all of whose layers must be able to run."""
        from nvfp4kit.models.layers import match_quantized

        contents = self.contents
        return match_quantized(self.skeleton, self.shards.entries, contents.shapes, contents.others)


def _plain(settings: dict[str, Any]) -> dict[str, Any]:
    if isinstance(layers := settings.get("num_hidden_layers"), int) and layers > MOST_LAYERS:
        raise ValueError(f"{layers} layers are over the limit of {MOST_LAYERS}")
    return {
        key: _plain(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if key != "quantization_config" and not key.lstrip("_").startswith(_KERNEL_SETTINGS)
    }


def position_limit(config: "PreTrainedConfig") -> int:
    """The most tokens that a sequence may have."""
    return getattr(config.get_text_config(), "max_position_embeddings", None) or sys.maxsize


def is_causal(model: "PreTrainedModel") -> bool:
    """Whether it is a decoder that predicts each next token."""
    writes = isinstance(model, transformers.GenerationMixin) and model.get_output_embeddings()
    return bool(writes) and not model.config.is_encoder_decoder


def check_tokens(source: Source, largest: int) -> None:
    if largest >= (vocabulary := source.config.get_text_config().vocab_size):
        raise CheckpointError(
            f"{source.name} has {vocabulary} tokens, but its tokenizer gives {largest}"
        )


def load_tokenizer(folder: Path, config: "PreTrainedConfig") -> "PreTrainedTokenizerBase":
    # Given no files, transformers would make up a tokenizer with an empty vocabulary.
    patterns = "tokenizer*", "vocab.*", "*.model", "tekken.json"
    if not any(any(folder.glob(pattern)) for pattern in patterns):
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
