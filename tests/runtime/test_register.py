import json
import warnings

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

import nvfp4kit
import tiny_models
from nvfp4kit import NVFP4KitError, NVFP4Linear
from support import real_model

IDS = torch.arange(3, 35)[None]


@pytest.fixture
def registered():
    with nvfp4kit.register(), torch.no_grad():
        yield


def is_packed(model):
    return any(isinstance(module, NVFP4Linear) for module in model.modules())


def resident(model):
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_from_pretrained_gives_what_load_gives(family, checkpoints, registered):
    packed = checkpoints(family)[1]
    model, ours = AutoModelForCausalLM.from_pretrained(packed), nvfp4kit.load(packed, "cpu")
    assert torch.equal(model(IDS).logits, ours(IDS).logits)
    assert resident(model) == resident(ours)
    base = AutoModel.from_pretrained(packed)
    assert torch.equal(base(IDS)[0], ours.base_model(IDS)[0])


def test_it_lasts_while_any_registration_does(packed):
    method, hooks = "from_pretrained", torch.nn.modules.module._global_module_registration_hooks
    own = vars(transformers.PreTrainedModel)[method]
    outer = nvfp4kit.register()
    with pytest.raises(KeyError), nvfp4kit.register():
        raise KeyError
    assert is_packed(transformers.LlamaForCausalLM.from_pretrained(packed))
    outer.remove()
    outer.remove()
    assert vars(transformers.PreTrainedModel)[method] is own and not hooks


def test_the_usual_arguments_are_honoured(packed, registered, device):
    nvfp4kit.convert(packed, packed / "inner", layout="modelopt")
    model, info = transformers.LlamaForCausalLM.from_pretrained(
        packed, subfolder="inner", dtype="bfloat16", device_map=device, rms_norm_eps=0.5,
        attn_implementation="sdpa", low_cpu_mem_usage=True, trust_remote_code=False,
        generation_config=transformers.GenerationConfig(max_new_tokens=3), output_loading_info=True,
    )  # fmt: skip
    assert is_packed(model) and not any(info.values())
    assert (model.dtype, model.device.type) == (torch.bfloat16, device)
    assert model.model.norm.eps == 0.5 and model.generation_config.max_new_tokens == 3
    assert is_packed(AutoModelForCausalLM.from_pretrained(packed, device_map="auto"))
    with pytest.warns(UserWarning, match="eager attention is not batch-invariant"):
        eager = AutoModelForCausalLM.from_pretrained(packed, attn_implementation="eager")
    assert eager.config._attn_implementation == "eager"
    with pytest.raises(NVFP4KitError, match="cannot be done with key_mapping"):
        AutoModelForCausalLM.from_pretrained(packed, key_mapping={"a": "b"})


def test_another_head_is_new_and_can_be_replaced(source, registered, tmp_path):
    packed = tiny_models.convert(source, tmp_path / "p", recipe=nvfp4kit.Recipe(pack_head=True))
    load = AutoModelForSequenceClassification.from_pretrained
    model, info = load(packed, num_labels=3, output_loading_info=True)
    assert is_packed(model) and model(IDS).logits.shape == (1, 3)
    assert (info["missing_keys"], info["unexpected_keys"]) == ({"score.weight"}, {"lm_head.weight"})
    model.save_pretrained(tmp_path / "saved")
    assert "score" in tiny_models.quantization(tmp_path / "saved")["ignore"]
    assert torch.equal(load(tmp_path / "saved")(IDS).logits, model(IDS).logits)
    with pytest.raises(NVFP4KitError, match=r"score\.weight has the shape"):
        load(tmp_path / "saved", num_labels=5)
    wider = load(tmp_path / "saved", num_labels=5, ignore_mismatched_sizes=True)
    assert wider(IDS).logits.shape == (1, 5)


def test_a_damaged_checkpoint_is_not_filled_in(packed, registered):
    tiny_models.edit_tensors(packed, lambda tensors: tensors.pop("model.norm.weight"))
    for kind in (AutoModelForCausalLM, AutoModel):
        with pytest.raises(NVFP4KitError, match="no shard has it"):
            kind.from_pretrained(packed)


def test_other_models_load_as_before(source, packed, registered):
    pytest.importorskip("compressed_tensors")
    assert type(AutoModelForCausalLM.from_pretrained(source).lm_head) is torch.nn.Linear
    asked = transformers.CompressedTensorsConfig(run_compressed=False)
    with warnings.catch_warnings(action="ignore"):
        assert not is_packed(
            AutoModelForCausalLM.from_pretrained(packed, quantization_config=asked)
        )
    tiny_models.set_config(source, quantization_config={"quant_method": "unheard-of"})
    assert not is_packed(AutoModelForCausalLM.from_pretrained(source))
    with pytest.raises(OSError, match="no file named"):
        (source / "model.safetensors").unlink()
        AutoModelForCausalLM.from_pretrained(source)


