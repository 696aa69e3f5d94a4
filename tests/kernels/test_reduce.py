import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nvfp4kit.kernels import (
    row_mean,
    row_mean_torch,
    row_prod,
    row_prod_torch,
    row_sum,
    row_sum_torch,
)
from support import assert_rows_alone_match

INTEGERS = [torch.int32, torch.int16, torch.int8]


def test_worked_examples(device):
    x = torch.tensor([10, 25, 40, 30, 15, 42, 20, 20], device=device)
    assert [row_sum(x.to(dtype)).item() for dtype in INTEGERS] == [202, 202, -54]
    y = torch.tensor([3, 8, 5, 2, 7, 6, 4, 6], device=device, dtype=torch.bfloat16)
    assert row_sum(y).item() == 41
    for values in (x, y):
        for dtype in (*INTEGERS, torch.float32, torch.bfloat16, torch.float16):
            product = row_prod(values.to(dtype))
            assert product.dtype == dtype
            assert torch.equal(product, row_prod_torch(values.to(dtype)))
    assert row_prod(x.half()).isinf()


@pytest.mark.parametrize("length", [1, 3, 31, 1000, 100_003])
@pytest.mark.parametrize("integer", INTEGERS, ids=str)
def test_integers_wrap_as_in_torch(length, integer, device):
    x = torch.randint(-128, 128, (9, length), device=device).to(integer) | 1
    assert torch.equal(row_sum(x), x.sum(-1, dtype=integer))
    assert torch.equal(row_prod(x), x.prod(-1, dtype=integer))


@pytest.mark.parametrize("length", [1, 3, 31, 1000, 100_003])
def test_floats_match_the_twin_and_themselves_alone(length, device, dtype):
    x = (1 + torch.randn(21, length, device=device) / 500).to(dtype)
    small = (x - 1).to(dtype)
    for ours, twin, given_x in (
        (row_sum, row_sum_torch, small),
        (row_mean, row_mean_torch, x),
        (row_prod, row_prod_torch, x),
    ):
        torch.testing.assert_close(ours(given_x), twin(given_x), rtol=8e-3, atol=1e-5)
        assert_rows_alone_match(ours, given_x)


def test_strided_and_empty_inputs(device):
    x = torch.randn(4, 9, 5, device=device).mT
    assert torch.equal(row_sum(x), row_sum(x.contiguous()))
    assert row_sum(x[:0]).shape == (0, 5)
    assert torch.equal(row_sum(x[..., :0]), x[..., :0].sum(-1))
    assert torch.equal(row_prod(x[..., :0]), x[..., :0].prod(-1))


@given(st.lists(st.integers(-(2**31), 2**31 - 1), min_size=1, max_size=70))
def test_int32_is_arithmetic_modulo_two_to_the_32(values):
    assert (row_sum(torch.tensor(values, dtype=torch.int32)).item() - sum(values)) % 2**32 == 0
