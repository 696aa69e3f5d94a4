import json
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers

import nvfp4kit
from nvfp4kit import NVFP4KitError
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
    monkeypatch.setattr("nvfp4kit.evaluation.quality._BUDGETS", {"cpu": (130, 275 * 50)})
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


def test_a_reference_too_large_for_fp32_gives_the_same_scores(text, tmp_path, device, monkeypatch):
    source = save(build(dtype=torch.bfloat16, tie_word_embeddings=True), tmp_path / "source")
    packed = convert(source, tmp_path / "out")
    wanted = nvfp4kit.evaluate(packed, source, data=text, device=device)
    monkeypatch.setattr("nvfp4kit.evaluation.reference.free_bytes", lambda _: 0)
    assert nvfp4kit.evaluate(packed, source, data=text, device=device) == wanted


def test_without_a_reference_only_perplexity_is_given(packed, text):
    scores = nvfp4kit.evaluate(packed, data=text, device="cpu")
    assert scores.perplexity > 1 and scores.kl is None and scores.reference_perplexity is None


def test_what_cannot_give_a_true_score_is_an_error(source, packed, text, tmp_path):
    def refused(message, reference=source, **options):
        with pytest.raises(NVFP4KitError, match=message):
            nvfp4kit.evaluate(packed, reference, data=text, device="cpu", **options)

    refused("different tokenizers", save(build(), tmp_path / "other", adds_bos=True))
    refused("is quantized", packed)
    refused("over the 2048", window=4096)
    refused("at least 1 window", windows=0)
    edit_tensors(packed, lambda tensors: tensors["model.norm.weight"].fill_(torch.nan))
    refused("NaN or infinite logits")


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
