"""Runs that are stopped, and runs on several processes."""

import errno
import json
import os
import subprocess
import sys
from unittest import mock

import pytest

import nvfp4kit
from nvfp4kit import NVFP4KitError, Recipe
from nvfp4kit.data.text import read_text
from tiny_models import contents, convert, edit_tensors

RECIPE = Recipe(method="gptq", calibration_rows=4, bits=5.5)
KILLER = """
import os, random, signal, sys, time
from pathlib import Path
import torch, nvfp4kit
from tiny_models import contents, convert
torch.set_num_threads(1)
source, root = map(Path, sys.argv[1:3])
recipe = nvfp4kit.Recipe.model_validate_json(sys.argv[3])
earlier, before = contents(convert(source, root / "out", recipe="rtn")), contents(source)
wanted = contents(convert(source, root / "wanted", recipe=recipe))
began = time.perf_counter()
convert(source, root / "timed", recipe=recipe)
seconds, chance, killed = time.perf_counter() - began, random.Random(0), 0
while killed < 20:
    if not (child := os.fork()):
        convert(source, root / "out", recipe=recipe, overwrite=True)
        os._exit(0)
    time.sleep(chance.random() * seconds)
    os.kill(child, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    killed += status != 0
    assert not (root / "out").exists() or contents(root / "out") in (earlier, wanted)
assert contents(convert(source, root / "out", recipe=recipe, overwrite=True)) == wanted
assert contents(source) == before and not list(root.glob(".*"))
"""


def python(*args):
    paths = os.pathsep.join(sys.path)
    environment = os.environ | {
        "PYTHONPATH": paths,
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)


def stop_at(stage, share, fault=KeyboardInterrupt):
    def progress(name, done, total):
        if name == stage and done >= share * total:
            raise fault

    return progress


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork and SIGKILL")
@pytest.mark.parametrize("recipe", [Recipe(), RECIPE], ids=["fast", "calibrated"])
def test_twenty_kills_harm_nothing_and_the_run_resumes_to_the_same_bytes(recipe, short, tmp_path):
    done = python("-c", KILLER, short(), tmp_path, recipe.model_dump_json())
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
def test_a_stopped_run_does_only_what_was_left(fault, short, tmp_path, device):
    options, totals = {"recipe": RECIPE, "device": device}, {}
    wanted = contents(convert(short(), tmp_path / "wanted", **options))
    with pytest.raises((KeyboardInterrupt, NVFP4KitError)):
        convert(short(), tmp_path / "out", progress=stop_at("Calibrating", 0.6, fault), **options)
    assert not (tmp_path / "out").exists()
    convert(short(), tmp_path / "out", progress=lambda s, _, n: totals.update({s: n}), **options)
    assert contents(tmp_path / "out") == wanted
    assert totals.keys() == {"Calibrating", "Writing"} and totals["Calibrating"] < 0.41 * 61440


def test_distillation_resumes_from_its_last_save(short, tmp_path):
    recipe, steps = Recipe(method="distill", calibration_rows=20, steps=10), []
    wanted = contents(convert(short(), tmp_path / "wanted", recipe=recipe))
    with mock.patch("nvfp4kit.methods.distill.SAVE_SECONDS", 0), pytest.raises(KeyboardInterrupt):
        convert(short(), tmp_path / "out", recipe=recipe, progress=stop_at("Distilling", 0.5))
    convert(short(), tmp_path / "out", recipe=recipe, progress=lambda *at: steps.append(at))
    assert steps[0] == ("Distilling", 6, 10) and contents(tmp_path / "out") == wanted


def test_another_recipe_or_source_is_noticed(source, tmp_path):
    recipe = Recipe(method="gptq", calibration_rows=1)
    with pytest.raises(KeyboardInterrupt):
        convert(source, tmp_path / "out", recipe=recipe, progress=stop_at("Calibrating", 0.5))
    with pytest.raises(NVFP4KitError, match="used another recipe"):
        convert(source, tmp_path / "out", recipe=recipe.changed(seed=1))
    with pytest.raises(NVFP4KitError, match="used another recipe"):
        convert(source, tmp_path / "out")
    edit_tensors(source, lambda tensors: tensors["model.layers.0.mlp.up_proj.weight"].neg_())
    with pytest.raises(NVFP4KitError, match="used another source"):
        convert(source, tmp_path / "out", recipe=recipe)
    afresh = contents(convert(source, tmp_path / "out", recipe=recipe, overwrite=True))
    assert afresh == contents(convert(source, tmp_path / "wanted", recipe=recipe))


WORKER = """
import json, sys
from pathlib import Path
import torch.distributed as dist
import nvfp4kit
from nvfp4kit.checkpoint import writer
writer.SHARD_BYTES = 30_000
dist.init_process_group("gloo")
for name, (source, recipe) in json.loads(sys.argv[2]).items():
    try:
        recipe = nvfp4kit.Recipe(**recipe)
        nvfp4kit.quantize(source, Path(sys.argv[1], name), recipe=recipe, evaluate=False)
    except nvfp4kit.NVFP4KitError as error:
        print("refused:", error)
dist.destroy_process_group()
"""
TWO = [
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]


def test_two_processes_divide_the_work(short, source, tmp_path, monkeypatch):
    monkeypatch.setattr("nvfp4kit.checkpoint.writer.SHARD_BYTES", 30_000)
    edit_tensors(source, lambda t: t["model.layers.0.mlp.up_proj.weight"].fill_(float("nan")))
    (fit := tmp_path / "fit.txt").write_text(read_text(None).content[8000:], encoding="utf-8")
    mixed = {"method": "gptq", "calibration_rows": 16, "bits": 6, "activations": True}
    jobs = {
        "fast": (short("mixtral"), {}),
        "bad": (source, {}),
        "experts": (short("mixtral"), {"method": "gptq", "calibration_rows": 32}),
        "mixed": (short(), mixed | {"kv_cache_scales": True, "smooth": True, "yaqa": True}),
        "best": (short(), {"method": "distill", "calibration": str(fit), "steps": 10}),
    }
    (script := tmp_path / "worker.py").write_text(WORKER)
    done = python(*TWO, script, tmp_path, json.dumps(jobs, default=str))
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("up_proj.weight holds NaN") == 2 and not list(tmp_path.glob("*bad*"))
    del jobs["bad"]
    for name, (model, recipe) in jobs.items():
        alone = convert(model, tmp_path / f"{name}-alone", recipe=Recipe(**recipe))
        ours, theirs = (
            nvfp4kit.evaluate(x, model, windows=32).kl for x in (tmp_path / name, alone)
        )
        assert ours == pytest.approx(theirs, rel=0.25)
    assert contents(tmp_path / "fast") == contents(tmp_path / "fast-alone")


def test_the_command_under_torchrun_speaks_once(source, packed, tmp_path):
    done = python(
        *TWO,
        "-m",
        "nvfp4kit_cli",
        "quantize",
        source,
        "-o",
        tmp_path / "out",
        "--no-eval",
        "--recipe",
        "fast",
    )
    assert done.stdout.count("Wrote") == 1, done.stderr
    assert contents(tmp_path / "out") == contents(packed)
