"""Each fused kernel has the bits of the separate ops that it replaces."""

import pytest
import torch

from nvfp4kit.formats.spec import FP8, NVFP4
from nvfp4kit.kernels.activations import TWINS, activation, activation_torch, gated_activation
from nvfp4kit.kernels.norms import Norm, norm_add_norm
from nvfp4kit.kernels.paged import KVCache, new_cache, write_cache, write_cache_torch
from nvfp4kit.kernels.rope import rope_and_cache, rope_and_cache_torch


@pytest.mark.parametrize("name", TWINS)
def test_activations_match_torch_wherever_an_element_lies(name, device, dtype):
    x = (torch.randn(100_003, device=device) * 4).to(dtype)
    x[:4] = torch.tensor([0, 100, -100, torch.nan])
    whole = activation(x, name)
    torch.testing.assert_close(whole, activation_torch(x, name), equal_nan=True)
    for size in (1, 7, 33):
        pieces = [activation(piece, name) for piece in x[4:1000].split(size)]
        assert torch.equal(torch.cat(pieces), whole[4:1000])


@pytest.mark.parametrize("name", TWINS)
def test_a_glu_of_joined_or_separate_halves(name, device, dtype):
    gate, up = (torch.randn(3, 11, 2 * 1101, device=device) * 4).to(dtype).chunk(2, -1)
    wanted = activation(gate, name) * up
    assert torch.equal(gated_activation(gate, up, name), wanted)
    assert torch.equal(gated_activation(gate, up.contiguous(), name), wanted)


def norm_of(length, device, dtype, offset=0.0):
    return Norm(torch.randn(length, device=device).to(dtype), 1e-6, offset)


@pytest.mark.parametrize("length", [72, 640, 3840, 5376])
def test_norm_add_norm(length, device, dtype):
    x, residual = torch.randn(2, 301, length, device=device).to(dtype)
    first, second = norm_of(length, device, dtype, 1.0), norm_of(length, device, dtype)
    found, wanted = norm_add_norm(x, first, residual, second), second(first(x), residual)
    assert all(map(torch.equal, found, wanted))


@pytest.mark.parametrize(
    ("depth", "rotary", "normed", "format"),
    [
        (128, 128, False, None), (128, 96, True, None), (256, 64, True, FP8), (24, 12, True, None),
        (64, 0, True, NVFP4), (96, 96, False, NVFP4), (80, 20, True, FP8),
    ],
    ids=lambda value: getattr(value, "name", None),
)  # fmt: skip
def test_norm_rope_and_cache_write(depth, rotary, normed, format, device, dtype):
    joined = (
        torch.randn(200, 10, depth, device=device)
        * torch.logspace(-3, 3, 200, device=device)[:, None, None]
    )
    q, k, v = joined.to(dtype).split([6, 2, 2], 1)
    cos, sin = torch.randn(2, 200, rotary, device=device).to(dtype) if rotary else (None, None)
    slots = torch.randperm(256, device=device)[:200].int()
    slots[::9] = -1
    norms = [norm_of(depth, device, dtype, 1.0), norm_of(depth, device, dtype), Norm(None, 1e-5)]
    ours, twins = (new_cache(2, 2, depth, depth, dtype, device, format, 0.3, 0.07) for _ in "ab")
    found = rope_and_cache(q, k, v, cos, sin, ours, slots, *norms * normed)
    assert torch.equal(
        found, rope_and_cache_torch(q, k, v, cos, sin, twins, slots, *norms * normed)
    )
    assert torch.equal(ours.keys, twins.keys)
    assert torch.equal(ours.values, twins.values)


def test_a_static_cache_is_written_from_any_strides(device):
    k, v = (
        torch.randn(2, 5, 24, device=device).transpose(0, 1),
        torch.randn(8, 2, 5).to(device).permute(2, 1, 0),
    )
    ours, twins = (KVCache(k.new_zeros(3, 2, 7, 24), k.new_zeros(3, 2, 7, 8)) for _ in "ab")
    slots = torch.tensor([0, 6, 7, 20, 9], device=device)
    write_cache(ours, k, v, slots)
    write_cache_torch(twins, k, v, slots)
    assert torch.equal(ours.keys, twins.keys)
    assert torch.equal(ours.values, twins.values)
