"""The layout of compressed-tensors, which llm-compressor writes and vLLM reads."""

import re
from collections import defaultdict
from typing import Any

from nvfp4kit.checkpoint.folder import Json
from nvfp4kit.checkpoint.layout import FP8_CACHE, InputRule, LayerScheme, Layout, Scheme
from nvfp4kit.checkpoint.naming import aliases
from nvfp4kit.formats.spec import FLOAT8_ARGS, NVFP4, NVFP4_AWQ, PRE_SCALE

MIXED = "mixed-precision"
_PER_TENSOR = {"strategy": "tensor", "dynamic": False}


class CompressedTensors(Layout):
    name = "compressed-tensors"

    def scale_shape(self, count: int) -> tuple[int, ...]:
        return (count, 1) if count > 1 else (1,)

    def cannot_hold(self, scheme: Scheme) -> str | None:
        if any(group.format is NVFP4_AWQ for group in scheme.groups):
            return f"AWQ's {PRE_SCALE}"
        return None if scheme.kv_cache in (None, FP8_CACHE) else f"a KV cache in {scheme.kv_cache}"

    def make_config(self, scheme: Scheme) -> Json:
        """The largest group in NVFP4 is "Linear", less the layers that the others name."""
        order = sorted(scheme.groups, key=lambda x: (x.format.bits, -len(scheme.groups[x])))
        groups = {}
        for number, group in enumerate(order):
            names = scheme.groups[group]
            if number:
                targets = _spellings(names, scheme)
            else:
                targets = ["Linear", scheme.head] if scheme.head in names else ["Linear"]
            if any(name.endswith("lm_head") for name in targets):
                targets.append("re:.*lm_head$")  # Some of vLLM's models give it a prefix.
            groups[f"group_{number}"] = {"targets": targets} | _arguments(group)
        config: Json = {
            "quant_method": self.name,
            "format": MIXED if scheme.wider else NVFP4.compressor,
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": _spellings(scheme.ignored, scheme),
        }
        if scheme.kv_cache:
            config["kv_cache_scheme"] = FLOAT8_ARGS | _PER_TENSOR
        return config

    def describes_nvfp4(self, config: Json) -> bool:
        formats = [place.get("format") for place in (config, *_groups(config))]
        return NVFP4.compressor in formats or MIXED in formats

    def input_rule(self, config: Json) -> InputRule:
        by_bits, by_name = defaultdict[int, set[bool]](set), dict[str, bool]()
        for group in _groups(config):
            if bits := _bits(group.get("weights")):
                rounds = _bits(group.get("input_activations")) == bits
                by_bits[bits].add(rounds)
                if isinstance(targets := group.get("targets"), list):
                    by_name |= dict.fromkeys(map(str, targets), rounds)
        agreed = {bits: found.pop() if len(found) == 1 else None for bits, found in by_bits.items()}
        return lambda name, format: by_name.get(name, agreed.get(format.bits, False))

    def kv_cache(self, config: Json) -> str | None:
        args: Any = config.get("kv_cache_scheme")
        if not (bits := _bits(args)):
            return None
        kind = f"{'FP' if args.get('type') == 'float' else 'INT'}{bits}"
        strategy = args.get("strategy") or "tensor"
        return kind if strategy == "tensor" else f"{kind} by {strategy}"


def _arguments(group: LayerScheme) -> Json:
    format = group.format
    inputs = format.input_args if group.inputs else None
    if group.inputs == "static" and not format.needs_input_scale:
        inputs = format.input_args | _PER_TENSOR
    weights = format.weight_args | (_PER_TENSOR if group.per_tensor else {})
    return {"format": format.compressor, "weights": weights, "input_activations": inputs}


def _spellings(names: list[str], scheme: Scheme) -> list[str]:
    """Each reader matches these against its own name for a layer."""
    others = {*scheme.quantized, *scheme.ignored}.difference(names)
    modules = [scheme.modules[name] for name in names if name in scheme.modules]
    more = [_regex(x) if "*" in x else x for x in aliases(names, others)]
    return list(dict.fromkeys([*names, *(x for x in modules if x not in others), *more]))


def _regex(glob: str) -> str:
    return f"re:{'.*'.join(map(re.escape, glob.split('*')))}$"


def _groups(config: Json) -> list[Json]:
    groups = config.get("config_groups")
    return [x for x in groups.values() if isinstance(x, dict)] if isinstance(groups, dict) else []


def _bits(args: Any) -> int | None:
    bits = args.get("num_bits") if isinstance(args, dict) else None
    return bits if isinstance(bits, int) else None
