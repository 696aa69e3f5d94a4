"""An adapter beside the weights is merged as PEFT applies it, or refused."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import nvfp4kit
from nvfp4kit import NVFP4KitError
from nvfp4kit.evaluation.reference import Reference
from nvfp4kit.models.views import open_dense
from support import relative_error
from tiny_models import build, convert, save

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
IDS = torch.arange(32)[None]
TIED = {"tie_word_embeddings": True}


def tune(folder, family="llama", config=(), **settings):
    """Saves a model with a random adapter beside it, and gives PEFT's logits."""
    model = build(family, **dict(config))
    save(model, folder)
    settings = {"target_modules": "all-linear", "lora_alpha": 24} | settings
    tuned = peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()
    with torch.no_grad():
        for parameter in tuned.parameters():
            if parameter.requires_grad:
                parameter += torch.randn_like(parameter) / 20
        tuned.save_pretrained(folder)
        return tuned(IDS).logits


@pytest.mark.parametrize(("family", "config", "settings"), [
    ("llama", {}, {}),
    ("llama", {}, {"use_rslora": True, "rank_pattern": {"q_proj": 2, r"1\.mlp\..*": 4},
                   "alpha_pattern": {"^model.layers.0.self_attn.v_proj": 3}}),
    ("llama", {}, {"use_dora": True}),
    ("gpt2", {}, {"fan_in_fan_out": True, "use_dora": True, "bias": "all"}),
    ("qwen2", {}, {"bias": "lora_only", "modules_to_save": ["norm", "lm_head"]}),
    ("llama", {}, {"target_modules": ["embed_tokens", "lm_head"]}),
    ("gemma", TIED, {"target_modules": ["embed_tokens"]}),
    ("llama", TIED, {"target_modules": ["lm_head"]}),
    ("llama", TIED, {"modules_to_save": ["embed_tokens"]}),
    ("llama", TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    ("llama", TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    ("mixtral", {}, {"target_modules": ["q_proj"], "layers_to_transform": [1]}),
], ids=str)  # fmt: skip
def test_the_merged_model_gives_pefts_logits(family, config, settings, tmp_path):
    wanted = tune(tmp_path, family, config, **settings)
    merged = Reference(open_dense(tmp_path), torch.device("cpu")).model()
    assert relative_error(merged(IDS).logits, wanted) < 1e-5


@pytest.mark.parametrize("both", [True, False])
def test_a_head_is_untied_whichever_of_the_tied_tensors_are_stored(both, tmp_path):
    wanted = tune(tmp_path, config=TIED, target_modules=["embed_tokens"])
    take = dict.get if both else dict.pop
    key = "model.embed_tokens.weight"
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["lm_head.weight"] = take(tensors, key).clone()
    save_file(tensors, tmp_path / "model.safetensors")

    source = open_dense(tmp_path)

    assert source.settings["tie_word_embeddings"] is False
    assert relative_error(Reference(source, torch.device("cpu")).model()(IDS).logits, wanted) < 1e-5


def test_the_output_and_its_reference_are_the_tuned_model(tmp_path):
    source = tmp_path / "source"
    wanted = tune(source, config=TIED, target_modules=["embed_tokens", "up_proj", "v_proj"])
    out = convert(source, tmp_path / "out")

    logits = nvfp4kit.load(out, "cpu")(IDS).logits
    plain = save(build(**TIED), tmp_path / "plain")
    ours, theirs = (nvfp4kit.evaluate(out, x, window=64, windows=2).kl for x in (source, plain))

    assert relative_error(logits, wanted) < 0.3 * relative_error(logits, build(**TIED)(IDS).logits)
    assert ours < 0.2 * theirs
    assert not list(out.glob("adapter*")) and open_dense(source).left_behind == []


@pytest.mark.parametrize(("change", "words"), [
    ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
    ({"init_lora_weights": "pissa"}, "init_lora_weights is 'pissa'"),
    ({"layer_replication": [[0, 2]]}, "sets layer_replication"),
    ({"invented_next_year": True}, "sets invented_next_year"),
    ({"rank_pattern": {"(": 2}}, "rank_pattern"),
    ({"r": 4}, "has the shapes"),
    ({"use_dora": True}, "magnitude_vector"),
], ids=str)  # fmt: skip
def test_what_cannot_be_honoured_is_refused_by_name(change, words, tmp_path):
    tune(tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(NVFP4KitError, match=words):
        open_dense(tmp_path)


def test_a_lora_for_a_missing_layer_is_not_merged_into_an_unused_tensor(tmp_path):
    tune(tmp_path, target_modules=["o_proj"])
    path = tmp_path / "adapter_model.safetensors"
    save_file({k.replace("layers.1", "layers.7"): x for k, x in load_file(path).items()}, path)
    path = tmp_path / "model.safetensors"
    save_file(load_file(path) | {"spare.weight": torch.ones(64, 64)}, path)
    with pytest.raises(NVFP4KitError, match="is not among the model's stored tensors"):
        open_dense(tmp_path)


def test_packed_weights_do_not_run_without_the_adapter_beside_them(packed, tmp_path):
    tune(tmp_path / "tuned")
    for path in (tmp_path / "tuned").glob("adapter_*"):
        shutil.copy(path, packed)
    for call in (
        lambda: nvfp4kit.evaluate(packed, windows=1),
        lambda: nvfp4kit.convert(packed, tmp_path / "out", layout="dense"),
    ):
        with pytest.raises(NVFP4KitError, match="has an adapter beside its packed weights"):
            call()
