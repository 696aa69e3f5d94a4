"""Beside lm-evaluation-harness, and through it."""

import json

import pytest
import transformers

import nvfp4kit
from nvfp4kit import NVFP4KitError
from nvfp4kit.data.text import read_text
from support import real_model
from tiny_models import convert

lm_eval = pytest.importorskip("lm_eval")
TASK = """
task: sums
dataset_path: json
dataset_kwargs: {{data_files: {{test: {data}}}, cache_dir: {cache}}}
test_split: test
output_type: multiple_choice
doc_to_text: "{{{{question}}}}"
doc_to_choice: choices
doc_to_target: answer
metric_list: [{{metric: acc}}]
"""


@pytest.fixture
def task(tmp_path):
    rows = [
        {"question": f"{n} + 1 =", "choices": [str(n), str(n + 1)], "answer": 1} for n in range(30)
    ]
    (tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "sums.yaml").write_text(
        TASK.format(data=tmp_path / "sums.jsonl", cache=tmp_path / "cache")
    )
    return str(tmp_path / "sums.yaml")


def test_a_task_file_runs_on_both_models(task, source, packed, tmp_path, capsys):
    [ours] = nvfp4kit.evaluate(packed, source, windows=1, tasks=task, device="cpu").tasks
    assert (ours.task, ours.metric) == ("sums", "acc") and capsys.readouterr().out == ""
    dense = nvfp4kit.convert(packed, tmp_path / "dense", layout="dense")
    manager = lm_eval.tasks.TaskManager(include_defaults=False)
    for folder, value in ((dense, ours.value), (source, ours.reference_value)):
        options = {
            "model_args": {"pretrained": str(folder)},
            "device": "cpu",
            "task_manager": manager,
        }
        assert (
            lm_eval.simple_evaluate("hf", tasks=[task], **options)["results"]["sums"]["acc,none"]
            == value
        )
    comparison = nvfp4kit.compare(
        source, tmp_path / "out", checkpoints=packed, windows=1, tasks=task
    )
    assert comparison.entries[0].scores.tasks == [ours]
    assert "| sums | acc |" in (tmp_path / "out" / "report.md").read_text("utf-8")
    with pytest.raises(NVFP4KitError, match=r"gone\.yaml is neither a task"):
        nvfp4kit.evaluate(packed, tasks="gone.yaml")


def test_gpt2s_log_likelihood_is_the_harnesss_rolling_one(tmp_path):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    source = real_model("gpt2")
    (tmp_path / "text.txt").write_text(text := read_text(None).content[:1500], encoding="utf-8")
    packed = convert(source, tmp_path / "out")
    scores = nvfp4kit.evaluate(
        packed, data=tmp_path / "text.txt", window=128, stride=128, device="cpu"
    )
    dense = nvfp4kit.convert(packed, tmp_path / "dense", layout="dense")
    model = HFLM(transformers.AutoModelForCausalLM.from_pretrained(dense), max_length=128)
    [theirs] = model.loglikelihood_rolling([Instance("loglikelihood_rolling", {}, (text,), 0)])
    assert scores.windows > 2 and scores.log_likelihood == pytest.approx(theirs, rel=1e-5)
