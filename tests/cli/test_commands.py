import json
import re
import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner

import nvfp4kit
from nvfp4kit_cli.main import main
from tiny_models import edit_tensors


def run(*args, status=0):
    result = CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def test_no_help_page_imports_torch():
    script = (
        "import sys; from nvfp4kit_cli.main import main, bench\n"
        "pages = [[c] for c in main.commands] + [['bench', c] for c in bench.commands]\n"
        "for page in [[], *pages]:\n"
        "    main([*page, '--help'], standalone_mode=False)\n"
        "print('torch' in sys.modules)"
    )
    printed = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert printed.stdout.count("Usage:") == 15
    assert printed.stdout.endswith("False\n")


def test_quantize_ends_with_sizes_and_scores(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = run("quantize", source.rename(tmp_path / "[bold]my model")).stdout
    for words in (
        "7.1",
        "Whole model",
        "output head",
        "Perplexity",
        "KL from FP32",
        "[bold]my model-NVFP4",
    ):
        assert words in printed
    assert "\x1b" not in printed
    assert (tmp_path / "[bold]my model-NVFP4" / "model.safetensors").exists()


def test_json_is_all_that_goes_to_standard_output(source, tmp_path):
    out = tmp_path / "out"
    report = json.loads(
        run("quantize", source, "-o", out, "--recipe", "rtn", "--no-eval", "--json").stdout
    )
    assert (report["recipe"]["method"], report["scores"]) == ("rtn", None)
    scores = json.loads(
        run("eval", out, "--reference", source, "--window", 64, "--windows", 2, "--json").stdout
    )
    assert scores["tokens"] == 126
    assert scores["kl"] > 0 and scores["perplexity"] != scores["reference_perplexity"]
    assert json.loads(run("verify", out, "--tokens", 8, "--json").stdout)["passed"]


def test_generate_streams_the_librarys_text(packed):
    wanted = nvfp4kit.generate(nvfp4kit.load(packed), "Hi", max_new_tokens=9, temperature=1, seed=3)
    args = ["generate", packed, "Hi", "--max-new-tokens", 9, "--temperature", 1, "--seed", 3]
    assert run(*args).stdout_bytes.decode() == wanted.text + "\n"
    assert json.loads(run(*args, "--json").stdout)["tokens"] == wanted.tokens


def test_verify_fails_and_names_the_module(packed, monkeypatch):
    monkeypatch.setattr(
        nvfp4kit.NVFP4Linear,
        "forward",
        lambda self, x, real=nvfp4kit.NVFP4Linear.forward: real(self, x) * len(x),
    )
    assert (
        "differs first at model.layers.0.self_attn.q_proj" in run("verify", packed, status=1).stdout
    )


def test_bench_reports_beside_torch(tmp_path):
    printed = run(
        "bench", "layers", "64x128", "--rows", 2, "--device", "cpu", "-o", tmp_path / "b.json"
    ).stdout
    [timing] = json.loads((tmp_path / "b.json").read_text())["timings"]
    assert "torch BF16" in printed and "torch BF16" in timing["peers"]
    assert (timing["name"], timing["case"]) == ("64 x 128", "M = 2")


def test_bench_times_the_loads_that_are_named(packed):
    options = ["--load", "draft", "--variant", "fp8", "--kv-cache", "fp8", "--device", "cpu"]
    timings = json.loads(run("bench", "loads", packed, *options, "--json").stdout)["timings"]
    assert [list(timing["peers"]) for timing in timings] == [["without a draft"]] * 3
    assert "not one of the loads" in run("bench", "loads", packed, "--load", "x", status=1).output


def test_bad_input_gets_one_line(source, packed, tmp_path):
    (tmp_path / "typo.yaml").write_text("metod: rtn")
    out = ["-o", tmp_path / "out"]
    edit_tensors(
        source, lambda tensors: tensors["model.layers.0.mlp.up_proj.weight"].fill_(torch.nan)
    )
    for args, words in [
        ([tmp_path / "nowhere"], "does not exist"),
        ([packed, *out], "already quantized"),
        ([source, "-o", packed], "already exists"),
        ([source, "-o", tmp_path / "typo.yaml" / "out"], "is not a folder"),
        ([source, *out, "--recipe", tmp_path / "typo.yaml"], "'metod'"),
        ([source, *out, "--device", "tpu"], "'tpu'"),
        ([source, *out, "--recipe", "fast"], "up_proj.weight holds NaN"),
    ]:
        result = run("quantize", *args, status=1)
        assert result.stdout == "" and result.stderr.count("\n") == 1
        assert result.stderr.startswith("Error: ") and words in result.stderr
    assert not (tmp_path / "out").exists()


def test_a_printed_recipe_can_be_changed_and_used(short, tmp_path):
    assert all(name in run("recipes").stdout for name in ("best", "w4a4", "eval-quick"))
    (tmp_path / "mine.yaml").write_text(
        run("recipes", "calibrated").stdout.replace("# bits", "bits")
    )
    args = ["quantize", short(), "-o", tmp_path / "out", "--recipe", tmp_path / "mine.yaml"]
    assert "of memory on" in run(*args, "--dry-run").stdout
    printed = run(*args, "--calibration-rows", 2, "--no-eval").stdout
    assert "layer(s) in FP8" in printed and "fell back: few tokens" in printed
    assert "is not one of" in run("recipes", "other", status=1).stderr


def test_a_long_stage_says_how_long_is_left_also_in_a_log(short, tmp_path, monkeypatch):
    monkeypatch.setattr("nvfp4kit_cli.display.LOG_SECONDS", 0)
    args = ["--recipe", "calibrated", "--calibration-rows", 2, "--no-eval"]
    log = run("quantize", short(), "-o", tmp_path / "out", *args).stderr
    assert (
        re.search(r"^Calibrating: \d+%, about 0:\d\d:\d\d left$", log, re.M) and "\x1b" not in log
    )


def test_inspect_fails_on_a_problem(packed):
    assert "No problem found" in run("inspect", packed, "--check").stdout
    edit_tensors(packed, lambda t: t["model.layers.0.mlp.up_proj.weight_global_scale"].mul_(2))
    assert "14 in NVFP4" in run("inspect", packed).stdout
    assert "unequal" in run("inspect", packed, "--check", status=1).stdout


@pytest.mark.parametrize(
    ("line", "wanted"),
    [("co", "plain,compare"), ("quantize x --recipe c", "plain,calibrated"), ("eval x", "file,x")],
)
def test_the_shell_completes(line, wanted):
    words = {"COMP_WORDS": f"nvfp4kit {line}", "COMP_CWORD": str(len(line.split()))}
    environment = words | {"_NVFP4KIT_COMPLETE": "bash_complete"}
    assert wanted in CliRunner().invoke(main, prog_name="nvfp4kit", env=environment).stdout
