"""The InvarianceWarning names what is outside the guarantee, and nothing else."""

import warnings

import pytest
import torch

import nvfp4kit
import tiny_vision
from nvfp4kit.invariance import probe
from nvfp4kit.invariance.model import InvarianceWarning, make_invariant, outside_guarantee
from nvfp4kit.invariance.warning import no_invariance_warning
from nvfp4kit.runtime import attention
from tiny_models import build

pytestmark = pytest.mark.filterwarnings("error::nvfp4kit.invariance.model.InvarianceWarning")


class Own(torch.nn.Module):
    """A layer of a class that nothing knows."""

    def __init__(self, function):
        super().__init__()
        self.function, self.scale = function, torch.nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.function(x) * self.scale


def with_activation(function, device="cpu"):
    model = build().to(device)
    model.model.layers[1].mlp.act_fn = Own(function).to(device).eval()
    return model


def failures(model):
    return [check.name for check in nvfp4kit.verify(model, tokens=9).checks if not check.passed]


def test_an_unknown_layer_of_covered_ops_is_not_named(device):
    make_invariant(model := with_activation(lambda x: x.tanh() * x.std(-1, keepdim=True), device))
    assert failures(model) == []


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x + x.roll(1, 1), "changes with padding or the cache"),
        (lambda x: x + (x.shape[1] == 1), "changes with padding or the cache"),
        (lambda x: x + 0 * x.prod(-1, keepdim=True), "calls prod"),
        (lambda x: x + 0 * (x.sum(-1, True) if x.shape[1] > 1 else x.mean(-1, True)), "decodes"),
    ],
)
def test_only_the_layer_that_differs_is_named(function, reason, device):
    with pytest.warns(InvarianceWarning) as caught:
        make_invariant(model := with_activation(function, device))
    (named,) = outside_guarantee(model)
    assert named.startswith(f"model.layers.*.mlp.act_fn (Own) {reason}")
    assert len(caught) == 1 and named in str(caught[0].message)


def test_a_layer_that_only_images_reach_is_named_when_they_do():
    model = tiny_vision.build("llava")
    model.model.multi_modal_projector.act = Own(lambda x: x.prod(-1, keepdim=True) + x)
    make_invariant(model)
    inputs = torch.full((1, 25), tiny_vision.IMAGE), torch.randn(1, 3, 40, 40)
    with pytest.warns(InvarianceWarning, match=r"multi_modal_projector.act \(Own\) calls prod"):
        model(*inputs)
    model(*inputs)  # only once


def test_the_probe_leaves_training_mode_and_the_random_state_alone():
    model = build(attention_dropout=0.5).train()
    state = torch.get_rng_state()
    make_invariant(model)
    assert all(module.training for module in model.modules())
    assert torch.equal(state, torch.get_rng_state())


def test_a_silenced_load_runs_nothing(packed, monkeypatch):
    monkeypatch.setattr(probe, "run", lambda _: pytest.fail("it was probed"))
    with no_invariance_warning():
        nvfp4kit.load(packed, "cpu")


@pytest.mark.parametrize("family", ["bert", "roberta", "stablelm"])
def test_decoders_that_number_tokens_or_attend_in_their_own_way_are_invariant(family, device):
    make_invariant(model := build(family, is_decoder=True).to(device))
    assert failures(model) == []


def test_the_caches_old_name_and_a_missing_mask_lose_no_tokens():
    """Bamba's own code would number each new token 0."""
    sizes = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 16, "attn_layer_indices": [1]}
    make_invariant(model := build("bamba", **sizes))
    ids = torch.arange(5)[None]
    with torch.no_grad(), warnings.catch_warnings(action="ignore", category=FutureWarning):
        cache = model(ids[:, :4], use_cache=True).past_key_values
        step = model(ids[:, 4:], past_key_values=cache).logits
        assert torch.equal(step, model(ids).logits[:, 4:])


@pytest.mark.parametrize("suits", [True, False])
def test_a_family_with_only_eager_attention_gets_ours_if_that_gives_its_logits(suits, monkeypatch):
    model, attend = build(), attention.attend
    model.set_attn_implementation("eager")
    model._supports_attention_backend = model._supports_sdpa = False
    if not suits:
        monkeypatch.setattr(attention, "attend", lambda *a, **k: (-attend(*a, **k)[0], None))
    with no_invariance_warning():
        make_invariant(model)
    monkeypatch.undo()
    attention.register()
    assert model.config._attn_implementation == (attention.NAME if suits else "eager")


def test_the_probe_runs_one_block_of_each_kind():
    types = ["sliding_attention", "sliding_attention", "full_attention", "full_attention"]
    make_invariant(model := build("gemma3_text", num_hidden_layers=4, layer_types=types))
    assert [bool(block.mlp.forward.calls) for block in model.model.layers] == [1, 0, 1, 0]
    assert failures(model) == []
