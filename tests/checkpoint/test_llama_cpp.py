"""llama.cpp's own converter keeps our weights packed, and llama.cpp gets our perplexity from them.

LLAMA_CPP names a checkout of llama.cpp, for its converter. `llama-perplexity` must be on the PATH.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers

import nvfp4kit
from nvfp4kit import Recipe
from tiny_models import convert

CONVERTER = Path(os.environ.get("LLAMA_CPP", ""), "convert_hf_to_gguf.py")
TEXT = Path(nvfp4kit.__file__).parent / "data" / "sample.txt"
WINDOW, WINDOWS = 256, 2

pytestmark = pytest.mark.skipif(
    not (CONVERTER.exists() and shutil.which("llama-perplexity")),
    reason="needs llama.cpp: a checkout that LLAMA_CPP names, and llama-perplexity on the PATH",
)


def output_of(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-1000:]
    return done.stdout + done.stderr


def to_gguf(folder, gguf):
    """Returns how many layers stayed packed."""
    log = output_of(sys.executable, CONVERTER, folder, "--outfile", gguf, "--outtype", "bf16")
    return log.count("quantization NVFP4")


def their_perplexity(gguf, text=TEXT, window=WINDOW, windows=WINDOWS):
    sizes = "-c", window, "-b", window, "--chunks", windows, "-t", 1, "--no-warmup"
    log = output_of("llama-perplexity", "-m", gguf, "-f", text, *sizes)
    return float(re.search(r"PPL = ([\d.]+)", log)[1])


@torch.no_grad()
def our_perplexity(folder, text=TEXT, window=WINDOW, windows=WINDOWS):
    """As llama.cpp scores: the second half of each window, with inputs that are not in NVFP4."""
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(text.read_text()[:50_000]).input_ids
    rows = torch.tensor(tokens[: window * windows]).view(windows, window)
    model, half = nvfp4kit.load(folder, "cpu", "float32", quantize_activations=False), window // 2
    losses = [F.cross_entropy(model(x[None]).logits[0, half:-1], x[half + 1 :]) for x in rows]
    return torch.stack(losses).mean().exp().item()


@pytest.mark.parametrize("has_fp8", [False, True])
def test_llama_cpp_runs_our_checkpoint_packed(has_fp8, smollm, tmp_path):
    source, ours = smollm
    folder = ours
    if has_fp8:  # The converter takes no FP8 layer in the layout of compressed-tensors.
        ours = convert(source, tmp_path / "ours", recipe=Recipe(pin={"layers.11.mlp": "fp8"}))
        with pytest.warns(UserWarning, match="3 FP8 layers are widened"):
            folder = nvfp4kit.convert(ours, tmp_path / "modelopt", layout="modelopt")

    assert to_gguf(folder, tmp_path / "model.gguf") == nvfp4kit.inspect(ours).nvfp4_layers
    assert their_perplexity(tmp_path / "model.gguf") == pytest.approx(our_perplexity(ours), 0.01)
