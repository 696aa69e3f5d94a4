"""The layout of NVIDIA's ModelOpt, which TensorRT-LLM reads."""

from typing import Any, ClassVar

from nvfp4kit.checkpoint.folder import Json
from nvfp4kit.checkpoint.layout import FP8_CACHE, InputRule, LayerScheme, Layout, Scheme
from nvfp4kit.checkpoint.naming import aliases, experts_of
from nvfp4kit.formats.spec import BLOCK, CODES, FP8, GLOBAL_SCALE, NVFP4, NVFP4_AWQ, Format

SIDE_FILE = "hf_quant_config.json"
MIXED, AWQ = "MIXED_PRECISION", "NVFP4_AWQ"
ALGORITHMS = {
    LayerScheme(NVFP4, "static"): "NVFP4",
    LayerScheme(NVFP4): "W4A16_NVFP4",
    LayerScheme(NVFP4_AWQ, "static"): AWQ,
    LayerScheme(NVFP4_AWQ): AWQ,
    LayerScheme(FP8, "static", per_tensor=True): "FP8",
    LayerScheme(FP8, per_tensor=True): "W8A16_FP8",
    LayerScheme(FP8, "dynamic"): "FP8_PER_CHANNEL_PER_TOKEN",
}


class ModelOpt(Layout):
    name = "modelopt"
    formats = (NVFP4,)  # It has no name for our weight-only FP8, which has a scale for each row.
    inverted = (GLOBAL_SCALE, NVFP4.input_scale)
    renamed: ClassVar = {
        CODES: "weight",
        GLOBAL_SCALE: "weight_scale_2",
        NVFP4.input_scale: "input_scale",
        "k_scale": "k_proj.k_scale",
        "v_scale": "v_proj.v_scale",
    }

    def scale_shape(self, count: int) -> tuple[int, ...]:
        return (count,) if count > 1 else ()

    def cannot_hold(self, scheme: Scheme) -> str | None:
        for group, names in scheme.groups.items():
            # vLLM builds experts in FP8 for the algorithm "FP8" alone.
            experts = group.format is FP8 and any(map(experts_of, names))
            if group not in ALGORITHMS or (experts and ALGORITHMS[group] != "FP8"):
                scales = "one scale" if group.per_tensor else "a scale for each row"
                inputs = f"{group.inputs or 'no'} input scales"
                return f"FP8 {'experts' if experts else 'layers'} with {scales} and {inputs}"
        return f"a KV cache in {scheme.kv_cache}" if " by " in (scheme.kv_cache or "") else None

    def make_config(self, scheme: Scheme) -> Json:
        described = _algorithm(scheme)
        mixed = described["quant_algo"] == MIXED
        groups = {}
        for number, (group, names) in enumerate(scheme.groups.items()):
            args: Json = {"dynamic": False, "num_bits": group.format.bits, "type": "float"}
            args |= {} if group.format is FP8 else {"group_size": BLOCK}
            own = {"weights": args, "targets": names if mixed else ["Linear"]}
            if group.inputs:
                own["input_activations"] = args | {"dynamic": group.inputs == "dynamic"}
            groups[f"group_{number}"] = own
        config = {"quant_method": self.name, "config_groups": groups}
        if scheme.kv_cache:
            fp8 = {"dynamic": False, "num_bits": 8, "type": "float"}
            config["kv_cache_scheme"] = fp8 if scheme.kv_cache == FP8_CACHE else scheme.kv_cache
        return config | described | {"ignore": _excluded(scheme)}

    def side_configs(self, scheme: Scheme) -> dict[str, Json]:
        rest = {"kv_cache_quant_algo": scheme.kv_cache, "exclude_modules": _excluded(scheme)}
        return {SIDE_FILE: {"quantization": _algorithm(scheme) | rest}}

    def describes_nvfp4(self, config: Json) -> bool:
        return _label(config) in ("NVFP4", "W4A16_NVFP4", AWQ, MIXED)

    def input_rule(self, config: Json) -> InputRule:
        def rounds_inputs(name: str, format: Format) -> bool | None:
            label = label_of(config, name)
            if label == AWQ or (format is FP8 and "FP8" not in label):
                return None  # AWQ has one label for W4A4 and W4A16.
            return bool(label) and "A16" not in label

        return rounds_inputs

    def kv_cache(self, config: Json) -> str | None:
        stated = config.get("kv_cache_scheme") or config.get("kv_cache_quant_algo")
        if isinstance(stated, dict):
            return FP8_CACHE if stated.get("num_bits") == 8 else NVFP4.name.upper()
        return stated.upper() if isinstance(stated, str) and stated.lower() != "none" else None


def label_of(config: Json, name: str) -> str:
    """A layer's algorithm, or "". A mix lists it under its own name or under its block's."""
    if (label := _label(config)) != MIXED:
        return label
    listed = config.get("quantized_layers")
    while isinstance(listed, dict) and name:
        if name in listed:
            return _label(listed[name])
        name = name.rpartition(".")[0]
    return ""


def _label(entry: Any) -> str:
    return str(entry.get("quant_algo") or "").upper() if isinstance(entry, dict) else ""


def _algorithm(scheme: Scheme) -> Json:
    """One algorithm for the whole model, or one for each layer."""
    # ModelOpt calls a layer AWQ also where its factors were folded into the one before.
    awq = {group._replace(format=NVFP4) for group in scheme.groups if group.format is NVFP4_AWQ}
    labels = {group: AWQ if group in awq else ALGORITHMS[group] for group in scheme.groups}
    if len(found := set(labels.values())) == 1:
        return _entry(found.pop())
    layers = {name: _entry(labels[x]) for x, names in scheme.groups.items() for name in names}
    return {"quant_algo": MIXED, "quantized_layers": layers}


def _entry(label: str) -> Json:
    entry: Json = {"quant_algo": label} | ({} if "FP8" in label else {"group_size": BLOCK})
    return entry | ({"has_zero_point": False, "pre_quant_scale": True} if label == AWQ else {})


def _excluded(scheme: Scheme) -> list[str]:
    """vLLM asks about a block of experts as a whole. It also excludes any layer whose name contains
    an entry, so a name that starts a quantized layer's is written as a glob."""
    quantized = set(scheme.quantized)
    starts = {name[:at] for name in quantized for at in range(name.rfind(".") + 1, len(name))}
    blocks = dict.fromkeys(filter(None, map(experts_of, scheme.ignored)))
    names = [*scheme.ignored, *blocks]
    exact = [f"{name[:-1]}[{name[-1]}]" if name in starts else name for name in names]
    return exact + aliases(names, quantized)
