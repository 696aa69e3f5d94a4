import pytest
import torch

from nvfp4kit.kernels import moe
from nvfp4kit.kernels.norms import Norm, norm_add_norm
from nvfp4kit.kernels.routing import Routing, route, route_torch, top_k
from support import assert_rounded, random_weight


def stack_of(count, n, k, device):
    weight = random_weight(count * n, k, device)
    return moe.Stack(
        weight.code_tiles, weight.scale_tiles, 999 + 999 * torch.rand(count, 2, device=device)
    )


@pytest.mark.parametrize(("count", "n", "k"), [(32, 1536, 2048), (5, 96, 208)])
def test_a_pair_is_right_and_the_same_whoever_shares_its_expert(
    count, n, k, dtype, device_by_route
):
    device = device_by_route
    count, tokens = (count, 700) if device == "cuda" else (min(count, 6), 40)
    stack, x = stack_of(count, n, k, device), torch.randn(tokens, k, device=device).to(dtype)
    choices = torch.rand(tokens, count - 1, device=device).topk(3).indices  # One stays idle.
    together = moe.grouped_matmul(x, stack, choices)
    assert_rounded(together, moe.grouped_matmul_torch(x.float(), stack, choices).double())
    for rows in (1, 2, 9, 30, 60, 200):
        assert torch.equal(
            moe.grouped_matmul(x[-rows:], stack, choices[-rows:]), together[-3 * rows :]
        )
    assert torch.equal(moe.grouped_matmul(x.repeat_interleave(3, 0), stack, choices), together)
    assert all(torch.equal(moe.grouped_matmul(x, stack, choices), together) for _ in range(20))
    assert moe.grouped_matmul(x[:0], stack, choices[:0]).shape == (0, n)


