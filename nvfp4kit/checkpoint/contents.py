"""What a quantized checkpoint holds, from its config and headers, which must agree."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from nvfp4kit.checkpoint import quant_config
from nvfp4kit.checkpoint.folder import Json
from nvfp4kit.checkpoint.headers import Header
from nvfp4kit.checkpoint.layout import Layout, Scheme
from nvfp4kit.checkpoint.naming import natural
from nvfp4kit.checkpoint.quant_config import DEFAULT_LAYOUT, LAYOUTS
from nvfp4kit.errors import CheckpointError
from nvfp4kit.formats.spec import CODES, GLOBAL_SCALE, KV_SCALES, NVFP4, QUANTIZED, SCALES, Format


class StoredLayer(NamedTuple):
    name: str
    format: Format
    shape: tuple[int, int]
    keys: dict[str, str]  # for each part
    layout: Layout  # that those keys follow


@dataclass(frozen=True)
class Contents:
    layout: Layout
    quantization: Json
    layers: list[StoredLayer]
    others: list[str]  # the keys of no quantized layer
    rounded: set[Format]  # the formats whose layers quantize their inputs
    scheme: Scheme

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        return {layer.name: layer.shape for layer in self.layers}

    def rounds_inputs(self, layer: StoredLayer) -> bool:
        has_scale = layer.format.input_scale in layer.keys or not layer.format.needs_input_scale
        return layer.format in self.rounded and has_scale

    def config_to_save(self) -> Json:
        """A loaded model's `state_dict` is always in the compressed-tensors layout."""
        if self.layout is DEFAULT_LAYOUT:
            return self.quantization
        return quant_config.make_config(self.scheme, DEFAULT_LAYOUT)


def read_contents(name: str, quantization: Any, headers: Mapping[str, Header]) -> Contents:
    layout = quant_config.layout_of(name, quantization)
    layers, others = _sort_keys(headers)
    by_format = {f: [layer.name for layer in layers if layer.format is f] for f in QUANTIZED}
    packed = by_format.pop(NVFP4)
    if not packed:
        raise CheckpointError(f"config.json of {name} says NVFP4, but no tensor is packed")
    rounded = {format for format in QUANTIZED if any(layout.rounds_inputs(quantization, format))}
    lacking = [x.name for x in layers if x.format is NVFP4 and NVFP4.input_scale not in x.keys]
    if lacking and layout.rounds_inputs(quantization, NVFP4) == {True}:
        raise CheckpointError(f"{name} says W4A4, but the layer {lacking[0]} has no input scale")
    dense = [
        key.removesuffix(".weight")
        for key in others
        if key.endswith(".weight") and len(headers[key].shape) == 2
    ]
    head = next((layer.name for layer in layers if layer.name.endswith("lm_head")), None)
    ignored = sorted(dense, key=natural)
    if not head and "lm_head" not in ignored:  # A tied head has no tensor of its own.
        ignored.append("lm_head")
    scheme = Scheme(
        ignored=ignored,
        wider={format: names for format, names in by_format.items() if names},
        head=head if head in packed else None,
        rounds_inputs=NVFP4 in rounded,
        kv_scales=any(key.endswith(KV_SCALES) for key in others),
        record=quant_config.record_of(quantization),
    )
    return Contents(layout, quantization, layers, others, rounded, scheme)


def canonical_key(key: str) -> str:
    """A KV-cache scale's key as compressed-tensors has it. Any other stays as it is."""
    for layout, part in product(LAYOUTS.values(), KV_SCALES):
        stored = layout.key_for(f".{part}")
        if part in layout.renamed and key.endswith(stored):
            return f"{key.removesuffix(stored)}.{part}"
    return key


def _sort_keys(headers: Mapping[str, Header]) -> tuple[list[StoredLayer], list[str]]:
    """The quantized layers, each checked to be whole, and all the other keys."""
    # The codes' key and type tell the format and the layout, whatever the config says.
    stored_as: dict[str, tuple[Format, Layout]] = {}
    for layout in LAYOUTS.values():
        for format in layout.formats:
            part, codes = next(iter(format.parts.items()))
            stored_as.setdefault(_signature(layout.key_for(part), codes.kind), (format, layout))
    layers = []
    for key, header in headers.items():
        name, _, leaf = key.rpartition(".")
        if found := stored_as.get(_signature(leaf, header.kind)):
            layers.append(_stored_layer(name, *found, headers))
    taken = {key for layer in layers for key in layer.keys.values()}
    others = [key for key in headers if key not in taken]
    scales = tuple(x.key_for(part) for x in LAYOUTS.values() for part in (SCALES, GLOBAL_SCALE))
    if stray := next((key for key in others if key.endswith(scales)), None):
        raise CheckpointError(f"{stray} belongs to a layer that has no {CODES}")
    return layers, others


def _signature(leaf: str, kind: str) -> str:
    """Dense layers have a `weight` too, so there only the type tells codes from a dense tensor."""
    return f"{leaf} {kind}" if leaf == "weight" else leaf


def _stored_layer(
    name: str, format: Format, layout: Layout, headers: Mapping[str, Header]
) -> StoredLayer:
    wanted = {p: f"{name}.{layout.key_for(p)}" for p in (*format.parts, format.input_scale)}
    keys = {part: key for part, key in wanted.items() if key in headers}
    if lacking := [part for part in format.parts if part not in keys]:
        raise CheckpointError(f"the layer {name} has no {layout.key_for(lacking[0])}")
    part, codes = next(iter(format.parts.items()))
    shape = headers[keys[part]].shape
    dense = f"{name}.weight"
    if len(shape) != 2 or (dense in headers and keys[part] != dense):
        raise CheckpointError(f"the layer {name} is not stored as one packed matrix")
    codes_per_element = 256 // math.prod(codes.shape(1, 256))
    return StoredLayer(name, format, (shape[0], shape[1] * codes_per_element), keys, layout)
