"""The functions that the mode writes in terms of its kernels keep their meaning."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from nvfp4kit import set_batch_invariant_mode
from nvfp4kit.invariance.mode import call_in_mode

# x is [batch, 6, 13, 11], and w [12, 6, 3, 3].
CALLS = {
    "conv1d": lambda x, w: F.conv1d(x.flatten(2), w[:6, :1, 0], w[0, :, 0, 0], 1, 2, groups=6),
    "conv2d": lambda x, w: F.conv2d(x, w, w[:, 0, 0, 0], stride=3),
    "conv3d": lambda x, w: F.conv3d(x[:, None], w[:, None, :2], stride=(2, 3, 3)),
    "einsum": lambda x, w: torch.einsum("b...w,b...v,ocij->bwvo", x, x, w) / 99,
    "norm": lambda x, w: x.norm(dim=-1) + torch.norm(x, 2, 3),
    "linalg_vector_norm": lambda x, w: torch.linalg.vector_norm(x, ord=2, dim=1, keepdim=True),
    "normalize": lambda x, w: F.normalize(x, dim=-1),
    "var": lambda x, w: x.var((1, 2)) + x.var((1, 2), unbiased=False),
    "std": lambda x, w: x.std(1, correction=0, keepdim=True),
    "logsumexp": lambda x, w: x.logsumexp(2),
    "group_norm": lambda x, w: F.group_norm(x, 2, w[0, :, 0, 0], w[1, :, 0, 0]),
    "interpolate": lambda x, w: F.interpolate(x, size=(7, 19), mode="bicubic"),
    "avg_pool2d": lambda x, w: F.avg_pool2d(x, 3),
    "adaptive_avg_pool2d": lambda x, w: F.adaptive_avg_pool2d(x, 1),
}
ELEMENTWISE = [F.elu, torch.exp2, torch.rsqrt, lambda x: x**1.7, lambda x: x.pow(-0.5)]


@pytest.fixture(autouse=True)
def exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("name", CALLS)
def test_a_call_keeps_its_meaning_and_gradient_and_becomes_invariant(name, device):
    x, w = torch.randn(9, 6, 13, 11, device=device), torch.randn(12, 6, 3, 3, device=device)
    wanted = CALLS[name](x.requires_grad_(), w)
    together, replaced = call_in_mode(CALLS[name], x, w)
    assert name in replaced
    torch.testing.assert_close(together, wanted, atol=2e-4, rtol=1e-4)
    weights = torch.randn_like(wanted)
    gradients = (torch.autograd.grad(y, x, weights) for y in (together, wanted))
    torch.testing.assert_close(*gradients, atol=2e-4, rtol=1e-4)
    assert torch.equal(call_in_mode(CALLS[name], x[5:6], w)[0], together[5:6])


@pytest.mark.parametrize("function", ELEMENTWISE)
def test_the_tail_of_a_tensor_rounds_as_the_rest_does(function, dtype):
    x = (torch.rand(999) * 3 - (function is F.elu) * 3 + 0.01).to(dtype)
    with set_batch_invariant_mode():
        whole, pieces = function(x), torch.cat([function(piece) for piece in x.split(3)])
    assert torch.equal(whole, pieces)
    torch.testing.assert_close(whole, function(x))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@given(
    kernel=st.lists(st.integers(1, 3), min_size=1, max_size=3),
    groups=st.sampled_from([1, 2, 4]),
    outputs=st.sampled_from([4, 8]),
    stride=st.integers(1, 2),
    dilation=st.integers(1, 2),
    padding=st.sampled_from([0, 2, "same", "valid"]),
    batch=st.sampled_from([(), (2,)]),
)
def test_any_convolution_matches_torchs(kernel, groups, outputs, stride, dilation, padding, batch):
    kind, stride = getattr(torch.nn, f"Conv{len(kernel)}d"), 1 if padding == "same" else stride
    layer = kind(4, outputs, kernel, stride, padding, dilation, groups)
    x = torch.randn(*batch, 4, *range(5, 5 + len(kernel)))
    torch.testing.assert_close(call_in_mode(layer, x)[0], layer(x), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "case",
    ["ij,jk 23 34", "bhqd,bhkd->bhqk 2134 2564", "...d,ed->...e 234 54", "i,j->ij 2 3", "ij->j 23",
     "...ij,...jk 5123 434", "ii->i 33", "ij,ij-> 23 23", "ab,bc,cd->da 23 34 45", "i,kl->l 2 45"],
)  # fmt: skip
def test_any_einsum_matches_torchs(case):
    equation, *shapes = case.split()
    operands = [torch.randn(*map(int, shape)) for shape in shapes]
    found = call_in_mode(torch.einsum, equation, *operands)[0]
    torch.testing.assert_close(found, torch.einsum(equation, *operands))
