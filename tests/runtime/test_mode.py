import threading
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers

import nvfp4kit
from nvfp4kit import set_batch_invariant_mode
from nvfp4kit.kernels import ops

CALLS = {
    "softmax": lambda x, w: (
        x.softmax(-1) + F.softmax(x, dim=1) + torch.softmax(x, 2, torch.float32)
    ),
    "log_softmax": lambda x, w: torch.nn.LogSoftmax(-1)(x) + torch.special.log_softmax(x, dim=-1),
    "layer_norm": lambda x, w: F.layer_norm(x, (600,), w[0], w[1]) + torch.layer_norm(x, (8, 600)),
    "rms_norm": lambda x, w: F.rms_norm(x, [600], w[0]) + torch.rms_norm(x, [600], eps=0.1),
    "mean": lambda x, w: x.mean(-1, keepdim=True) + torch.mean(x, dim=(1, 2))[:, None, None],
    "sum": lambda x, w: x.sum(axis=-1),
    "linear": lambda x, w: F.linear(x, w, w[:, 0]),
    "matmul": lambda x, w: x @ w.T + torch.matmul(x, other=w.T) + (x @ w[0])[..., None],
    "mm": lambda x, w: torch.mm(x[:, 0], w.T) + torch.addmm(w[:, 0], x[:, 0], w.T, alpha=0.5),
    "bmm": lambda x, w: torch.bmm(x, x.mT) + torch.baddbmm(x[..., :8], x, x.mT, beta=0.5),
    "attention": lambda x, w: F.scaled_dot_product_attention(
        x[:, :3, :64], *[x[..., :64]] * 2, is_causal=True
    ),
    "activations": lambda x, w: F.silu(x) + x.sigmoid() + F.gelu(x) + F.gelu(x, approximate="tanh"),
}


def is_routed(call=lambda: torch.ones(2).softmax(0)):
    with mock.patch.object(ops, "_import", wraps=ops._import) as spy:
        call()
    return spy.called


@pytest.mark.parametrize("name", CALLS)
def test_torchs_calls_keep_their_meaning_and_become_invariant(name, device):
    call, x, w = (
        CALLS[name],
        torch.randn(37, 8, 600, device=device),
        torch.randn(70, 600, device=device),
    )
    wanted = call(x, w)
    with set_batch_invariant_mode(True):
        assert is_routed(lambda: call(x, w))
        together, alone = call(x, w), call(x[5:6], w)
    torch.testing.assert_close(together, wanted, atol=5e-4, rtol=1e-4)
    assert torch.equal(alone, together[5:6])


def test_it_nests_and_restores_after_an_exception():
    with pytest.raises(KeyError), set_batch_invariant_mode(True):
        with set_batch_invariant_mode(False):
            assert not is_routed()
            with set_batch_invariant_mode(True):
                assert is_routed()
            assert not is_routed()
        with set_batch_invariant_mode(True):
            assert is_routed()
        assert is_routed()
        raise KeyError
    assert not is_routed()
    assert torch._C._len_torch_function_stack() == 0


def test_other_threads_and_other_types_keep_torchs_kernels():
    found = []
    with set_batch_invariant_mode(True):
        assert not is_routed(lambda: torch.ones(2, 2).double().mean(0) @ torch.ones(2).double())
        assert not is_routed(lambda: torch.ones(2, dtype=torch.long).sum())
        thread = threading.Thread(target=lambda: found.append(is_routed()))
        thread.start()
        thread.join()
    assert found == [False]


def test_gradients_and_autocast_work():
    layer, x = torch.nn.Linear(40, 9), torch.randn(3, 40, requires_grad=True)
    wanted = torch.autograd.grad(layer(x).log_softmax(-1)[:, 0].mean(), [x, *layer.parameters()])
    with set_batch_invariant_mode(True):
        found = torch.autograd.grad(layer(x).log_softmax(-1)[:, 0].mean(), [x, *layer.parameters()])
        with torch.autocast("cpu", torch.bfloat16):
            assert layer(x).dtype == torch.bfloat16
    torch.testing.assert_close(found, wanted)


@torch.no_grad()
def test_torchs_own_transformer_layer_becomes_invariant(device):
    layer = torch.nn.TransformerEncoderLayer(512, 8, 1000, batch_first=True, device=device).eval()
    x = torch.randn(9, 3, 512, device=device)
    with set_batch_invariant_mode(True):
        together, alone = layer(x), layer(x[4:5])
    assert torch.equal(alone, together[4:5])
    torch.testing.assert_close(together, layer(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_dense_transformers_model_stops_depending_on_the_batch(family, checkpoints, device):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoints(family, wide=True)[0])
    with set_batch_invariant_mode(True):
        checks = nvfp4kit.verify(model.to(device), tokens=12).checks
    # Such a model numbers left padding as tokens, which no kernel can mend.
    assert [check.name for check in checks if not check.passed and "left" not in check.name] == []
