"""Turns a user's choice of device and type into ones that the kernels run on."""

import logging
import os
import shutil
import sysconfig
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch

from nvfp4kit.errors import InputError
from nvfp4kit.kernels.ops import FLOATS


def _gpu_obstacle(index: int) -> str | None:
    if not torch.cuda.is_available():
        return "torch finds no CUDA GPU"
    if index >= torch.cuda.device_count():
        return f"torch finds only {torch.cuda.device_count()} GPU(s)"
    if torch.version.hip or torch.cuda.get_device_capability(index) < (8, 0):
        return f"{torch.cuda.get_device_name(index)} is not an NVIDIA GPU of sm_80 or newer"
    return None if find_spec("triton") else "Triton is not installed"


def check_toolchain() -> None:
    """Triton builds its launchers in C. These are the places where it looks for the tools."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    if not any(map(shutil.which, compilers)):
        missing = f"a C compiler, and {' or '.join(compilers)} was not found. Install gcc or set CC"
    elif not Path(headers := sysconfig.get_path("include", scheme), "Python.h").exists():
        missing = f"Python's C headers, and {headers} has no Python.h. Install python3-dev"
    else:
        return
    raise InputError(f"on a GPU, Triton needs {missing}, or choose the device cpu")


def _check_triton_starts() -> None:
    try:
        check_toolchain()
    except InputError as missing:
        from triton.runtime import driver

        try:
            driver.active.get_current_target()  # A cache filled elsewhere needs no compiler.
        except Exception:
            raise missing from None


def choose_device(device: torch.device | str | int | None) -> torch.device:
    """None or "auto" is the GPU if the kernels can use one, and otherwise the CPU."""
    if isinstance(device, int):
        device = f"cuda:{device}"
    if device is None or str(device).lower() == "auto":
        device = "cpu" if (obstacle := _gpu_obstacle(0)) else "cuda"
        if obstacle and torch.cuda.is_available():
            logging.getLogger(__name__).warning("Using the CPU: %s.", obstacle)
    kind, _, index = str(device).lower().partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdecimal():
        raise InputError(f"the device must be cpu, cuda or cuda:N, not {device!r}")
    if kind == "cpu":
        return torch.device("cpu")
    if obstacle := _gpu_obstacle(int(index or 0)):
        raise InputError(f"cannot use {device}: {obstacle}")
    _check_triton_starts()
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def on_device(device: torch.device) -> AbstractContextManager[object]:
    """Make a GPU the current one, which streams, events and graphs belong to."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def total_bytes(device: torch.device) -> int:
    """On a GPU, within `torch.cuda.set_per_process_memory_fraction`."""
    if device.type == "cpu":
        return psutil.virtual_memory().total
    share = torch.cuda.get_per_process_memory_fraction(device.index)
    return int(share * torch.cuda.mem_get_info(device)[1])


def free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return psutil.virtual_memory().available
    within_reach = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return min(within_reach, total_bytes(device)) - torch.cuda.memory_allocated(device)


def release_cached(device: torch.device, pinned: bool = False) -> None:
    """Between passes. A GPU's free blocks would be cut up by the next one's tensors, which have
    other sizes, and `pinned` ones keep the host's memory from other programs."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        if pinned:
            torch._C._host_emptyCache()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def choose_dtype(dtype: torch.dtype | str) -> torch.dtype:
    for known in FLOATS:
        if str(dtype).lower().removeprefix("torch.") == dtype_name(known):
            return known
    raise InputError(f"the dtype must be float32, bfloat16 or float16, not {dtype!r}")
