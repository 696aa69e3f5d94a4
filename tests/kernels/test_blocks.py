import pytest
import torch

from nvfp4kit.kernels.activations import TWINS, activation, activation_torch
from nvfp4kit.kernels.blocks import (
    gated_silu,
    gated_silu_torch,
    rotate_and_store,
    rotate_and_store_torch,
)


@pytest.mark.parametrize("name", TWINS)
def test_activations_match_torch_wherever_an_element_lies(name, device, dtype):
    x = (torch.randn(100_003, device=device) * 4).to(dtype)
    x[:4] = torch.tensor([0, 100, -100, torch.nan])
    whole = activation(x, name)
    torch.testing.assert_close(whole, activation_torch(x, name), equal_nan=True)
    for size in (1, 7, 33):
        pieces = [activation(piece, name) for piece in x[4:1000].split(size)]
        assert torch.equal(torch.cat(pieces), whole[4:1000])


def test_gated_silu_has_the_bits_of_its_separate_steps(device, dtype):
    x = torch.randn(5, 2 * 1100, device=device).to(dtype)
    assert torch.equal(gated_silu(x), gated_silu_torch(x))


@pytest.mark.parametrize("depth", [24, 128])
def test_rotating_and_storing_has_the_bits_of_its_separate_steps(depth, device, dtype):
    q, k, v = torch.randn(6, 10, depth, device=device).to(dtype).split([6, 2, 2], 1)
    angles = torch.randn(2, 6, depth, device=device).to(dtype)
    slots = torch.tensor([[0, 1, 2], [13, 14, 15]], device=device)
    ours, twins = q.new_zeros(2, 2, 3, 2, 16, depth)[:, :, 1:]
    found = rotate_and_store(q, k, v, angles, slots, ours)
    assert torch.equal(found, rotate_and_store_torch(q, k, v, angles, slots, twins))
    assert torch.equal(ours, twins)
