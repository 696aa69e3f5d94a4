"""The default recipe, and the layers that carry massive activations."""

import json
import random
import re
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import transformers
from click.testing import CliRunner

import nvfp4kit
from nvfp4kit import NVFP4KitError, Recipe
from nvfp4kit.calibration.rows import bundled_rows
from nvfp4kit.data.text import bundled_text, read_text
from nvfp4kit.formats.spec import DENSE, FP8, NVFP4
from nvfp4kit.methods.mixed_precision import protect_first_token, spend_bits
from nvfp4kit_cli.main import main
from tiny_models import build, byte_tokenizer, contents, convert, quantization, save, stored_tensors

BUILDER, CANCELLER = "model.layers.1.mlp.down_proj", "model.layers.2.mlp.down_proj"


def auto(source, output, **options):
    return nvfp4kit.quantize(source, output, **{"evaluate": False, "device": "cpu"} | options)


@pytest.fixture(scope="module")
def massive(tmp_path_factory):
    """A model that adds a huge vector to the residual stream, and takes it away a block later."""
    model = build(num_hidden_layers=4, max_position_embeddings=64, mlp_bias=True)
    huge = 100 * torch.randn(64, 2)
    with torch.no_grad():
        model.lm_head.weight *= 8  # as sure of itself as a trained model
        for number, weights in ((1, huge), (2, -huge.sum(1, True) * torch.tensor([0.3, 0.7]))):
            mlp = model.model.layers[number].mlp
            for layer in (mlp.gate_proj, mlp.up_proj):
                layer.weight[[0, 16]], layer.bias[[0, 16]] = 0, 1
            mlp.down_proj.weight[:, [0, 16]] = weights / 10
    return save(model, tmp_path_factory.mktemp("massive") / "source")


@torch.no_grad()
def first_token_kl(source, output):
    ids = torch.arange(256)[:, None]
    truth = transformers.AutoModelForCausalLM.from_pretrained(source)(ids).logits.log_softmax(-1)
    guess = nvfp4kit.load(output, "cpu")(ids).logits.log_softmax(-1)
    return (truth.exp() * (truth - guess)).sum(-1).mean().item()


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe"])
def test_the_default_calibrates_and_beats_fast(family, short, tmp_path, device):
    report = auto(short(family), tmp_path / "auto", device=device)
    assert report.calibration.data == "the bundled text" and report.not_calibrated is None
    assert report.calibration.widened == [] and report.bits_per_weight == 4.5
    ours, fast = (
        nvfp4kit.evaluate(x, short(family), windows=32, device="cpu").kl
        for x in (tmp_path / "auto", convert(short(family), tmp_path / "fast"))
    )
    assert ours < 0.9 * fast
    before, after = stored_tensors(short(family)), stored_tensors(tmp_path / "auto")
    assert all(torch.equal(after[key], x) for key, x in before.items() if x.ndim == 1)


@pytest.mark.parametrize(
    ("recipe", "format"),
    [("auto", "fp8"), (Recipe(kv_cache_scales=True, calibration_rows=2), "dense")],
)
def test_layers_with_massive_activations_are_found_widened_and_listed(
    recipe, format, massive, tmp_path, device
):
    report = auto(massive, tmp_path / "out", recipe=recipe, device=device)
    assert sorted(x.layers[0] for x in report.calibration.widened) == [BUILDER, CANCELLER]
    assert {x.format for x in report.calibration.widened} == {format}
    assert report.fp8_layers == ([BUILDER, CANCELLER] if format == "fp8" else [])
    assert "massive activations" in (tmp_path / "out/README.md").read_text()
    fast = first_token_kl(massive, convert(massive, tmp_path / "fast"))
    assert first_token_kl(massive, tmp_path / "out") < fast / 3


def test_four_and_a_half_bits_are_strictly_nvfp4(massive, tmp_path):
    report = auto(massive, tmp_path / "out", bits=4.5)
    assert (report.fp8_layers, report.bits_per_weight, report.calibration.widened) == ([], 4.5, [])
    assert quantization(tmp_path / "out")["format"] == "nvfp4-pack-quantized"


def test_a_layout_without_fp8_leaves_those_layers_dense(massive, tmp_path):
    report = auto(massive, tmp_path / "out", layout="modelopt")
    assert {x.format for x in report.calibration.widened} == {"dense"}
    assert {BUILDER, CANCELLER} < set(quantization(tmp_path / "out")["ignore"])
    assert nvfp4kit.inspect(tmp_path / "out", check=True).problems == []


