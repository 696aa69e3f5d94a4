"""Time a recipe on a few blocks of a named shape with random weights, and project the whole model.

usage: calibration_scale.py SHAPE RECIPE BLOCKS TOKENIZER TEXT [ROWS [STEPS]]

Each stage's time is taken as proportional to the number of blocks. That overstates it, since the
embedding and the head are counted with them. TOKENIZER is any model's folder, and a TEXT of - is
the recipe's own.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoTokenizer

import nvfp4kit
from nvfp4kit.bench.random_weights import write_random
from nvfp4kit.bench.shapes import config_of
from nvfp4kit.recipe.schema import read_recipe

if __name__ == "__main__":
    shape, name, blocks, tokenizer, text, *counts = sys.argv[1:]
    config, device = config_of(shape), torch.device("cuda")
    whole, config.num_hidden_layers = config.num_hidden_layers, int(blocks)
    keys = dict(zip(("calibration_rows", "steps"), map(int, counts), strict=False))
    recipe = read_recipe(name).changed(calibration=None if text == "-" else text, **keys)
    stages, begun, last = {}, set(), time.perf_counter()

    def progress(stage: str, done: int, total: int) -> None:
        global last
        torch.cuda.synchronize()
        spent_on = stage if stage in begun else "Setting up"
        stages[spent_on] = stages.get(spent_on, 0) - last + (last := time.perf_counter())
        begun.add(stage)

    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "source")
        write_random(config, source, device, packed=False)
        AutoTokenizer.from_pretrained(tokenizer).save_pretrained(source)
        torch.cuda.reset_peak_memory_stats()
        last = time.perf_counter()
        report = nvfp4kit.quantize(
            source, Path(scratch, "out"), recipe=recipe, evaluate=False, progress=progress
        )
        progress("Writing", 1, 1)
    print(json.dumps({
        "shape": shape, "recipe": name, "blocks": int(blocks), "rows": report.calibration.rows,
        "seconds": {stage: round(seconds, 1) for stage, seconds in stages.items()},
        "projected_minutes": round(sum(stages.values()) * whole / int(blocks) / 60, 1),
        "peak_gb": round(torch.cuda.max_memory_allocated() / 1e9, 1),
        "estimated_gb": round(report.needs.memory / 1e9, 1),
    }))  # fmt: skip
