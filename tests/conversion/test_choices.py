"""The recipe keys that skip and pin layers, pack the head and add scales for the KV cache."""

import json

import pytest
import torch
import transformers

import nvfp4kit
from nvfp4kit import NVFP4KitError, Recipe
from nvfp4kit.runtime.linear import FP8Linear
from tiny_models import build, convert, decoded_twin, quantization, save, stored_tensors

IDS = torch.arange(40, 100).view(2, 30)
MIXED = Recipe(skip=["layers.0.mlp"], pin={"*.1.self_attn.K_PROJ": "fp8"})


def test_skipped_and_pinned_layers_take_their_siblings_along(source, tmp_path):
    out = convert(source, tmp_path / "out", recipe=MIXED)
    config, tensors = quantization(out), stored_tensors(out)
    assert config["config_groups"]["group_1"]["targets"] == [
        f"model.layers.1.self_attn.{leaf}_proj" for leaf in "kqv"
    ]
    key = "model.layers.0.mlp.up_proj"
    assert key in config["ignore"]
    assert torch.equal(tensors[f"{key}.weight"], stored_tensors(source)[f"{key}.weight"])
    model, twin = nvfp4kit.load(out, "cpu"), decoded_twin(source, out, tmp_path / "twin")
    torch.testing.assert_close(model(IDS).logits, twin(IDS).logits, atol=2e-5, rtol=1e-4)
    layer = model.half().model.layers[1].self_attn.q_proj
    assert type(layer) is FP8Linear and layer.values.dtype == torch.float8_e4m3fn


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_mixed_w4a4_model_is_invariant_and_saves_again(family, tmp_path, device):
    source = save(
        build(family, dtype=torch.bfloat16, max_position_embeddings=96), tmp_path / "source"
    )
    recipe = MIXED.changed(
        activations=True, kv_cache_scales=True, pack_head=True, calibration_rows=2
    )
    out = convert(source, tmp_path / "out", recipe=recipe)
    model = nvfp4kit.load(out, device)
    assert nvfp4kit.verify(model, tokens=12).passed
    written = nvfp4kit.generate(
        model, [1, 2, 3], max_new_tokens=4, return_logits=True, stop_tokens=()
    )
    ids = torch.tensor([[1, 2, 3, *written.tokens[:-1]]], device=device)
    assert torch.equal(model(ids).logits[0, 2:], written.logits)
    model.save_pretrained(tmp_path / "again")
    assert stored_tensors(tmp_path / "again").keys() == stored_tensors(out).keys()
    assert torch.equal(nvfp4kit.load(tmp_path / "again", device)(ids).logits, model(ids).logits)


def test_experts_can_be_pinned_to_fp8(checkpoints, tmp_path):
    source, recipe = checkpoints("mixtral")[0], Recipe(pin={"0.*.experts.2": "fp8"})
    with pytest.raises(NVFP4KitError, match="FP8 experts only with activations"):
        convert(source, tmp_path / "out", recipe=recipe)
    out = convert(
        source, tmp_path / "out", recipe=recipe.changed(activations=True, calibration_rows=1)
    )
    stored = stored_tensors(out).items()
    wide = {key[:-7] for key, x in stored if key.endswith(".weight") and x.itemsize == 1}
    assert len(wide) == 12 and wide <= set(quantization(out)["config_groups"]["group_1"]["targets"])
    twin = decoded_twin(source, out, tmp_path / "twin")
    torch.testing.assert_close(
        nvfp4kit.load(out, "cpu", quantize_activations=False)(IDS).logits,
        twin(IDS).logits,
        atol=2e-5,
        rtol=1e-4,
    )


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_bits_never_go_on_fp8_that_vllm_cannot_load(family, short, tmp_path):
    report = nvfp4kit.quantize(
        short(family), tmp_path / "out", recipe="fast", bits=14, evaluate=False
    )
    assert report.bits_per_weight > 5 and all(
        "_proj" in x and "self_attn" in x for x in report.fp8_layers
    )


@pytest.mark.parametrize("method", ["search", "gptq"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_packed_head_is_untied_and_the_embedding_unharmed(family, method, tmp_path):
    source = save(
        build(family, tie_word_embeddings=True, max_position_embeddings=64), tmp_path / "source"
    )
    recipe = Recipe(method=method, pack_head=True, calibration_rows=4 if method == "gptq" else None)
    out = convert(source, tmp_path / "out", recipe=recipe)
    assert json.loads((out / "config.json").read_text())["tie_word_embeddings"] is False
    assert "lm_head" in quantization(out)["config_groups"]["group_0"]["targets"]
    model, original = (
        nvfp4kit.load(out, "cpu"),
        transformers.AutoModelForCausalLM.from_pretrained(source),
    )
    assert torch.equal(model.get_input_embeddings().weight, original.get_input_embeddings().weight)
    error = model.lm_head.weight.dequantize() - original.lm_head.weight
    assert 0 < error.norm() < 0.3 * original.lm_head.weight.norm()


def test_cache_scales_cover_the_keys_and_values_of_other_text(short, tmp_path):
    out = convert(
        short(), tmp_path / "out", recipe=Recipe(kv_cache_scales=True, calibration_rows=8)
    )
    assert quantization(out)["kv_cache_scheme"]["num_bits"] == 8
    output = transformers.AutoModelForCausalLM.from_pretrained(short())(IDS, use_cache=True)
    layer = next(x for x in output.values() if isinstance(x, transformers.Cache)).layers[1]
    for leaf, held in (("k_scale", layer.keys), ("v_scale", layer.values)):
        assert (
            100 < held.abs().max() / stored_tensors(out)[f"model.layers.1.self_attn.{leaf}"] < 448
        )


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        (Recipe(skip=["layers.7"]), {}, "'layers.7' matches no linear layer"),
        (Recipe(skip=["proj"]), {}, "matches no linear layer"),
        (Recipe(pin={"lm_head": "fp8"}), {}, "lm_head stays dense: output head"),
        (Recipe(skip=["layers"]), {}, "no linear layer .* can be packed"),
        (Recipe(skip=["mlp"], bits=5), {}, "asks for 5 bits a weight, but"),
        (Recipe(), {"bits": 4}, "greater than or equal to 4.5"),
        (MIXED, {"layout": "modelopt"}, "need the layout compressed-tensors"),
    ],
)
def test_wishes_that_cannot_be_met_are_named(recipe, options, message, source, tmp_path):
    with pytest.raises(NVFP4KitError, match=message):
        convert(source, tmp_path / "out", recipe=recipe, dry_run=True, **options)
