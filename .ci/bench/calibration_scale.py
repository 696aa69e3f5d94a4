"""Time `quantize` on the whole of a named shape with random weights, within a cap on GPU memory.

The time includes writing the model's own text and the default scoring, but not making the source.
The cap counts all that the process holds on the card, its CUDA context too.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoTokenizer

import nvfp4kit
from nvfp4kit.bench.random_weights import write_random
from nvfp4kit.bench.shapes import config_of
from nvfp4kit.recipe.schema import Recipe, read_recipe

CONTEXT_BYTES = 0.75e9  # of CUDA, cuBLAS and the loaded kernels, which torch does not count


def run(source: Path, output: Path, recipe: Recipe, cap: float | None) -> dict[str, object]:
    """Prints each stage's time and peak as it ends."""
    stages, peaks = set(), []
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    share = (cap * 1e9 - CONTEXT_BYTES) / torch.cuda.mem_get_info()[1] if cap else 1.0
    torch.cuda.set_per_process_memory_fraction(share)
    began = last = time.perf_counter()

    def end_stage(name: str) -> None:
        nonlocal last
        if name not in stages:
            stages.add(name)
            torch.cuda.synchronize()
            peaks.append(torch.cuda.max_memory_allocated() / 1e9)
            torch.cuda.reset_peak_memory_stats()
            seconds, last = time.perf_counter() - last, time.perf_counter()
            print(f"{seconds:6.1f} s {peaks[-1]:5.1f} GB  {name}", flush=True)

    def progress(stage: str, done: int, total: int) -> None:
        end_stage(f"before {stage}")
        if done >= total:
            end_stage(stage)

    report = nvfp4kit.quantize(source, output, recipe=recipe, overwrite=True, progress=progress)
    end_stage("after")
    return {
        "rows": report.calibration.rows, "cap_gb": cap, "seconds": round(last - began, 1),
        "peak_gb": round(max(peaks), 1), "estimated_gb": round(report.needs.memory / 1e9, 1),
        "estimated_seconds": report.needs.seconds,
        "kl": report.scores.kl if report.scores else report.not_scored,
    }  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape")
    parser.add_argument("tokenizer", help="any model's folder")
    parser.add_argument("--recipe", default="calibrated")
    parser.add_argument("--gb", type=float, nargs="+", default=[None], help="caps, a run each")
    parser.add_argument("--blocks", type=int, help="fewer than the shape has")
    parser.add_argument("--text", help="in place of the model's own")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--steps", type=int)
    given = parser.parse_args()
    config, device = config_of(given.shape), torch.device("cuda", 0)
    config.num_hidden_layers = given.blocks or config.num_hidden_layers
    recipe = read_recipe(given.recipe).changed(
        calibration=given.text, calibration_rows=given.rows, steps=given.steps
    )
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "source")
        write_random(config, source, device, packed=False)
        AutoTokenizer.from_pretrained(given.tokenizer).save_pretrained(source)
        asked = {"shape": given.shape, "recipe": given.recipe, "blocks": config.num_hidden_layers}
        for cap in given.gb:
            print(json.dumps(asked | run(source, Path(scratch, "out"), recipe, cap)), flush=True)


if __name__ == "__main__":
    main()
