import copy

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

import nvfp4kit
import tiny_models
from nvfp4kit import NVFP4KitError, Recipe
from nvfp4kit.invariance.warning import no_invariance_warning

IDS = torch.arange(3, 35)[None]
FEW = {"calibration": "bundled", "calibration_rows": 1}


@pytest.fixture(autouse=True)
def without_the_invariance_probe():
    with no_invariance_warning():
        yield


def assert_same_files(saved, wanted):
    ours, theirs = tiny_models.stored_tensors(saved), tiny_models.stored_tensors(wanted)
    assert ours.keys() == theirs.keys()
    for key, x in ours.items():
        assert torch.equal(
            x.flatten().view(torch.uint8), theirs[key].flatten().view(torch.uint8)
        ), key
    assert tiny_models.quantization(saved) == tiny_models.quantization(wanted)


@pytest.mark.parametrize(("family", "recipe"), [
    *((family, "fast") for family in ("llama", "gpt2", "mixtral")),
    ("gemma", Recipe(pack_head=True, pin={"*o_proj": "fp8"}, skip=["*.0.mlp.*"])),
    ("qwen2", Recipe(method="gptq", smooth=True, activations=True, kv_cache_scales=True, **FEW)),
    ("llama", Recipe(method="distill", steps=2, bits=6, **FEW)),
])  # fmt: skip
def test_a_model_in_memory_is_quantized_as_its_folder_is(family, recipe, short, tmp_path):
    wanted = tiny_models.convert(short(family), tmp_path / "wanted", recipe=recipe)
    model = AutoModelForCausalLM.from_pretrained(short(family))
    embeddings = model.get_input_embeddings().weight

    assert nvfp4kit.quantize_model(model, recipe) is model

    assert model.get_input_embeddings().weight is embeddings
    assert torch.equal(model(IDS).logits, nvfp4kit.load(wanted, "cpu")(IDS).logits)
    model.save_pretrained(tmp_path / "saved")
    assert_same_files(tmp_path / "saved", wanted)
    saved = nvfp4kit.load(tmp_path / "saved", "cpu")
    assert nvfp4kit.generate(saved, "abc", max_new_tokens=2, stop_tokens=()).tokens


def test_a_model_from_no_folder(device, tmp_path):
    model = tiny_models.build(dtype=torch.bfloat16, max_position_embeddings=64).to(device).train()
    other, config = copy.deepcopy(model), model.config
    with pytest.warns(UserWarning, match="using the recipe fast, because .* no tokenizer"):
        nvfp4kit.quantize_model(other)
    nvfp4kit.quantize_model(model, "fast", tokenizer=tiny_models.byte_tokenizer())
    assert all(x.training for x in model.modules()) and not hasattr(config, "quantization_config")
    assert torch.equal(model(IDS.to(device)).logits, other(IDS.to(device)).logits)
    copy.deepcopy(model).save_pretrained(tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template == tiny_models.TEMPLATE
    assert not nvfp4kit.inspect(tmp_path, check=True).problems


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("fault", ["nan", "nan in a norm", "early", "late"])
def test_a_failure_leaves_the_model_as_it_was(fault, short, monkeypatch):
    model = AutoModelForCausalLM.from_pretrained(short()).requires_grad_(False)
    if fault.startswith("nan"):
        spoilt = model.model.layers[1].mlp.down_proj if fault == "nan" else model.model.norm
        spoilt.weight[0] = torch.nan
    elif fault == "late":
        monkeypatch.setattr("nvfp4kit.loading.building.add_fast_steps", interrupt)
    before, modules = copy.deepcopy(model), [(x, list(vars(x))) for x in model.modules()]
    recipe = Recipe(method="gptq", smooth=True, **FEW) if fault == "late" else "fast"

    with pytest.raises((NVFP4KitError, KeyboardInterrupt)):
        nvfp4kit.quantize_model(model, recipe, progress=interrupt if fault == "early" else print)

    assert [(x, list(vars(x))) for x in model.modules()] == modules
    assert model.config == before.config and model.config._attn_implementation == "sdpa"
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(model.state_dict(), before.state_dict(), **exactly)
    torch.testing.assert_close(model(IDS).logits, before(IDS).logits, **exactly)


def test_what_cannot_be_quantized_is_refused(packed):
    with torch.device("meta"):
        hollow = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1))
    refused = {
        "already quantized": nvfp4kit.load(packed, "cpu"),
        "a transformers model": torch.nn.Linear(16, 16),
        "offloaded": hollow,
    }
    for reason, model in refused.items():
        with pytest.raises(NVFP4KitError, match=reason):
            nvfp4kit.quantize_model(model)


@pytest.mark.parametrize("first", ["model", "tokenizer"])
def test_saving_never_overrules_the_users_own_tokenizer(first, packed, tmp_path):
    (packed / "special_tokens_map.json").write_text('{"pad_token": "<s>"}')
    (packed / "preprocessor_config.json").write_text("{}")
    (packed / "LICENSE").write_text("terms")
    (packed / ".env").write_text("secret")
    parts = {
        "model": nvfp4kit.load(packed, "cpu"),
        "tokenizer": AutoTokenizer.from_pretrained(packed),
    }
    parts["tokenizer"].pad_token = "</s>"
    for part in (parts.pop(first), *parts.values()):
        part.save_pretrained(tmp_path / "saved")
    assert AutoTokenizer.from_pretrained(tmp_path / "saved").pad_token == "</s>"
    names = {path.name for path in (tmp_path / "saved").iterdir()}
    assert {"LICENSE", "preprocessor_config.json"} <= names and not {".env", "README.md"} & names
