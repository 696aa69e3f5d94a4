"""What transformers gives to attention is honoured or refused."""

import sys

import pytest
import torch

import nvfp4kit
from nvfp4kit import NVFP4KitError, kernels
from nvfp4kit.runtime.attention import attend, make_mask
from tiny_models import decoded_twin

IDS = torch.arange(40, 64).view(2, 12)


@pytest.mark.parametrize("padded", [False, True])
def test_a_query_sees_only_the_keys_of_its_sparse_indices(padded, device):
    q, k, v = torch.randn(3, 1, 2, 4, 16, device=device)
    indices = torch.tensor([[[0, 3], [1, -1], [0, 1], [3, 2]]], device=device).int()
    real = torch.tensor([[True, True, not padded, True]], device=device)
    mask = make_mask(batch_size=1, q_length=4, kv_length=4, attention_mask=real, device=device)
    seen = torch.tensor([[1, 0, 0, 0], [0, 1, 0, 0], [1, 1, 0, 0], [0, 0, not padded, 1]])

    found, _ = attend(torch.nn.Module(), q, k, v, mask, indices=indices)

    wanted = kernels.attention_torch(q, k, v, seen.bool().to(device))
    torch.testing.assert_close(found.transpose(1, 2), wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_attention_weights_are_the_models_own(family, checkpoints, tmp_path):
    source, packed = checkpoints(family)
    model, twin = nvfp4kit.load(packed, "cpu"), decoded_twin(source, packed, tmp_path)
    found = model(IDS, output_attentions=True)
    torch.testing.assert_close(found.attentions, twin(IDS, output_attentions=True).attentions)
    assert torch.equal(found.logits, model(IDS).logits)


def test_an_unknown_argument_is_refused_unless_the_model_ignores_it_too(packed, monkeypatch):
    model = nvfp4kit.load(packed, "cpu")
    assert torch.equal(model(IDS, spare=3).logits, model(IDS).logits)
    with pytest.raises(NVFP4KitError, match="'blocks'"):
        attend(model.model.layers[0].self_attn, *torch.ones(3, 1, 2, 2, 16), None, blocks=IDS)

    home = sys.modules[type(model).__module__]
    own = home.eager_attention_forward

    def eager(module, query, *rest, **options):
        return own(module, query * options.get("gain", 1), *rest, **options)

    monkeypatch.setattr(home, "eager_attention_forward", eager)
    with pytest.raises(NVFP4KitError, match="'gain'"):
        model(IDS, gain=2)
