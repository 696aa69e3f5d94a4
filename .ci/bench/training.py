"""A LoRA step on packed weights beside one on BF16 weights, and the calls around training.

usage: training.py [SHAPE] [TOKENS] [LAYERS]

The weights are random. A step is a forward pass, a backward pass with gradient checkpointing, and
AdamW, for rank 16 on all linear layers. It is timed plainly and under autocast, as Trainer runs it.
"""

import copy
import gc
import json
import sys
import warnings
from functools import partial

import peft
import torch
from transformers import AutoModelForCausalLM

import nvfp4kit
from nvfp4kit.bench.shapes import config_of
from nvfp4kit.bench.timing import seconds

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
timed = partial(seconds, device=DEVICE)


def report(name: str, **figures: float) -> None:
    print(json.dumps({"name": name} | {k: round(x, 3) for k, x in figures.items()}), flush=True)


def step(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, ids: torch.Tensor, autocast: bool
) -> None:
    with torch.autocast(DEVICE.type, torch.bfloat16, autocast):
        loss = model(ids, labels=ids, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def train(name: str, model: torch.nn.Module, tokens: int, others: int = 0) -> peft.PeftModel:
    """`others` is the memory that other models hold."""
    model.gradient_checkpointing_enable()
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).train()
    learned = [x for x in tuned.parameters() if x.requires_grad]
    optimizer = torch.optim.AdamW(learned, 1e-4, fused=True)
    ids = torch.randint(model.config.vocab_size, (1, tokens), device=DEVICE)
    for autocast in (False, True):
        run = partial(step, tuned, optimizer, ids, autocast)
        run()
        gc.collect()
        if DEVICE.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        figures = {"seconds": timed(run, runs=4)}
        if DEVICE.type == "cuda":
            figures["peak_gb"] = (torch.cuda.max_memory_allocated() - others) / 1e9
        report(name + ", autocast" * autocast, **figures)
    return tuned


def main(shape: str = "llama-3.1-8b", tokens: str = "2048", layers: str = "") -> None:
    config = config_of(shape)
    config.num_hidden_layers = int(layers or config.num_hidden_layers)
    with DEVICE:
        dense = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    held = torch.cuda.memory_allocated() if DEVICE.type == "cuda" else 0
    packed = copy.deepcopy(dense)
    report("quantize_model", seconds=timed(lambda: nvfp4kit.quantize_model(packed, "fast")))
    update = lambda: nvfp4kit.update_weights(packed, dense.named_parameters())  # noqa: E731
    report("update_weights", first=timed(update), seconds=timed(update, runs=3))
    tuned = train("LoRA on NVFP4", packed, int(tokens), held)
    report("merge_and_unload", seconds=timed(tuned.merge_and_unload))
    tuned = packed = None
    gc.collect()
    train("LoRA on BF16", dense, int(tokens))


if __name__ == "__main__":
    warnings.simplefilter("ignore", FutureWarning)
    main(*sys.argv[1:])
