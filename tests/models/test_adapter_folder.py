import json
import shutil

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import nvfp4kit
import tiny_models
from nvfp4kit import NVFP4KitError
from nvfp4kit.invariance.warning import no_invariance_warning
from nvfp4kit_cli.main import main

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
IDS = torch.arange(3, 35)[None]


@pytest.fixture(autouse=True)
def without_the_invariance_probe():
    with no_invariance_warning():
        yield


def tune(model, folder, **options):
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, **options)
    tuned = peft.get_peft_model(model, config).eval().requires_grad_(False)
    tuned.save_pretrained(folder)
    return tuned


def configure(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("use_dora", [False, True])
def test_load_and_generate_apply_it_unmerged(use_dora, packed, tmp_path):
    tuned = tune(nvfp4kit.load(packed, "cpu"), tmp_path / "adapter", use_dora=use_dora)
    wanted = nvfp4kit.generate(tuned, "abc", max_new_tokens=6)

    model = nvfp4kit.load(tmp_path / "adapter", "cpu")

    assert torch.equal(model(IDS).logits, tuned(IDS).logits)
    options = ["abc", "--max-new-tokens", "6", "--device", "cpu", "--json"]
    result = CliRunner().invoke(main, ["generate", str(tmp_path / "adapter"), *options])
    assert str(wanted.tokens) in str(json.loads(result.stdout))
    for path in (tmp_path / "adapter").glob("adapter_*"):
        shutil.copy(path, packed)
    assert torch.equal(nvfp4kit.load(packed, "cpu")(IDS).logits, tuned(IDS).logits)


def test_quantize_merges_it_into_the_original_with_its_own_tokenizer(source, tmp_path):
    folder = tmp_path / "adapter"
    merged = tune(AutoModelForCausalLM.from_pretrained(source), folder).merge_and_unload()
    configure(folder, base_model_name_or_path="source")  # as seen from where it was trained
    tokenizer = tiny_models.byte_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}!"
    tokenizer.save_pretrained(folder)
    with pytest.raises(NVFP4KitError, match="adapter is not quantized"):
        nvfp4kit.load(folder)
    for taken in (source, folder):
        with pytest.raises(NVFP4KitError, match=r"source|input"):
            tiny_models.convert(folder, taken, overwrite=True)

    output = tiny_models.convert(folder, tmp_path / "output")

    wanted = nvfp4kit.quantize_model(merged, "fast")(IDS).logits
    torch.testing.assert_close(nvfp4kit.load(output, "cpu")(IDS).logits, wanted)
    assert AutoTokenizer.from_pretrained(output).chat_template == tokenizer.chat_template


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_quantize_merges_it_into_packed_weights_as_peft_does(family, checkpoints, tmp_path):
    model = nvfp4kit.load(checkpoints(family)[1], "cpu")
    tuned = tune(model, tmp_path / "adapter", lora_alpha=0.3)

    options = {"recipe": "fast", "device": "cpu", "evaluate": family == "llama"}
    report = nvfp4kit.quantize(tmp_path / "adapter", tmp_path / "output", **options)

    output, kept, whole = nvfp4kit.load(tmp_path / "output", "cpu"), 0, 0
    for name, layer in tuned.get_base_model().named_modules():
        if isinstance(layer, peft.tuners.lora.Linear):
            moved = output.get_submodule(name).weight - layer.base_layer.weight
            kept += (moved * layer.get_delta_weight("default")).sum()
            whole += layer.get_delta_weight("default").square().sum()
    assert 0.8 < kept / whole < 1.2
    assert report.merged_adapter and (family != "llama" or report.scores.kl > 1e-6)


@pytest.mark.parametrize(("change", "words"), [
    ({"base_model_name_or_path": None}, "has no base_model_name_or_path"),
    ({"base_model_name_or_path": "/no/such/folder"}, "its model cannot be opened.*does not exist"),
    ({"base_model_name_or_path": "adapter"}, "has an adapter of its own"),
    ({"peft_type": "PROMPT_TUNING"}, "peft_type is 'PROMPT_TUNING'"),
    ({"megatron_config": {"a": 1}, "megatron_core": "this"}, "megatron_config"),
    ({"r": 4}, "size mismatch"),
    ({"target_modules": ["q_proj"]}, "the model has no .*lora_A"),
    ({}, "it has no .*lora_B"),
], ids=str)  # fmt: skip
def test_an_adapter_that_does_not_fit_is_refused(change, words, packed, tmp_path):
    tune(nvfp4kit.load(packed, "cpu"), folder := tmp_path / "adapter")
    configure(folder, **change)
    if not change:
        path = folder / "adapter_model.safetensors"
        save_file({key: x for key, x in load_file(path).items() if "lora_B" not in key}, path)
    with pytest.raises(NVFP4KitError, match=words):
        nvfp4kit.load(folder, "cpu")
