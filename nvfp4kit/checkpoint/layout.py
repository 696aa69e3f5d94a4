"""A layout: how one family of tools names a checkpoint's tensors and describes them in config.

Everything outside the layouts uses compressed-tensors' keys and conventions.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple

from nvfp4kit.checkpoint.folder import Json
from nvfp4kit.formats.spec import QUANTIZED, Format

# Whether the layer of this name and format quantizes its input. None leaves it to its tensors.
InputRule = Callable[[str, Format], bool | None]
FP8_CACHE = "FP8"  # with one scale for a layer's keys and one for its values


class LayerScheme(NamedTuple):
    """How a layer is quantized."""

    format: Format
    inputs: Literal["static", "dynamic"] | None = None  # static takes a stored scale
    per_tensor: bool = False  # whether one weight scale stands for those of all the rows


@dataclass(frozen=True)
class Scheme:
    """What a server has to be told, in any layout."""

    groups: dict[LayerScheme, list[str]]  # the quantized layers
    ignored: list[str]  # the linear layers that stay dense
    modules: dict[str, str] = field(default_factory=dict)  # transformers' names, where they differ
    head: str | None = None  # its name, if it is quantized
    kv_cache: str | None = None  # the type of a quantized KV cache, as ModelOpt names it
    kv_scales: bool = False  # whether scales are stored for that
    record: Json = field(default_factory=dict)  # how nvfp4kit made it, if it did

    @property
    def quantized(self) -> list[str]:
        return [name for names in self.groups.values() for name in names]

    @property
    def wider(self) -> dict[Format, list[str]]:
        """The layers of more than 4 bits."""
        found: dict[Format, list[str]] = {}
        for group, names in self.groups.items():
            if group.format.bits > 4:
                found.setdefault(group.format, []).extend(names)
        return found

    @property
    def rounds_inputs(self) -> bool:
        return any(group.inputs for group in self.groups)


class Layout(ABC):
    name: ClassVar[str]  # also the `quant_method` in its config
    formats: ClassVar[tuple[Format, ...]] = QUANTIZED  # that `quantize` may choose from
    renamed: ClassVar[Mapping[str, str]] = {}  # the last part of a key, where it differs
    inverted: ClassVar[tuple[str, ...]] = ()  # scales that it stores as scalar reciprocals

    def key_for(self, key: str) -> str:
        owner, dot, part = key.rpartition(".")
        return owner + dot + self.renamed.get(part, part)

    @abstractmethod
    def scale_shape(self, count: int) -> tuple[int, ...]:
        """Of an FP8 layer's scales: one for the tensor, or one for each row."""

    @abstractmethod
    def cannot_hold(self, scheme: Scheme) -> str | None:
        """What in the scheme its config has no words for, if anything."""

    @abstractmethod
    def make_config(self, scheme: Scheme) -> Json:
        """The `quantization_config` of config.json."""

    def side_configs(self, scheme: Scheme) -> dict[str, Json]:
        """Any other JSON files that it needs, by name."""
        return {}

    @abstractmethod
    def describes_nvfp4(self, config: Json) -> bool:
        """Of a `quantization_config` in this layout."""

    @abstractmethod
    def input_rule(self, config: Json) -> InputRule:
        """What the config says of each layer's input."""

    @abstractmethod
    def kv_cache(self, config: Json) -> str | None:
        """The type of KV cache that the config declares."""
