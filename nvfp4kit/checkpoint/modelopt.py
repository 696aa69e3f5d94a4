"""The layout of NVIDIA's ModelOpt, which TensorRT-LLM reads."""

from typing import ClassVar

from nvfp4kit.checkpoint.folder import Json
from nvfp4kit.checkpoint.layout import Layout, Scheme
from nvfp4kit.formats.spec import BLOCK, CODES, GLOBAL_SCALE, NVFP4, Format

SIDE_FILE = "hf_quant_config.json"
W4A4, W4A16 = "NVFP4", "W4A16_NVFP4"


class ModelOpt(Layout):
    name = "modelopt"
    formats = (NVFP4,)
    inverted = (GLOBAL_SCALE, NVFP4.input_scale)
    renamed: ClassVar = {
        CODES: "weight",
        GLOBAL_SCALE: "weight_scale_2",
        NVFP4.input_scale: "input_scale",
        "k_scale": "k_proj.k_scale",
        "v_scale": "v_proj.v_scale",
    }

    def make_config(self, scheme: Scheme) -> Json:
        four_bits = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": BLOCK}
        group: Json = {"weights": four_bits, "targets": ["Linear"]}
        if scheme.rounds_inputs:
            group["input_activations"] = four_bits
        config = {"quant_method": self.name, "config_groups": {"group_0": group}}
        if scheme.kv_scales:
            config["kv_cache_scheme"] = {"dynamic": False, "num_bits": 8, "type": "float"}
        return config | _algorithm(scheme) | {"ignore": scheme.ignored}

    def side_configs(self, scheme: Scheme) -> dict[str, Json]:
        cache = {"kv_cache_quant_algo": "FP8" if scheme.kv_scales else None}
        described = _algorithm(scheme) | cache | {"exclude_modules": scheme.ignored}
        return {SIDE_FILE: {"quantization": described}}

    def describes_nvfp4(self, config: Json) -> bool:
        return config.get("quant_algo") in (W4A4, W4A16)

    def rounds_inputs(self, config: Json, format: Format) -> set[bool]:
        return {config["quant_algo"] == W4A4} if format in self.formats else set()


def _algorithm(scheme: Scheme) -> Json:
    return {"quant_algo": W4A4 if scheme.rounds_inputs else W4A16, "group_size": BLOCK}
