"""Offloading the replay's activations saves memory and changes no value."""

import os
import tempfile
from unittest import mock

import pytest
import torch

from nvfp4kit import NVFP4KitError, Recipe
from nvfp4kit.calibration import heap, paging, replay
from nvfp4kit.calibration.paging import Pager
from nvfp4kit.conversion import pipeline
from nvfp4kit.data.text import read_text
from nvfp4kit.kernels.devices import free_bytes
from tiny_models import contents, convert

FLOATS = heap.LEAST_BYTES // 4


@pytest.fixture
def scratch():
    with tempfile.TemporaryFile() as file:
        yield file


def is_out(x):
    with torch.DisableTorchFunction():
        return x.untyped_storage().nbytes() == 0


def test_dead_tensors_go_out_first_and_any_use_brings_one_back(scratch, device):
    values = torch.randn(FLOATS, device=device)
    with Pager(values.device, values.nbytes, scratch) as pager:
        pager.resume([])
        wanted, idle = values + 1, values + 2
        view = idle[5:]
        pager.suspend([wanted])
        assert is_out(idle) and not is_out(wanted)
        assert view.shape == (FLOATS - 5,) and is_out(idle)
        assert torch.equal(torch.cat(tensors=[view]), values[5:] + 2)


def test_a_change_in_place_outlasts_paging(scratch, device):
    values = torch.randn(FLOATS, device=device)
    with Pager(values.device, 0, scratch) as pager:
        pager.resume([])
        x = values * 1
        for _ in range(3):
            pager.suspend([x])
            assert is_out(x)
            pager.resume([x])
            x *= 2
        pager.suspend([x])
    assert torch.equal(x, values * 8)


def test_the_file_does_not_grow_with_the_number_of_layers(scratch):
    with Pager(torch.device("cpu"), 0, scratch) as pager:
        for _ in range(20):
            pager.resume([])
            x = torch.ones(FLOATS)
            pager.suspend([x])
    assert 0 < scratch.seek(0, 2) <= 2 * heap.LEAST_BYTES


def test_a_call_that_runs_out_of_memory_is_tried_again_with_more(scratch):
    def needs_room(_):
        if not is_out(x):
            raise torch.OutOfMemoryError
        return "done"

    with Pager(torch.device("cpu"), float("inf"), scratch) as pager:
        pager.resume([])
        x, small = torch.ones(FLOATS), torch.ones(1)
        pager.suspend([x])
        for _ in range(20):
            small += 1
        assert torch.overrides.handle_torch_function(needs_room, (small,), small) == "done"
        with pytest.raises(torch.OutOfMemoryError):
            torch.overrides.handle_torch_function(needs_room, (x,), x)


@pytest.mark.parametrize(
    ("family", "activations"), [("llama", False), ("gpt2", True), ("deepseek_v3", False)]
)
def test_a_run_with_no_room_writes_the_same_bytes(
    family, activations, short, device, tmp_path, monkeypatch
):
    (text := tmp_path / "text.txt").write_text(read_text(None).content[:2500], encoding="utf-8")
    recipe, sent = Recipe(method="gptq", activations=activations), []

    def written(name):
        options = {"recipe": recipe, "calibration": text, "device": device}
        return contents(convert(short(family), tmp_path / name, **options))["model.safetensors"]

    roomy, send_out = written("roomy"), Pager._send_out
    monkeypatch.setattr(paging, "UNPAGED_BYTES", 0)
    monkeypatch.setattr(replay, "free_bytes", lambda _: 0)
    monkeypatch.setattr(heap, "LEAST_BYTES", 1024)
    monkeypatch.setattr(Pager, "_send_out", lambda *args: sent.append(send_out(*args)))
    assert written("tight") == roomy and len(sent) > 20


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe"])
def test_the_estimate_of_disk_holds_the_file(family, short, tmp_path, monkeypatch):
    taken, leave = [], Pager.__exit__

    def measure(pager, *failure):
        taken.append(512 * os.fstat(pager._file.fileno()).st_blocks)
        leave(pager, *failure)

    def run(name):
        recipe, text = Recipe(method="gptq"), [read_text(None).content]
        return convert(short(family), tmp_path / name, recipe=recipe, calibration=text)

    needs = mock.Mock(wraps=pipeline.check_output)
    monkeypatch.setattr(pipeline, "check_output", needs)
    monkeypatch.setattr(Pager, "__exit__", measure)
    monkeypatch.setattr(heap, "LEAST_BYTES", 1024)
    monkeypatch.setattr(paging, "UNPAGED_BYTES", 0)
    run("out")
    assert 0.8 < needs.call_args.args[-1] / max(taken) < 2
    monkeypatch.setattr("nvfp4kit.checkpoint.staging.free_disk", lambda _: taken[0] // 2)
    with pytest.raises(NVFP4KitError, match="MB are free"):
        run("full")


@pytest.mark.parametrize("nbytes", [0, 3 * heap.LEAST_BYTES, 100 * heap.LEAST_BYTES])
def test_an_arena_of_any_size_changes_no_gradient(nbytes):
    x = torch.randn(256, FLOATS // 256, requires_grad=True)

    def gradient():
        y = x.T.sin()
        return torch.autograd.grad((y * y.square() * x[:1].T.expand_as(y)).tanh().sum(), x)[0]

    plain, arena = gradient(), heap.Arena(nbytes)
    with arena:
        for _ in range(2):
            assert torch.equal(gradient(), plain)
            arena.clear()


@pytest.mark.parametrize(
    ("unused", "total", "share", "free"), [(11, 16, 1.0, 13), (11, 80, 1.0, 13), (75, 80, 0.2, 14)]
)
def test_a_small_card_another_process_and_a_cap_each_limit_free_memory(unused, total, share, free):
    answers = {
        "mem_get_info": (unused, total), "get_per_process_memory_fraction": share,
        "memory_reserved": 4, "memory_allocated": 2,
    }  # fmt: skip
    fakes = {name: mock.Mock(return_value=x) for name, x in answers.items()}
    with mock.patch.multiple(torch.cuda, **fakes):
        assert free_bytes(torch.device("cuda", 0)) == free
