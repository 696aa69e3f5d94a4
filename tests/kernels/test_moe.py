import pytest
import torch

from nvfp4kit.kernels import moe
from support import assert_rounded, random_weight


def stack_of(count, n, k, device):
    weight = random_weight(count * n, k, device)
    return moe.Stack(
        weight.code_tiles, weight.scale_tiles, 999 + 999 * torch.rand(count, 2, device=device)
    )


@pytest.mark.parametrize(("count", "n", "k"), [(32, 1536, 2048), (5, 96, 208)])
def test_a_pair_is_right_and_the_same_whoever_shares_its_expert(count, n, k, dtype, device):
    count, tokens = (count, 700) if device == "cuda" else (min(count, 6), 40)
    stack, x = stack_of(count, n, k, device), torch.randn(tokens, k, device=device).to(dtype)
    choices = torch.rand(tokens, count - 1, device=device).topk(3).indices  # One stays idle.
    together = moe.grouped_matmul(x, stack, choices)
    assert_rounded(together, moe.grouped_matmul_torch(x.float(), stack, choices).double())
    for rows in (1, 2, 9, 30, 200):
        assert torch.equal(
            moe.grouped_matmul(x[-rows:], stack, choices[-rows:]), together[-3 * rows :]
        )
    assert torch.equal(moe.grouped_matmul(x.repeat_interleave(3, 0), stack, choices), together)
    assert all(torch.equal(moe.grouped_matmul(x, stack, choices), together) for _ in range(20))
    assert moe.grouped_matmul(x[:0], stack, choices[:0]).shape == (0, n)


def test_gradients_reach_the_tokens_and_the_router(device):
    stack, x = stack_of(4, 32, 48, device), torch.randn(7, 48, device=device, requires_grad=True)
    logits = torch.randn(7, 4, device=device, requires_grad=True)
    shares, choices = moe.route(logits, 2, True, torch.float32)
    ours = moe.combine(moe.grouped_matmul(x, stack, choices), shares)
    shares = logits.gather(1, choices).softmax(1)
    twin = moe.combine_torch(moe.grouped_matmul_torch(x, stack, choices), shares)
    torch.testing.assert_close(ours, twin)
    gradients = (torch.autograd.grad(y.square().sum(), (x, logits)) for y in (ours, twin))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("normalized", [False, True])
def test_routing_takes_the_likeliest_and_the_first_of_a_tie(normalized, dtype, device):
    logits = torch.randint(-6, 6, (50, 60), device=device).to(dtype) / 4
    shares, choices = moe.route(logits, 6, normalized, torch.float32)
    wanted, picked = moe.route_torch(logits, 6, normalized)
    assert torch.equal(choices, picked)
    torch.testing.assert_close(shares, wanted)
    assert torch.equal(moe.route(logits[7:8], 6, normalized, torch.float32)[0], shares[7:8])
