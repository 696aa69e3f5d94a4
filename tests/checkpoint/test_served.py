"""What servers need of a checkpoint beyond its tensors, by the rules in vLLM's source."""

import re
import warnings
from fnmatch import fnmatch

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import nvfp4kit
from nvfp4kit import Recipe
from nvfp4kit.checkpoint.layout import LayerScheme, Scheme
from nvfp4kit.checkpoint.naming import fused_as, unknown_siblings
from nvfp4kit.checkpoint.quant_config import LAYOUTS
from nvfp4kit.formats.spec import NVFP4
from support import relative_error
from tiny_models import SMALL, build, convert, edit_tensors, quantization, save, stored_tensors

W4A4 = Recipe(activations=True, calibration="bundled", calibration_rows=1, bits=4.5)
layouts = pytest.mark.parametrize("layout", LAYOUTS)


def is_ignored(config, name):
    if config["quant_method"] == "modelopt":
        return any(entry in name or fnmatch(name, entry) for entry in config["ignore"])
    return any(re.match(x[3:], name) if x[:3] == "re:" else x == name for x in config["ignore"])


def config_of(layout, packed, dense):
    return LAYOUTS[layout].make_config(Scheme({LayerScheme(NVFP4): packed}, dense))


@layouts
@pytest.mark.parametrize(
    ("stored", "built", "packed"),
    [
        ("1.mamba.in_proj", "layers.1.mixer.in_proj", ["0.mamba.in_proj", "11.mamba.in_proj"]),
        ("1.mamba.in_proj", "3.mixer.in_proj", ["0.mamba.in_proj", "1.self_attn.o_proj"]),
        ("1.self_attn.o_proj", "layers.1.o_proj", ["1.mamba.in_proj"]),
        ("1.ffn.experts.0.w2", "layers.1.ffn.experts.0.up_proj", ["1.ffn.shared.up_proj"]),
        ("1.moe.shared.w2", "layers.1.mlp.shared.w2", ["1.moe.experts.0.w2"]),
        ("1.moe.experts.0.w2", "layers.1.mlp.experts.0.w2", ["1.moe.shared.w2"]),
        ("1.self_attn.q_proj", "layers.1.self_attn.v_proj", ["0.self_attn.v_proj"]),
        ("1.mlp.gate", "layers.1.mlp.gate", ["1.mlp.gate_proj"]),
    ],
)
def test_a_dense_layer_is_ignored_under_the_name_it_is_built_with(stored, built, packed, layout):
    packed = [f"model.layers.{name}" for name in packed]
    config = config_of(layout, packed, [f"model.layers.{stored}"])
    assert is_ignored(config, f"model.{built}")
    assert not any(is_ignored(config, name) for name in packed)


NAMES = st.builds(
    "model.layers.{}.{}.{}".format,
    st.sampled_from([1, 11]),
    st.sampled_from(["mamba", "moe", "moe.shared", "self_attn"]),
    st.sampled_from(["gate", "gate_proj", "q_proj", "v_proj", "w2"]),
)


@layouts
@given(st.sets(NAMES, min_size=1), st.sets(NAMES))
def test_ignore_covers_the_dense_layers_and_no_other(layout, packed, dense):
    config = config_of(layout, sorted(packed), sorted(dense - packed))
    assert {name for name in packed | dense if is_ignored(config, name)} == dense - packed


@layouts
def test_stacked_mtp_experts_that_stay_dense_are_ignored(layout, source, tmp_path):
    experts = "mtp.layers.0.mlp.experts"
    edit_tensors(source, lambda x: x.update({f"{experts}.gate_up_proj": torch.ones(2, 32, 16)}))
    out = convert(source, tmp_path / "out", layout=layout)
    again = nvfp4kit.convert(convert(source, tmp_path / "ct"), tmp_path / "again", layout=layout)

    asked = experts if layout == "modelopt" else f"{experts}.0.down_proj"
    assert is_ignored(quantization(out), asked) and is_ignored(quantization(again), asked)


