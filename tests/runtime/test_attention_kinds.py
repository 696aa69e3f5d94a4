"""Each kind of attention gives transformers' logits, with the same bits however tokens arrive."""

import copy

import pytest
import torch
import transformers

import nvfp4kit
from nvfp4kit.generation.program import program_of
from nvfp4kit.generation.steps import add_fast_steps
from nvfp4kit.invariance.model import make_invariant
from tiny_models import SMALL, build

pytestmark = pytest.mark.filterwarnings("ignore:these layers are outside")
SLIDING, FULL = "sliding_attention", "full_attention"
LATENT = {
    "num_key_value_heads": 4, "first_k_dense_replace": 2, "kv_lora_rank": 32, "q_lora_rank": 48,
    "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16,
}  # fmt: skip
# With one head, about half of an indexer's scores tie at zero.
SPARSE = LATENT | {"index_topk": 24, "index_n_heads": 1, "index_head_dim": 32}
KINDS = {
    "sinks": ("granite_swa", {"sliding_window": 12, "layer_types": [SLIDING, FULL]}),
    "shared caches": ("gemma4_text", {
        "num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2,
        "sliding_window": 12, "global_head_dim": 32, "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True, "num_global_key_value_heads": 1,
    }),
    "chunks": ("llama4_text", {
        "no_rope_layers": [1, 0], "moe_layers": [], "intermediate_size_mlp": 96, "floor_scale": 8,
        "attention_chunk_size": 12,
    }),
    "sparse": ("deepseek_v32", SPARSE),
}  # fmt: skip


def invariant(plain, device):
    model = copy.deepcopy(plain).to(device).requires_grad_(False)
    make_invariant(model)
    add_fast_steps(model)
    return model


def plain_model(kind):
    family, changes = KINDS[kind]
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this version of transformers has no {family}")
    plain = build(family, SMALL, pad_token_id=0, **changes).requires_grad_(False)
    plain.set_attn_implementation("eager")
    return plain


def assert_verifies(model, **options):
    checks = nvfp4kit.verify(model, **options).checks
    assert [(check.name, check.first_difference) for check in checks if not check.passed] == []


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_right_and_invariant(kind, device):
    plain, ids = plain_model(kind), torch.randint(256, (2, 24))
    model = invariant(plain, device)
    found = model(ids.to(device)).logits.cpu()
    torch.testing.assert_close(found, plain(ids).logits, rtol=0, atol=1e-4)
    assert program_of(model)
    assert_verifies(model, tokens=40)


def test_layers_that_share_a_cache_store_no_pages(device):
    program = program_of(invariant(plain_model("shared caches"), device))
    assert [(layer.key_heads, layer.key_width) for layer in program.layers] == [(2, 16), (1, 32)]
    assert program.mirrors_cache


def test_sparse_attention_is_replayed_while_it_selects_every_key(device):
    model = invariant(plain_model("sparse"), device)
    assert program_of(model).reach == SPARSE["index_topk"]
    assert_verifies(model, tokens=12)


def test_eager_attention_takes_its_temperature_back():
    plain, ids = plain_model("chunks"), torch.randint(256, (1, 24))
    model = invariant(plain, "cpu")
    model.set_attn_implementation("eager")
    torch.testing.assert_close(model(ids).logits, plain(ids).logits, rtol=0, atol=1e-4)
