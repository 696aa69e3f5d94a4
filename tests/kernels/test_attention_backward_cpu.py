"""The CPU kernel for attention's gradients, against those of the twin."""

import pytest
import torch

from nvfp4kit import kernels


def gradients(attention, inputs, dy, causal):
    inputs = [x.detach().requires_grad_() for x in inputs]
    return torch.autograd.grad(attention(*inputs, causal=causal, scale=0.2), inputs, dy)


@pytest.mark.parametrize("seed", range(12))
def test_gradients_match_the_twin_on_any_number_of_threads(seed, monkeypatch):
    monkeypatch.setattr("nvfp4kit.kernels.attend_backward.LEAST_CPU_QUERIES", 1)
    torch.manual_seed(seed)
    sizes = (int(torch.randint(1, top, ())) for top in (3, 4, 5, 300, 90))
    batch, key_heads, group, length, depth = sizes
    heads = key_heads * group, key_heads * group, key_heads, key_heads
    dy, *inputs = (torch.randn(batch, length, n, depth).transpose(1, 2) for n in heads)
    causal, threads = seed % 3 > 0, torch.get_num_threads()
    ours = gradients(kernels.attention, inputs, dy, causal)
    twin = gradients(kernels.attention_torch, inputs, dy, causal)
    torch.testing.assert_close(ours, twin, atol=5e-5, rtol=1e-4)
    try:
        torch.set_num_threads(threads % 2 + 1)
        assert all(map(torch.equal, ours, gradients(kernels.attention, inputs, dy, causal)))
    finally:
        torch.set_num_threads(threads)