@pytest.mark.filterwarnings("ignore:these layers are outside")
@torch.no_grad()
def test_plain_transformers_loads_a_model_whose_layers_it_renames(tmp_path):
    pytest.importorskip("compressed_tensors")
    sizes = SMALL | {"num_hidden_layers": 1, "num_key_value_heads": 2}
    config = transformers.Gemma3Config(
        text_config=sizes | {"vocab_size": 275},
        vision_config=sizes | {"image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    kind, ids = transformers.AutoModelForImageTextToText, torch.arange(3, 30)[None]
    source = save(kind.from_config(config, dtype=torch.bfloat16), tmp_path / "source")

    def as_published(tensors):
        for key in list(tensors):
            name = re.sub(r"^vision_tower\.(?!vision_model)", "vision_tower.vision_model.", key)
            tensors[name] = tensors.pop(key)

    edit_tensors(source, as_published)
    # transformers 5.17 leaves the FP32 scales of a renamed FP8 layer uncast, and then fails.
    pin = {} if transformers.__version__.startswith("5.17.") else {"down_proj": "fp8"}
    mixed = convert(source, tmp_path / "mixed", recipe=Recipe(pin=pin))
    theirs = convert(source, tmp_path / "theirs", layout="modelopt")

    for out in (mixed, nvfp4kit.convert(theirs, tmp_path / "back", layout="compressed-tensors")):
        wanted = nvfp4kit.load(out, "cpu")(ids).logits
        assert relative_error(kind.from_pretrained(out)(ids).logits, wanted) < 0.03


def test_an_indexers_keys_and_weights_stay_dense(tmp_path):
    latent = {"kv_lora_rank": 32, "q_lora_rank": 32, "num_key_value_heads": 4}
    model = build("deepseek_v32", index_n_heads=4, index_head_dim=64, **latent)
    keys = stored_tensors(convert(save(model, tmp_path / "source"), tmp_path / "out")).keys()

    leaves = "wk.weight", "weights_proj.weight", "wq_b.weight_packed"
    assert {f"model.layers.0.self_attn.indexer.{leaf}" for leaf in leaves} <= keys


def test_w4a4_input_scales_suit_flashinfers_experts_and_mlas_identity(tmp_path):
    model = build("deepseek_v3", max_position_embeddings=64)
    with torch.no_grad():
        block = model.model.layers[1].mlp
        block.experts.gate_up_proj *= torch.logspace(-2, -1, 8)[:, None, None]
        block.gate.e_score_correction_bias[0] = -9  # No token is routed to this one.
    tensors = stored_tensors(convert(save(model, tmp_path / "in"), tmp_path / "out", recipe=W4A4))

    def scales(glob):
        return {x.item() for key, x in tensors.items() if fnmatch(key, f"*.{glob}.input_global*")}

    assert len(scales("experts.*.[gu]*_proj")) == len(scales("experts.*.down_proj")) == 1
    assert min(scales("experts.*.down_proj")) > 1000  # These inputs are far below 1.
    for scale in scales("kv_b_proj") or [0.0]:
        rounded = nvfp4kit.kernels.round_to_nvfp4(torch.eye(32), torch.tensor([scale]))
        torch.testing.assert_close(rounded, torch.eye(32), atol=1e-6, rtol=0)


@pytest.mark.parametrize("leaf", ["g_a_proj", "f_a_proj", "index_q_proj", "index_k_proj"])
def test_the_rarer_projections_share_the_scale_of_q_k_and_v(leaf):
    assert fused_as(f"self_attn.{leaf}") == fused_as("self_attn.q_proj")


def test_siblings_of_unknown_names_get_a_warning(source, tmp_path, monkeypatch):
    widths = {f"a.{leaf}": 64 for leaf in ("to_q", "to_k", "to_out")} | {"a.to_c": 32, "b.x": 64}
    assert list(unknown_siblings(widths)) == [["a.to_q", "a.to_k"]]
    with warnings.catch_warnings(action="error", category=UserWarning):
        convert(source, tmp_path / "known")

    monkeypatch.delitem(nvfp4kit.checkpoint.naming._FUSED_AS, "gate_proj")
    with pytest.warns(UserWarning, match=r"0\.mlp\.gate_proj, .*0\.mlp\.up_proj may read one"):
        convert(source, tmp_path / "unknown")
