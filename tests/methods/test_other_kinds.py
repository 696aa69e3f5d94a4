"""Calibrating and scoring encoders, encoder-decoders, chats with images, and a caller's batches."""

import itertools
import json
import shutil
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from click.testing import CliRunner

import nvfp4kit
import tiny_vision
from nvfp4kit import NVFP4KitError, Recipe
from nvfp4kit.data.text import Text, read_text
from nvfp4kit.evaluation.outputs import shared_neighbours
from nvfp4kit.models.outputs import outputs_of, pooling_of
from nvfp4kit_cli.main import main
from support import relative_error
from tiny_models import build, convert, save, stored_tensors

pytestmark = pytest.mark.filterwarnings("ignore:these layers are outside")
BERT = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
BERT |= {"num_hidden_layers": 1, "initializer_range": 0.1}
T5 = {"d_model": 32, "d_ff": 48, "d_kv": 16, "num_heads": 2, "num_layers": 1}
MODELS = {
    "BertModel": BERT,
    "BertForSequenceClassification": BERT | {"num_labels": 8},
    "T5ForConditionalGeneration": T5 | {"decoder_start_token_id": 0},
    "ViTForImageClassification": BERT | {"image_size": 16, "patch_size": 4, "num_labels": 8},
}
WORDS = read_text(None).content[:3000]


def saved(name, folder):
    """Some inputs of each layer are loud, as in trained models."""
    kind = getattr(transformers, name)
    model = kind(kind.config_class(vocab_size=272, **MODELS[name])).eval()
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if parameter.ndim == 1 and "weight" in key:
                parameter *= (0.8 * torch.randn_like(parameter)).exp() / 2
    save(model, folder)
    return model


def padded(seed, filler=0):
    generator = torch.Generator().manual_seed(seed)
    mask = torch.arange(24) < torch.randint(4, 24, (16, 1), generator=generator)
    ids = torch.randint(256, (16, 24), generator=generator)
    return {"input_ids": ids.masked_fill(~mask, filler), "attention_mask": mask.long()}


def same_tensors(a, b):
    a, b = stored_tensors(a), stored_tensors(b)
    return all(torch.equal(a[k].view(torch.uint8), b[k].view(torch.uint8)) for k in a)


@pytest.mark.parametrize(
    ("name", "kind"), list(zip(MODELS, ["embeddings", "classifier", "decoder"], strict=False))
)
def test_the_default_calibrates_and_scores_by_what_a_model_is_for(name, kind, tmp_path):
    saved(name, source := tmp_path / "source")
    losses = {}
    for recipe in ("fast", "auto"):
        with mock.patch("nvfp4kit.evaluation.quality.read_text", return_value=Text("x", [WORDS])):
            rows = 4 if recipe == "auto" else None
            report = nvfp4kit.quantize(
                source, tmp_path / recipe, recipe=recipe, calibration_rows=rows, device="cpu"
            )
        scores = report.scores
        assert scores.kind == kind and scores.perplexity is None
        losses[recipe] = 1 - scores.cosine if kind == "embeddings" else scores.kl
    assert 0 < losses["auto"] < 0.7 * losses["fast"]
    assert scores.output_table[0][1] in (tmp_path / "auto" / "README.md").read_text()
    assert type(report).model_validate_json(report.model_dump_json()) == report


@pytest.mark.parametrize("pooling", ["mean", "cls"])
def test_the_cosine_is_that_of_each_text_alone(pooling, tmp_path):
    model = saved("BertModel", source := tmp_path / "source")
    (source / "modules.json").write_text('[{"path": ""}, {"path": "pool"}]')
    (source / "pool").mkdir()
    (source / "pool/config.json").write_text(json.dumps({"pooling_mode": pooling}))
    texts = [WORDS[n * 100 :][: 10 + 9 * n].strip() for n in range(7)]
    (data := tmp_path / "x.jsonl").write_text("\n".join(json.dumps({"text": x}) for x in texts))
    packed = convert(source, tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)

    def embed(model):
        states = [model(tokenizer(x, return_tensors="pt").input_ids)[0][0] for x in texts]
        return torch.stack([x[0] if pooling == "cls" else x.mean(0) for x in states])

    wanted = 1 - F.cosine_similarity(embed(model), embed(nvfp4kit.load(packed, "cpu"))).mean()
    scores = nvfp4kit.evaluate(packed, source, data=data, device="cpu")
    assert pooling_of(packed) == pooling and (scores.windows, scores.neighbours) == (7, 3)
    assert 1 - scores.cosine == pytest.approx(wanted.item(), rel=0.01)
    with pytest.raises(NVFP4KitError, match="needs the original"):
        nvfp4kit.evaluate(packed)
    with pytest.raises(NVFP4KitError, match="stride is for causal"):
        nvfp4kit.evaluate(packed, source, stride=4)


def test_neighbours_agree_only_as_far_as_they_are_the_same():
    x, other = F.normalize(torch.randn(2, 200, 16, dtype=torch.float64), dim=2)
    repeated = x[:5].repeat(40, 1)
    assert shared_neighbours(x, x, 10) == 1
    assert shared_neighbours(repeated + 1e-3 * other, repeated, 10) == 1
    assert shared_neighbours(other, x, 10) < 0.1


