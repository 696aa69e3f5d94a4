from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nvfp4kit import kernels
from nvfp4kit.kernels import attend_backward
from nvfp4kit.kernels.dequantize import dequantize, dequantize_torch
from support import assert_rounded, random_weight, relative_error


@pytest.mark.parametrize("shape", [(1, 16), (37, 48), (64, 784)])
def test_dequantize_matches_its_twin(shape, device, dtype):
    weight = random_weight(*shape, device)
    assert_rounded(dequantize(weight, dtype), dequantize_torch(weight, torch.float32))
    weight.global_scale.fill_(2048)
    assert torch.equal(dequantize(weight, dtype), dequantize_torch(weight, dtype))


def assert_gradients_match(q, k, v, mask, **options):
    given = (q, k, v, mask, options.get("sinks"))
    learned = [x for x in given if x is not None and x.requires_grad]
    weights = torch.randn(*q.shape[:3], v.shape[3], device=q.device)
    found, wanted = (
        torch.autograd.grad((attend(q, k, v, mask, **options) * weights).sum(), learned)
        for attend in (kernels.attention, kernels.attention_torch)
    )
    slack = max(3 * torch.finfo(q.dtype).eps, 2e-5)
    for ours, twins in zip(found, wanted, strict=True):
        assert ours.dtype == twins.dtype
        assert (ours - twins).abs().max() < 1e-5 or relative_error(ours, twins) < slack


def random(*shape, **options):
    return torch.randn(shape, **options).requires_grad_()


@given(
    queries=st.integers(1, 40), keys=st.integers(1, 40), causal=st.booleans(),
    window=st.none() | st.integers(1, 12), chunked=st.booleans(), width=st.sampled_from([8, 16]),
    extra=st.sampled_from(["", "padding", "holes", "fixed bias", "bias", "softcap", "sinks"]),
)  # fmt: skip
def test_attention_has_its_twins_gradients_in_blocks(queries, keys, extra, width, **options):
    q, k, v = random(2, 4, queries, 16), random(2, 2, keys, 16), random(2, 2, keys, width)
    masks = {
        "padding": torch.arange(keys) >= torch.tensor([0, keys // 2])[:, None, None, None],
        "holes": torch.rand(2, 4, queries, keys) < 0.3,
        "fixed bias": torch.randn(queries, keys).relu().log(),
        "bias": random(1, 4, 1, keys),
    }
    options |= {"softcap": {"softcap": 2.0}, "sinks": {"sinks": random(4)}}.get(extra, {})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attend_backward, "BLOCK_SCORES", 500)
        assert_gradients_match(q, k, v, masks.get(extra), **options)


@pytest.mark.parametrize("extra", ["causal", "window", "padding", "softcap"])
@pytest.mark.parametrize("width", [64, 72, 256])
def test_attentions_gradients_in_each_type(extra, width, device, dtype):
    make = partial(random, device=device, dtype=dtype)
    q, k, v = (make(2, 131, heads, width).transpose(1, 2) for heads in (4, 2, 2))
    real = torch.arange(131, device=device) >= torch.tensor([[0], [50]], device=device)
    options = {"window": {"window": 20}, "softcap": {"softcap": 2.0}}.get(extra, {})
    mask = real[:, None, None] if extra == "padding" else None
    assert_gradients_match(q, k, v, mask, causal=True, **options)


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, _, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        made = (x for x in tree_leaves(result) if isinstance(x, torch.Tensor))
        sizes = (x.untyped_storage().nbytes() // x.itemsize for x in made)
        self.elements = max([self.elements, *sizes])
        return result


@pytest.mark.parametrize("options", [{}, {"window": 700}, {"softcap": 5.0}])
def test_no_tensor_is_as_large_as_one_heads_scores(options, device, monkeypatch):
    monkeypatch.setattr(attend_backward, "BLOCK_SCORES", 1 << 18)
    q, k = random(1, 4, 1024, 16, device=device), random(1, 2, 1024, 16, device=device)
    loss = kernels.attention(q, k, k, causal=True, **options).sum()
    with Largest() as largest:
        loss.backward()
    assert q.numel() <= largest.elements <= 1 << 19


@pytest.mark.parametrize("options", [{"window": 5}, {"softcap": 2.0}], ids=str)
def test_compiled_gradients(options):
    torch.compiler.reset()
    attend = partial(kernels.attention, causal=True, **options)
    compiled = torch.compile(
        lambda x: attend(x, x, x), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    with torch._dynamo.config.patch(error_on_recompile=True):
        for batch in (3, 5):
            x = random(batch, 2, 20, 16)
            found = (torch.autograd.grad(y.sum(), x) for y in (compiled(x), attend(x, x, x)))
            torch.testing.assert_close(*found)


def test_a_sums_input_may_change_in_place_as_in_torch():
    """DeepSeek's routers normalize their weights so."""
    x, gradients = random(3, 5), []
    for total in (kernels.row_sum, kernels.row_sum_torch):
        weights = x.abs()
        weights /= total(weights)[:, None]
        gradients.append(torch.autograd.grad(weights.square().sum(), x))
    torch.testing.assert_close(*gradients)
