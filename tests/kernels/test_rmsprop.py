import pytest
import torch

from nvfp4kit.kernels.rmsprop import LATENT_LIMIT, LATENT_STEPS, step_codes, step_codes_torch


def state(shape, dtype, device):
    latent = torch.randint(-LATENT_LIMIT, LATENT_LIMIT, shape, dtype=torch.int16, device=device)
    square = torch.zeros(*shape[:2], 1, device=device)
    return [latent, square, torch.empty(shape, dtype=dtype, device=device)]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1, 1, 16), (70, 37, 16)])
def test_the_kernel_steps_as_its_twin_does(shape, dtype):
    ours = state(shape, dtype, "cuda")
    wanted, scales = [x.clone() for x in ours], torch.rand_like(ours[1]).to(dtype)
    for _ in range(3):
        gradient, dither = torch.randn_like(ours[2]), torch.rand(shape, device="cuda")
        gradient[1::5] = 0
        step_codes(*ours, gradient, scales, dither.clone(), 0.05, 0.02)
        step_codes_torch(*wanted, gradient, scales, dither, 0.05, 0.02)
    assert (ours[0] - wanted[0]).abs().max() <= 1
    torch.testing.assert_close(ours[1], wanted[1])
    assert (ours[2] == wanted[2]).float().mean() > 0.999


@pytest.mark.parametrize(("rms", "wanted"), [(1.0, 0.2), (4.0, 0.05), (1e-4, 20.0)])
def test_moves_fall_with_the_curvature_and_small_ones_are_kept_on_average(rms, wanted, device):
    latent, square, weight = state((200, 20, 16), torch.float32, device)
    given = torch.full_like(weight, rms), torch.ones_like(square), torch.rand_like(weight)
    step_codes(latent.zero_(), square.fill_(rms**2), weight, *given, 0.2 / LATENT_STEPS, 1.0)
    assert latent.float().mean().item() == pytest.approx(-wanted, abs=0.005)
