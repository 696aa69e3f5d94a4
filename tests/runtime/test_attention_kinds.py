"""Each kind of attention gives transformers' logits, with the same bits however tokens arrive."""

import copy
from unittest import mock

import pytest
import torch
import transformers

import nvfp4kit
from nvfp4kit.generation.program import Program, program_of
from nvfp4kit.generation.steps import add_fast_steps
from nvfp4kit.invariance.model import make_invariant, outside_guarantee
from tiny_models import SMALL, build

pytestmark = pytest.mark.filterwarnings("ignore:these layers are outside")
SLIDING, FULL = "sliding_attention", "full_attention"
LATENT = {
    "num_key_value_heads": 4, "first_k_dense_replace": 2, "kv_lora_rank": 32, "q_lora_rank": 48,
    "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16,
}  # fmt: skip
# With one head, about half of an indexer's scores tie at zero.
SPARSE = LATENT | {"index_topk": 24, "index_n_heads": 1, "index_head_dim": 32}
COMPRESSED = {
    "num_key_value_heads": 1, "q_lora_rank": 32, "o_lora_rank": 16, "o_groups": 2, "head_dim": 32,
    "qk_rope_head_dim": 8, "sliding_window": 6, "compress_ratios": [4, 128], "compress_rate_hca": 8,
    "index_topk": 3, "index_n_heads": 16, "index_head_dim": 16, "n_routed_experts": 4,
    "num_experts_per_tok": 2, "moe_intermediate_size": 32, "num_hash_layers": 0,
}  # fmt: skip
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
OTHERS = {
    "compressors": ("deepseek_v4", COMPRESSED),
    "blocks": ("minimax_m3_vl_text", {
        "layer_types": ["minimax_m3_sparse"] * 2, "mlp_layer_types": ["dense"] * 2,
        "dense_intermediate_size": 96, "index_n_heads": 2, "index_head_dim": 16,
        "index_block_size": 4, "index_topk_blocks": 3,
    }),
}  # fmt: skip


def invariant(plain, device):
    model = copy.deepcopy(plain).to(device).requires_grad_(False)
    make_invariant(model)
    add_fast_steps(model)
    return model


def plain_model(kind):
    family, changes = (KINDS | SCALED | OTHERS)[kind]
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this version of transformers has no {family}")
    plain = build(family, SMALL, pad_token_id=0, **changes).requires_grad_(False)
    plain.set_attn_implementation("eager")
    for buffer in plain.state_dict().values():
        if buffer.shape == (1,):  # Gemma 4's gain for each block starts at 1.
            buffer.uniform_(0.5, 1.5)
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


def test_compressed_attention_is_right_and_invariant(device):
    plain, ids = plain_model("compressors"), torch.randint(256, (1, 24))
    model = invariant(plain, device)
    found = model(ids.to(device)).logits.cpu()
    torch.testing.assert_close(found, plain(ids).logits, rtol=0, atol=1e-4)
    assert_verifies(model, tokens=20)


def test_blocks_of_keys_are_selected_as_transformers_selects_them(device):
    # Older versions take a position for a place in the row, which is wrong with any padding.
    shorter = 22 if hasattr(transformers.masking_utils, "create_compression_mask") else 30
    plain, (ids, mask) = plain_model("blocks"), left_padded([30, shorter], "cpu")
    model, positions = invariant(plain, device), (mask.cumsum(1) - 1).clamp(min=0)
    found = model(ids.to(device), attention_mask=mask.to(device)).logits.cpu()
    wanted = plain(ids, attention_mask=mask, position_ids=positions).logits
    torch.testing.assert_close(found[mask == 1], wanted[mask == 1], rtol=0, atol=1e-4)
    assert program_of(model).reach == 12
    assert "count the padding" in str(outside_guarantee(model))
    prompts, options = [ids[0], ids[0, 3:]], {"max_new_tokens": 2, "return_logits": True}
    together, alone = (nvfp4kit.generate(model, x, **options)[-1] for x in (prompts, prompts[1:]))
    assert torch.equal(together.logits, alone.logits)


def test_an_indexer_takes_the_earliest_of_equal_scores(device):
    model = invariant(plain_model("sparse"), device)
    indexer, chosen = model.model.layers[0].self_attn.indexer, []
    indexer.weights_proj.weight.zero_()
    indexer.register_forward_hook(lambda _, __, indices: chosen.append(indices))
    model(torch.randint(256, (1, 90), device=device))
    assert sorted(chosen[0][0, -1].tolist()) == list(range(SPARSE["index_topk"]))


