import logging
import os
import re
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import nvfp4kit
from nvfp4kit import NVFP4KitError
from nvfp4kit.reporting import log as run_logs
from nvfp4kit.reporting.log import log_path, run_log
from nvfp4kit_cli.main import main
from tiny_models import contents, edit_tensors

SMALL = {"recipe": "calibrated", "calibration_rows": 4, "device": "cpu", "evaluate": False}
KILLED = f"""
import os, sys, nvfp4kit
def progress(stage, done, total):
    if stage == "Calibrating" and 2 * done > total:
        os._exit(9)
nvfp4kit.quantize(*sys.argv[1:3], calibration=sys.argv[3], progress=progress, **{SMALL})
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NVFP4KIT_LOG_DIR", str(tmp_path / "logs"))


def logged(output):
    return log_path(output).read_text()


def test_a_killed_run_keeps_its_log_and_a_resumed_one_adds_to_it(short, tmp_path):
    (text := tmp_path / "text.txt").write_text("a confidential sentence. " * 100)
    out = tmp_path / "out"
    assert subprocess.run([sys.executable, "-c", KILLED, short(), out, text]).returncode == 9
    before = logged(out)
    assert before.endswith("Calibrating: began\n") and "Resuming" not in before
    for words in (f"torch {torch.__version__}", "Device: cpu", '"method": "gptq"'):
        assert words in before

    report = nvfp4kit.quantize(short(), out, calibration=text, **SMALL)

    whole = Path(report.log).read_text()
    assert whole.startswith(before) and re.search(r"Resuming with \d+ finished", whole)
    assert re.search(r"Calibrating: done after [\d.]+ s, peak memory \d", whole)
    assert "Wrote" in whole and "Finished after" in whole and "confidential" not in whole
    nvfp4kit.quantize(short(), tmp_path / "unbroken", calibration=text, **SMALL)
    assert contents(out) == contents(tmp_path / "unbroken")


def test_the_command_names_the_log_which_has_the_scores(source, tmp_path):
    line = ["quantize", str(source), "-o", str(tmp_path / "out"), "--recipe", "fast"]
    assert CliRunner().invoke(main, [*line, "--dry-run"]).exit_code == 0
    assert not log_path(tmp_path / "out").exists()
    printed = CliRunner().invoke(main, line).stdout
    assert re.search(r"Scores: .* kl \d", Path(re.search("Log: (.*)", printed)[1]).read_text())


def test_a_fallback_and_an_error_are_logged(source, tmp_path):
    for path in source.glob("tokenizer*"):
        path.unlink()
    edit_tensors(source, lambda x: x["model.layers.1.mlp.up_proj.weight"].fill_(torch.nan))
    with pytest.warns(match="recipe fast"), pytest.raises(NVFP4KitError) as error:
        nvfp4kit.quantize(source, tmp_path / "out", device="cpu")

    text = logged(tmp_path / "out")
    assert "Warning: using the recipe fast" in text and f"Error: {error.value}" in text
    assert re.search(r"Writing: stopped at \d+%", text) and "Traceback" not in text


def test_a_crash_is_logged_without_secrets(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    secrets = "hf_" + "x" * 34, "https://me:word@hub/file?sig=abc", "/home/someone/data"
    with pytest.raises(OSError, match="log is"), run_log(tmp_path / "out", "title"):
        raise OSError(" ".join(secrets) + "\n\x1b[2J")

    text = logged(tmp_path / "out")
    assert "Traceback" in text and "OSError: *** https://***@hub/file?*** ~/data\n " in text
    assert "\x1b" not in text


def test_each_stage_has_its_own_peak_and_a_slow_one_reports(tmp_path, monkeypatch):
    monkeypatch.setattr(run_logs, "REPORT_SECONDS", 0)
    with run_log(tmp_path / "out", "title") as log:
        log.advance("Large", 1, 4)
        held = torch.ones(50_000_000)
        while "Large: at 25%" not in logged(tmp_path / "out") or log.run.peaks[0] < held.nbytes:
            time.sleep(0.01)
        log.sample()
        del held
        log.advance("Large", 4, 4)
        log.advance("Small", 0, 1)
        log.advance("Small", 1, 1)

    peaks = re.findall(r"done after .* memory ([\d.,]+) ([MG])B", logged(tmp_path / "out"))
    large, small = (float(x) * (1000 if unit == "G" else 1) for x, unit in peaks)
    assert large - small > 150


def test_warnings_are_still_shown_and_the_hooks_go(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(logging.root, "handlers", [])
    show = warnings.showwarning
    with run_log(tmp_path / "out", "title"):
        logging.getLogger("nvfp4kit.kernels").warning("Using the %s", "CPU")

    assert "Warning: Using the CPU" in logged(tmp_path / "out")
    assert capsys.readouterr().err == "Using the CPU\n"
    assert warnings.showwarning is show and not logging.getLogger("nvfp4kit").handlers


@pytest.mark.parametrize("place", ["source/config.json/logs", "out/logs"])
def test_a_run_goes_on_without_a_log_that_cannot_be_kept(place, source, packed, tmp_path):
    os.environ["NVFP4KIT_LOG_DIR"] = str(tmp_path / place)
    with pytest.warns(match="has no log"):
        report = nvfp4kit.quantize(source, tmp_path / "out", recipe="fast", evaluate=False)
    assert report.log is None and contents(tmp_path / "out") == contents(packed)
