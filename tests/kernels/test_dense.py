import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nvfp4kit import NVFP4KitError
from nvfp4kit.kernels import linear, matmul, matmul_torch
from support import assert_rounded, assert_rows_alone_match


@pytest.mark.parametrize(
    ("a", "b"),
    [((5, 7), (7, 3)), ((7,), (7,)), ((7,), (2, 7, 3)), ((2, 5, 7), (7,)),
     ((2, 1, 5, 7), (3, 7, 4)), ((0, 7), (7, 3)), ((5, 0), (0, 3)), ((300, 520), (520, 130))],
)  # fmt: skip
def test_shapes_broadcast_as_in_torch(a, b, device, dtype):
    a, b = torch.randn(a, device=device).to(dtype), torch.randn(b, device=device).to(dtype)
    torch.testing.assert_close(matmul(a, b), matmul_torch(a, b), rtol=1e-2, atol=1e-4)


@pytest.mark.parametrize(("n", "k"), [(1024, 1024), (130, 1001)])
def test_a_row_is_the_same_in_any_batch_and_layout(n, k, device, dtype):
    x, w, bias = (torch.randn(s, device=device).to(dtype) for s in ((2200, k), (n, k), (n,)))
    together = linear(x, w, bias)
    assert_rounded(together, x.double() @ w.double().T + bias)
    for rows in (1, 2, 5, 16, 17, 33, 65, 129, 200):
        assert torch.equal(linear(x[3 : 3 + rows], w, bias), together[3 : 3 + rows]), rows
    for rows in (1, 70):
        assert torch.equal(matmul(x[:rows], w.T.contiguous(), bias), together[:rows])
        assert torch.equal(matmul(x[:rows].T.contiguous().T, w.T, bias), together[:rows])


def test_a_weight_with_few_outputs_is_right_and_invariant(device, dtype):
    x, w, bias = (torch.randn(s, device=device).to(dtype) for s in ((300, 4200), (24, 4200), (24,)))
    assert_rounded(linear(x, w, bias), x.double() @ w.double().T + bias)
    assert_rows_alone_match(lambda rows: linear(rows, w, bias), x, (1, 250, 290))


@given(
    st.integers(1, 3), st.integers(1, 30), st.integers(1, 70), st.integers(1, 300), st.booleans()
)
def test_any_small_product_is_right(batch, m, n, k, transposed):
    a, b = torch.randn(batch, m, k), torch.randn(batch, n, k).mT
    b = b if transposed else b.contiguous()
    torch.testing.assert_close(matmul(a, b), a @ b, rtol=1e-4, atol=1e-4)
    assert torch.equal(matmul(a[-1, -1], b[-1]), matmul(a, b)[-1, -1])


def test_mismatched_arguments_are_named():
    with pytest.raises(NVFP4KitError, match=r"\[2, 3\] and \[4, 5\]"):
        matmul(torch.zeros(2, 3), torch.zeros(4, 5))
    with pytest.raises(NVFP4KitError, match="one type"):
        matmul(torch.zeros(2, 3), torch.zeros(3, 5).half())