LONG = {
    "rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 16,
    "short_factor": [1.0] * 8, "long_factor": [4.0] * 8,
}  # fmt: skip
SCALED = {
    "longrope": ("phi3", {"rope_parameters": LONG, "original_max_position_embeddings": 16}),
    "dynamic": ("llama", {
        "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4},
        "max_position_embeddings": 16,
    }),
}  # fmt: skip


def left_padded(lengths, device):
    ids = torch.randint(1, 256, (len(lengths), max(lengths)), device=device)
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    return ids, mask.long().to(device)


@pytest.mark.parametrize("kind", SCALED)
def test_rope_follows_a_rows_own_length(kind, device):
    plain, lengths = plain_model(kind), [30, 16, 17, 5, 22]
    model, (ids, mask) = invariant(plain, device), left_padded(lengths, device)
    together = model(ids, attention_mask=mask).logits
    for row, length in enumerate(lengths):
        own = ids[row : row + 1, -length:]
        assert torch.equal(together[row, -length:], model(own).logits[0])
        wanted = copy.deepcopy(plain)(own.cpu()).logits[0]  # Dynamic scaling keeps state there.
        torch.testing.assert_close(together[row, -length:].cpu(), wanted, rtol=0, atol=1e-4)


def assert_rows_generate_as_forward(model, lengths, steps):
    ids, mask = left_padded(lengths, model.device)
    found = model.generate(
        ids, attention_mask=mask, max_new_tokens=steps, eos_token_id=None, pad_token_id=0,
        do_sample=False, output_logits=True, return_dict_in_generate=True,
    )  # fmt: skip
    for row, length in enumerate(lengths):
        own = found.sequences[row : row + 1, -length - steps :]
        for step, logits in enumerate(found.logits):
            assert torch.equal(logits[row], model(own[:, : length + step]).logits[0, -1])


def test_each_row_passes_longropes_switch_at_its_own_length(device):
    model = invariant(plain_model("longrope"), device)
    program = program_of(model)
    with mock.patch.object(Program, "__call__", autospec=True, side_effect=Program.__call__) as spy:
        assert_rows_generate_as_forward(model, [15, 12, 3], 12)
    assert program_of(model) is program
    assert spy.call_args.args[0].reach == 2048  # The late steps are replayed too.


@pytest.mark.parametrize("family", ["whisper", "trocr", "plbart", "blenderbot-small"])
def test_a_table_of_positions_skips_the_padding(family, device):
    config = transformers.AutoConfig.for_model(
        family, vocab_size=256, d_model=32, decoder_layers=1, encoder_layers=1, decoder_ffn_dim=48,
        decoder_attention_heads=2, pad_token_id=0, bos_token_id=1, decoder_start_token_id=1,
        eos_token_id=2,
    )  # fmt: skip
    plain = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    ids, mask = left_padded([9, 4], device)
    model = invariant(plain, device)
    found = model.generate(
        ids, attention_mask=mask, max_new_tokens=3, output_logits=True, return_dict_in_generate=True
    )
    wanted = plain(found.sequences[1:, 5:-1].cpu()).logits[0, -3:]
    torch.testing.assert_close(torch.stack(found.logits)[:, 1].cpu(), wanted, rtol=0, atol=1e-5)


def test_verify_reports_what_a_model_raises(device):
    model = invariant(plain_model("sinks"), device)

    def refuse_batches(_, inputs):
        if len(inputs[0]) == 9:
            raise ValueError("too many rows")

    model.model.norm.register_forward_pre_hook(refuse_batches)
    failed = [check for check in nvfp4kit.verify(model, tokens=4).checks if not check.passed]
    assert [check.first_difference for check in failed] == ["it raises ValueError: too many rows"]


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
@pytest.mark.parametrize("kind", ["compressors", "chunks"])
def test_checkpointing_gives_the_same_gradients(kind):
    model, (ids, mask) = invariant(plain_model(kind), "cpu").train(), left_padded([20, 13], "cpu")
    table = model.get_input_embeddings().weight.requires_grad_()

    def gradient():
        logits = model(ids, attention_mask=mask, use_cache=False).logits
        table.grad = None
        logits[mask == 1].square().mean().backward()
        return table.grad

    wanted = gradient()
    model.gradient_checkpointing_enable()
    torch.testing.assert_close(gradient(), wanted, rtol=1e-3, atol=1e-6)
