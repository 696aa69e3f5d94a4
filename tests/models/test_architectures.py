"""A tiny model of each of many architectures converts and matches its decoded weights, or is
refused with the reason. docs/support.md lists the result."""

import re
from pathlib import Path

import pytest
import torch
import transformers

import nvfp4kit
from nvfp4kit import NVFP4KitError, Recipe
from support import relative_error
from tiny_models import byte_tokenizer, convert

pytestmark = pytest.mark.filterwarnings("ignore:these layers are outside")
SIZES = {
    64: "hidden_size d_model n_embd word_embed_proj_dim embedding_size mamba_d_ssm",
    96: "intermediate_size ffn_dim d_ff encoder_ffn_dim decoder_ffn_dim hidden_dim ffn_hidden_size "
    "intermediate_size_mlp shared_expert_intermediate_size shared_intermediate_size",
    32: "moe_intermediate_size kv_lora_rank q_lora_rank image_size max_target_positions "
    "max_position_embeddings n_positions",
    16: "head_dim d_kv qk_rope_head_dim qk_nope_head_dim v_head_dim patch_size num_mel_bins "
    "linear_key_head_dim linear_value_head_dim",
    8: "rotary_dim max_source_positions",
    4: "num_attention_heads num_key_value_heads num_heads n_head n_heads encoder_attention_heads "
    "decoder_attention_heads num_experts num_local_experts n_routed_experts linear_num_key_heads "
    "linear_num_value_heads",
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers "
    "num_decoder_layers num_experts_per_tok",
    1: "first_k_dense_replace n_group topk_group pad_token_id bos_token_id eos_token_id "
    "decoder_start_token_id",
    272: "vocab_size",
}
DECODERS = """apertus arcee bloom cohere cohere2 deepseek_v3 ernie4_5 exaone4 falcon gemma gemma2
gemma3_text glm4 glm4_moe gpt2 gpt_bigcode gpt_neox gptj granite granitemoe llama mamba mistral
gpt_oss llama4_text mixtral mpt nemotron olmo2 olmoe opt phi phi3 qwen2 qwen2_moe qwen3 qwen3_moe
qwen3_next smollm3 stablelm starcoder2""".split()  # noqa: SIM905
OTHERS = {
    "bert": "BertForMaskedLM", "roberta": "RobertaModel", "distilbert": "DistilBertModel",
    "modernbert": "ModernBertModel", "vit": "ViTForImageClassification",
    "t5": "T5ForConditionalGeneration", "bart": "BartForConditionalGeneration",
    "whisper": "WhisperForConditionalGeneration",
}  # fmt: skip
IDS = torch.arange(2, 26).view(2, 12)


def saved(kind, folder):
    known = transformers.CONFIG_MAPPING[kind]().to_dict()
    settings = {
        name: size for size, names in SIZES.items() for name in names.split() if name in known
    }
    if kind == "qwen3_next":
        settings["layer_types"] = ["linear_attention", "full_attention"]
    config = transformers.AutoConfig.for_model(kind, **settings)
    if kind in OTHERS:
        model = getattr(transformers, OTHERS[kind])(config)
    else:
        model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model.eval()


def output(model):
    inputs = {
        "input_ids": IDS,
        "pixel_values": torch.linspace(-1, 1, 6144).view(2, 3, 32, 32),
        "input_features": torch.linspace(-1, 1, 512).view(2, 16, 16),
    }
    decoder = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    return model(**{model.main_input_name: inputs[model.main_input_name]}, **decoder)[0]


@pytest.mark.parametrize("kind", [*DECODERS, *OTHERS])
def test_it_converts_and_matches_its_decoded_weights(kind, tmp_path):
    source = saved(kind, tmp_path / "source")
    model = nvfp4kit.load(convert(tmp_path / "source", tmp_path / "out"), "cpu")
    dense = nvfp4kit.convert(tmp_path / "out", tmp_path / "dense", layout="dense")
    twin, notes = type(source).from_pretrained(dense, output_loading_info=True)
    assert type(model) is type(source) and not (notes["missing_keys"] or notes["unexpected_keys"])
    torch.testing.assert_close(output(model), output(twin), atol=1e-4, rtol=1e-3)
    assert 0 < (output(twin) - output(source)).norm() < 0.3 * output(source).norm()
    assert nvfp4kit.inspect(tmp_path / "out", check=True).problems == []


@pytest.mark.parametrize("kind", DECODERS)
def test_a_decoder_can_be_calibrated(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("nvfp4kit.conversion.calibration_text.ROW", 32)
    source, recipe = saved(kind, tmp_path / "source"), Recipe(method="gptq", calibration_rows=8)
    model = nvfp4kit.load(convert(tmp_path / "source", tmp_path / "out", recipe=recipe), "cpu")
    assert (output(model) - output(source)).norm() < 0.3 * output(source).norm()


def test_only_a_weight_that_the_model_reads_itself_stays_dense(tmp_path):
    """Mamba multiplies by `dt_proj.weight`. Only its optional fused path reads the others."""
    config = transformers.MambaConfig(
        vocab_size=272, hidden_size=64, num_hidden_layers=2, time_step_rank=16
    )
    transformers.MambaForCausalLM(config).save_pretrained(tmp_path / "source")
    model = nvfp4kit.load(convert(tmp_path / "source", tmp_path / "out", recipe="fast"), "cpu")
    for block in model.backbone.layers:
        layers = block.mixer.named_children()
        packed = {name for name, x in layers if isinstance(x, nvfp4kit.NVFP4Linear)}
        assert packed == {"in_proj", "x_proj", "out_proj"}
    assert model.train()(IDS, labels=IDS).loss.isfinite()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_path_that_reads_a_packed_weight_gets_its_values(dtype, tmp_path):
    saved("bloom", tmp_path / "source")
    packed = convert(tmp_path / "source", tmp_path / "out", recipe="fast")
    model = nvfp4kit.load(packed, "cpu").to(dtype)
    mlp, x = model.transformer.h[0].mlp, torch.randn(1, 3, 64, dtype=dtype)
    wanted = mlp(x, x * 0)
    mlp.pretraining_tp, mlp.slow_but_exact = 2, True
    assert isinstance(mlp.dense_4h_to_h, nvfp4kit.NVFP4Linear)
    assert 0 < relative_error(mlp(x, x * 0), wanted) < 4 * torch.finfo(dtype).eps
    with pytest.raises(NVFP4KitError, match="in place"):
        torch.nn.init.normal_(mlp.dense_4h_to_h.weight)


def test_a_model_of_images_is_not_calibrated_on_text(tmp_path):
    saved("vit", tmp_path / "source")
    with pytest.raises(NVFP4KitError, match="reads pixel_values and not text"):
        convert(tmp_path / "source", tmp_path / "out", recipe="calibrated")


def test_the_docs_list_them_all():
    page = (Path(__file__).parents[2] / "docs" / "support.md").read_text(encoding="utf-8")
    assert {*DECODERS, *OTHERS} <= set(re.findall(r"`(\w+)`", page))
