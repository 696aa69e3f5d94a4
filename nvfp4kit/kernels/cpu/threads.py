"""Compiles kernels once, caches them on disk, and runs them on as many threads as torch uses."""

import inspect
import zlib
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from numba import types
from numba.core.ccallback import CFunc
from numba.extending import intrinsic, register_jitable

from nvfp4kit.kernels.cpu import pools, simd
from nvfp4kit.kernels.cpu.lanes import BF16, FP8, FP16, FP32
from nvfp4kit.kernels.cpu_graph import recorded_calls

KINDS = {torch.float32: FP32, torch.bfloat16: BF16, torch.float16: FP16}
# Waking a second thread costs about as much as passing over this many elements.
_GRAIN = 16384
# Numba notices a change only in a kernel's own file, but kernels inline code from the others.
_SOURCES = zlib.crc32(b"".join(p.read_bytes() for p in sorted(Path(__file__).parent.glob("*.py"))))

helper = register_jitable(error_model="numpy")


def address(x: torch.Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


@helper
def itemsize(kind: int) -> int:
    return 4 if kind == FP32 else 1 if kind == FP8 else 2


@helper
def share(task: int, tasks: int, count: int) -> tuple[int, int]:
    """The range of `count` items that falls to one task."""
    return count * task // tasks, count * (task + 1) // tasks


@helper
def floats(base: int, count: int) -> np.ndarray:
    return numba.carray(simd.as_pointer(base), count, np.float32)


@helper
def scratch(size: int) -> tuple[np.ndarray, Any]:
    """Floats, and an address in them on a cache line. Pass the array to `release` when done."""
    array = np.empty(size + 32, np.float32)
    return array, (np.int64(array.ctypes.data) + 63) // 64 * 64


@intrinsic
def release(_: Any, array: types.Type) -> tuple[Any, Any]:
    """Numba frees an array after the last mention of its name. This is that mention."""
    return types.void(array), lambda context, *_: context.get_dummy_value()


class Kernel:
    """Decorates `body(task, tasks, *numbers) -> 1`, whose parameters are `int` or `float`.

    Bodies compile to C functions and one small driver spreads any of them over threads, which
    compiles several times faster than a `prange` in each.
    """

    def __init__(self, body: Callable[..., int]) -> None:
        body.__qualname__ += f"_{_SOURCES:x}"
        self._body = body

    @cached_property
    def _runner(self) -> pools.Runner:
        kinds = {int: types.int64, float: types.float64}
        params = inspect.signature(self._body).parameters.values()
        args = tuple(kinds[param.annotation] for param in params)
        function = CFunc(self._body, (args, types.int64), {}, {"error_model": "numpy"})
        pools.cached_on_disk(function).compile()
        return pools.Runner(function, args[2:])

    def __call__(self, work: int, *args: float) -> None:
        """Run it. `work` counts the elements that it passes over, or their like in time."""
        if (calls := recorded_calls.get()) is not None:
            calls.append(partial(self, work, *args))
        runner, tasks = self._runner, min(torch.get_num_threads(), work // _GRAIN)
        # A C function cannot raise. Numba makes it return 0 instead.
        if not (runner.together(tasks, args) if tasks > 1 else runner.alone(args)):
            raise MemoryError(f"{self._body.__name__} could not allocate its scratch memory")