def test_widening_never_passes_the_budget_and_takes_the_worst_first():
    chance = random.Random(0)
    for _ in range(200):
        sizes = [chance.randint(1, 9) for _ in range(chance.randint(1, 8))]
        costs = {str(n): {NVFP4: 9 * x, FP8: 16 * x, DENSE: 32 * x} for n, x in enumerate(sizes)}
        kl, spare = {unit: chance.random() ** 4 * 9 for unit in costs}, chance.randint(0, 400)
        first = protect_first_token(costs, kl, spare, chance.random() < 0.5)
        chosen = spend_bits(costs, kl, first, spare)
        assert sum(costs[u][f] - costs[u][NVFP4] for u, f in chosen.items()) <= spare
        assert first.keys() <= chosen.keys() < costs.keys()
        assert [kl[unit] for unit in first] == sorted((kl[unit] for unit in first), reverse=True)


def no_tokenizer(folder):
    build().save_pretrained(folder)


def image_encoder(folder):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    save(transformers.ViTModel(transformers.ViTConfig(num_hidden_layers=1, **sizes)), folder)


def larger_tokenizer(folder):
    save(build(vocab_size=64, bos_token_id=1, eos_token_id=2), folder)


@pytest.mark.parametrize(
    ("make", "patch", "reason"),
    [
        (no_tokenizer, None, "no tokenizer"),
        (image_encoder, None, "needs its own batches"),
        (larger_tokenizer, None, "its tokenizer gives"),
        (None, ("conversion.estimate.free_bytes", [10**6] * 2), "needs about"),
        (None, ("calibration.model.head_input", KeyError("odd")), "fails on text"),
        (None, ("methods.gptq.accumulate", torch.OutOfMemoryError("full")), "does not fit"),
    ],
)
def test_what_cannot_be_calibrated_gets_fast_and_says_so(make, patch, reason, source, tmp_path):
    if make:
        make(source := tmp_path / "other")
    fast = contents(convert(source, tmp_path / "fast"))
    fault = mock.patch(f"nvfp4kit.{patch[0]}", side_effect=patch[1]) if patch else nullcontext()
    with fault, pytest.warns(UserWarning, match=f"using the recipe fast, because .*{reason}"):
        report = auto(source, tmp_path / "out")
    assert reason in report.not_calibrated and report.recipe == Recipe()
    assert contents(tmp_path / "out") == fast and not list(tmp_path.glob(".*"))


def test_text_or_bits_that_were_asked_for_are_never_dropped(tmp_path):
    no_tokenizer(tmp_path / "source")
    (text := tmp_path / "mine.txt").write_text("Some words.")
    for options in ({"calibration": text}, {"bits": 6}):
        with pytest.raises(NVFP4KitError, match="no tokenizer"):
            auto(tmp_path / "source", tmp_path / "out", **options)


def test_the_bundled_text_shares_no_run_of_words_with_the_scoring_sample():
    def runs(text):
        words = re.findall(r"[^\W\d]+", text.lower())
        return {tuple(words[at : at + 5]) for at in range(len(words) - 4)}

    bundled = json.dumps(bundled_text(extended=True).documents, ensure_ascii=False).replace(
        "\\n", " "
    )
    assert len(runs(bundled)) > 2000 and not runs(bundled) & runs(read_text(None).content)


@pytest.mark.parametrize(
    ("template", "wanted"),
    [
        ("{{ strftime_now('%Y') }}<{{ messages[0].role }}>", "2025<user>"),
        ("{{ raise_exception('no') }}", "User: My laptop"),
        (None, "User: My laptop"),
    ],
)
def test_chat_goes_through_the_template_the_same_on_any_day(template, wanted):
    tokenizer = byte_tokenizer(adds_bos=True)
    tokenizer.chat_template = template
    rows = bundled_rows(read_text("bundled"), tokenizer, 512, 2560, 2)
    assert rows.shape == (5, 512) and rows[:, 0].tolist() == [256] * 5
    assert wanted in tokenizer.decode(rows[:, 1:].flatten())


def test_the_command_gives_its_expected_time_first_and_names_fast_if_that_is_long(short, tmp_path):
    def first_line(name):
        arguments = ["quantize", str(short()), "-o", str(tmp_path / name), "--no-eval"]
        return CliRunner().invoke(main, arguments, catch_exceptions=False).output.splitlines()[0]

    assert re.fullmatch(r"Expected time: about \d+ s on \S+\.", first_line("quick"))
    with mock.patch("nvfp4kit.conversion.estimate._matmul_rate", return_value=1e6):
        assert "--recipe fast" in first_line("slow")


def test_heads_whose_width_differs_by_layer_are_calibrated(tmp_path):
    kinds = ["sliding_attention", "full_attention"]
    sizes = {"global_head_dim": 32, "hidden_size_per_layer_input": 0, "sliding_window": 16}
    model = build("gemma4_text", layer_types=kinds, max_position_embeddings=64, **sizes)
    assert auto(save(model, tmp_path / "source"), tmp_path / "out").not_calibrated is None


def test_the_bundled_text_is_not_reported_as_too_short(tmp_path):
    source = save(build(intermediate_size=512), tmp_path / "source")
    assert auto(source, tmp_path / "out", calibration_rows=1).calibration.fallbacks == {}
