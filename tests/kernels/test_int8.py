"""Integer sums are exact, so every route and tile must give the very bits of the twin."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nvfp4kit import NVFP4KitError, NVFP4Tensor, kernels, quantize_tensor
from nvfp4kit.kernels import gemm, int8, moe
from nvfp4kit.kernels.gemm_fp8 import w8a8_matmul
from nvfp4kit.kernels.inputs import int8_inputs
from nvfp4kit.kernels.norms import Norm, norm_add_norm
from support import (
    assert_rounded,
    assert_rows_alone_match,
    needs_gpu,
    random_fp8,
    random_weight,
    relative_error,
)


def with_outliers(m, k, device="cpu", dtype=torch.float32):
    x = torch.randn(m, k, device=device)
    return torch.where(torch.rand_like(x) < 0.002, 100 * x, x).to(dtype)


@pytest.fixture
def device_by_route(device_by_route, request, monkeypatch):
    if "portable" in request.node.callspec.params.values():
        monkeypatch.setattr("nvfp4kit.kernels.gpu.int8.has_wgmma", lambda _: False)
    return device_by_route


@pytest.mark.parametrize(
    ("m", "n", "k", "dtype"),
    [(1, 7, 16, torch.float32), (7, 200, 1680, torch.float16), (70, 136, 656, torch.float32),
     (40, 77, 3216, torch.bfloat16), (13, 6500, 4752, torch.bfloat16)],
    ids=str,
)  # fmt: skip
def test_it_has_the_bits_of_its_twin_in_any_batch(m, n, k, dtype, device_by_route):
    weight, x = random_weight(n, k, device_by_route), with_outliers(m, k, device_by_route, dtype)
    bias = torch.randn(n, device=x.device).to(dtype)
    x[m // 2 : -1 : 5] = 0
    wanted = kernels.int8_matmul_torch(x, weight, bias)
    assert torch.equal(kernels.int8_matmul(x, weight, bias), wanted)
    assert torch.equal(kernels.int8_matmul(x[-1], weight, bias), wanted[-1])
    assert kernels.int8_matmul(x[:0], weight).shape == (0, n)


@given(st.integers(1, 9), st.integers(1, 40), st.integers(1, 250), st.integers(-140, 90))
def test_the_cpu_has_those_bits_at_any_shape_and_magnitude(m, n, blocks, exponent):
    weight, x = random_weight(n, 16 * blocks), with_outliers(m, 16 * blocks) * 2.0**exponent
    assert torch.equal(kernels.int8_matmul(x, weight), kernels.int8_matmul_torch(x, weight))


def test_an_outlier_costs_only_its_own_group():
    weight, x = quantize_tensor(torch.randn(64, 4096)), torch.randn(8, 4096)
    exact = kernels.nvfp4_matmul_torch(x, weight)
    assert relative_error(kernels.int8_matmul(x, weight), exact) < 0.016
    x[:, 0] = 200
    rows, units = int8.int8_inputs_torch(x)
    assert relative_error((rows * units)[:, 512:], x[:, 512:]) < 0.012


def test_a_row_has_six_groups_or_more_unless_each_is_one_step():
    for k in range(16, 5000, 16):
        assert int8.group_steps(k) == 1 or k >= 6 * int8.STEP * int8.group_steps(k)


@pytest.mark.parametrize("k", [4096, int8.MAX_COLUMNS])
def test_the_largest_sum_fits_32_bits(k, device):
    sixes = torch.full((16, k // 2), 0x77, dtype=torch.uint8, device=device)
    scales = torch.ones(16, k // 16, device=device).to(torch.float8_e4m3fn)
    weight = NVFP4Tensor.from_packed(sixes, scales, torch.ones(1))
    x = torch.ones(2, k, device=device) * torch.tensor([[1], [-1]], device=device)
    torch.testing.assert_close(kernels.int8_matmul(x, weight), 6 * k * x[:, :16], rtol=0.02, atol=0)


def test_nan_and_infinity_spoil_their_own_rows(device):
    weight, x = random_weight(16, 272, device), torch.randn(4, 272, device=device)
    x[0, 3], x[2, 200] = torch.nan, -torch.inf
    for multiply in (kernels.int8_matmul, kernels.int8_matmul_torch):
        y = multiply(x, weight)
        assert y[::2].isnan().all() and torch.equal(y[1::2], multiply(x[1::2], weight))


def test_gradients_pass_straight_through_and_bad_arguments_are_named():
    weight, x = random_weight(16, 32), torch.randn(3, 32, requires_grad=True)
    ours, plain = (f(x, weight).sum() for f in (kernels.int8_matmul, kernels.nvfp4_matmul))
    assert torch.equal(*torch.autograd.grad(ours, x), *torch.autograd.grad(plain, x))
    with pytest.raises(NVFP4KitError, match="not this weight's steps"):
        kernels.int8_matmul(x, weight, steps=torch.ones(8, 1))
    with pytest.raises(NVFP4KitError, match="at most 65536 columns"):
        kernels.int8_matmul(torch.ones(65552), random_weight(1, 65552))


@pytest.mark.parametrize("gate", [moe.NO_GATE, moe.Gate("silu", True)], ids=["plain", "glu"])
def test_experts_have_the_bits_of_the_twin(gate, device_by_route):
    device = device_by_route
    weight, scales = random_weight(5 * 96, 208, device), 999 + 999 * torch.rand(5, 2, device=device)
    bias = torch.randn(5, 2, 48, device=device).bfloat16()
    stack = moe.Stack(weight.code_tiles, weight.scale_tiles, scales, bias, int8.row_steps(weight))
    x = with_outliers(700, 208, device, torch.bfloat16)
    choices = torch.rand(700, 5, device=device).topk(2).indices
    wanted = gate(moe.grouped_matmul_torch(x, stack, choices))
    for rows in (1, 20, 60, 110, 200, 700):
        found = moe.grouped_matmul(x[:rows], stack, choices[:rows], gate)
        assert torch.equal(found, wanted[: 2 * rows])


@needs_gpu
@pytest.mark.parametrize("tokens", [1, 16, 128])
def test_experts_are_exact_200_times_at_full_size(tokens):
    weight, gate = random_weight(64 * 1536, 2048, "cuda"), moe.Gate("silu", True)
    scales, steps = torch.full((64, 1), 999.0, device="cuda"), int8.row_steps(weight)
    stack = moe.Stack(weight.code_tiles, weight.scale_tiles, scales, None, steps)
    x = with_outliers(tokens, 2048, "cuda", torch.bfloat16)
    choices = torch.rand(tokens, 64, device="cuda").topk(4).indices
    wanted = gate(moe.grouped_matmul_torch(x, stack, choices))
    assert_repeatable(lambda: moe.grouped_matmul(x, stack, choices, gate), wanted)


@pytest.mark.parametrize("scale", [None, 0.02])
def test_fp8_layers_that_round_their_inputs_are_right_in_any_batch(scale, device):
    weight, bias = random_fp8(200, 1168, device), torch.randn(200, device=device)
    x, scale = torch.randn(300, 1168, device=device), scale and torch.tensor([scale], device=device)
    x = x.bfloat16()
    exact = kernels.fp8_matmul_torch(kernels.round_to_fp8_torch(x.float(), scale), weight, bias)
    assert_rounded(w8a8_matmul(x, weight, bias, scale), exact, 1e-3)
    assert_rows_alone_match(lambda rows: w8a8_matmul(rows, weight, bias, scale), x, (-1, -40))


# Rows, outputs and inputs. Between them they choose every tile, and half tiles too.
FULL_SIZE = [
    (8, 4096, 4096), (16, 4096, 14336), (32, 4096, 4096), (8, 28672, 4096), (16, 28672, 4096),
    (32, 28672, 4096), (64, 4096, 4096), (64, 28672, 4096), (128, 4096, 14336), (128, 28672, 4096),
    (64, 7168, 14336), (64, 14336, 4096), (1000, 4096, 14336), (4096, 28672, 4096),
    (1024, 6144, 4096), (512, 4096, 2880), (1, 512, 8192), (3, 2048, 8192), (5, 1024, 960),
    (2, 6144, 4096), (9, 6144, 4096), (4, 8192, 8192), (16, 8192, 8192),
    (7, 10240, 5120), (12, 10240, 5120),
]  # fmt: skip


def test_those_sizes_choose_every_hopper_tile():
    pytest.importorskip("triton", reason="Triton is only published for Linux")
    from nvfp4kit.kernels.gpu import int8_gemm
    from nvfp4kit.kernels.gpu.int8 import FEW_ROWS

    def tile(m, n, k):
        if m <= FEW_ROWS:
            return int8_gemm.few_rows_tile(m, n, 132, False)
        tile, parts = int8_gemm.hopper_tile(m, n, k, 132)
        return tile, parts > 1

    sizes = 1 + (torch.randint(1 << 20, (3000, 3)) >> torch.randint(4, 18, (3000, 3)))
    assert {tile(*size) for size in sizes.tolist()} <= {tile(*size) for size in FULL_SIZE}


def assert_repeatable(multiply, first):
    assert not torch.stack([(multiply() != first).any() for _ in range(200)]).any()


@needs_gpu
@pytest.mark.parametrize(("m", "n", "k"), FULL_SIZE)
def test_a_tile_is_exact_200_times_at_full_size(m, n, k):
    weight = quantize_tensor(torch.randn(n, k, device="cuda", dtype=torch.bfloat16), "rtn")
    x, steps = with_outliers(m, k, "cuda", torch.bfloat16), int8.row_steps(weight)
    wanted = kernels.int8_matmul_torch(x, weight)
    assert_repeatable(lambda: kernels.int8_matmul(x, weight, None, steps), wanted)
    if n > k or m <= 16:
        parts = weight.code_tiles, weight.scale_tiles, steps, weight.global_scale, weight.shape
        fused = gemm.glu_matmul(int8_inputs(x), int8.Int8Weight(*parts), None, n, "silu")
        assert torch.equal(fused, moe.Gate("silu", True)(wanted))


@needs_gpu
@pytest.mark.parametrize(("m", "n", "k"), [*FULL_SIZE, (192, 4096, 4096), (256, 4096, 14336)])
def test_fp8_tensor_cores_are_right_200_times_at_full_size(m, n, k):
    weight, x = random_fp8(n, k, "cuda"), torch.randn(m, k, device="cuda", dtype=torch.bfloat16)
    first = w8a8_matmul(x, weight, None, None)
    exact = kernels.round_to_fp8_torch(x.float()).double() @ weight.dequantize().double().T
    assert_rounded(first, exact, 1e-3)
    assert_repeatable(lambda: w8a8_matmul(x, weight, None, None), first)
    assert torch.equal(w8a8_matmul(x[-1:], weight, None, None), first[-1:])
    if n > k:
        rows = kernels.inputs.fp8_inputs(x, None)
        fused = gemm.glu_matmul(rows, weight, None, n, "silu")
        assert torch.equal(fused, moe.Gate("silu", True)(first))


@pytest.mark.parametrize(("m", "k"), [(3, 576), (2, 4096), (40, 2880), (40, 5120)])
def test_a_norm_that_quantizes_has_the_bits_of_the_two_ops(m, k, device):
    x, residual = (with_outliers(m, k, device, torch.bfloat16) for _ in range(2))
    norm, weight = Norm(torch.randn_like(x[0]), 1e-6), random_weight(32, k, device)
    parts = weight.code_tiles, weight.scale_tiles, int8.row_steps(weight), weight.global_scale
    rows, total = norm_add_norm(x, None, residual, norm, None, True)
    found = gemm.joined_matmul(rows, int8.Int8Weight(*parts, weight.shape), None, 32)
    assert torch.equal(found, kernels.int8_matmul_torch(norm(x + residual), weight))
    assert torch.equal(total, x + residual)
