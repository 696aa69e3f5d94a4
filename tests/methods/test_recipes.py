"""Each recipe does better than the simpler one, on text that it did not see."""

import json
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import nvfp4kit
from nvfp4kit import NVFP4KitError, Recipe
from nvfp4kit.data.text import read_text
from nvfp4kit.methods import gptq, layerwise, student
from nvfp4kit.recipe.schema import read_recipe
from tiny_models import contents, convert, decoded_twin, edit_tensors, quantization, stored_tensors

CALIBRATED = Recipe(method="gptq", calibration_rows=32)
IDS = torch.arange(40, 100).view(2, 30)
SAMPLE = read_text(None).content


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    """Two halves of the sample: one to calibrate on, and one to score."""
    folder = tmp_path_factory.mktemp("texts")
    for name, half in (("fit.txt", SAMPLE[:8000]), ("score.txt", SAMPLE[8000:])):
        (folder / name).write_text(half, encoding="utf-8")
    return folder / "fit.txt", folder / "score.txt"


@pytest.fixture
def run(tmp_path, texts):
    """Converts and gives the report and the KL on the other half."""

    def run(source, recipe, device="cpu", text=texts[0], **options):
        report = nvfp4kit.quantize(
            source, tmp_path / "out", recipe=recipe, evaluate=False, overwrite=True, device=device,
            calibration=text if recipe.needs_text else None, **options,
        )  # fmt: skip
        scores = nvfp4kit.evaluate(
            tmp_path / "out", source, data=texts[1], windows=32, device="cpu"
        )
        return report, scores.kl

    return run


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "qwen3_moe", "deepseek_v3"])
def test_calibrated_has_less_kl_than_fast(family, short, run, device, tmp_path):
    fast = run(short(family), Recipe())[1]
    report, kl = run(short(family), CALIBRATED, device)
    assert kl < 0.8 * fast
    assert layerwise.UNREACHED not in report.calibration.fallbacks
    model = nvfp4kit.load(tmp_path / "out", "cpu")
    twin = decoded_twin(short(family), tmp_path / "out", tmp_path / "twin")
    torch.testing.assert_close(model(IDS).logits, twin(IDS).logits, atol=2e-4, rtol=1e-4)
    assert nvfp4kit.inspect(tmp_path / "out", check=True).problems == []


# GPTQ on one row leaves a start that training improves by a wide margin, on any device.
@mock.patch("nvfp4kit.conversion.calibrate.GPTQ_ROWS", 1)
def test_distillation_lowers_the_kl_and_harmful_steps_are_thrown_away(short, run, device):
    recipe, family = Recipe(method="distill", steps=100), "llama"
    with mock.patch("nvfp4kit.methods.student.RATE", 5.0):
        report, untrained = run(short(family), recipe.changed(steps=2), device)
    done = report.calibration.distillation
    assert (done.chosen_step, done.kl_after) == (0, done.kl_before)
    report, trained = run(short(family), recipe, device)
    done = report.calibration.distillation
    assert done.chosen_step > 0 and done.kl_after < done.kl_before
    assert trained < untrained


