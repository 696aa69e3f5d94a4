"""Merges a PEFT adapter into the weights beside it, one tensor at a time and in FP32.

LoRA (Hu et al., 2021) makes a weight W + s B A, with s = alpha / r, or alpha / sqrt(r) in rsLoRA
(Kalajdzievski, 2023). DoRA (Liu et al., 2024) then scales each row of that to a learned magnitude.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from nvfp4kit.checkpoint.folder import read_json
from nvfp4kit.checkpoint.shards import Entry, Shards, open_shards
from nvfp4kit.errors import CheckpointError
from nvfp4kit.models.layers import Renamer, owner_of, tied_partners
from nvfp4kit.models.source import ADAPTER_WEIGHTS, Source

# Settings that only describe the training, or whose whole effect shows in the saved tensors.
_INERT = {
    "auto_mapping", "base_model_name_or_path", "bias", "ensure_weight_tying", "eva_config",
    "exclude_modules", "fan_in_fan_out", "inference_mode", "layers_pattern", "layers_to_transform",
    "lora_dropout", "megatron_core", "modules_to_save", "peft_version", "qalora_group_size",
    "revision", "runtime_config", "target_modules", "task_type",
}  # fmt: skip
# A module's name, and then a part of its LoRA or a whole tensor that replaces the model's.
_KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)\.(?:base_layer\.)?"
    r"(?:lora_(?:embedding_)?(?P<part>A|B|magnitude_vector)(?:\.weight)?|(?P<leaf>\w+))"
)


class _Settings(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    peft_type: Literal["LORA"]
    r: PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    use_dora: bool = False
    rank_pattern: dict[re.Pattern[str], PositiveInt] | None = None
    alpha_pattern: dict[re.Pattern[str], float] | None = None
    # The other initializations, such as PiSSA, also change the model's own weights.
    init_lora_weights: bool | Literal["gaussian", "eva", "orthogonal"] = True


@dataclass
class _Change:
    """What the adapter does to one tensor of the model."""

    keys: dict[str, str] = field(default_factory=dict)  # A, B, magnitude_vector or whole
    scale: float = 0
    transposed: bool = False  # Embeddings and Conv1D are [inputs, outputs].


class Adapter:
    """Making one checks that all of it can be merged."""

    def __init__(self, source: Source, entries: Mapping[str, Entry]) -> None:
        self._name = source.name
        model = source.skeleton
        config: Any = source.adapter
        self._settings = self._read_settings(read_json(config))
        self.tensors = open_shards(config.parent, *ADAPTER_WEIGHTS)
        renamer = Renamer(model)
        targets = {key: renamer.target(key) for key in entries}
        stored = {
            name: key for key, (name, operations) in targets.items() if name and not operations
        }
        tied = tied_partners(model)
        self.changes = dict[str, _Change]()  # by the model's stored key
        self.unties = False  # whether it changes a tied embedding or head, and so parts them
        self.copies = dict[str, str]()  # for the one of those that is not stored, the other's key
        for name, change in self._by_tensor().items():
            target = renamer.target(name)[0]
            if target in tied:
                if len(tied) > 2:
                    raise self._refusal(f"{name} is one of several tied tensors")
                self.copies = {
                    a: stored[b] for a, b in tied.items() if a not in stored and b in stored
                }
                self.unties = True
            key = stored.get(target, target) if target and name not in entries else name
            entry = entries.get(self.copies.get(key, key))
            if entry is None:
                raise self._refusal(f"{name} is not among the model's stored tensors")
            self._check(name, change, entry.shape, owner_of(model, target) if target else None)
            self.changes[key] = change

    def _refusal(self, reason: str) -> CheckpointError:
        return CheckpointError(
            f"the adapter in {self._name} cannot be merged: {reason}. Merge it with PEFT, or move "
            "it out of the folder."
        )

    def _read_settings(self, given: dict[str, object]) -> _Settings:
        try:
            settings = _Settings.model_validate(given)
        except ValidationError as error:
            key = str(error.errors()[0]["loc"][0])
            raise self._refusal(f"its {key} is {given.get(key)!r}") from None
        for key, value in (settings.model_extra or {}).items():
            if value and key not in _INERT:
                raise self._refusal(f"it sets {key}")
        return settings

    def _by_tensor(self) -> dict[str, _Change]:
        changes = defaultdict[str, _Change](_Change)
        for key in self.tensors.entries:
            if not (found := _KEY.fullmatch(key)):
                raise self._refusal(f"it holds {key}")
            name = f"{found['module']}.{found['leaf'] or 'weight'}"
            changes[name].keys[found["part"] or "whole"] = key
        return changes

    def _check(
        self, name: str, change: _Change, shape: tuple[int, ...], module: nn.Module | None
    ) -> None:
        """Also fills in the scale and the orientation."""
        settings = self._settings
        wanted = {"whole": shape} if "whole" in change.keys else {}
        if change.keys.keys() != {"whole"}:
            if len(shape) != 2 or (settings.use_dora and isinstance(module, nn.Embedding)):
                raise self._refusal(f"{name} is not a linear layer's weight")
            rank = int(_for_module(settings.rank_pattern, name, settings.r))
            alpha = _for_module(settings.alpha_pattern, name, settings.lora_alpha)
            change.scale = alpha / (rank**0.5 if settings.use_rslora else rank)
            change.transposed = isinstance(module, nn.Embedding | Conv1D)
            outputs, inputs = shape[::-1] if change.transposed else shape
            wanted |= {"A": (rank, inputs), "B": (outputs, rank)}
            if settings.use_dora:
                wanted["magnitude_vector"] = (outputs,)
        found = {part: self.tensors.entries[key].shape for part, key in change.keys.items()}
        if found != wanted:
            raise self._refusal(f"for {name} it has the shapes {found}, and not {wanted}")

    def merged(self, shards: Shards, key: str, device: torch.device, index: int | None) -> Tensor:
        """The tensor of `shards` under `key`, as the adapter changes it."""
        change = self.changes[key]
        parts = {part: self.tensors.read(x, device).float() for part, x in change.keys.items()}
        tensor = parts["whole"] if "whole" in parts else shards.read_exact(key, device).float()
        weight = tensor.T if change.transposed else tensor
        if "A" in parts:
            weight.addmm_(parts["B"], parts["A"], alpha=change.scale)
        if "magnitude_vector" in parts:
            weight *= (parts["magnitude_vector"] / weight.norm(dim=1))[:, None]
        return tensor if index is None else tensor[index]


def _for_module(
    patterns: Mapping[re.Pattern[str], float] | None, name: str, default: float
) -> float:
    """As in PEFT, the first pattern that matches the end of the module's name decides."""
    for pattern, value in (patterns or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern.pattern})", name.removesuffix(".weight")):
            return value
    return default
