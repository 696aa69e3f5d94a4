"""What a quantized checkpoint holds, from its config and headers, which must agree."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nvfp4kit.checkpoint import quant_config
from nvfp4kit.checkpoint.headers import Header
from nvfp4kit.checkpoint.naming import (
    CACHE_SCALES,
    INPUT_SCALE,
    Layout,
    StoredLayer,
    natural,
    sort_keys,
)
from nvfp4kit.checkpoint.quant_config import Scheme
from nvfp4kit.errors import CheckpointError


@dataclass(frozen=True)
class Contents:
    layout: Layout
    quantization: dict[str, Any]
    layers: list[StoredLayer]
    others: list[str]  # the keys of no quantized layer
    rounded: set[int]  # the widths in bits of the layers that round their inputs
    scheme: Scheme

    def config_to_save(self) -> dict[str, Any]:
        """A loaded model's `state_dict` is always in the compressed-tensors layout."""
        kept = self.layout == "compressed-tensors"
        return self.quantization if kept else quant_config.make_config(self.scheme)


def read_contents(name: str, quantization: Any, headers: Mapping[str, Header]) -> Contents:
    found, (layers, others) = quant_config.layout_of(name, quantization), sort_keys(headers)
    packed = [layer for layer in layers if layer.format == "nvfp4"]
    if not packed:
        raise CheckpointError(f"config.json of {name} says NVFP4, but no tensor is packed")
    rounded = {bits for bits in (4, 8) if any(quant_config.rounds_inputs(quantization, bits))}
    lacking = [layer.name for layer in packed if INPUT_SCALE not in layer.keys]
    if lacking and quant_config.rounds_inputs(quantization, 4) == {True}:
        raise CheckpointError(f"{name} says W4A4, but the layer {lacking[0]} has no input scale")
    dense = [
        key.removesuffix(".weight")
        for key in others
        if key.endswith(".weight") and len(headers[key].shape) == 2
    ]
    head = next((layer.name for layer in layers if layer.name.endswith("lm_head")), None)
    scheme = Scheme(
        ignored=list(dict.fromkeys([*sorted(dense, key=natural), *([] if head else ["lm_head"])])),
        fp8=[layer.name for layer in layers if layer.format == "fp8"],
        head=head if any(layer.name == head for layer in packed) else None,
        rounds_inputs=4 in rounded,
        cache_scales=any(key.endswith(CACHE_SCALES) for key in others),
        record=quant_config.record_of(quantization),
    )
    return Contents(found, quantization, layers, others, rounded, scheme)
