"""The kernels as torch.library ops: compiling, CUDA graphs, gradients and very large inputs."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad

from nvfp4kit import kernels
from support import needs_gpu, random_weight

NAMES = [
    "softmax", "log_softmax", "layer_norm", "rms_norm", "token_mixing", "row_sum", "row_mean",
    "row_prod", "matmul", "nvfp4_matmul", "attention",
]  # fmt: skip


def call_of(name, device, size=32, dtype=torch.float32):
    """How to call a kernel or its twin on x of [batch, size, size], and its other float inputs."""
    gamma, beta = (v.to(dtype).clone() for v in torch.randn(2, size, device=device))
    weight = random_weight(size, size, device)
    matrix = weight.dequantize(dtype)
    mask = torch.arange(size, device=device) > 2
    return {
        "layer_norm": (lambda f, x: f(x, gamma, beta), [gamma, beta]),
        "rms_norm": (lambda f, x: torch.add(*f(x, gamma, residual=x.flip(1))), [gamma]),
        "token_mixing": (lambda f, x: f(x, gamma, beta), [gamma, beta]),
        "matmul": (lambda f, x: f(x, matrix, beta), [matrix, beta]),
        "nvfp4_matmul": (lambda f, x: f(x, weight, beta), [beta]),
        "attention": (lambda f, x: f(x[:, None], x[:, None], x[:, None], mask, causal=True), []),
    }.get(name, (lambda f, x: f(x), []))


@pytest.fixture(params=NAMES)
def name(request):
    return request.param


def test_gradients_match_the_twins(name, device):
    call, others = call_of(name, device)
    inputs = [t.requires_grad_() for t in (torch.randn(3, 32, 32, device=device), *others)]
    ours, twins = (call(getattr(kernels, n), inputs[0]) for n in (name, f"{name}_torch"))
    upstream = torch.randn_like(ours)
    found, wanted = (torch.autograd.grad(y, inputs, upstream) for y in (ours, twins))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("training", [False, True])
def test_one_graph_serves_every_batch_size(name, training, device):
    function = partial(call_of(name, device)[0], getattr(kernels, name))
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: function(x), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    with torch._dynamo.config.patch(error_on_recompile=True):
        for batch in (3, 5, 40):
            x = torch.randn(batch, 32, 32, device=device, requires_grad=training)
            found, wanted = compiled(x), function(x)
            assert torch.equal(found, wanted)
            if training:
                gradients = [torch.autograd.grad(y.square().sum(), x) for y in (found, wanted)]
                torch.testing.assert_close(*gradients)


def test_softmax_compiles_once_with_inductor(device):
    torch.compiler.reset()
    compiled = torch.compile(kernels.softmax, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for batch in (2, 7, 32, 100):
            x = torch.randn(batch, 32, 1, 256, device=device)
            assert torch.equal(compiled(x), kernels.softmax(x))


def test_fake_implementations_give_the_real_shapes(name):
    real, fake = (
        call_of(name, device)[0](getattr(kernels, name), torch.zeros(3, 32, 32, device=device))
        for device in ("cpu", "meta")
    )
    assert (fake.shape, fake.dtype) == (real.shape, real.dtype)


def test_gradients_that_do_not_exist_raise():
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        kernels.softmax(forward_ad.make_dual(torch.zeros(4), torch.ones(4)))
    weight = random_weight(16, 16)
    weight.global_scale.requires_grad_()
    with pytest.raises(NotImplementedError, match="cannot be trained"):
        kernels.nvfp4_matmul(torch.ones(1, 16), weight).sum().backward()


def assert_replays(function, x):
    function(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = function(x)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert torch.equal(y, function(x))


@needs_gpu
def test_a_cuda_graph_replays_on_new_values(name):
    call, _ = call_of(name, "cuda", 128, torch.bfloat16)
    assert_replays(
        partial(call, getattr(kernels, name)), torch.randn(3, 128, 128).cuda().bfloat16()
    )


@needs_gpu
def test_a_cuda_graph_replays_kernels_that_split_their_work():
    weight, x = random_weight(512, 8192, "cuda"), torch.randn(8, 8192).cuda().bfloat16()
    assert_replays(lambda x: kernels.nvfp4_matmul(x, weight), x)
    assert_replays(lambda x: kernels.softmax(x.view(1, -1)), x)
    assert_replays(
        lambda x: kernels.attention(x.view(1, 1, -1, 64)[:, :, :1], *[x.view(1, 1, -1, 64)] * 2), x
    )


@needs_gpu
def test_the_last_rows_are_right_past_two_to_the_31_elements(name):
    call, _ = call_of(name, "cuda", 128, torch.bfloat16)
    x = torch.randn(2**17 + 3, 128, 128, device="cuda", dtype=torch.bfloat16)
    function = partial(call, getattr(kernels, name))
    assert torch.equal(function(x)[-3:], function(x[-3:]))


@needs_gpu
def test_one_row_is_right_past_two_to_the_31_elements():
    x = torch.zeros(2**31 + 40, device="cuda", dtype=torch.bfloat16)
    x[-1] = 64
    assert kernels.row_sum(x).item() == 64
    assert kernels.softmax(x)[-1].item() == 1
    assert kernels.rms_norm(x, eps=0)[-1].item() == pytest.approx(2**15.5, rel=0.01)
