import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nvfp4kit import kernels
from support import assert_rows_alone_match, needs_gpu


@pytest.fixture(params=["softmax", "log_softmax"])
def pair(request):
    return getattr(kernels, request.param), getattr(kernels, f"{request.param}_torch")


@pytest.mark.parametrize("length", [1, 7, 256, 1001, 4096, 16392, 32768, 50257, 128256, 600_000])
def test_rows_match_torch_and_themselves_alone(length, pair, device, dtype):
    ours, twin = pair
    x = (torch.randn(min(37, 2_000_000 // length), length, device=device) * 4).to(dtype)
    exact = getattr(x.double(), ours.__name__)(-1)
    torch.testing.assert_close(ours(x), exact.to(dtype))
    torch.testing.assert_close(ours(x), twin(x), rtol=1e-2, atol=1e-5)
    assert_rows_alone_match(ours, x)


def test_a_few_large_values_among_very_small_ones(pair, device, dtype):
    ours, twin = pair
    x = torch.full((2048, 4096), -1000.0, device=device)
    places = torch.rand(2048, 4096, device=device).topk(4).indices
    x = x.scatter(1, places, torch.tensor([20, 15.4, 8.5, -3], device=device).expand(2048, 4))
    x = x.to(dtype)
    first = ours(x)
    torch.testing.assert_close(first, twin(x))
    for row in torch.randint(2048, (10,)).tolist():
        assert torch.equal(ours(x), first)
        assert torch.equal(ours(x[row : row + 1])[0], first[row])


@pytest.mark.parametrize("length", [40, 32000, 50257])
def test_infinities_and_nan_behave_as_in_torch(length, pair, device, dtype):
    ours, twin = pair
    x = torch.randn(5, length, device=device).to(dtype)
    x[0, 1:], x[1], x[2, 3], x[3, 5], x[4, : length // 2] = (
        -torch.inf, -torch.inf, torch.nan, torch.inf, -torch.inf,
    )  # fmt: skip
    torch.testing.assert_close(ours(x), twin(x), equal_nan=True)


def test_any_axis_any_strides_and_empty_batches(pair, device):
    ours, twin = pair
    x = torch.randn(4, 7, 14, device=device)[:, :, ::2]
    for dim in range(-3, 3):
        torch.testing.assert_close(ours(x, dim), twin(x, dim))
        assert torch.equal(ours(x, dim), ours(x.contiguous(), dim))
    assert ours(x[:0]).shape == (0, 7, 7)
    assert ours(x[..., :0]).shape == (4, 7, 0)
    torch.testing.assert_close(ours(x[0, 0, 0]), twin(x[0, 0, 0]))
    with pytest.raises(IndexError):
        ours(x, 3)


@given(st.integers(1, 9), st.integers(1, 200), st.floats(0.01, 300))
def test_probabilities_sum_to_one(rows, length, spread):
    x = torch.randn(rows, length) * spread
    torch.testing.assert_close(kernels.softmax(x).sum(-1), torch.ones(rows))
    torch.testing.assert_close(kernels.log_softmax(x), x.log_softmax(-1))


@needs_gpu
@pytest.mark.parametrize("shape", [(300, 128256), (7, 3_000_001)])
def test_many_long_rows_give_the_bits_of_one(shape, pair, dtype):
    x = torch.randn(shape, device="cuda", dtype=dtype)
    torch.testing.assert_close(pair[0](x), pair[1](x))
    assert_rows_alone_match(pair[0], x)