@pytest.mark.parametrize("head", ["tied", "untied", "packed"])
@mock.patch("nvfp4kit.conversion.calibrate.GPTQ_ROWS", 1)
@mock.patch.dict("nvfp4kit.models.head.SLICE_LOGITS", cpu=1 << 17)
def test_distillation_in_bf16_sees_past_an_offset_of_the_logits(head, short, run, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(short("gpt2"), dtype=torch.float32)
    model.config.tie_word_embeddings = head == "tied"
    with torch.no_grad():
        if head != "tied":
            model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
        # A constant channel, whose weights fill a block of their own, takes 256 off every logit.
        model.transformer.ln_f.weight[:16], model.transformer.ln_f.bias[:16] = 0, 0
        model.transformer.ln_f.bias[0], model.lm_head.weight[:, :16] = -1024, 0.25
    model.save_pretrained(source := shutil.copytree(short("gpt2"), tmp_path / "source"))
    recipe, found = Recipe(method="distill", steps=20, pack_head=head == "packed"), []
    for dtype in (torch.float32, torch.bfloat16):
        with mock.patch("nvfp4kit.conversion.calibrate.compute_dtype", return_value=dtype):
            found.append(run(source, recipe)[0].calibration.distillation)
    exact, rounded = found
    assert rounded.kl_before == pytest.approx(exact.kl_before, rel=0.5)
    assert rounded.kl_after == pytest.approx(exact.kl_after, rel=0.5)


@mock.patch("nvfp4kit.conversion.calibrate.GPTQ_ROWS", 1)
def test_distillation_trains_experts_too(short, run, tmp_path):
    def expert_codes(recipe):
        done = run(short("mixtral"), recipe)[0].calibration.distillation
        stored = load_file(tmp_path / "out" / "model.safetensors")
        return done, [x for key, x in stored.items() if "experts" in key and "packed" in key]

    with mock.patch("nvfp4kit.methods.student.RATE", 0.0):
        _, before = expert_codes(Recipe(method="distill", steps=1))
    done, after = expert_codes(Recipe(method="distill", steps=60))
    assert done.chosen_step > 0 and done.kl_after < done.kl_before
    assert before and not any(map(torch.equal, before, after))


@mock.patch("nvfp4kit.conversion.calibrate.GPTQ_ROWS", 1)
def test_best_w4a4_trains_through_rounded_inputs(short, run, device):
    untrained = run(short(), read_recipe("w4a4").changed(calibration_rows=1), device)[1]
    # Rounded inputs make the held-out KL vary by 5%, so it takes many steps to gain clearly.
    report, kl = run(short(), read_recipe("best-w4a4").changed(steps=200), device)
    done = report.calibration.distillation
    assert done.chosen_step > 0 and kl < untrained
    assert done.continued_rows == 3 * report.calibration.rows
    # The held-out KL is that of a server, which rounds inputs.
    assert 0.5 < done.kl_after / kl < 2


def test_the_gradient_of_rounded_inputs_knows_that_scaling_them_scales_their_errors(device):
    x, factor = torch.randn(5, 64, device=device), torch.ones((), device=device, requires_grad=True)
    x[0, :16] = 0
    scaled = x * factor
    rounded = nvfp4kit.kernels.round_to_nvfp4(scaled, torch.full((1,), 64.0, device=device))
    found, direction = student.with_scale_gradient(scaled, rounded), (rounded - x).detach()
    assert torch.equal(found, rounded)
    (found * direction).sum().backward()
    torch.testing.assert_close(factor.grad, (rounded * direction).sum())


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_only_an_embedding_that_is_the_head_is_trained(family, short, run, tmp_path):
    with mock.patch("nvfp4kit.conversion.calibrate.GPTQ_ROWS", 1):
        report, _ = run(short(family), Recipe(method="distill", steps=20))
    before, after = stored_tensors(short(family)), stored_tensors(tmp_path / "out")
    (key,) = (key for key in before if "embed" in key or "wte" in key)
    tied = json.loads((short(family) / "config.json").read_text()).get("tie_word_embeddings", True)
    assert report.calibration.distillation.chosen_step > 0 and tied == (family == "gpt2")
    assert torch.equal(before[key], after[key]) != tied


def test_whole_layers_fisher_matrices_lower_the_kl(short, run, device):
    plain = run(short(), CALIBRATED, device)[1]
    assert run(short(), CALIBRATED.changed(yaqa=True), device)[1] < 0.95 * plain


def test_what_cannot_fit_is_refused_before_any_work(short, tmp_path):
    free = mock.patch("nvfp4kit.conversion.estimate.free_bytes", return_value=10**7)
    with free, pytest.raises(NVFP4KitError, match=r"needs about 0\.1 GB.*calibrated holds"):
        convert(short(), tmp_path / "out", recipe="best", calibration_rows=64)
    assert not list(tmp_path.iterdir())


def test_w4a4_fits_the_weights_to_rounded_inputs(short, run, device, tmp_path):
    plain = run(short(), Recipe(activations=True), device)[1]
    rounded = run(short(), CALIBRATED.changed(activations=True), device)[1]
    assert rounded < 0.8 * plain
    out = tmp_path / "out"
    assert quantization(out)["config_groups"]["group_0"]["input_activations"]["dynamic"] == "local"
    scores = nvfp4kit.evaluate(out, short(), windows=32, quantize_activations=False)
    assert (
        not scores.rounded_activations
        and scores.kl < nvfp4kit.evaluate(out, short(), windows=32).kl
    )
    weight_only = nvfp4kit.load(out, "cpu", quantize_activations=False)
    twin = decoded_twin(short(), out, tmp_path / "twin")
    torch.testing.assert_close(weight_only(IDS).logits, twin(IDS).logits, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("method", ["search", "gptq"])
def test_more_bits_are_spent_within_the_budget_and_lower_the_kl(method, short, run, device):
    recipe = Recipe(method=method)
    kl = run(short(), recipe, device)[1]
    report, lower = run(short(), recipe.changed(bits=6), device)
    assert 5.2 < report.bits_per_weight <= 6 and lower < 0.8 * kl
    leaves = [name.rsplit(".", 1)[1] for name in report.fp8_layers]
    assert leaves.count("q_proj") == leaves.count("k_proj") == leaves.count("v_proj")
    assert leaves.count("gate_proj") == leaves.count("up_proj")


def test_the_budget_goes_to_the_layer_that_gains_most(short, run):
    report, kl = run(short(), Recipe(bits=4.8))  # room for one o_proj
    tried = {n: run(short(), Recipe(pin={f"{n}.self_attn.o_proj": "fp8"}))[1] for n in range(2)}
    assert report.fp8_layers == [f"model.layers.{min(tried, key=tried.get)}.self_attn.o_proj"]
    assert kl == min(tried.values())


def test_with_no_text_the_model_writes_its_own_and_the_seed_decides(short, tmp_path, device):
    outputs = [
        contents(
            convert(short(), tmp_path / str(n), recipe=CALIBRATED.changed(seed=seed), device=device)
        )
        for n, seed in enumerate((1, 1, 2))
    ]
    assert outputs[0] == outputs[1]
    assert outputs[0]["model.safetensors"] != outputs[2]["model.safetensors"]


def test_a_model_too_large_to_hold_writes_with_packed_weights_and_checkpoints_blocks(
    short, run, monkeypatch
):
    fast = run(short(), Recipe())[1]
    monkeypatch.setattr("nvfp4kit.calibration.self_generated.total_bytes", lambda _: 1)
    monkeypatch.setattr("nvfp4kit.calibration.model.CPU_ACTIVATION_BYTES", 0)
    assert run(short(), CALIBRATED, text=None)[1] < fast / 3


def test_a_few_words_are_a_counted_fallback_and_do_no_harm(short, run, tmp_path):
    (tmp_path / "few.txt").write_text("Only a few words.")
    fast = run(short(), Recipe())[1]
    report, kl = run(short(), Recipe(method="distill"), text=tmp_path / "few.txt")
    assert report.calibration.fallbacks[gptq.FEW_TOKENS] == 14 and kl < 1.2 * fast
    assert report.calibration.distillation is None


def test_dead_inputs_and_an_expert_that_is_never_chosen_are_counted(short, run, tmp_path):
    def spoil(tensors):
        tensors["model.layers.0.input_layernorm.weight"].zero_()
        tensors["model.layers.1.mlp.gate.e_score_correction_bias"][5] = -100

    edit_tensors(source := shutil.copytree(short("deepseek_v3"), tmp_path / "source"), spoil)
    fast = run(source, Recipe())[1]
    report, kl = run(source, CALIBRATED)
    assert report.calibration.fallbacks[gptq.SINGULAR] >= 2
    assert report.calibration.fallbacks[layerwise.SELDOM] >= 3 and kl < fast


def test_only_a_recipe_that_asks_for_smoothing_changes_the_norms(short, run, tmp_path):
    key = "model.layers.0.input_layernorm.weight"
    for smooth in (True, None):
        run(short(), CALIBRATED.changed(smooth=smooth))
        assert torch.equal(
            stored_tensors(tmp_path / "out")[key], stored_tensors(short())[key]
        ) != bool(smooth)
        assert ("do not fit" in (tmp_path / "out/README.md").read_text()) == bool(smooth)
        assert quantization(tmp_path / "out")["nvfp4kit"]["recipe"]["smooth"] == bool(smooth)


def test_the_record_names_no_path_and_scoring_the_same_text_warns(short, run, texts, tmp_path):
    run(short(), CALIBRATED)
    assert quantization(tmp_path / "out")["nvfp4kit"]["recipe"]["calibration"] == "fit.txt"
    assert str(texts[0].parent).encode() not in b"".join(contents(tmp_path / "out").values())
    with pytest.warns(UserWarning, match=r"was calibrated on fit\.txt"):
        nvfp4kit.evaluate(tmp_path / "out", data=texts[0], windows=1)


def test_chat_messages_go_through_the_template(short, run, tmp_path):
    chat = [{"role": "user", "content": SAMPLE[:300]}, {"role": "assistant", "content": "Yes."}]
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": chat}) + "\n")
    assert run(short(), CALIBRATED, text=tmp_path / "chat.jsonl")[0].calibration.rows == 5


def test_text_for_a_recipe_that_reads_none_is_refused(short, texts, tmp_path):
    with pytest.raises(NVFP4KitError, match="the method search reads no text"):
        convert(short(), tmp_path / "out", recipe="fast", calibration=texts[0])
