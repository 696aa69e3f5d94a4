import json
import subprocess
import sys
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from click.testing import CliRunner

import nvfp4kit
from nvfp4kit import NVFP4KitError, Recipe, kernels
from nvfp4kit.data.text import Text
from nvfp4kit.evaluation import layers, reference
from nvfp4kit.evaluation.reference import Reference
from nvfp4kit.evaluation.windows import token_windows
from nvfp4kit.models import head
from nvfp4kit.models.layers import Layer
from nvfp4kit_cli.main import main
from support import SHARED, needs_gpu, needs_shared
from tiny_models import build, byte_tokenizer, convert, decoded_twin, edit_tensors, save

TEXT = "A window is scored from its second token on. " * 5


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_scores_match_a_plain_loop_when_logits_come_in_slices(
    family, checkpoints, text, tmp_path, monkeypatch
):
    monkeypatch.setitem(reference.BATCH_TOKENS, "cpu", 130)
    monkeypatch.setitem(head.SLICE_LOGITS, "cpu", 275 * 50)
    source, packed = checkpoints(family)
    dense = transformers.AutoModelForCausalLM.from_pretrained(source, attn_implementation="eager")
    models, rows = (
        (decoded_twin(source, packed, tmp_path / "twin"), dense),
        torch.tensor(byte_tokenizer().encode(TEXT)).split(64),
    )
    guess, truth = (
        torch.cat([m(row[None]).logits[0, :-1] for row in rows]).log_softmax(-1) for m in models
    )
    targets = torch.cat([row[1:] for row in rows])
    scores = nvfp4kit.evaluate(packed, source, data=text, window=64, device="cpu")
    assert (scores.tokens, scores.windows) == (len(targets), 4)
    assert scores.perplexity == pytest.approx(F.nll_loss(guess, targets).exp().item(), rel=1e-5)
    assert scores.reference_perplexity == pytest.approx(
        F.nll_loss(truth, targets).exp().item(), rel=1e-5
    )
    assert scores.kl == pytest.approx(
        F.kl_div(guess, truth, log_target=True, reduction="batchmean").item(), rel=1e-3
    )
    kl = F.kl_div(guess, truth, log_target=True, reduction="none").sum(1)
    assert scores.kl_median == pytest.approx(kl.median().item(), rel=0.02)
    assert kl.quantile(0.98) < scores.kl_p99 < kl.max()
    assert scores.kl_max == pytest.approx(kl.max().item(), rel=1e-3)
    assert scores.kl_first_token == pytest.approx(kl[::63].max().item(), rel=1e-3)
    assert (scores.bos, scores.kv_scales_ignored) == ("none", False)
    assert scores.top1_agreement == pytest.approx(
        (guess.argmax(1) == truth.argmax(1)).double().mean().item()
    )
    assert scores.log_likelihood == pytest.approx(
        guess.gather(1, targets[:, None]).sum().item(), rel=1e-5
    )
    by_window = torch.stack([part.mean() for part in kl.split(63)])
    assert scores.kl_error == pytest.approx(by_window.std().item() / 2, rel=0.3)


@pytest.mark.parametrize(("adds_bos", "bos"), [(True, "every window"), (False, "start of text")])
def test_with_a_stride_the_first_token_is_still_each_windows_first(adds_bos, bos, text, tmp_path):
    source = save(dense := build(), tmp_path / "source", adds_bos=adds_bos)
    packed, tokenizer = convert(source, tmp_path / "out"), byte_tokenizer(adds_bos)
    windows = token_windows(Text("t", [TEXT]), tokenizer, 32, None, 10)
    ids = torch.stack([window.ids[:1] for window in windows])
    guess, truth = (m(ids).logits.log_softmax(-1) for m in (nvfp4kit.load(packed, "cpu"), dense))

    scores = nvfp4kit.evaluate(packed, source, data=text, window=32, stride=10, device="cpu")

    wanted = F.kl_div(guess, truth, log_target=True, reduction="none").sum(-1).max().item()
    assert scores.kl_first_token == pytest.approx(wanted, rel=1e-3)
    assert (scores.bos, scores.tokens) == (bos, len(TEXT)) and "BOS" in scores.conditions


def test_the_command_says_that_kv_scales_were_not_applied(short, tmp_path):
    recipe = Recipe(method="gptq", calibration_rows=1, kv_cache_scales=True)
    out = convert(short(), tmp_path / "out", recipe=recipe)
    arguments = ["eval", str(out), "--reference", str(short()), "--windows", "1"]
    said = " ".join(CliRunner().invoke(main, arguments).output.split())
    assert "KV-cache scales were not applied" in said and "Worst First" in said and "no BOS" in said


def test_a_large_reference_is_read_once_a_batch_and_shares_its_head(text, tmp_path, monkeypatch):
    source = save(build(dtype=torch.bfloat16, tie_word_embeddings=True), tmp_path / "source")
    packed = convert(source, tmp_path / "out")
    options = {"data": text, "window": 32, "windows": 7, "device": "cpu"}
    wanted = nvfp4kit.evaluate(packed, source, **options)
    monkeypatch.setattr(reference, "MOST_HELD_BYTES", 0)
    monkeypatch.setitem(reference.BATCH_TOKENS, "cpu", 32)

    with (
        mock.patch.object(Layer, "read", autospec=True, side_effect=Layer.read) as read,
        mock.patch.object(kernels, "linear", wraps=kernels.linear) as linear,
        mock.patch.object(Reference, "logits_beside", autospec=True,
                          side_effect=Reference.logits_beside) as beside,
    ):  # fmt: skip
        found = nvfp4kit.evaluate(packed, source, **options)

    assert found.kl == pytest.approx(wanted.kl)
    reads = Counter(call.args[0].name for call in read.call_args_list)
    assert reads.pop("lm_head") == 1 and set(reads.values()) == {2}
    assert linear.call_args.args[1] is beside.call_args.args[1].weight


