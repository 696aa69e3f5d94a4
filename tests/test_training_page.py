import re
from pathlib import Path

import pytest

pytest.importorskip("peft")
PAGE = Path(__file__).parents[1] / "docs" / "training.md"


def test_the_examples_run(source, tmp_path, monkeypatch):
    """The RL loop itself asserts that sampler and trainer agree, here over three steps."""
    monkeypatch.chdir(tmp_path)
    code = "\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.S))
    code = code.replace("HuggingFaceTB/SmolLM2-135M", source.name).replace("range(10)", "range(3)")
    exec(code, names := {})
    updated = [x for name, x in names["sampler"].named_parameters() if "lora_B" in name]
    assert updated and all(x.any() for x in updated)
