"""The text that the model writes, and the batches that distillation draws."""

from unittest import mock

import pytest
import torch
from transformers import AutoTokenizer

import tiny_models
from nvfp4kit import Recipe
from nvfp4kit.calibration.self_generated import generate_rows
from nvfp4kit.checkpoint.shards import CPU
from nvfp4kit.conversion import calibrate
from nvfp4kit.conversion.calibration_text import read_calibration_text
from nvfp4kit.conversion.plan import make_plan
from nvfp4kit.data.text import read_text
from nvfp4kit.distributed import SINGLE_PROCESS
from nvfp4kit.methods import distill, learned_smoothing, student
from nvfp4kit.models.views import open_dense
from nvfp4kit.recipe.schema import EPOCHS, STEP_ROWS


def written(folder, shape, given=None):
    source, tokenizer = open_dense(folder), AutoTokenizer.from_pretrained(folder)
    groups = make_plan(source, Recipe()).groups
    done = []
    rows = generate_rows(
        source, groups, tokenizer, shape, 0, CPU, SINGLE_PROCESS, done.append, given
    )
    assert rows.shape == shape and sum(done) == rows.numel()
    return rows, tokenizer


def test_even_a_few_rows_open_with_code_and_with_prose(short):
    rows, tokenizer = written(short(), (4, 64))
    texts = tokenizer.batch_decode(rows)
    assert "Ravenna" in texts[0] and "class R" in texts[1]


def test_continuations_open_with_passages_of_the_given_rows(short):
    rows, _ = written(short(), (5, 32), torch.arange(20, 180).view(5, 32))
    assert (rows[:, 1:8].diff() > 0).all() and len(rows[:, 1].unique()) > 1


def test_a_batch_follows_its_seed_and_is_mostly_both_texts():
    rows, continued = torch.arange(6400).view(2, 50, 64)
    text = distill.TrainingText(rows, continued, rows[:1], 1_000_000, None)
    batches = torch.stack([distill.draw_batch(text, seed << 24) for seed in range(0, 2560, 64)])
    assert torch.equal(batches[1], distill.draw_batch(text, 64 << 24))
    assert len(batches.unique(dim=0)) == len(batches)
    assert 0.4 < (batches < 3200).float().mean() < 0.6
    assert 0.4 < (batches >= 6400).float().mean() / distill.NOISE < 0.6
    assert 0.4 < (batches[..., 0] % 64 == 0).float().mean() < 0.6
    assert (distill.draw_batch(text._replace(bos=7), 0)[:, 0] == 7).all()


@pytest.mark.parametrize(
    ("family", "activations", "shape"),
    [("gpt2", True, (2, 2048)), ("gpt2", False, (2, 2048)), ("llama", True, (8, 512))],
)
def test_rows_reach_every_learned_position(family, activations, shape, tmp_path):
    tiny_models.build(family).save_pretrained(tmp_path)
    tiny_models.byte_tokenizer().save_pretrained(tmp_path)
    recipe = Recipe(method="gptq", activations=activations, calibration_rows=8)
    plan = make_plan(open_dense(tmp_path), recipe)
    assert read_calibration_text(plan, SINGLE_PROCESS).shape == shape
    assert read_calibration_text(plan, SINGLE_PROCESS, ["word " * 999]).rows.shape == shape
    plan = make_plan(plan.source, recipe.changed(calibration="bundled", calibration_rows=5))
    rows = read_calibration_text(plan, SINGLE_PROCESS).rows
    assert rows.shape[1] == shape[1] and 5 * 512 <= rows.numel() < 5 * 512 + shape[1]


@mock.patch.object(calibrate, "GPTQ_ROWS", 8)
@mock.patch.object(learned_smoothing, "ROWS", 4)
def test_longer_rows_give_no_pass_more_tokens(tmp_path):
    source = tiny_models.save(tiny_models.build("gpt2"), tmp_path / "source")
    recipe = Recipe(method="distill", activations=True, smooth=True, calibration_rows=16)

    def spy(module, name):
        return mock.patch.object(module, name, wraps=getattr(module, name))

    with (
        spy(calibrate, "quantize_layerwise") as fit,
        spy(learned_smoothing, "learn_scales") as smooth,
        mock.patch.object(student.Student, "train") as train,
    ):
        text = [read_text(None).content]
        tiny_models.convert(source, tmp_path / "out", recipe=recipe, calibration=text)
    assert fit.call_args.args[2][0].ids.shape == (2, 2048)
    assert smooth.call_args.args[3].shape == (1, 2048)
    # One of the four rows is held out, and the others count as twelve.
    assert train.call_count == EPOCHS * 12 // STEP_ROWS
