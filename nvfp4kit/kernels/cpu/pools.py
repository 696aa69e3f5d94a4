"""Runs a C function `(task, tasks, *numbers) -> 1 or 0` once for each task, on several threads.

Torch's own OpenMP threads serve where they can be reached, as on Linux: they start a few
microseconds sooner than a `prange` does. Numba's pool serves elsewhere.
"""

import ctypes
import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from filelock import FileLock
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.extending import intrinsic

from nvfp4kit.kernels.cpu.lanes import I32, I64, Builder, Value, smaller

# Numba's fallback pool, which it uses without OpenMP, cannot be entered twice at once.
_pool_lock = threading.Lock()


class _DiskCache(FunctionCache):
    """Numba's cache, but damaged files are a miss and a full disk is no error."""

    def _lock(self) -> FileLock:
        """Unlocked, two processes can give two signatures one data file."""
        return FileLock(Path(self.cache_path, "numba.lock"))

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            # Numba's own method first imports its whole library, which takes 0.2 s. Compiled code
            # needs only the allocator, and a miss imports the rest when it compiles.
            rtsys.initialize(context)
            with self._lock():
                return self._load_overload(signature, context)
        except Exception:  # Unpickling damaged data can raise anything.
            with suppress(OSError):
                self.flush()

    def save_overload(self, *args: Any) -> None:
        try:
            with self._lock():
                super().save_overload(*args)
        except Exception:  # Saving reads the index too, which a full disk leaves damaged.
            _warn_uncached()


@cache
def _warn_uncached() -> None:
    logging.getLogger(__name__).warning(
        "The CPU kernels cannot be cached, so each process compiles them again. Set "
        "NUMBA_CACHE_DIR to a folder that can be written."
    )


def cached_on_disk(function: Any) -> Any:
    """Numba's `cache=True`, which on its own raises where no folder can be written."""
    try:
        function._cache = _DiskCache(function.__wrapped__)
    except (RuntimeError, OSError, ValueError):
        _warn_uncached()
    return function


def _call_at(b: Builder, function: Value, result: ir.Type, *args: Value) -> Value:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return b.call(b.inttoptr(function, signature.as_pointer()), args)


@intrinsic
def _call(_: Any, function: types.Type, task: types.Type, tasks: types.Type, args: Any) -> Any:
    def emit(context: Any, b: Builder, _: Any, values: list[Value]) -> Value:
        return _call_at(b, values[0], I64, *values[1:3], *cgutils.unpack_tuple(b, values[3]))

    return types.int64(types.int64, types.int64, types.int64, args), emit


def _team_member(module: ir.Module, job: ir.Type) -> ir.Function:
    """What each OpenMP thread runs. It clears the job's first field if its task fails."""
    member = ir.Function(module, ir.FunctionType(ir.VoidType(), [job]), "member")
    member.linkage = "internal"
    b = ir.IRBuilder(member.append_basic_block())
    _, number, count, function, tasks, *args = cgutils.unpack_tuple(b, b.load(member.args[0]))
    task, team = (b.sext(_call_at(b, ask, I32), I64) for ask in (number, count))
    tasks = smaller(b, team, tasks)
    with b.if_then(b.icmp_signed("<", task, tasks)):
        finished = _call_at(b, function, I64, task, tasks, *args)
        with b.if_then(b.icmp_signed("==", finished, I64(0))):
            b.store(finished, cgutils.gep_inbounds(b, member.args[0], 0, 0))
    b.ret_void()
    return member


@intrinsic
def _fork(_: Any, openmp: Any, function: types.Type, tasks: types.Type, args: Any) -> Any:
    def emit(context: Any, b: Builder, _: Any, values: list[Value]) -> Value:
        parallel, *asks = cgutils.unpack_tuple(b, values[0])
        fields = [I64(1), *asks, *values[1:3], *cgutils.unpack_tuple(b, values[3])]
        job = cgutils.alloca_once_value(b, cgutils.make_anonymous_struct(b, fields))
        # The whole team, however few the tasks: a smaller one would make its other threads exit.
        _call_at(b, parallel, ir.VoidType(), _team_member(b.module, job.type), job, I32(0), I32(0))
        return b.load(cgutils.gep_inbounds(b, job, 0, 0))

    return types.int64(openmp, types.int64, types.int64, args), emit


@cached_on_disk
@numba.njit(nogil=True)
def _run_alone(function: int, args: tuple) -> int:
    return _call(function, 0, 1, args)


@cached_on_disk
@numba.njit(nogil=True)
def _run_on_team(openmp: tuple, function: int, tasks: int, args: tuple) -> int:
    return _fork(openmp, function, tasks, args)


@cached_on_disk
@numba.njit(nogil=True, parallel=True)
def _run_on_pool(function: int, tasks: int, args: tuple) -> int:
    finished = np.empty(tasks, np.int64)
    for task in numba.prange(tasks):
        finished[task] = _call(function, task, tasks, args)
    return 0 not in finished


def _openmp() -> tuple[int | None, ...] | None:
    """The addresses of three functions in the OpenMP library that torch links, if it has them."""
    library = ctypes.CDLL(torch._C.__file__)
    names = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
    if not (torch.backends.openmp.is_available() and all(hasattr(library, n) for n in names)):
        return None
    return tuple(ctypes.cast(library[name], ctypes.c_void_p).value for name in names)


@cache
def _pool_size() -> int:
    """Start Numba's pool. That resets OpenMP's thread count, which torch may share."""
    before, size = torch.get_num_threads(), numba.get_num_threads()
    torch.set_num_threads(before)
    return size


class Runner:
    """Calls a compiled `numba.cfunc`, without Numba's search for an overload at each call."""

    def __init__(self, function: Any, kinds: Sequence[types.Type]) -> None:
        """`kinds` are the types of its numbers."""
        self._function, self._address, self._kinds = function, function.address, types.Tuple(kinds)

    @cached_property
    def alone(self) -> Callable[[tuple[float, ...]], int]:
        """Runs it as one task, and returns whether that finished."""
        return partial(_run_alone.compile((types.int64, self._kinds)), self._address)

    @cached_property
    def together(self) -> Callable[[int, tuple[float, ...]], int]:
        """Runs so many tasks, or fewer if threads are short. Returns whether all finished."""
        if not (openmp := _openmp()):
            return self._on_pool
        signature = (numba.typeof(openmp), types.int64, types.int64, self._kinds)
        return partial(_run_on_team.compile(signature), openmp, self._address)

    def _on_pool(self, tasks: int, args: tuple[float, ...]) -> int:
        with _pool_lock:
            return _run_on_pool(self._address, min(tasks, _pool_size()), args)
