import pytest
import torch

from nvfp4kit import NVFP4KitError, kernels
from support import assert_rows_alone_match


def activations(dtype, device, width=2096):
    x = torch.randn(37, width) * torch.logspace(-5, 3, 37)[:, None]
    x[5] = 0
    return x.to(device, dtype)


@pytest.mark.parametrize("scale", [2.0, 37.3])
def test_nvfp4_rounding_has_the_bits_of_its_twin_in_any_batch(scale, dtype, device):
    x, scale = activations(dtype, device), torch.tensor([scale], device=device)
    assert torch.equal(kernels.round_to_nvfp4(x, scale), kernels.round_to_nvfp4_torch(x, scale))
    assert_rows_alone_match(lambda rows: kernels.round_to_nvfp4(rows, scale), x)


@pytest.mark.parametrize("scale", [None, 0.3])
def test_fp8_rounding_has_the_bits_of_its_twin_in_any_batch(scale, dtype, device):
    x, scale = activations(dtype, device, 2099), scale and torch.tensor([scale], device=device)
    assert torch.equal(kernels.round_to_fp8(x, scale), kernels.round_to_fp8_torch(x, scale))
    assert_rows_alone_match(lambda rows: kernels.round_to_fp8(rows, scale), x)


def test_nvfp4_rounding_is_what_compressed_tensors_simulates():
    quantization = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

    arguments = quantization.preset_name_to_scheme("NVFP4", ["Linear"]).input_activations
    x, scale = torch.randn(1, 64, 256), torch.tensor([256.0])
    scales, zeros = compute_dynamic_scales_and_zp(x, arguments, torch.nn.Identity(), scale)
    wanted = quantization.fake_quantize(x, scales, zeros, arguments, global_scale=scale)
    assert torch.equal(kernels.round_to_nvfp4(x, scale), wanted)


def test_gradients_pass_through_and_nan_is_not_hidden(device):
    x, scale = torch.randn(2, 3, 32, device=device), torch.ones(1, device=device)
    x[0, 0, 3] = torch.nan
    for y in (kernels.round_to_nvfp4(x.requires_grad_(), scale), kernels.round_to_fp8(x)):
        assert y[0, 0, 3].isnan() and not y[1].isnan().any()
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], torch.ones_like(x))
    assert kernels.round_to_nvfp4(x[:0], scale).shape == (0, 3, 32)
    with pytest.raises(NVFP4KitError, match="not of 31"):
        kernels.round_to_nvfp4(x[..., 1:], scale)
