import pytest
import torch

from nvfp4kit import NVFP4KitError, kernels
from nvfp4kit.formats.fp8 import FP8Tensor
from support import assert_rounded, assert_rows_alone_match, random_fp8, relative_error


@pytest.mark.parametrize(("n", "k"), [(1024, 2048), (75, 301)])
def test_it_is_right_and_a_row_is_the_same_in_any_batch(n, k, dtype, device_by_route):
    device = device_by_route
    weight, bias = random_fp8(n, k, device), torch.randn(n, device=device)
    x = torch.randn(300, k, device=device).to(dtype)
    exact = x.double() @ weight.dequantize().double().T + bias
    assert_rounded(kernels.fp8_matmul(x, weight, bias), exact)
    assert_rows_alone_match(
        lambda rows: kernels.fp8_matmul(rows, weight, bias), x, (1, 200, 270, -1)
    )


def test_one_scale_empty_batches_gradients_and_a_wrong_shape():
    weight = FP8Tensor(random_fp8(20, 32, "cpu").values, torch.tensor(0.5))
    x = torch.randn(2, 3, 32, requires_grad=True)
    ours, twin = kernels.fp8_matmul(x, weight), kernels.fp8_matmul_torch(x, weight)
    torch.testing.assert_close(ours, twin, atol=1e-3, rtol=1e-5)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (ours, twin)))
    assert kernels.fp8_matmul(x[:0], weight).shape == (0, 3, 20)
    with pytest.raises(NVFP4KitError, match="does not fit"):
        kernels.fp8_matmul(x[..., 1:], weight)


def test_rounding_keeps_three_bits_of_every_row():
    w = torch.randn(8, 512) * torch.logspace(-4, 4, 8)[:, None]
    decoded = FP8Tensor.decode(FP8Tensor.nearest(w, 0))
    assert all(relative_error(*pair) < 0.03 for pair in zip(decoded, w, strict=True))
