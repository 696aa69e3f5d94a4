"""Installs whose caches cannot be used, or which lack the tools that Triton builds with."""

import os
import pickle
import sysconfig
from unittest import mock

import numba
import pytest
import torch
from numba.core import caching

from nvfp4kit import NVFP4KitError
from nvfp4kit.kernels import devices
from nvfp4kit.kernels.cpu import pools
from nvfp4kit.kernels.cpu.threads import Kernel


def doubled(x):
    return 2 * x


def fresh():
    return pools.cached_on_disk(numba.njit(doubled))


@pytest.fixture
def numba_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    pools._warn_uncached.cache_clear()
    return tmp_path


def test_a_cpu_kernel_runs_where_no_folder_can_be_written(numba_cache, monkeypatch, caplog):
    def body(task: int, tasks: int, x: int) -> int:
        return x

    refuse = mock.Mock(side_effect=PermissionError)
    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", refuse)
    assert Kernel(body)._runner.alone((7,)) == 7
    assert fresh()(4) == 8
    assert caplog.text.count("NUMBA_CACHE_DIR") == 1


def test_a_cpu_kernel_runs_when_the_cache_is_full(numba_cache, monkeypatch, caplog):
    full = mock.Mock(side_effect=OSError(28, "No space left on device"))
    monkeypatch.setattr(caching.IndexDataCacheFile, "_open_for_write", full)
    assert fresh()(4) == 8
    assert "NUMBA_CACHE_DIR" in caplog.text


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("damage", [b"", b"junk", pickle.dumps(3)])
def test_a_damaged_numba_cache_is_rewritten(numba_cache, suffix, damage):
    fresh()(4)
    (path,) = numba_cache.rglob(f"*.{suffix}")
    path.write_bytes(damage)
    assert fresh()(4) == 8
    again = fresh()
    assert again(4) == 8
    assert again.stats.cache_hits


@pytest.mark.parametrize("fault", ["unwritable", "damaged"])
def test_a_gpu_kernel_compiles_without_tritons_cache(fault, tmp_path, monkeypatch, caplog):
    pytest.importorskip("triton", reason="Triton is only published for Linux")
    from nvfp4kit.kernels.gpu import inputs
    from offline_gpu import compiling_for

    def compile_anew():
        inputs._rows.device_caches.clear()
        with compiling_for(80) as compiled:
            inputs.round_to_fp8(torch.empty(1, 16), torch.ones(1))
        return compiled[0].asm["cubin"]

    monkeypatch.setenv("TRITON_CACHE_DIR", str(folder := tmp_path / "cache"))
    monkeypatch.setattr("nvfp4kit.kernels.gpu.launch.check_toolchain", lambda: None)
    if fault == "unwritable":
        folder.touch()  # Unlike a folder's permissions, a file in its place stops root too.
    else:
        compile_anew()
        for path in folder.rglob("*.json"):
            path.write_text("{")
    assert compile_anew()
    assert str(folder) in caplog.text
    assert os.environ["TRITON_CACHE_DIR"] == str(folder)


@pytest.fixture
def gpu(monkeypatch):
    """A GPU that torch can use, and on which Triton fails to start."""
    driver = pytest.importorskip("triton.runtime", reason="needs Triton").driver
    broken = mock.Mock(get_current_target=mock.Mock(side_effect=RuntimeError))
    monkeypatch.setattr(driver, "_active", broken)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    return broken


@pytest.mark.parametrize("asked", [None, "cuda"])
def test_missing_build_tools_are_named_when_the_gpu_is_chosen(gpu, asked, tmp_path, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    with pytest.raises(NVFP4KitError, match=r"C compiler.*Install gcc"):
        devices.choose_device(asked)
    assert devices.choose_device("cpu").type == "cpu"
    (tmp_path / "clang").touch(0o755)
    with pytest.raises(NVFP4KitError, match=r"Python\.h.*Install python3-dev"):
        devices.choose_device(asked)
    (tmp_path / "Python.h").touch()
    assert devices.choose_device(asked).type == "cuda"


def test_a_filled_triton_cache_needs_no_compiler(gpu, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    gpu.get_current_target.side_effect = None
    assert devices.choose_device(None).type == "cuda"


def test_passing_over_a_gpu_that_is_too_old_is_said(gpu, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")
    assert devices.choose_device(None).type == "cpu"
    assert "Tesla T4" in caplog.text
