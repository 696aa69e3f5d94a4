"""Time and score a recipe beside llm-compressor's GPTQ, as whole processes on the CPU.

usage: calibration_peers.py PEER_PYTHON MODEL calibrated|w4a4 CALIBRATION_TEXT SCORED_TEXT

PEER_PYTHON is an interpreter that has llmcompressor. Both calibrate on 64 rows of 512 tokens, and
are scored on the first 16 windows.
"""

import json
import sys
import tempfile
from pathlib import Path

from conversion_peers import measure

import nvfp4kit

PRESETS = {"calibrated": "NVFP4A16", "w4a4": "NVFP4"}

if __name__ == "__main__":
    peer_python, model, recipe, text, scored = sys.argv[1:]
    ours = [
        sys.executable,
        "-m",
        "nvfp4kit_cli",
        "quantize",
        model,
        "--bits",
        "4.5",
        "--recipe",
        recipe,
        "--no-eval",
    ]
    ours += ["--device", "cpu", "--calibration", text, "--calibration-rows", "64", "-o"]
    peer = [peer_python, Path(__file__).with_name("peer_gptq.py"), model, text, PRESETS[recipe]]
    for name, command in {recipe: ours, "llm-compressor": peer}.items():
        with tempfile.TemporaryDirectory() as scratch:
            found = measure(*command, output := Path(scratch, "out"))
            scores = nvfp4kit.evaluate(output, model, data=scored, windows=16, device="cpu")
        print(
            json.dumps({"name": name, **found, "perplexity": scores.perplexity, "kl": scores.kl}),
            flush=True,
        )
