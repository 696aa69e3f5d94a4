import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from nvfp4kit import Recipe
from nvfp4kit.comparison.request import candidates, read_request
from nvfp4kit.comparison.result import Comparison
from nvfp4kit.conversion.report import Report, Sizes
from nvfp4kit_cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", ["python.md", "generation.md", "invariance.md"])
def test_the_python_examples_run(page, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.S)
    assert blocks
    exec("\n".join(blocks).replace("HuggingFaceTB/SmolLM2-135M", source.name), {})


@pytest.mark.parametrize("page", ["cli.md", "recipes.md", "evaluation.md", "deploy.md"])
def test_the_commands_run(page, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.S)
    assert blocks
    for line in "".join(blocks).replace("HuggingFaceTB/SmolLM2-135M", source.name).splitlines():
        command, _, file = line.partition(" > ")
        result = CliRunner().invoke(main, shlex.split(command)[1:], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        if file:
            Path(file).write_text(result.stdout, encoding="utf-8")


def test_the_evaluation_recipe_is_valid_and_every_recipe_key_is_explained(tmp_path):
    [block] = re.findall(
        r"```yaml\n(.*?)```", (ROOT / "docs/evaluation.md").read_text("utf-8"), re.S
    )
    (tmp_path / "all.yaml").write_text(block)
    (tmp_path / "mine.yaml").write_text("method: rtn")
    assert len(candidates(read_request(tmp_path / "all.yaml", {}))) == 4
    page = (ROOT / "docs/recipes.md").read_text("utf-8")
    assert all(f"| `{key}` |" in page for key in Recipe.model_fields)


def test_what_the_first_release_wrote_still_opens():
    report = {
        "version": 1, "model": "m", "output": "o", "written": True, "recipe": {"method": "rtn"},
        "packed_layers": 7, "left_dense": [], "not_scored": None,
        **dict.fromkeys(["quantized_layers", "whole_model"], dict.fromkeys(Sizes.model_fields, 1)),
        "scores": {
            "perplexity": 2.0, "reference_perplexity": 1.5, "kl": 0.1, "reference": "m",
            "data": "t", "window": 8, "windows": 1, "tokens": 7, "dtype": "float32",
            "device": "cpu",
        },
    }  # fmt: skip
    assert Report.model_validate(report).model_dump(exclude_unset=True) == report
    for path in (ROOT / "docs/benchmarks").glob("*-accuracy*.json"):
        assert Comparison.model_validate_json(path.read_text("utf-8")).entries


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_ci_runs_the_readmes_test_command():
    [command] = re.findall(r"^.*bin/pytest$", (ROOT / "README.md").read_text("utf-8"), re.M)
    assert command in (ROOT / ".ci" / "run").read_text("utf-8").splitlines()
