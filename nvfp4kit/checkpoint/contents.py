"""What a quantized checkpoint holds, from its config and headers, which must agree."""

import math
import re
from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from nvfp4kit.checkpoint import quant_config
from nvfp4kit.checkpoint.folder import Json
from nvfp4kit.checkpoint.headers import Header
from nvfp4kit.checkpoint.layout import FP8_CACHE, LayerScheme, Layout, Scheme
from nvfp4kit.checkpoint.naming import dense_experts, natural
from nvfp4kit.checkpoint.quant_config import DEFAULT_LAYOUT, LAYOUTS
from nvfp4kit.errors import CheckpointError
from nvfp4kit.formats.spec import (
    CODES,
    FP8,
    GLOBAL_SCALE,
    KV_SCALES,
    NVFP4,
    NVFP4_AWQ,
    PRE_SCALE,
    SCALES,
    Format,
)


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
    spare: list[str]  # input scales that weight-only layers have no use for
    widened: dict[str, str]  # for those of the others that are in FP8, the keys of their scales
    scheme: Scheme

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        return {layer.name: layer.shape for layer in self.layers}

    @property
    def rounded_layers(self) -> set[str]:
        """Those that quantize their inputs."""
        return {name for x, names in self.scheme.groups.items() if x.inputs for name in names}

    def config_to_save(self) -> Json:
        """A loaded model's `state_dict` is always in the compressed-tensors layout. Where that
        config would mislead other tools, the checkpoint keeps its own."""
        as_stored = self.layout is DEFAULT_LAYOUT and not self.widened
        if as_stored or DEFAULT_LAYOUT.cannot_hold(self.scheme):
            return self.quantization
        return quant_config.make_config(self.scheme, DEFAULT_LAYOUT)


def read_contents(
    name: str, quantization: Any, headers: Mapping[str, Header], keeps_fp8: bool = True
) -> Contents:
    """FP8 layers with scales by block count as dense ones, and without `keeps_fp8` all do."""
    layout = quant_config.layout_of(name, quantization)
    widened = _widened(headers, keeps_fp8)
    inputs = (key.removesuffix("weight") + FP8.input_scale for key in widened)
    taken = {*widened, *widened.values(), *inputs}
    layers, others = _sort_keys({key: x for key, x in headers.items() if key not in taken})
    others += widened
    if all(layer.format is FP8 for layer in layers):
        raise CheckpointError(f"config.json of {name} says NVFP4, but no tensor is packed")
    layers.sort(key=lambda layer: natural(layer.name))
    rounds_inputs = layout.input_rule(quantization)
    groups, spare = defaultdict[LayerScheme, list[str]](list), []
    for own, format, _, keys, _ in layers:
        rounds, static = rounds_inputs(own, format), format.input_scale in keys
        if rounds and format.needs_input_scale and not static:
            raise CheckpointError(f"{name} says W4A4, but the layer {own} has no input scale")
        per_tensor = format is FP8 and math.prod(headers[keys[SCALES]].shape) == 1
        group = LayerScheme(format, None, per_tensor)
        if static and rounds is False:
            spare.append(keys.pop(format.input_scale))
        elif static or rounds:
            group = group._replace(inputs="static" if static else "dynamic")
        groups[group].append(own)
    shapes = {key: headers[key].shape for key in sorted(others, key=natural)}
    ignored = [k.removesuffix(".weight") for k, x in shapes.items() if _is_matrix(k, x)]
    head = next((layer.name for layer in layers if layer.name.endswith("lm_head")), None)
    if not head and "lm_head" not in ignored:  # A tied head has no tensor of its own.
        ignored.append("lm_head")
    kv_scales = any(key.endswith(KV_SCALES) for key in others)
    scheme = Scheme(
        groups=dict(groups),
        ignored=ignored + dense_experts(shapes),
        head=head,
        kv_cache=layout.kv_cache(quantization) or (FP8_CACHE if kv_scales else None),
        kv_scales=kv_scales,
        record=quant_config.record_of(quantization),
    )
    return Contents(layout, quantization, layers, others, spare, widened, scheme)


def fp8_scale_key(key: str, keys: Container[str]) -> str | None:
    """Where an FP8 matrix, or a stack of them, has its scales."""
    names = f"{key}_scale", f"{key}_scale_inv", re.sub(r"weight$", "scale", key)
    return next((name for name in names if name in keys and name != key), None)


def no_fp8_scale(key: str) -> CheckpointError:
    return CheckpointError(f"{key} is in FP8, but has no {SCALES} or {SCALES}_inv")


def _widened(headers: Mapping[str, Header], keeps_fp8: bool) -> dict[str, str]:
    found = {}
    for key, (kind, shape, *_) in headers.items():
        if _is_fp8(headers[key]) and (scale := fp8_scale_key(key, headers)):
            by_row = headers[scale].shape in ((), (1,), shape[:1], (shape[0], 1))
            plain = scale.endswith(f".{SCALES}") and headers[scale].kind not in ("U8", "F8_E8M0")
            if not (keeps_fp8 and by_row and plain and kind == "F8_E4M3"):
                found[key] = scale
    return found


def _is_fp8(header: Header) -> bool:
    return header.kind in ("F8_E4M3", "F8_E5M2") and len(header.shape) > 1


def _is_matrix(key: str, shape: tuple[int, ...]) -> bool:
    return key.endswith(".weight") and len(shape) == 2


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
    parts = SCALES, GLOBAL_SCALE, PRE_SCALE
    scales = tuple(x.key_for(part) for x in LAYOUTS.values() for part in parts)
    if stray := next((key for key in others if key.endswith(scales)), None):
        raise CheckpointError(f"{stray} belongs to a layer that has no {CODES}")
    if bare := next((key for key in others if _is_fp8(headers[key])), None):
        raise no_fp8_scale(bare)
    return layers, others


def _signature(leaf: str, kind: str) -> str:
    """Dense layers have a `weight` too, so there only the type tells codes from a dense tensor."""
    return f"{leaf} {kind}" if leaf == "weight" else leaf


def _stored_layer(
    name: str, format: Format, layout: Layout, headers: Mapping[str, Header]
) -> StoredLayer:
    if format is NVFP4 and f"{name}.{PRE_SCALE}" in headers:
        format = NVFP4_AWQ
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
