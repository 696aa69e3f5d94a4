import re
from pathlib import Path

import pytest

pytest.importorskip("peft")
PAGE = Path(__file__).parents[1] / "docs" / "training.md"


def run(model, steps=10):
    code = "\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.S))
    code = code.replace("HuggingFaceTB/SmolLM2-135M", str(model))
    exec(code.replace("range(10)", f"range({steps})"), names := {})
    return names


def test_the_examples_run(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    means = run(source)["means"]
    assert means[-1] > means[0]
