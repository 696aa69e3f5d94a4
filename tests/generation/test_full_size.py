"""Seeded random schedules on whole models of real shapes, where the kernels take other tiles."""

import random

import pytest
import torch

import nvfp4kit
from nvfp4kit.bench.random_weights import write_random
from nvfp4kit.bench.shapes import config_of
from nvfp4kit.generation.program import program_of
from support import needs_gpu


@needs_gpu
@torch.no_grad()
def test_random_schedules_keep_the_bits_of_llama_8b(tmp_path):
    if torch.cuda.mem_get_info()[0] < 12e9:
        pytest.skip("needs 12 GB on the GPU")
    write_random(config_of("llama-3.1-8b"), tmp_path, torch.device("cuda"), packed=True)
    model = nvfp4kit.load(tmp_path, "cuda")
    page_bytes = sum(layer.page_bytes for layer in program_of(model).layers)
    for seed, draft in enumerate([None, "ngram", None]):
        chance = random.Random(seed)
        stem = [chance.randrange(8) for _ in range(1500)]
        prompts = [
            [*stem[: chance.choice([1, 127, 128, 600, 1500])], chance.randrange(100_000)]
            for _ in range(24)
        ]
        done = nvfp4kit.generate(
            model, prompts, stop_tokens=(), return_logits=True, draft=draft,
            max_new_tokens=[chance.randint(1, 24) for _ in prompts],
            temperature=[chance.choice([0, 0.7]) for _ in prompts],
            max_batch_size=chance.randint(3, 24),
            max_cache_bytes=page_bytes * chance.randint(14, 40),
        )  # fmt: skip
        for prompt, completion in zip(prompts, done, strict=True):
            ids = torch.tensor([prompt + completion.tokens[:-1]], device="cuda")
            alone = model(ids, logits_to_keep=len(completion.tokens)).logits[0]
            assert torch.equal(completion.logits, alone), (seed, len(prompt))
