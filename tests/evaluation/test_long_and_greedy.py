"""KL by position, and the tokens that greedy answers share, each against a direct computation."""

import json

import pytest
import torch
import transformers
from click.testing import CliRunner

import nvfp4kit
from nvfp4kit.evaluation.scores import Scores
from nvfp4kit_cli.main import main
from tiny_models import byte_tokenizer

TEXT = " ".join(map(str, range(400)))[:700]


@pytest.fixture
def both(checkpoints):
    source, packed = checkpoints()
    original = transformers.AutoModelForCausalLM.from_pretrained(source)
    return original, nvfp4kit.load(packed, device="cpu")


@pytest.fixture
def scored(checkpoints, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    source, packed = checkpoints()
    return lambda **options: nvfp4kit.evaluate(
        packed, source, data=tmp_path / "text.txt", **options
    )


@torch.no_grad()
def test_kl_by_position_is_that_of_the_two_models_there(both, scored):
    ids = byte_tokenizer()(TEXT, return_tensors="pt").input_ids
    kl = torch.full((3, 299), torch.nan)
    for number, row in enumerate(ids.split(300, 1)):
        truth, guess = (model(row).logits[0, :-1].log_softmax(-1) for model in both)
        kl[number, : len(truth)] = (truth.exp() * (truth - guess)).sum(-1)
    found = scored(window=300).kl_by_position
    assert [(x.first, x.last) for x in found] == [(0, 15), (16, 63), (64, 255), (256, 298)]
    for x in found:
        wanted = kl[:, x.first : x.last + 1]
        assert x.tokens == wanted.isfinite().sum() and x.error > 0
        assert x.kl == pytest.approx(wanted.nanmean().item(), rel=1e-3)


def test_sliding_windows_score_late_positions(scored):
    scores = scored(window=300, stride=40)
    assert [x.tokens for x in scores.kl_by_position] == [16, 48, 192, 444]
    assert sum(x.kl * x.tokens for x in scores.kl_by_position) / 700 == pytest.approx(scores.kl)


def shared_by_generating_with_both(both, prompts):
    counts = []
    for ids in prompts:
        theirs = both[0].generate(torch.tensor([ids]), max_new_tokens=64, do_sample=False)
        ours = nvfp4kit.generate(both[1], ids, max_new_tokens=64).tokens
        same = [a == b for a, b in zip(theirs[0, len(ids) :].tolist(), ours, strict=False)]
        counts.append([*same, False].index(False))
    return counts


def test_shared_tokens_are_those_of_both_models_generating(both, scored):
    ids = byte_tokenizer()(TEXT).input_ids[1:]
    wanted = shared_by_generating_with_both(both, [ids[n * 699 // 8 :][:32] for n in range(8)])
    found = scored(answers=8).shared_tokens
    assert found.each == wanted and len(set(wanted)) > 2 and found.mean == sum(wanted) / 8
    assert len(scored(answers=500).shared_tokens.each) == 699 // 32


def test_prompts_come_from_a_file_through_the_command(both, checkpoints, tmp_path):
    texts = [TEXT[:90], "<user>Hi<assistant>", "<user>Why?<assistant>"]
    records = [{"prompt": texts[0]}, {"messages": [{"role": "user", "content": "Hi"}]}]
    records.append({"prompt": "Why?", "chat": True})
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, records)))
    source, packed = checkpoints()
    line = (
        f"eval {packed} --reference {source} --windows 1 --window 70 --prompts {tmp_path}/p.jsonl"
    )
    scores = Scores.model_validate_json(CliRunner().invoke(main, f"{line} --json").stdout)
    wanted = shared_by_generating_with_both(both, byte_tokenizer()(texts).input_ids)
    assert scores.shared_tokens.each == wanted
    printed = CliRunner().invoke(main, line).stdout
    assert "16 to 63" in printed and f"share {sum(wanted) / 3:.1f} ±" in printed


def test_a_model_never_parts_from_its_own_weights(checkpoints, tmp_path):
    packed = checkpoints()[1]
    same = nvfp4kit.convert(packed, tmp_path / "dense", layout="dense")
    found = nvfp4kit.evaluate(packed, same, window=99, windows=1, answers=3).shared_tokens
    assert found.identical == 1 and max(found.each) == 64
    with pytest.raises(nvfp4kit.NVFP4KitError, match="needs the original model"):
        nvfp4kit.evaluate(packed, answers=3)
    with pytest.raises(nvfp4kit.NVFP4KitError, match="answers must be 1 to"):
        nvfp4kit.evaluate(packed, same, answers=0)
