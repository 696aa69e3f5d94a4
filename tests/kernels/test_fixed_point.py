"""Products in 16-bit block floating point, against FP64."""

import pytest
import torch

from nvfp4kit.calibration.products import LEAST_TOKENS, add_moments, matmul
from nvfp4kit.kernels.cpu.fixed_point import DEEPEST, multiply, pack


def product(a, b):
    return multiply(pack(a), pack(b), torch.full((len(a), len(b)), torch.nan))


def errors(a, b):
    """Of each element, relative to the norms of its row and its column."""
    a64, b64 = a.double(), b.double()
    return (product(a, b) - a64 @ b64.T).abs() / (a64.norm(dim=1)[:, None] * b64.norm(dim=1))


@pytest.mark.parametrize("seed", range(12))
def test_any_shape_layout_type_and_scale_errs_little(seed):
    torch.manual_seed(seed)
    m, n, k = (int(torch.randint(1, top, ())) for top in (70, 300, 1300))
    a = torch.randn(m, k) * 10.0 ** torch.randint(-12, 12, (m, 1))
    b = torch.randn(k, n + 3).T[:n] if seed % 2 else torch.randn(n, k + 5)[:, 2 : k + 2]
    b = b.to((torch.float32, torch.bfloat16, torch.float16)[seed % 3])
    assert errors(a.T.contiguous().T if seed % 4 > 1 else a, b).max() < 6e-5


@pytest.mark.parametrize("k", [1, 2, 3, DEEPEST, 5 * DEEPEST + 1])
def test_parallel_rows_and_lone_outliers_do_not_overflow(k):
    x = torch.cat([torch.ones(1, k), torch.eye(1, k) * 3e4 + 1e-3, torch.rand(6, k)])
    x = torch.cat([x, -x])
    assert errors(x, x).max() < 5e-4


def test_zeros_give_zeros_and_what_is_not_finite_spoils_only_its_own_row():
    a, b = torch.randn(5, 500), torch.randn(20, 500)
    clean = product(a, b)
    a[0], a[1, 3], a[2, 499] = 0, torch.nan, torch.inf
    found = product(a, b)
    assert not found[0].any() and found[1:3].isnan().all() and torch.equal(found[3:], clean[3:])


@pytest.mark.parametrize("tokens", [7, LEAST_TOKENS + 301])
def test_moments_add_up_whatever_the_scales_of_the_channels(tokens, device):
    scales = 10.0 ** torch.randint(-4, 4, (300,), device=device)
    x, y = torch.randn(tokens, 300, device=device), torch.randn(tokens, 40, device=device)
    squares, products = x.new_zeros(300, 300), x.new_zeros(40, 300)
    for _ in range(2):
        add_moments(squares, products, x * scales, y)
    close = {"atol": 2e-4 * tokens, "rtol": 0}
    found = (squares / scales / scales[:, None]).tril()
    torch.testing.assert_close(found, 2 * (x.T @ x).tril(), **close)
    torch.testing.assert_close(products / scales, 2 * y.T @ x, **close)


def test_few_tokens_keep_fp32():
    a, b = torch.randn(2, LEAST_TOKENS // 2 - 1, 64), torch.randn(64, 32)
    torch.testing.assert_close(matmul(a, b), a @ b)
