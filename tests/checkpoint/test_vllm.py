"""vLLM's own config parser and weight loaders get the right values from what we write. None of its
kernels runs. VLLM_PYTHON names an interpreter that has vLLM, which pins its own dependencies.
VLLM_FAMILIES may list the families to try. All of them take about 15 minutes of one core."""

import json
import os
import re
import subprocess
import sys
from fnmatch import fnmatch
from functools import cache
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest
import torch

import nvfp4kit
from nvfp4kit import Recipe
from support import SHARED, needs_shared
from tiny_models import convert, edit_tensors, set_config, stored_tensors

PYTHON = os.environ.get("VLLM_PYTHON", sys.executable)
FINDS_VLLM = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('vllm'))"
CT, MODELOPT = "compressed-tensors", "modelopt"
RECIPES = {
    "fast": "fast",
    "skip": Recipe(skip=["layers.1", "layers.3"]),
    "head": Recipe(pack_head=True),
    "w4a4": Recipe(activations=True, calibration="bundled", calibration_rows=1),
}
# What vLLM 0.36 refuses, as family, recipe and layout.
REFUSED = [
    "gpt_oss/*/[cm]*",  # Its NVFP4 experts have no biases.
    "granitemoehybrid/w4a4/compressed-tensors",  # It does not find the experts' input scales.
    "deepseek_v4/w4a4/modelopt",  # Its class for CPUs, unlike that for GPUs, renames input scales.
    # It builds these heads unquantized, or does not find a tied one under our name.
    *(f"{family}/head/*" for family in ("qwen3_next", "falcon_h1", "deepseek_v4", "kimi_k25")),
]
# vLLM builds no others.
SIZES = {"deepseek_v4": {"head_dim": 512, "index_head_dim": 128, "compress_rate_hca": 128}}
# What the published configs have and vLLM reads, but transformers does not write.
ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
PUBLISHED = {
    "lfm2": {"conv_dim": 128, "block_dim": 128},
    "glm4_moe": {"head_dim": 32},
    "glm4_moe_lite": ROUTING | {"first_k_dense_replace": 1},
    "glm_moe_dsa": ROUTING | {"index_topk_pattern": "FFSF"},
    "deepseek_v3": ROUTING,
    "deepseek_v32": ROUTING,
    "minimax_m2": {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True},
    # With this type, vLLM's class for CPUs maps our keys as its class for NVIDIA's GPUs does.
    "deepseek_v4": {"topk_method": "noaux_tc", "expert_dtype": "fp8"},
    "kimi_k25": {
        "architectures": ["KimiK25ForConditionalGeneration"],
        "text_config": ROUTING,
        "vision_config": {
            "vt_hidden_size": 128,
            "mm_hidden_size": 128,
            "text_hidden_size": 128,
            "vt_intermediate_size": 384,
            "vt_num_attention_heads": 4,
            "vt_num_hidden_layers": 2,
        },
    },
}
# The published keys, where transformers saves others.
NAMES = {
    "gemma3": {r"^vision_tower\.(?!vision_model)": "vision_tower.vision_model."},
    "deepseek_v4": {
        r"^model\.": "", r"head\.hc": "head", "embed_tokens": "embed",
        r"attn\.norm": "attn.kv_norm",
    },
    "kimi_k25": {r"model\.blocks": "model.layers", r"^model\.": "", r"encoder\.patch": "patch"},
}  # fmt: skip


pytestmark = needs_shared


@pytest.fixture(autouse=True)
def needs_vllm():
    if subprocess.run([PYTHON, "-c", FINDS_VLLM]).returncode:
        pytest.skip("needs vLLM, here or in the Python that VLLM_PYTHON names")


@cache
def sweep():
    with mock.patch.object(sys, "path", [*sys.path, str(SHARED / "tools")]):
        return import_module("family_sweep")


@torch.no_grad()
def build(family, folder):
    """A tiny model of the family, under the names and settings that it is published with."""

    def rename(tensors):
        for pattern, name in NAMES.get(family, {}).items():
            for key in list(tensors):
                tensors[re.sub(pattern, name, key)] = tensors.pop(key)

    extras = {family: sweep().EXTRAS.get(family, {}) | SIZES.get(family, {})}
    with mock.patch.dict(sweep().EXTRAS, extras):
        sweep().build(family, folder)
    saved = json.loads((folder / "config.json").read_text())
    for key, x in PUBLISHED.get(family, {}).items():
        set_config(folder, **{key: saved[key] | x if isinstance(x, dict) else x})
    edit_tensors(folder, rename)
    return folder


def faults(jobs):
    """By folder, what is wrong with each that vLLM loads wrongly. A job starts with its source."""
    command = [PYTHON, Path(__file__).with_name("vllm_values.py"), SHARED / "tools"]
    listed = [list(map(str, job)) for job in jobs]
    done = subprocess.run(command, input=json.dumps(listed), capture_output=True, text=True)
    found = dict(json.loads(line) for line in done.stdout.splitlines() if line.startswith('["'))
    folders = (folder for job in listed for folder in job)
    return {x: fault for x in folders if (fault := found.get(x, f"not run: {done.stderr[-300:]}"))}


def outputs(source):
    """Of each recipe, in each layout."""

    def path(recipe, layout):
        return source.parent / recipe / layout

    for name, recipe in RECIPES.items():
        yield convert(source, path(name, CT), recipe=recipe)
        yield convert(source, path(name, MODELOPT), recipe=recipe, layout=MODELOPT)
    yield nvfp4kit.convert(path("fast", CT), path("fast", "dense"), layout="dense")
    packed = (key for key in stored_tensors(path("fast", CT)) if key.endswith(".weight_packed"))
    pins = {x.rpartition(".")[0]: "fp8" for x in packed if ".1." in x and "experts" not in x}
    yield convert(source, path("fp8", CT), recipe=Recipe(pin=pins))
    yield nvfp4kit.convert(path("fp8", CT), path("fp8", MODELOPT), layout=MODELOPT)


@pytest.mark.filterwarnings("ignore:.*(are widened|experts have biases)")
def test_vllm_loads_each_family_with_the_right_values(tmp_path):
    families = os.environ.get("VLLM_FAMILIES", "").split() or sweep().FAMILIES
    sources = (build(family, tmp_path / family / "source") for family in families)
    jobs = [[source, *outputs(source)] for source in sources]

    found = faults(jobs)

    folders = (str(folder) for job in jobs for folder in job)
    refused = {x for x in folders if any(fnmatch(x, f"*/{glob}") for glob in REFUSED)}
    assert {folder: fault for folder, fault in found.items() if folder not in refused} == {}
    assert refused == found.keys()


def test_vllm_loads_a_mix_with_cache_scales_and_the_check_notices_wrong_values(short, tmp_path):
    changes = {"kv_cache_scales": True, "pin": {"layers.0.mlp": "fp8"}}
    mixed = convert(short(), tmp_path / "mixed", recipe=RECIPES["w4a4"].changed(**changes))
    theirs = nvfp4kit.convert(mixed, tmp_path / "theirs", layout=MODELOPT)
    layer = "model.layers.0.mlp.down_proj"
    spoiled = [convert(short(), tmp_path / name) for name in ("lacking", "halved")]
    edit_tensors(spoiled[0], lambda tensors: tensors.pop(f"{layer}.weight_packed"))
    edit_tensors(spoiled[1], lambda tensors: tensors[f"{layer}.weight_global_scale"].mul_(2))

    wrong = f"ValueError: {layer}.weight has other values"
    assert faults([[short(), mixed, theirs, *spoiled]]) == dict.fromkeys(map(str, spoiled), wrong)
