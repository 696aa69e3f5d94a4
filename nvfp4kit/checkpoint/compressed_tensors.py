"""The layout of compressed-tensors, which llm-compressor writes and vLLM reads."""

from typing import Any

from nvfp4kit.checkpoint.folder import Json
from nvfp4kit.checkpoint.layout import Layout, Scheme
from nvfp4kit.formats.spec import FLOAT8_ARGS, NVFP4, Format

MIXED = "mixed-precision"


class CompressedTensors(Layout):
    name = "compressed-tensors"

    def make_config(self, scheme: Scheme) -> Json:
        """A layer that a group names is taken out of "Linear"."""
        packed = ["Linear", scheme.head] if scheme.head else ["Linear"]
        groups = {}
        for number, (format, names) in enumerate({NVFP4: packed, **scheme.wider}.items()):
            groups[f"group_{number}"] = {
                # Some of vLLM's models call their head ".lm_head".
                "targets": [*names, r"re:\.lm_head$"] if "lm_head" in names else names,
                "format": format.compressor,
                "weights": format.weight_args,
                "input_activations": format.input_args if scheme.rounds_inputs else None,
            }
        config: Json = {
            "quant_method": self.name,
            "format": MIXED if scheme.wider else NVFP4.compressor,
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": scheme.ignored,
        }
        if scheme.kv_scales:
            config["kv_cache_scheme"] = FLOAT8_ARGS | {"strategy": "tensor"}
        return config

    def describes_nvfp4(self, config: Json) -> bool:
        return config.get("format") in (NVFP4.compressor, MIXED)

    def rounds_inputs(self, config: Json, format: Format) -> set[bool]:
        def fits(args: Any) -> bool:
            return isinstance(args, dict) and args.get("num_bits") == format.bits

        groups = config.get("config_groups")
        return {
            fits(group.get("input_activations"))
            for group in (groups.values() if isinstance(groups, dict) else ())
            if isinstance(group, dict) and fits(group.get("weights"))
        }