@pytest.mark.parametrize("family", ["llama", "gpt2", "deepseek_v3"])
def test_a_streamed_reference_gives_the_same_scores(family, text, tmp_path, device, monkeypatch):
    source = save(
        build(family, dtype=torch.bfloat16, tie_word_embeddings=True), tmp_path / "source"
    )
    packed = convert(source, tmp_path / "out")
    wanted = nvfp4kit.evaluate(packed, source, data=text, device=device)
    monkeypatch.setattr("nvfp4kit.evaluation.reference.free_bytes", lambda _: 0)
    found = nvfp4kit.evaluate(packed, source, data=text, device=device)
    assert (found.kl, found.reference_perplexity) == pytest.approx(
        (wanted.kl, wanted.reference_perplexity), rel=1e-4
    )


def test_without_a_reference_only_perplexity_is_given(packed, text):
    scores = nvfp4kit.evaluate(packed, data=text, device="cpu")
    assert scores.perplexity > 1 and scores.kl is None and scores.reference_perplexity is None


def test_what_cannot_give_a_true_score_is_an_error(source, packed, text, tmp_path):
    def refused(message, reference=source, **options):
        with pytest.raises(NVFP4KitError, match=message):
            nvfp4kit.evaluate(packed, reference, data=text, device="cpu", **options)

    refused("different tokenizers", save(build(), tmp_path / "other", adds_bos=True))
    refused("already quantized", packed)
    refused("stride must be from 1", stride=2000)
    refused("over the 2048", window=4096)
    refused("at least 1 window", windows=0)
    edit_tensors(packed, lambda tensors: tensors["model.norm.weight"].fill_(torch.nan))
    refused("NaN or infinite logits")


def test_a_checkpoint_has_no_kl_from_its_own_decoded_weights(packed, text, tmp_path, device):
    dense = nvfp4kit.convert(packed, tmp_path / "dense", layout="dense")
    scores = nvfp4kit.evaluate(packed, dense, data=text, device=device)
    assert scores.kl < 1e-6 and scores.top1_agreement > 0.99
    assert scores.memory.disk_bytes == (packed / "model.safetensors").stat().st_size
    assert 0.9 * scores.memory.disk_bytes < scores.memory.resident_bytes < scores.memory.peak_bytes


def test_json_lines_score_as_their_texts_do(packed, tmp_path):
    (tmp_path / "a.txt").write_text("One text.\n\nAnother.")
    (tmp_path / "a.jsonl").write_text('{"text": "One text."}\n{"text": "Another."}\n')
    plain, records = (nvfp4kit.evaluate(packed, data=tmp_path / x) for x in ("a.txt", "a.jsonl"))
    assert plain.perplexity == records.perplexity


def test_wikitext2_is_the_hubs_test_split_joined_by_blank_lines(packed, monkeypatch):
    asked = []
    rows = [{"text": ""}, {"text": " = A = \n"}]
    monkeypatch.setattr(
        "datasets.load_dataset", lambda *a, **k: asked.append((*a, k["split"])) or rows
    )
    assert nvfp4kit.evaluate(packed, data="wikitext2").tokens == len("\n\n = A = \n") - 1
    assert asked == [("Salesforce/wikitext", "wikitext-2-raw-v1", "test")]


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_the_layer_that_was_spoiled_is_the_most_sensitive(family, short, tmp_path, device):
    recipe = Recipe(method="gptq", calibration_rows=8, activations=family == "llama")
    out, layer = (
        convert(short(family), tmp_path / "out", recipe=recipe),
        "model.layers.1.self_attn.o_proj",
    )
    scores = nvfp4kit.evaluate(out, short(family), windows=8, layers=True, device=device)
    assert sum(x.share for x in scores.layers) == pytest.approx(1)
    # Smoothing has rescaled these weights, which must not count as error.
    assert 0.02 < max(x.error for x in scores.layers) < 0.4
    edit_tensors(out, lambda t: t[f"{layer}.weight_packed"][:, ::3].fill_(0x77))
    scores = nvfp4kit.evaluate(out, short(family), windows=8, layers=True, device=device)
    worst = max(scores.layers, key=lambda x: x.share)
    assert worst.name == layer and worst.share > 0.5


@needs_shared
def test_the_real_model_scores_as_an_independent_judge_says(smollm):
    data = SHARED / "data" / "wikitext2-test.txt"
    command = [sys.executable, SHARED / "tools" / "judge.py", *smollm, data, "0", "1"]
    judged = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    scores = nvfp4kit.evaluate(smollm[1], smollm[0], data=data, windows=1, device="cpu")
    assert scores.model_dump(include=set(judged)) == pytest.approx(judged, rel=1e-3)


@needs_gpu
def test_the_real_model_scores_on_the_gpu_as_on_the_cpu(smollm):
    cpu, gpu = (
        nvfp4kit.evaluate(smollm[1], smollm[0], window=512, windows=1, device=d)
        for d in ("cpu", "cuda")
    )
    assert (gpu.perplexity, gpu.kl) == pytest.approx((cpu.perplexity, cpu.kl), rel=1e-4)


def test_smoothing_is_recovered_but_not_made_up_for_weights_that_drown_in_the_rounding():
    source, columns = torch.randn(192, 2000), torch.rand(2000) + 0.5
    source[:, ::4] *= 0.003
    rows, found = layers._smoothing(source * columns + 0.08 * torch.randn_like(source), source)
    torch.testing.assert_close(found[1::4] * rows.mean(), columns[1::4], atol=0.04, rtol=0)
    assert found.min() > 0.4