@pytest.mark.parametrize("recipe", ["auto", "w4a4", "best", Recipe(method="gptq", bits=6)])
def test_cross_attention_is_fitted_to_its_own_inputs_and_shares_its_scales(recipe, tmp_path):
    model = saved("T5ForConditionalGeneration", source := tmp_path / "source")
    batches = [padded(n) | {"labels": padded(n + 9, -100)["input_ids"][:, :9]} for n in range(4)]
    out = convert(source, tmp_path / "out", recipe=recipe, calibration=iter(batches))
    name = "decoder.block.0.layer.1.EncDecAttention"
    tensors = stored_tensors(out)
    for leaf in ("weight_global_scale", "input_global_scale"):
        assert len({float(tensors.get(f"{name}.{x}.{leaf}", 0)) for x in "qkv"}) == 1
    if recipe != "w4a4":  # Smoothing rescales the layer's outputs.
        x = model.encoder(**padded(99))[0]
        models = (nvfp4kit.load(x, "cpu") for x in (convert(source, tmp_path / "fast"), out))
        wanted, fast, ours = (each.get_submodule(f"{name}.v")(x) for each in (model, *models))
        assert relative_error(ours, wanted) < 0.9 * relative_error(fast, wanted)


def test_padding_changes_nothing_and_an_endless_iterable_is_cut(tmp_path):
    saved("BertModel", source := tmp_path / "source")
    for filler in (0, 77):
        batches = (padded(n, filler) for n in itertools.count())
        options = {"recipe": "auto", "calibration": batches, "calibration_rows": 2}
        convert(source, tmp_path / str(filler), **options)
    assert same_tensors(tmp_path / "0", tmp_path / "77")


@pytest.mark.parametrize("family", ["vit", "mixtral"])
def test_a_model_in_memory_takes_its_own_batches(family, tmp_path):
    if family == "vit":
        model = saved("ViTForImageClassification", tmp_path / "source")
        *batches, test = ({"pixel_values": torch.rand(16, 3, 16, 16)} for _ in range(5))
        batches = torch.utils.data.DataLoader(torch.cat([x["pixel_values"] for x in batches]), 16)
    else:
        save(model := build(family), tmp_path / "source")
        *batches, test = map(padded, range(7))
    wanted = outputs_of(model, test).values
    fast = nvfp4kit.load(convert(tmp_path / "source", tmp_path / "fast"), "cpu")
    nvfp4kit.quantize_model(model, calibration=batches)
    ours, theirs = (relative_error(outputs_of(x, test).values, wanted) for x in (model, fast))
    assert ours < theirs


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([], "no batch"),
        (iter([(torch.ones(2, 3), 1)]), "batch 1 must be a dict"),
        ([padded(0), {"input_ids": [[1, 2]]}], "batch 2 needs tensors"),
        ([{"input_ids": torch.full((2, 4), 999)}], "fails on"),
        (["text", padded(0)], "mixes strings"),
    ],
)
def test_bad_batches_are_named(given, message, tmp_path):
    saved("BertModel", tmp_path / "source")
    with pytest.raises(NVFP4KitError, match=message):
        convert(tmp_path / "source", tmp_path / "out", recipe="auto", calibration=given)
    assert not (tmp_path / "out").exists()


def test_strings_calibrate_as_a_file_of_them_does(short, tmp_path):
    texts = WORDS.split("\n\n")
    (data := tmp_path / "x.jsonl").write_text("\n".join(json.dumps({"text": x}) for x in texts))
    for name, given in (("file", data), ("strings", texts)):
        convert(short(), tmp_path / name, recipe="auto", calibration=given, calibration_rows=4)
    assert same_tensors(tmp_path / "file", tmp_path / "strings")


def pictures(folder, seeds):
    """A record in each layout, by turns."""
    folder.mkdir()
    lines = []
    for seed in seeds:
        tiny_vision.picture(seed).save(folder / (name := f"{seed}.png"))
        words = WORDS[seed * 90 :][:90]
        layouts = [
            {"image": name, "text": words},
            {"images": [name], "question": "What is it?", "answer": words},
            {"messages": tiny_vision.chat({"type": "image", "path": name}, words)},
            {"image": name, "prompt": words},
            {"text": words},
        ]
        lines.append(json.dumps(layouts[seed % 5]))
    (folder / "data.jsonl").write_text("\n".join(lines))
    return folder / "data.jsonl"


@pytest.mark.parametrize("family", ["llava", "qwen3_vl"])
def test_images_with_text_calibrate_and_score(family, tmp_path):
    source = tiny_vision.save(family, tmp_path / "source")
    seen, unseen = pictures(tmp_path / "seen", range(15)), pictures(tmp_path / "new", range(20, 25))
    convert(source, tmp_path / "fast")
    convert(source, tmp_path / "out", recipe="auto", calibration=seen)
    fast, ours = (
        nvfp4kit.evaluate(tmp_path / x, source, data=unseen, device="cpu") for x in ("fast", "out")
    )
    assert (ours.kind, ours.windows) == ("decoder", 5) and 0 < ours.kl < fast.kl
    moved = shutil.copytree(seen.parent, tmp_path / "moved") / seen.name
    with pytest.warns(UserWarning, match="flatters"):
        nvfp4kit.evaluate(tmp_path / "out", source, data=moved, windows=1, device="cpu")
    tiny_vision.picture(99).save(moved.with_name("0.png"))
    assert read_text(moved, images=True).digest != read_text(seen, images=True).digest
    moved.with_name("0.png").unlink()
    with pytest.raises(NVFP4KitError, match=r"0\.png.*no such file"):
        convert(source, tmp_path / "bad", recipe="auto", calibration=moved)


def test_the_command_shows_the_scores_of_embeddings(tmp_path):
    saved("BertModel", source := tmp_path / "source")
    packed = convert(source, tmp_path / "out")
    result = CliRunner().invoke(
        main, ["eval", str(packed), "--reference", str(source), "--windows", "21"]
    )
    assert result.exit_code == 0 and "Same 10 nearest" in result.output
    assert "Perplexity" not in result.output and "--reference" not in result.output