def other_stack(kind, count, n, k, dtype, device):
    bias = torch.randn(count, n // 2, 2, device=device).to(dtype).mT  # interleaved
    weights = torch.randn(count, n, k, device=device) / k**0.5
    if kind == "nvfp4":
        return stack_of(count, n, k, device)._replace(bias=bias)
    if kind.startswith("fp8"):
        scales = 0.5 + torch.rand(count, n if kind == "fp8" else 2, device=device)
        return moe.Stack(weights.to(torch.float8_e4m3fn), None, scales, bias)
    stored = weights.mT.contiguous().mT if kind == "transposed" else weights
    return moe.Stack(stored.to(dtype), bias=bias)


@pytest.mark.parametrize(
    ("kind", "gate", "dtype"),
    [
        ("nvfp4", moe.Gate("silu", True, 1.5, 1.702, 1.0), torch.bfloat16),
        ("nvfp4", moe.Gate("relu2"), torch.float16),
        ("nvfp4", moe.Gate("gelu_tanh", True), torch.float32),
        ("fp8", moe.Gate("silu", True, 1.5), torch.bfloat16),
        ("fp8 by tensor", moe.NO_GATE, torch.float16),
        ("dense", moe.Gate("gelu", True), torch.bfloat16),
        ("transposed", moe.NO_GATE, torch.bfloat16),
        ("transposed", moe.Gate("relu2"), torch.float32),
    ],
    ids=str,
)
def test_every_kind_of_expert_is_right_and_invariant(kind, gate, dtype, device):
    stack, x = other_stack(kind, 5, 160, 336, dtype, device), torch.randn(330, 336, device=device)
    x, choices = x.to(dtype), torch.rand(330, 4, device=device).topk(3).indices
    plain, together = (moe.grouped_matmul(x, stack, choices, g) for g in (moe.NO_GATE, gate))
    assert_rounded(plain, moe.grouped_matmul_torch(x.float(), stack, choices).double())
    assert torch.equal(together, gate(plain))
    torch.testing.assert_close(together, gate.twin(plain), atol=1e-3, rtol=0.02)
    for rows in (1, 2, 50):
        alone = moe.grouped_matmul(x[-rows:], stack, choices[-rows:], gate)
        assert torch.equal(alone, together[-3 * rows :])


@pytest.mark.parametrize("tokens", [1, 7, 40])
def test_the_fused_sums_have_the_bits_of_the_plain_ones(tokens, device):
    stack = other_stack("nvfp4", 16, 96, 64, torch.bfloat16, device)
    x, weights, shared, residual = (
        torch.randn(*shape, device=device).bfloat16()
        for shape in ((3 * tokens, 64), (tokens, 3), (tokens, 96), (tokens, 96))
    )
    choices, norm = torch.rand(tokens, 16, device=device).topk(3).indices, Norm(None, 1e-6)
    outputs = moe.grouped_matmul(x, stack, choices)
    plain = moe.combine(outputs, weights)
    torch.testing.assert_close(plain, moe.combine_torch(outputs, weights))
    assert torch.equal(moe.combine_with(shared, outputs, weights), plain + shared)
    deferred = moe.combined_matmul(x, stack, choices, weights)
    assert torch.equal(norm_add_norm(deferred, None, residual, norm)[1], plain + residual)


@pytest.mark.parametrize("kind", ["nvfp4", "transposed"])
def test_gradients_reach_the_tokens_the_router_and_dense_weights(kind, device):
    stack, gate = other_stack(kind, 4, 32, 48, torch.float32, device), moe.Gate("silu", True, 2.0)
    x, router = torch.randn(7, 48, device=device), torch.randn(4, 48, device=device) / 7
    trained = [
        t.requires_grad_() for t in (x, router, stack.bias, stack.values)[: 3 + (kind != "nvfp4")]
    ]
    routing = Routing(2, "sigmoid", True, 2.5)
    _, weights, choices = route(x, router, None, None, routing)
    ours = moe.combine(moe.grouped_matmul(x, stack, choices, gate), weights)
    _, weights, choices = route_torch(x, router, None, None, routing)
    twin = moe.combine_torch(moe.grouped_matmul_torch(x, stack, choices, gate), weights)
    torch.testing.assert_close(ours, twin, atol=1e-4, rtol=1e-4)
    gradients = (torch.autograd.grad(y.square().sum(), trained) for y in (ours, twin))
    torch.testing.assert_close(*gradients, atol=1e-2, rtol=1e-3)


@pytest.mark.parametrize(
    ("routing", "biased", "dtype"),
    [
        (Routing(6), False, torch.float16),
        (Routing(4, normalized=True), False, torch.bfloat16),
        (Routing(6, "sigmoid", True, 2.5, 5, 2, 2, True, True), True, torch.bfloat16),
        (Routing(3, "softmax", False, 1.0, 4, 2, 1, True, True), False, torch.float32),
        (Routing(6, "sqrt_softplus", True, 1.5), True, torch.bfloat16),
    ],
    ids=str,
)
def test_routing_takes_the_best_and_the_first_of_a_tie(routing, biased, dtype, device):
    """Whole numbers make every logit exact, and many of them equal."""
    x, weight = (torch.randint(-1, 2, (n, 1100), device=device).to(dtype) for n in (80, 60))
    bias, choice_bias = (torch.randint(-2, 3, (60,), device=device).to(dtype) / 8 for _ in range(2))
    given = weight / 16, bias, choice_bias if biased else None, routing
    found, wanted = route(x, *given), route_torch(x, *given)
    assert torch.equal(found[0], wanted[0])
    assert torch.equal(found[2], wanted[2])
    torch.testing.assert_close(found[1], wanted[1])
    x = torch.randn_like(x)
    for rows in (1, 4, 17):
        for alone, together in zip(route(x[-rows:], *given), route(x, *given), strict=True):
            assert torch.equal(alone, together[-rows:])


@pytest.mark.parametrize(("count", "k"), [(60, 6), (512, 1), (1100, 40)])
def test_top_k_takes_the_first_of_a_tie(count, k, device):
    x = (torch.randint(-9, 3, (3, 7, count), device=device) / 4).bfloat16()
    x[0, 0, 2:] = -torch.inf
    values, places = top_k(x, k)
    wanted = x.cpu().sort(descending=True, stable=True)
    assert torch.equal(values.cpu(), wanted.values[..., :k])
    assert torch.equal(places.cpu(), wanted.indices[..., :k])
