"""The layout of compressed-tensors, which llm-compressor writes and vLLM reads."""

from collections.abc import Mapping
from typing import Any

from nvfp4kit.checkpoint.layout import Json, Layout, Scheme
from nvfp4kit.formats.spec import FLOAT8_ARGS, NVFP4, Format

MIXED = "mixed-precision"


class CompressedTensors(Layout):
    name = "compressed-tensors"

    def make_config(self, scheme: Scheme) -> Json:
        """A layer that a group names is taken out of "Linear"."""
        targets = {NVFP4: ["Linear", *filter(None, [scheme.head])], **scheme.wider}
        groups = {
            f"group_{number}": {
                # Some of vLLM's models call their head ".lm_head".
                "targets": names + [r"re:\.lm_head$"] * ("lm_head" in names),
                "format": format.compressor,
                "weights": format.weight_args,
                "input_activations": format.input_args if scheme.rounds_inputs else None,
            }
            for number, (format, names) in enumerate(targets.items())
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

    def describes_nvfp4(self, config: Mapping[str, Any]) -> bool:
        return config.get("format") in (NVFP4.compressor, MIXED)

    def rounds_inputs(self, config: Mapping[str, Any], format: Format) -> set[bool]:
        def fits(args: Any) -> bool:
            return isinstance(args, dict) and args.get("num_bits") == format.bits

        groups = config.get("config_groups")
        return {
            fits(group.get("input_activations"))
            for group in (groups.values() if isinstance(groups, dict) else ())
            if isinstance(group, dict) and fits(group.get("weights"))
        }
