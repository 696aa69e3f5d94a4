"""The KL of a checkpoint's prediction after a one-token prompt, over seeded random tokens.

usage: first_token.py SOURCE CHECKPOINT [TOKENS]

Half of the tokens are among the 3,000 with the lowest ids, which are the most frequent.
"""

import json
import sys

import torch
from transformers import AutoModelForCausalLM

import nvfp4kit

if __name__ == "__main__":
    source, checkpoint, count = *sys.argv[1:3], int((sys.argv[3:] or [1024])[0])
    model = nvfp4kit.load(checkpoint, dtype="float32")
    generator = torch.Generator().manual_seed(5)
    ids = torch.randint(model.config.vocab_size, (count, 1), generator=generator).to(model.device)
    ids[: count // 2] %= 3000
    reference = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).to(model.device)
    with torch.no_grad():
        guess, truth = (m(ids).logits[:, 0].log_softmax(-1) for m in (model, reference))
    kl = (truth.exp() * (truth - guess)).sum(-1)
    figures = {"mean": kl.mean(), "p99": kl.quantile(0.99), "worst": kl.max()}
    print(json.dumps({name: round(value.item(), 3) for name, value in figures.items()}))
