"""A layout: how one family of tools names a checkpoint's tensors and describes them in config.

Everything outside the layouts uses compressed-tensors' keys and conventions.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from nvfp4kit.checkpoint.folder import Json
from nvfp4kit.formats.spec import QUANTIZED, Format


@dataclass(frozen=True)
class Scheme:
    """What a server has to be told, in any layout. Layers that it does not name are in NVFP4."""

    ignored: list[str]  # the linear layers that stay dense
    wider: dict[Format, list[str]] = field(default_factory=dict)  # those in other formats
    head: str | None = None  # its name, if it is in NVFP4
    rounds_inputs: bool = False
    kv_scales: bool = False
    record: Json = field(default_factory=dict)  # how nvfp4kit made it, if it did


class Layout(ABC):
    name: ClassVar[str]  # also the `quant_method` in its config
    formats: ClassVar[tuple[Format, ...]] = QUANTIZED
    renamed: ClassVar[Mapping[str, str]] = {}  # the last part of a key, where it differs
    inverted: ClassVar[tuple[str, ...]] = ()  # scales that it stores as scalar reciprocals

    def key_for(self, key: str) -> str:
        owner, dot, part = key.rpartition(".")
        return owner + dot + self.renamed.get(part, part)

    @abstractmethod
    def make_config(self, scheme: Scheme) -> Json:
        """The `quantization_config` of config.json."""

    def side_configs(self, scheme: Scheme) -> dict[str, Json]:
        """Any other JSON files that it needs, by name."""
        return {}

    @abstractmethod
    def describes_nvfp4(self, config: Json) -> bool:
        """Of a `quantization_config` with this layout's `quant_method`."""

    @abstractmethod
    def rounds_inputs(self, config: Json, format: Format) -> set[bool]:
        """For each group of layers in this format, whether its inputs are quantized too."""
