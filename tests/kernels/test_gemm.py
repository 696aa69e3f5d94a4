import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nvfp4kit import NVFP4KitError, NVFP4Tensor, quantize_tensor
from nvfp4kit.kernels import nvfp4_matmul, nvfp4_matmul_torch
from support import assert_rounded, random_weight, relative_error

ROW_COUNTS = [1, 2, 3, 5, 8, 9, 16, 17, 25, 32, 33, 64, 65, 128, 129, 193, 256, 257, 513]


def exact(x, weight, bias=None):
    y = x.double() @ weight.dequantize().double().T
    return y if bias is None else y + bias.double()


def slack(x):
    """Tensor cores truncate as they add, so 16-bit sums drift a little further on a GPU."""
    return 2e-5 if x.is_cuda and x.itemsize == 2 else 2e-6


@pytest.fixture
def device(device_by_route):
    return device_by_route


@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 1, 16), (3, 37, 48), (70, 200, 1296), (300, 96, 576)]
)
def test_only_the_output_is_rounded(m, n, k, device, dtype):
    weight, x = random_weight(n, k, device), torch.randn(m, k, device=device).to(dtype)
    bias = torch.randn(n, device=device).to(dtype)
    y = nvfp4_matmul(x, weight, bias)
    assert y.dtype == dtype
    assert_rounded(y, exact(x, weight, bias), slack(x))
    assert_rounded(nvfp4_matmul_torch(x, weight, bias), exact(x, weight, bias))


@pytest.mark.parametrize(("m", "n", "k"), [(1, 256, 512), (4, 1024, 2048)])
def test_the_product_is_near_the_unquantized_one(m, n, k, device):
    w, x = torch.randn(n, k, device=device), torch.randn(m, k, device=device)
    assert relative_error(nvfp4_matmul(x, quantize_tensor(w)), x @ w.T) < 0.2


