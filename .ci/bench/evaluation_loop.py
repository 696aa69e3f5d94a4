"""Time `evaluate` beside a plain transformers loop that finds only the two perplexities.

usage: evaluation_loop.py MODEL CHECKPOINT TEXT WINDOWS

Both times include loading and tokenizing. The loop's second model is the source again, in FP32,
which costs what the checkpoint's decoded weights would. Each runs once before on one window.
"""

import json
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import nvfp4kit

source, checkpoint, text, count = sys.argv[1:]
device = "cuda" if torch.cuda.is_available() else "cpu"


@torch.no_grad()
def loop(windows: int) -> None:
    content = Path(text).read_text(encoding="utf-8")[: 8 * 1024 * windows]
    ids = AutoTokenizer.from_pretrained(source)(
        content, return_tensors="pt", verbose=False
    ).input_ids
    for _ in range(2):
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).to(device)
        for row in ids.to(device).split(1024, 1)[:windows]:
            model(row, labels=row, use_cache=False).loss.item()


def ours(windows: int) -> None:
    nvfp4kit.evaluate(checkpoint, source, data=text, windows=windows)


seconds = {}
for run in (loop, ours):
    run(1)
    began = time.perf_counter()
    run(int(count))
    seconds[run.__name__] = round(time.perf_counter() - began, 2)
print(json.dumps(seconds))
