"""Families whose own code loses a sequence's past, or takes padding for a part of it."""

import pytest
import torch
import transformers

import nvfp4kit
from nvfp4kit.invariance.model import make_invariant
from tiny_models import SMALL, build

pytestmark = pytest.mark.filterwarnings("error::nvfp4kit.invariance.model.InvarianceWarning")
IDS = torch.randint(256, (2, 30), generator=torch.Generator().manual_seed(0))
INDEXED = {
    "layer_types": ["indexed_attention"] * 2, "mlp_only_layers": [0, 1], "index_layers": [0],
    "mlp_only_intermediate_size": 96, "kv_source_layers": [0, 0], "index_num_heads": 2,
    "index_topk": 4, "index_pool_size": 16, "index_compression": 4, "index_num_local_tokens": 3,
    "index_num_sink_tokens": 1,
}  # fmt: skip


def granite_with_vision():
    text = SMALL | {"num_hidden_layers": 2, "num_key_value_heads": 2, "vocab_size": 275}
    config = transformers.AutoConfig.for_model(
        "granite4_vision", text_config=text, deepstack_layer_map=[[-1, 0]], downsample_rate="1/2",
        vision_config={"model_type": "clip_vision_model", "num_hidden_layers": 1} | SMALL,
    )  # fmt: skip
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


MODELS = {
    "llama": lambda: build("llama", sliding_window=6),  # which its code never reads
    "moshi": lambda: build("moshi", sliding_window=6, ffn_dim=96),
    "granite4_vision": granite_with_vision,
    "kolibri1_1": lambda: build("kolibri1_1", **INDEXED),
}


@pytest.mark.parametrize("family", MODELS)
@torch.no_grad()
def test_it_gives_the_whole_sequences_logits_however_it_is_fed(family, device):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this version of transformers has no {family}")
    model = MODELS[family]()
    wanted = model(input_ids=IDS).logits
    make_invariant(model.to(device))

    found = model(input_ids=IDS.to(device)).logits.cpu()
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-4)
    assert [x.name for x in nvfp4kit.verify(model, tokens=30).checks if not x.passed] == []


@pytest.mark.parametrize("length", [6, 30], ids=["within the budget", "past it"])
@torch.no_grad()
def test_an_indexer_skips_padding_anywhere(length):
    if "kolibri1_1" not in transformers.CONFIG_MAPPING:
        pytest.skip("this version of transformers has no kolibri1_1")
    make_invariant(model := MODELS["kolibri1_1"]())
    ids, mask = IDS[:, :length], torch.ones(2, length, dtype=torch.long)
    mask[0, [0, 2, -1]] = 0

    first = model(ids[:, :3], attention_mask=mask[:, :3], use_cache=True)
    rest = model(ids[:, 3:], attention_mask=mask, cache=first.cache)

    found = torch.cat([first.logits, rest.logits], 1)[0, mask[0] == 1]
    assert torch.equal(found, model(ids[:1, mask[0] == 1]).logits[0])


def test_a_window_that_is_used_still_bounds_the_cache():
    make_invariant(model := build("mistral"))
    assert model(IDS, use_cache=True).past_key_values.is_sliding == [True, True]