def test_a_hub_name_is_read_from_the_given_cache(packed, registered, tmp_path):
    repository, commit = tmp_path / "cache" / "models--owner--name", "a" * 40
    (repository / "snapshots").mkdir(parents=True)
    packed.rename(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "v1").write_text(commit)
    options = {"cache_dir": tmp_path / "cache", "revision": "v1", "local_files_only": True}
    model = AutoModelForCausalLM.from_pretrained("owner/name", **options)
    assert is_packed(model) and model.name_or_path == "owner/name"
    assert nvfp4kit.generate(model, "abc", max_new_tokens=2, stop_tokens=()).tokens


def test_pipeline(packed, registered):
    pipeline = transformers.pipeline("text-generation", packed, device="cpu")
    [found] = pipeline("abc", max_new_tokens=5, do_sample=False, return_tensors=True)
    wanted = nvfp4kit.generate(nvfp4kit.load(packed, "cpu"), "abc", max_new_tokens=5)
    assert is_packed(pipeline.model) and found["generated_token_ids"][3:] == wanted.tokens


def test_the_evaluation_harness(packed, registered):
    harness = pytest.importorskip("lm_eval.models.huggingface")
    model = harness.HFLM(str(packed), device="cpu").model
    assert torch.equal(model(IDS).logits, nvfp4kit.load(packed, "cpu")(IDS).logits)


def test_an_adapters_folder_gives_the_packed_model_with_it(packed, registered, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM"
    )
    tuned = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(packed), config).eval()
    tuned.save_pretrained(tmp_path / "adapter")
    for kind in (
        AutoModelForCausalLM,
        transformers.LlamaForCausalLM,
        peft.AutoPeftModelForCausalLM,
    ):
        model = kind.from_pretrained(str(tmp_path / "adapter"))
        assert is_packed(model) and torch.equal(model(IDS).logits, tuned(IDS).logits)


def test_trl_trains_an_adapter(packed, tmp_path):
    trl, peft, datasets = map(pytest.importorskip, ("trl", "peft", "datasets"))
    rows = datasets.Dataset.from_dict({"text": ["abc abc abc", "abc abc abc abc abc"] * 4})
    settings = trl.SFTConfig(
        tmp_path / "run", max_steps=6, learning_rate=0.02, logging_steps=1, use_cpu=True,
        bf16=False, report_to=[], disable_tqdm=True,
    )  # fmt: skip
    with nvfp4kit.register():
        lora = peft.LoraConfig(target_modules="all-linear")
        trainer = trl.SFTTrainer(str(packed), settings, train_dataset=rows, peft_config=lora)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert is_packed(trainer.model) and losses[-1] < losses[0] - 0.2


SENTENCES = [
    "A cat.",
    "The train was late again, for the third time this week. " * 5,
    "No",
    "a b c d e",
]


def assert_alone_as_together(model, **options):
    together = model.encode(SENTENCES, convert_to_tensor=True, **options)
    for sentence, wanted in zip(SENTENCES, together, strict=True):
        assert torch.equal(model.encode(sentence, convert_to_tensor=True, **options), wanted)
    return together


def test_an_embedding_does_not_depend_on_its_batch(registered, device, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    source = real_model("sentence-transformers/all-MiniLM-L6-v2")
    packed = tiny_models.convert(source, tmp_path / "packed")
    model, dense = (library.SentenceTransformer(str(x), device=device) for x in (packed, source))
    assert is_packed(model) and "forward" not in vars(dense[1])
    found = assert_alone_as_together(model, normalize_embeddings=True)
    assert (model.similarity_pairwise(found, dense.encode(SENTENCES)) > 0.9).all()
    model.save(str(tmp_path / "saved"))
    again = library.SentenceTransformer(str(tmp_path / "saved"), device=device)
    assert torch.equal(assert_alone_as_together(again, normalize_embeddings=True), found)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("mode", ["mean", "weightedmean", "lasttoken"])
def test_any_pooling_and_padding(mode, side, packed, registered):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer import modules

    settings = json.loads((packed / "tokenizer_config.json").read_text())
    settings |= {"pad_token": "</s>", "padding_side": side}
    (packed / "tokenizer_config.json").write_text(json.dumps(settings))
    parts = [modules.Transformer(str(packed)), modules.Pooling(64, mode), modules.Dense(64, 40)]
    model = library.SentenceTransformer(modules=[*parts, modules.Normalize()], device="cpu")
    assert_alone_as_together(model)
