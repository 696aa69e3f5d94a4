import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nvfp4kit import NVFP4KitError, quantize_tensor
from nvfp4kit.formats.nvfp4 import MAGNITUDES
from support import needs_gpu, relative_error

METHODS = ["rtn", "search"]


def nearest_on_grid(u):
    """By distance in FP64, with ties going to the even code."""
    grid = torch.tensor(MAGNITUDES, dtype=torch.float64)[[0, 2, 4, 6, 1, 3, 5, 7]]
    return grid[(u.abs()[..., None] - grid).abs().argmin(-1)] * u.sign()


def assert_rounded_once(w, q):
    raw = q.scales.view(torch.uint8)
    assert raw.min() >= 0x08 and raw.max() <= 0x7E
    step = (q.scales.double() / q.global_scale.double()).repeat_interleave(16, 1).cpu()
    assert torch.equal(
        q.dequantize().cpu().double(), nearest_on_grid(w.cpu().double() / step) * step
    )


@pytest.mark.parametrize("method", METHODS)
def test_each_weight_is_rounded_once_against_the_stored_scale(method, device, dtype):
    w = (torch.randn(37, 208) * torch.logspace(-7, 1, 37)[:, None]).to(device, dtype)
    assert_rounded_once(w, quantize_tensor(w, method))


def test_ties_go_to_the_even_code(device):
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 6.0], device=device)
    even = torch.tensor([0, 1, 1, 2, 2, 4, 4, 6.0], device=device)
    for scale in (1.0, 1.125, 1.875):
        w = torch.cat([ties, -ties])[None] * scale
        assert torch.equal(
            quantize_tensor(w, "rtn").dequantize()[0], torch.cat([even, -even]) * scale
        )
        above = w.nextafter(w * 2)
        assert_rounded_once(above, quantize_tensor(above, "rtn"))


def test_rtn_takes_the_scale_nearest_to_a_sixth_of_the_largest_weight(device):
    w = torch.randn(64, 256, device=device)
    q = quantize_tensor(w, "rtn")
    ideal = (w * q.global_scale).view(64, -1, 16).abs().amax(-1).cpu() / 6
    assert torch.equal(q.scales.cpu().float(), ideal.to(torch.float8_e4m3fn).float())


def test_the_search_never_loses_to_plain_rounding(device):
    w = torch.randn(64, 512, device=device)
    plain, searched = (
        (quantize_tensor(w, method).dequantize() - w).view(-1, 16).square().sum(1)
        for method in METHODS
    )
    assert (searched <= plain * 1.00001).all()
    assert searched.sum() < 0.8 * plain.sum()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("size", [0.0, 1e-42, 1e-30, 1e30, torch.finfo(torch.float32).max])
def test_extreme_weights_stay_finite_and_zeros_stay_zero(size, method, device):
    w = (torch.rand(4, 32, device=device) * 2 - 1) * size
    w[0, 0], w[1] = size, 0
    q = quantize_tensor(w, method)
    assert_rounded_once(w, q)
    assert q.dequantize().isfinite().all()
    assert not q.dequantize()[1].any()
    assert size < 1e-35 or relative_error(q.dequantize(), w) < 0.2


@given(st.integers(1, 40), st.integers(1, 20), st.integers(-60, 60), st.sampled_from(METHODS))
def test_any_shape_and_size_is_rounded_once(n, blocks, exponent, method):
    w = torch.randn(n, blocks * 16) ** 3 * 2.0**exponent
    assert_rounded_once(w, quantize_tensor(w, method))


@needs_gpu
@pytest.mark.parametrize("method", METHODS)
def test_the_gpu_writes_the_same_bytes_as_the_cpu(method, dtype):
    w = (torch.randn(1000, 4096) * torch.logspace(-7, 1, 1000)[:, None]).to(dtype)
    cpu, gpu = quantize_tensor(w, method), quantize_tensor(w.cuda(), method).to("cpu")
    assert torch.equal(cpu.code_tiles, gpu.code_tiles)
    assert torch.equal(cpu.scale_tiles, gpu.scale_tiles)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_weights_that_are_not_finite_are_refused(bad, device, dtype):
    w = torch.randn(40, 64, device=device).to(dtype)
    w[33, 7] = bad
    with pytest.raises(NVFP4KitError, match="NaN or infinite"):
        quantize_tensor(w)


def test_a_width_that_16_does_not_divide_is_refused():
    with pytest.raises(NVFP4KitError, match=r"multiple of 16, not \[4, 24\]"):
        quantize_tensor(torch.zeros(4, 24))
