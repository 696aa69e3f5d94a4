"""With a second process on the card, our kernels are preempted in the middle of their work."""

import subprocess
import sys

import pytest
import torch

from nvfp4kit import kernels
from support import needs_gpu, random_weight

RIVAL = """
import torch
x = torch.randn(2048, 2048, device="cuda")
print("running", flush=True)
while True:
    (x @ x).sum().item()
"""


@pytest.fixture(scope="module")
def rival():
    with subprocess.Popen([sys.executable, "-c", RIVAL], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield
        finally:
            process.kill()


def runs_that_differ(work, runs):
    first = work()
    return sum((work() != first).any() for _ in range(runs)).item()


@needs_gpu
def test_attention_keeps_its_bits(rival):
    q, k, v = (torch.randn(4, n, 640, 128, device="cuda").bfloat16() for n in (32, 8, 8))
    assert runs_that_differ(lambda: kernels.attention(q, k, v, causal=True), 10_000) == 0


@needs_gpu
def test_the_matmul_keeps_its_bits(rival):
    x, weight = torch.randn(1024, 4096, device="cuda").bfloat16(), random_weight(4096, 4096, "cuda")
    assert runs_that_differ(lambda: kernels.nvfp4_matmul(x, weight), 5_000) == 0