@pytest.mark.parametrize("rows", [1, 32])
def test_every_code_and_scale_byte_decodes_exactly(rows, device, dtype):
    codes = (torch.arange(32) + torch.arange(127 * 16)[:, None] // 127) % 16
    scales = (torch.arange(127 * 16)[:, None] + torch.tensor([0, 50])) % 127
    packed = (codes[:, ::2] | codes[:, 1::2] << 4).byte()
    weight = NVFP4Tensor.from_packed(packed, scales.byte().view(torch.float8_e4m3fn), torch.ones(1))
    weight, eye = weight.to(device), torch.eye(32, device=device, dtype=dtype)
    picked = torch.cat([nvfp4_matmul(part, weight) for part in eye.split(rows)])
    assert torch.equal(picked.float(), weight.dequantize().T)


def test_a_row_is_the_same_in_any_batch(device, dtype):
    weight, x = random_weight(400, 2080, device), torch.randn(600, 2080, device=device).to(dtype)
    bias = torch.randn(400, device=device).to(dtype)
    together = nvfp4_matmul(x, weight, bias)
    for rows in ROW_COUNTS:
        assert torch.equal(nvfp4_matmul(x[7 : 7 + rows], weight, bias), together[7 : 7 + rows]), (
            rows
        )


@given(st.integers(-120, 110), st.floats(0, 3), st.sampled_from([torch.bfloat16, torch.float32]))
def test_one_row_keeps_its_bits_at_any_size_and_spread(exponent, spread, dtype):
    """One row of x has shortcuts of its own, for blocks whose values are alike in size."""
    weight, x = random_weight(40, 512), torch.randn(5, 512) * (torch.randn(5, 512) * spread).exp()
    x[1, :48] = torch.tensor([0, 32767, -32768]).repeat_interleave(16)
    x = (x * 2.0**exponent).bfloat16().to(dtype)
    alone = torch.stack([nvfp4_matmul(row, weight) for row in x])
    torch.testing.assert_close(alone, nvfp4_matmul(x, weight), rtol=0, atol=0, equal_nan=True)


def test_one_row_keeps_its_bits_where_whole_numbers_begin_to_round():
    """Codes that are mostly 6 and inputs of one sign make the largest sums that can occur."""
    pairs = torch.tensor([0x77] * 6 + [0x17, 0x73], dtype=torch.uint8)
    scales = torch.ones(64, 1).to(torch.float8_e4m3fn)
    weight = NVFP4Tensor.from_packed(pairs[torch.randint(8, (64, 8))], scales, torch.ones(1))
    x = (torch.rand(600, 16) * torch.logspace(13, 21, 600, base=2)[:, None]).round() / 2**16
    alone = torch.stack([nvfp4_matmul(row, weight) for row in x])
    assert torch.equal(alone, nvfp4_matmul(x, weight))


def test_strides_and_leading_shapes_change_nothing(device, dtype):
    weight, base = random_weight(48, 64, device), torch.randn(6, 130, 130, device=device).to(dtype)
    for x in (
        base[:, :5, 1:65],
        base[::2, :64, :3].mT,
        base[0, 0, 1:129:2],
        base[0, :1, :64].expand(4, 64),
    ):
        assert torch.equal(nvfp4_matmul(x, weight), nvfp4_matmul(x.contiguous(), weight))
        assert_rounded(nvfp4_matmul(x, weight), exact(x, weight), slack(x))
    assert nvfp4_matmul(base[:0, :, :64], weight).shape == (0, 130, 48)


def test_large_fp16_inputs_stay_finite_when_the_answer_fits(device):
    w = torch.tensor([1.0, -1.0], device=device).repeat_interleave(256)[None] * 3
    x = torch.full((1, 512), 60000.0, device=device, dtype=torch.float16)
    assert nvfp4_matmul(x, quantize_tensor(w)).item() == 0


def test_a_nan_row_leaves_its_neighbours_alone(device, dtype):
    weight, x = random_weight(40, 80, device), torch.randn(5, 80, device=device).to(dtype)
    clean = nvfp4_matmul(x, weight)
    x[2] = torch.nan
    y = nvfp4_matmul(x, weight)
    assert y[2].isnan().all()
    assert torch.equal(y[[0, 1, 3, 4]], clean[[0, 1, 3, 4]])


@given(st.integers(1, 40), st.integers(1, 150), st.integers(1, 40))
def test_any_small_shape_is_right_and_invariant(m, n, blocks):
    weight, x = random_weight(n, blocks * 16), torch.randn(m, blocks * 16)
    y = nvfp4_matmul(x, weight)
    torch.testing.assert_close(y, exact(x, weight).float(), rtol=1e-4, atol=1e-4)
    assert torch.equal(nvfp4_matmul(x[-1], weight), y[-1])


def test_threads_and_streams_do_not_disturb_each_other(device):
    weight = random_weight(1024, 4096, device)
    inputs = torch.randn(4, 3, 4096, device=device).bfloat16()
    wanted, same = [nvfp4_matmul(x, weight).cpu() for x in inputs], []

    def work(x, y):
        if device == "cuda":
            torch.cuda.set_stream(torch.cuda.Stream())
        results = [nvfp4_matmul(x, weight) for _ in range(30)]
        same.append(all(torch.equal(result.cpu(), y) for result in results))

    threads = [
        threading.Thread(target=work, args=pair) for pair in zip(inputs, wanted, strict=True)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert same == [True] * 4


@pytest.mark.parametrize(
    ("x", "bias", "message"),
    [
        (torch.zeros(2, 48), None, r"\[2, 48\] does not fit"),
        (torch.zeros(2, 32, dtype=torch.float64), None, "not torch.float64"),
        (torch.zeros(2, 32), torch.zeros(3), "bias of 8 floats"),
        (torch.zeros(2, 32, device="meta"), None, "both meta and cpu"),
    ],
)
def test_bad_arguments_are_named(x, bias, message):
    with pytest.raises(NVFP4KitError, match=message):
        nvfp4_matmul(x, random_weight(8, 32), bias)
