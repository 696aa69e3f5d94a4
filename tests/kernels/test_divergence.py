import pytest
import torch

from nvfp4kit.kernels.divergence import divergence, divergence_torch


@pytest.mark.parametrize("length", [3, 50257])
def test_it_agrees_with_its_twin_and_is_zero_against_itself(length, device):
    truth = 4 * torch.randn(40, length, device=device) - 100
    guess = truth + torch.randn_like(truth)
    truth[:, 1] = guess[:, 1] = -torch.inf
    torch.testing.assert_close(
        divergence(guess, truth), divergence_torch(guess, truth), atol=2e-5, rtol=1e-6
    )
    assert divergence(truth, truth)[:, 2:].tolist() == [[0, 1]] * 40
    guess[7, 2] = torch.nan
    assert divergence(guess, truth)[:, 2].isnan().nonzero().tolist() == [[7]]
