"""The time from starting `nvfp4kit generate` to its first token, beside that of importing torch and
transformers' class for the same model.

usage: startup.py CHECKPOINT [RUNS] [OPTION OF generate]...

The two take turns, after one run of each that fills the caches. Figures are medians in seconds.
CPU time is the one to read on a busy machine.
"""

import json
import sys
import time
from pathlib import Path
from statistics import median
from subprocess import PIPE, Popen

import psutil


def until_output(*arguments: str) -> tuple[float, float]:
    start = time.perf_counter()
    with Popen([sys.executable, *arguments], stdout=PIPE, stderr=PIPE) as child:
        if not child.stdout.read(1):
            sys.exit(f"{arguments} printed nothing: {child.stderr.read().decode()}")
        times = time.perf_counter() - start, sum(psutil.Process(child.pid).cpu_times()[:4])
        child.communicate()
    return times


if __name__ == "__main__":
    checkpoint, runs = sys.argv[1], int((sys.argv[2:] or [5])[0])
    name = json.loads(Path(checkpoint, "config.json").read_bytes())["architectures"][0]
    imports = "-c", f"import torch; from transformers import {name}; print(flush=True)"
    prompt = "One, two, three,", "--max-new-tokens", "2"
    generate = "-m", "nvfp4kit_cli", "generate", checkpoint, *prompt, *sys.argv[3:]
    pairs = [(until_output(*imports), until_output(*generate)) for _ in range(runs + 1)][1:]
    for column, clock in enumerate(("wall", "CPU")):
        theirs, ours = (median(pair[side][column] for pair in pairs) for side in (0, 1))
        print(f"{clock}: imports {theirs:.2f}, first token {ours:.2f}, {ours / theirs:.2f}x")
