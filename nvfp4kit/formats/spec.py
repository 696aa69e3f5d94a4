"""Each format as checkpoints store it. It imports no torch, so that `inspect` starts quickly.

Keys and config arguments are those of compressed-tensors. Other layouts translate from them.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from nvfp4kit.formats.base import QuantizedTensor

BLOCK = 16
CODES, SCALES, GLOBAL_SCALE = "weight_packed", "weight_scale", "weight_global_scale"
KV_SCALES = "k_scale", "v_scale"
PRE_SCALE = "pre_quant_scale"


class Part(NamedTuple):
    """One stored tensor of a weight [N, K]."""

    kind: str  # its type, as safetensors names it
    shape: Callable[[int, int], tuple[int, ...]]


@dataclass(frozen=True, eq=False)
class Format:
    name: str  # in recipes and reports
    bits: int  # of a code
    squared_error: float  # of rounding to nearest, relative to NVFP4's
    tensor_path: str = ""  # "module:class" of its QuantizedTensor
    parts: dict[str, Part] = field(default_factory=dict)  # by key, the codes first
    input_scale: str = "input_scale"  # the key of a static scale for the layer's input
    # The `format`, `weights` and `input_activations` of its group in quantization_config.
    compressor: str = ""
    weight_args: dict[str, Any] = field(default_factory=dict)
    input_args: dict[str, Any] = field(default_factory=dict)
    # Whether vLLM loads it for GPT-2's Conv1D, and for MoE experts whose inputs are not quantized.
    serves_conv1d: bool = True
    serves_weight_only_experts: bool = True

    @property
    def tensor_type(self) -> "type[QuantizedTensor]":
        return resolve_name(self.tensor_path)

    @property
    def needs_input_scale(self) -> bool:
        """Whether quantized inputs take a calibrated scale, and not only one for each token."""
        return self.input_args.get("dynamic") == "local"


FLOAT8_ARGS = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False}
_FLOAT4_ARGS = {
    "num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": BLOCK,
    "symmetric": True, "dynamic": False, "scale_dtype": "torch.float8_e4m3fn",
}  # fmt: skip

NVFP4 = Format(
    name="nvfp4",
    bits=4,
    squared_error=1.0,
    tensor_path="nvfp4kit.formats.nvfp4:NVFP4Tensor",
    parts={
        CODES: Part("U8", lambda n, k: (n, k // 2)),
        SCALES: Part("F8_E4M3", lambda n, k: (n, k // BLOCK)),
        GLOBAL_SCALE: Part("F32", lambda n, k: (1,)),
    },
    input_scale="input_global_scale",
    compressor="nvfp4-pack-quantized",
    weight_args=_FLOAT4_ARGS,
    input_args=_FLOAT4_ARGS | {"dynamic": "local"},
)
FP8 = Format(
    name="fp8",
    bits=8,
    squared_error=0.1,
    tensor_path="nvfp4kit.formats.fp8:FP8Tensor",
    parts={
        "weight": Part("F8_E4M3", lambda n, k: (n, k)),
        SCALES: Part("F32", lambda n, k: (n, 1)),
    },
    compressor="float-quantized",
    weight_args=FLOAT8_ARGS | {"strategy": "channel"},
    input_args=FLOAT8_ARGS | {"strategy": "token", "dynamic": True},
    serves_conv1d=False,
    serves_weight_only_experts=False,
)
NVFP4_AWQ = replace(  # It is read, and never chosen by a recipe.
    NVFP4,
    name="nvfp4_awq",
    tensor_path="nvfp4kit.formats.awq:AWQTensor",
    parts=NVFP4.parts | {PRE_SCALE: Part("F32", lambda n, k: (k,))},
)
DENSE = Format(name="dense", bits=16, squared_error=0.0)  # the source's own tensor

QUANTIZED = (NVFP4, FP8)  # narrowest first
FORMATS = {format.name: format for format in (*QUANTIZED, DENSE)}
