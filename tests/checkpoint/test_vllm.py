"""vLLM's own config parser and weight loaders accept what we write. None of its kernels runs."""

import os
import subprocess
import sys

import pytest

from nvfp4kit import Recipe
from support import SHARED, needs_shared
from tiny_models import convert, edit_tensors

# vLLM pins its own dependencies, so it may live in another environment.
PYTHON = os.environ.get("VLLM_PYTHON", sys.executable)
FINDS_VLLM = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('vllm'))"
W4A4 = Recipe(method="gptq", calibration_rows=1, activations=True, kv_cache_scales=True)
MIXED = Recipe(pin={"layers.0.mlp": "fp8"})


@needs_shared
def test_vllm_loads_our_outputs_and_not_a_spoiled_one(short, tmp_path):
    if subprocess.run([PYTHON, "-c", FINDS_VLLM]).returncode:
        pytest.skip("needs vLLM, here or in the Python that VLLM_PYTHON names")
    folders = [convert(short(), tmp_path / "mixed", recipe=MIXED)]
    for layout in ("compressed-tensors", "modelopt"):
        for family, recipe in (("llama", "fast"), ("llama", W4A4), ("qwen3_moe", "fast")):
            output = tmp_path / f"{len(folders)}-{family}-{layout}"
            folders.append(convert(short(family), output, recipe=recipe, layout=layout))
    spoiled = convert(short(), tmp_path / "spoiled")
    edit_tensors(spoiled, lambda tensors: tensors.pop("model.layers.0.mlp.down_proj.weight_scale"))

    command = [PYTHON, SHARED / "tools" / "vllm_load_check.py", *folders, spoiled]
    done = subprocess.run(command, capture_output=True, text=True)

    for folder in folders:
        assert f"ACCEPTED {folder} " in done.stdout, done.stdout + done.stderr
    assert f"REJECTED {spoiled}" in done.stdout
