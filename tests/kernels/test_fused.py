"""Each fused kernel has the bits of the separate ops that it replaces."""

import pytest
import torch

from nvfp4kit.formats.spec import FP8, NVFP4
from nvfp4kit.kernels.activations import TWINS, activation, activation_torch, gated_activation
from nvfp4kit.kernels.gemm import glu_matmul, joined_matmul
from nvfp4kit.kernels.lora import add_lora, add_lora_torch
from nvfp4kit.kernels.norms import Norm, norm_add_norm
from nvfp4kit.kernels.paged import KVCache, new_cache, write_cache, write_cache_torch
from nvfp4kit.kernels.rope import rope_and_cache, rope_and_cache_torch
from support import assert_rows_alone_match, needs_gpu, random_fp8, random_weight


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


@pytest.mark.parametrize("make", [random_weight, random_fp8])
@pytest.mark.parametrize(
    ("rows", "width", "name"), [(1, 1040, "silu"), (70, 1000, "gelu"), (3, 12304, "gelu_tanh")]
)
def test_a_glu_in_the_matmul(rows, width, name, make, device):
    weight, x = make(2 * width, 1024, device), torch.randn(rows, 1024, device=device).bfloat16()
    bias = torch.randn(2 * width, device=device).bfloat16() if width != 14336 else None
    gate, up = joined_matmul(x, weight, bias, width).chunk(2, 1)
    assert torch.equal(glu_matmul(x, weight, bias, width, name), activation(gate, name) * up)


@needs_gpu
@pytest.mark.parametrize("make", [random_weight, random_fp8])
@pytest.mark.parametrize(
    ("rows", "width"), [*((m, 14336) for m in (1, 16, 32, 64, 200, 1024)), (1100, 2064)]
)
def test_a_glu_in_each_tile_of_the_matmul(rows, width, make):
    test_a_glu_in_the_matmul(rows, width, "silu", make, "cuda")


@needs_gpu
@pytest.mark.parametrize("make", [random_weight, random_fp8])
def test_split_k_parts_added_by_the_next_kernel(make, dtype):
    weight, (x, residual) = make(1280, 1280, "cuda"), torch.randn(2, 19, 1280).to("cuda", dtype)
    whole, split = (joined_matmul(x, weight, x[0], 1280, defer) for defer in (False, True))
    norm = norm_of(1280, "cuda", dtype)
    assert len(split.parts) > 1
    assert all(map(torch.equal, norm_add_norm(split, None, residual, norm), norm(whole, residual)))
    ours, twins = (new_cache(1, 2, 128, 128, dtype, "cuda") for _ in "ab")
    angles, slots = torch.randn(2, 19, 128).to(x), torch.arange(19).cuda()
    parts = (split.heads(start * 128, count, 128) for start, count in ((0, 6), (6, 2), (8, 2)))
    heads, norms = whole.view(19, 10, 128).split([6, 2, 2], 1), [norm_of(128, "cuda", dtype)] * 2
    found = rope_and_cache(*parts, *angles, ours, slots, *norms)
    assert torch.equal(found, rope_and_cache_torch(*heads, *angles, twins, slots, *norms))
    assert all(map(torch.equal, ours[:2], twins[:2]))


@pytest.mark.parametrize("adapter", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("rank", "k"), [(16, 4096), (5, 300), (64, 2100)])
def test_lora_onto_some_columns(rank, k, adapter, device):
    a, b = (
        torch.randn(shape, device=device).to(adapter) / 30 for shape in ((rank, k), (208, rank))
    )

    def adapted(x, add=add_lora):
        y = x[:, :256].clone()
        add(y[:, 16:224], x, a, b, 0.3)
        return y

    x = torch.randn(90, k, device=device).bfloat16()
    assert torch.equal(adapted(x), adapted(x, add_lora_torch))
    assert_rows_alone_match(adapted, x, (60, 80))


@pytest.mark.parametrize(
    ("interleaved", "kind"),
    [(True, torch.bfloat16), (True, torch.float32), (False, torch.float32)],
    ids=str,
)
def test_rope_of_neighbours_and_in_fp32(interleaved, kind, device):
    q, k, v = torch.randn(9, 10, 64, device=device).bfloat16().split([6, 2, 2], 1)
    angles, slots = torch.randn(2, 9, 40, device=device).to(kind), torch.arange(9, device=device)
    ours, twins = (new_cache(1, 2, 64, 64, q.dtype, device) for _ in "ab")
    options = {"q_norm": norm_of(64, device, q.dtype), "interleaved": interleaved}
    found = rope_and_cache(q, k, v, *angles, ours, slots, **options)
    assert torch.equal(found, rope_and_cache_torch(q, k, v, *angles, twins, slots, **options))
    assert torch.equal(ours.keys, twins.keys)
