"""Sources that are not one dense safetensors matrix for each layer."""

import os

import pytest
import torch
import transformers

import nvfp4kit
from nvfp4kit import NVFP4KitError, Recipe
from nvfp4kit.models.source import Source
from tiny_models import (
    build,
    byte_tokenizer,
    contents,
    convert,
    edit_tensors,
    quantization,
    save,
    set_config,
    stored_tensors,
)


def assert_same_tensors(*folders):
    ours, wanted = map(stored_tensors, folders)
    assert ours.keys() == wanted.keys()
    assert all(
        torch.equal(ours[key].view(torch.uint8), x.view(torch.uint8)) for key, x in wanted.items()
    )


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "deepseek_v3"])
def test_stacked_experts_give_what_separate_ones_do(family, tmp_path):
    model = build(family, max_position_embeddings=32)
    model.save_pretrained(tmp_path / "stacked", save_original_format=False)
    byte_tokenizer().save_pretrained(tmp_path / "stacked")
    assert any(x.ndim == 3 for x in stored_tensors(tmp_path / "stacked").values())
    for n, recipe in enumerate([Recipe(), Recipe(method="gptq", calibration_rows=2)]):
        sources = tmp_path / "stacked", save(model, tmp_path / "apart")
        outputs = [convert(x, tmp_path / f"{x.name}{n}", recipe=recipe) for x in sources]
        assert_same_tensors(*outputs)
        assert quantization(outputs[0]) == quantization(outputs[1])


def to_fp8(block, suffix, keep_decoded):
    def change(tensors):
        for key in [key for key in tensors if "_proj" in key or "lm_head" in key]:
            *lead, n, k = tensors[key].shape
            rows, columns = block[0] or n, block[1] or k
            scales = torch.rand(*lead, -(-n // rows), -(-k // columns)) / 2000 + 1 / 2000
            wide = scales.repeat_interleave(rows, -2).repeat_interleave(columns, -1)[..., :n, :k]
            values = (tensors[key] / wide).clamp(-448, 448).to(torch.float8_e4m3fn)
            tensors[key] = values.float() * wide if keep_decoded else values
            if not keep_decoded:
                tensors[key + suffix] = scales if block != (0, 0) else scales.reshape(lead)
                tensors[f"{key.rpartition('.')[0]}.input_scale"] = torch.ones(())

    torch.manual_seed(2)
    return change


@pytest.mark.parametrize(
    ("block", "suffix", "stacked"),
    [
        ((24, 40), "_scale_inv", False),
        ((16, 16), "_scale_inv", True),
        ((1, 0), "_scale", False),
        ((0, 0), "_scale", False),
    ],
    ids=["block", "stacked block", "channel", "tensor"],
)
def test_an_fp8_source_gives_what_its_decoded_weights_do(block, suffix, stacked, tmp_path):
    for name in ("fp8", "decoded"):
        build("qwen3_moe").save_pretrained(tmp_path / name, save_original_format=not stacked)
        byte_tokenizer().save_pretrained(tmp_path / name)
        edit_tensors(tmp_path / name, to_fp8(block, suffix, name == "decoded"))
    config = {"quant_method": "fp8", "weight_block_size": list(block) if all(block) else None}
    set_config(tmp_path / "fp8", quantization_config=config)
    reports = [
        nvfp4kit.quantize(tmp_path / x, tmp_path / f"{x}-out", device="cpu")
        for x in ("fp8", "decoded")
    ]
    assert_same_tensors(tmp_path / "fp8-out", tmp_path / "decoded-out")
    assert reports[0].scores.kl == reports[1].scores.kl
    assert reports[0].whole_model.source_bytes < 0.5 * reports[1].whole_model.source_bytes


def test_an_fp8_weight_without_its_scale_is_named(source, tmp_path):
    edit_tensors(source, to_fp8((1, 0), "_scale", False))
    edit_tensors(source, lambda tensors: tensors.pop("lm_head.weight_scale"))
    with pytest.raises(NVFP4KitError, match=r"lm_head\.weight is in FP8, but has no"):
        convert(source, tmp_path / "out")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_gives_what_safetensors_does(zipped, tmp_path):
    model = build(tie_word_embeddings=True)
    wanted = convert(source := save(model, tmp_path / "source"), tmp_path / "wanted")
    (source / "model.safetensors").unlink()
    torch.save(
        model.state_dict(), source / "pytorch_model.bin", _use_new_zipfile_serialization=zipped
    )
    assert contents(convert(source, tmp_path / "out")) == contents(wanted)
    assert nvfp4kit.evaluate(wanted, source, windows=1).kl > 0


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_pickle_never_runs_code(source, tmp_path):
    (source / "model.safetensors").unlink()
    torch.save({"weight": MakesAFolder(tmp_path / "ran")}, source / "pytorch_model.bin")
    with pytest.raises(NVFP4KitError, match="could run code"):
        convert(source, tmp_path / "out")
    assert not (tmp_path / "ran").exists()


def test_a_folder_of_links_gives_plain_files(source, packed, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for path in source.iterdir():
        (snapshot / path.name).symlink_to(f"../source/{path.name}")
    out = convert(snapshot, tmp_path / "out")
    assert contents(out) == contents(packed) and not any(x.is_symlink() for x in out.iterdir())


@pytest.mark.parametrize(
    "recipe", [Recipe(), Recipe(method="distill", calibration_rows=3, steps=2)]
)
def test_a_vision_language_model_keeps_its_tower_and_processor(recipe, tmp_path):
    vision = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "patch_size": 8}
    vision |= {"model_type": "clip_vision_model", "num_hidden_layers": 2, "image_size": 16}
    config = transformers.LlavaConfig(
        vision_config=vision,
        text_config=build(max_position_embeddings=32).config, image_token_index=300,
    )  # fmt: skip
    source = save(transformers.LlavaForConditionalGeneration(config), tmp_path / "source")
    (source / "preprocessor_config.json").write_text("{}")
    report = nvfp4kit.quantize(source, out := tmp_path / "out", recipe=recipe, device="cpu")
    assert report.packed_layers == 14 and report.scores.kl < 0.05
    assert (out / "preprocessor_config.json").exists()
    after = stored_tensors(out)
    kept = {key: x for key, x in stored_tensors(source).items() if "language_model" not in key}
    assert len(kept) > 30 and all(torch.equal(after[key], x) for key, x in kept.items())
    model = nvfp4kit.load(out, "cpu")
    model.config.image_token_id, ids = 7, torch.tensor([[1, 7, 7, 7, 7, 2]])
    logits = [model(ids, pixel_values=torch.randn(1, 3, 16, 16)).logits for _ in range(2)]
    assert type(model).__name__ == "LlavaForConditionalGeneration" and not torch.equal(*logits)


def test_an_architecture_is_found_under_its_published_spelling(source):
    set_config(source, architectures=["KimiK25ForConditionalGeneration"])
    assert Source.open(source).model_class.__name__ == "Kimi_K25ForConditionalGeneration"
