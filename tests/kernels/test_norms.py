import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from nvfp4kit import NVFP4KitError, kernels
from support import assert_rows_alone_match, needs_gpu

SIZES = [128, 256, 338, 507, 512, 1024]


@pytest.fixture(params=["layer_norm", "rms_norm"])
def pair(request):
    return getattr(kernels, request.param), getattr(kernels, f"{request.param}_torch")


@pytest.mark.parametrize("length", [1, 9, 128, 577, 4096, 40_000])
def test_rows_match_the_twin_and_themselves_alone(length, pair, device, dtype):
    ours, twin = pair
    x, weight = (torch.randn(s, device=device).to(dtype) + 1 for s in ((37, length), (length,)))
    torch.testing.assert_close(ours(x, weight), twin(x, weight))
    assert_rows_alone_match(lambda rows: ours(rows, weight), x)


@pytest.mark.parametrize("length", [577, 4096, 40_000])
def test_a_fused_residual_gives_the_bits_of_a_separate_add(length, pair, device, dtype):
    ours, twin = pair
    x, residual = torch.randn(2, 3, 5, length, device=device).to(dtype)
    y, total = ours(x, residual=residual)
    assert torch.equal(total, x + residual)
    assert torch.equal(y, ours(x + residual))
    torch.testing.assert_close((y, total), twin(x, residual=residual))


def test_bias_offset_strides_and_empty_batches(device):
    x, weight, bias = (torch.randn(s, device=device) for s in ((6, 100, 3), (200,), (100,)))
    x, weight = x.mT, weight[::2]
    torch.testing.assert_close(
        kernels.layer_norm(x, weight, bias), F.layer_norm(x, (100,), weight, bias)
    )
    torch.testing.assert_close(
        kernels.rms_norm(x.bfloat16(), weight, offset=1),
        F.rms_norm(x.bfloat16().float(), (100,), weight + 1, 1e-6).bfloat16(),
    )
    assert kernels.layer_norm(x[:0], weight, bias).shape == (0, 3, 100)


def test_a_large_mean_does_not_swamp_the_variance(device):
    x = torch.randn(4, 4096, device=device) + 1000
    exact = F.layer_norm(x.double(), (4096,)).float()
    torch.testing.assert_close(kernels.layer_norm(x), exact, rtol=0, atol=5e-4)


def assert_mixes_like_torch_on_a_cpu(batch, size, device):
    x, gamma, beta = torch.randn(batch, size, size, device=device), *torch.randn(2, size)
    ours = kernels.token_mixing(x, gamma.to(device), beta.to(device))
    for given_part, our_part in zip(x.split(64), ours.split(64), strict=True):
        wanted = F.layer_norm((given_part + given_part.mT).cpu(), (size,), gamma, beta, 1e-7)
        # The same test as np.allclose, which is too slow for the largest cases.
        assert torch.allclose(wanted.to(device), our_part, rtol=1e-5, atol=1e-6)
    assert np.allclose(wanted[-1], ours[-1].cpu(), atol=1e-6)


@pytest.mark.parametrize("size", SIZES)
def test_token_mixing_matches_torch(size, device):
    assert_mixes_like_torch_on_a_cpu(3, size, device)


@needs_gpu
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("batch", [1, 45, 256, 512, 1024])
def test_token_mixing_matches_torch_on_the_full_grid(batch, size):
    assert_mixes_like_torch_on_a_cpu(batch, size, "cuda")


@pytest.mark.parametrize("size", [1, 5, 77, 2100])
def test_the_token_mixing_module_is_right_and_invariant(size, device, dtype):
    x = torch.randn(3, size, size, device=device).to(dtype)
    module = kernels.TokenMixing(size, device=device, dtype=dtype).requires_grad_(False)
    torch.testing.assert_close(module(x), kernels.token_mixing_torch(x, module.gamma, module.beta))
    assert_rows_alone_match(module, x)
    assert module(x[:0]).shape == (0, size, size)


@given(st.integers(1, 5), st.integers(1, 70))
def test_token_mixing_is_right_at_any_small_size(batch, size):
    x, (gamma, beta) = torch.randn(batch, size, size), torch.randn(2, size)
    wanted = kernels.token_mixing_torch(x, gamma, beta)
    torch.testing.assert_close(kernels.token_mixing(x, gamma, beta), wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("size", [3, 18, 67])
def test_a_large_batch_of_small_squares_mixes_as_its_parts_do(size, device, dtype):
    """On the CPU a large output is written past the caches, and a small one is not."""
    x = torch.randn(5_000_000 // size**2, size, size, device=device).to(dtype)
    x[1, -1, -1] = torch.nan
    gamma, beta = torch.randn(2, size, device=device)
    whole = kernels.token_mixing(x, gamma, beta)
    parts = torch.cat([kernels.token_mixing(part, gamma, beta) for part in x.chunk(7)])
    torch.testing.assert_close(whole, parts, rtol=0, atol=0, equal_nan=True)
    assert whole.isnan().sum() == size


def test_wrong_shapes_are_named():
    with pytest.raises(NVFP4KitError, match=r"\[B, S, S\], not \[2, 3, 4\]"):
        kernels.token_mixing(torch.zeros(2, 3, 4), torch.ones(4), torch.ones(4))
    with pytest.raises(NVFP4KitError, match="weight of 4 floats"):
        kernels.rms_norm(torch.zeros(2, 4), torch.ones(5))
    with pytest.raises(NVFP4KitError, match="residual like x"):
        kernels.layer_norm(torch.zeros(2, 4), residual=torch.ones(4))
