"""An encoder-decoder is calibrated on its own answers where it is given none."""

import pytest
import torch
import transformers

import nvfp4kit
from nvfp4kit.calibration.answers import ANSWER_TOKENS, lacks_answer, with_answers
from nvfp4kit.calibration.batches import batches_of
from nvfp4kit.calibration.model import OffloadedModel
from nvfp4kit.conversion.plan import make_plan
from nvfp4kit.data.text import Text
from nvfp4kit.models.views import open_dense
from tiny_models import byte_tokenizer, set_config

T5 = {"d_kv": 16, "d_ff": 96, "num_layers": 1, "num_heads": 4, "initializer_factor": 3.0}
BART = {
    "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 96, "decoder_ffn_dim": 96,
    "max_position_embeddings": 24, "init_std": 0.5, "forced_eos_token_id": None,
}  # fmt: skip
IDS = torch.randint(3, 256, (6, 12), generator=torch.Generator().manual_seed(0))


def saved(kind, folder, auto=transformers.AutoModelForSeq2SeqLM):
    settings = {"d_model": 64, "vocab_size": 272, "decoder_start_token_id": 2}
    config = transformers.AutoConfig.for_model(kind, **settings | (T5 if kind == "t5" else BART))
    model = auto.from_config(config).eval()
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_the_answers_are_the_greedy_ones_up_to_their_end(kind, tmp_path):
    plain = saved(kind, tmp_path)
    wanted = plain.generate(IDS, max_length=24 if kind == "bart" else ANSWER_TOKENS + 1)
    set_config(tmp_path, eos_token_id=(end := int(wanted[0, 3])))
    source = open_dense(tmp_path)
    model = OffloadedModel(source, make_plan(source, nvfp4kit.Recipe()).groups, torch.device("cpu"))
    given = {"input_ids": IDS, "decoder_input_ids": IDS}

    kept, found = with_answers(model, [given, {"input_ids": IDS}], lambda _: None)

    assert kept is given
    rows = zip(found["decoder_input_ids"], found["decoder_attention_mask"], strict=True)
    for (ids, mask), row in zip(rows, wanted.tolist(), strict=True):
        assert ids[mask == 1].tolist() == row[: [*row, end].index(end, 1)]


def test_only_a_varied_text_has_inputs_to_answer_after_the_task_prefixes(tmp_path):
    model = saved("t5", tmp_path)
    set_config(tmp_path, task_specific_params={"a": {"prefix": "do: "}, "b": {"prefix": 1}, "c": 1})
    source, text = open_dense(tmp_path), Text.of("text", ["one two six ten", "red fox big hen"])

    def questions(**options):
        batches = batches_of(source, text, None, None, **options)
        bare = [x for x in batches if lacks_answer(model, x)]
        rows = (zip(x["input_ids"], x["attention_mask"], strict=True) for x in bare)
        return {byte_tokenizer().decode(ids[mask == 1]) for each in rows for ids, mask in each}

    assert questions() == set() and questions(varied=True) == {"six ten", "do: big hen"}


@pytest.mark.parametrize(("auto", "answers"), [("ForSeq2SeqLM", True), ("", False)])
def test_the_default_recipe_asks_a_model_that_can_answer(auto, answers, tmp_path):
    saved("bart", tmp_path / "source", getattr(transformers, f"AutoModel{auto}"))
    stages = set()
    report = nvfp4kit.quantize(
        tmp_path / "source", tmp_path / "out", calibration_rows=1, device="cpu", evaluate=False,
        progress=lambda stage, *_: stages.add(stage),
    )  # fmt: skip
    assert report.calibration and ("Writing answers" in stages) == answers
