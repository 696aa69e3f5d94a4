"""Time converting a 1B BF16 model on the CPU, as whole processes, beside llm-compressor.

usage: conversion_peers.py PEER_PYTHON OUTPUT.json

PEER_PYTHON is an interpreter that has llmcompressor. The models have Llama-3.2-1B's shape and
random weights, and need about 30 GB in the temporary folder.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PEER = """
import sys
from llmcompressor import model_free_ptq
model_free_ptq(*sys.argv[1:], scheme="NVFP4A16", ignore=["lm_head", "re:.*embed.*"], device="cpu")
"""
BUILD = """
import sys, torch, transformers
from pathlib import Path
from nvfp4kit.bench.shapes import config_of
from nvfp4kit.checkpoint.shards import Entry
from nvfp4kit.checkpoint.writer import ShardWriter
config, folder = config_of("llama-3.2-1b"), Path(sys.argv[1])
config.update({"num_hidden_layers": int(sys.argv[2]), "architectures": ["LlamaForCausalLM"]})
config.save_pretrained(folder)
with torch.device("meta"):
    model = transformers.LlamaForCausalLM(config)
shapes = {key: tuple(parameter.shape) for key, parameter in model.named_parameters()}
writer = ShardWriter(folder, {k: Entry(torch.bfloat16, s) for k, s in shapes.items()})
values = {shape: (torch.randn(shape) * 0.02).bfloat16() for shape in set(shapes.values())}
for key, shape in shapes.items():
    writer.append(key, values[shape])
"""


def measure(*command: object) -> dict[str, float]:
    os.sync()
    began = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command[0]} failed")
    seconds = time.perf_counter() - began
    return {"seconds": round(seconds, 1), "peak_gb": round(usage.ru_maxrss * 1024 / 1e9, 2)}


if __name__ == "__main__":
    peer_python, output = sys.argv[1:]
    results = {}
    for layers in (16, 160):
        with tempfile.TemporaryDirectory() as scratch:
            source, target = Path(scratch, "source"), Path(scratch, "target")
            subprocess.run([sys.executable, "-c", BUILD, source, str(layers)], check=True)
            ours = [sys.executable, "-m", "nvfp4kit_cli", "quantize", source, "-o", target]
            ours += ["--device", "cpu", "--no-eval", "--recipe"]
            commands = {"fast": [*ours, "fast"]}
            if layers == 16:
                # The first run also compiles the kernel, if its cache is empty.
                commands = {"first run": commands["fast"], **commands, "rtn": [*ours, "rtn"]}
                commands["llm-compressor"] = [peer_python, "-c", PEER, source, target]
            for name, command in commands.items():
                results[f"{name}, {layers} layers"] = found = measure(*command)
                print(name, layers, found)
                shutil.rmtree(target)
    Path(output).write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
