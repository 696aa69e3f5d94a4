"""What every GPU kernel shares: the card, the launch, and programmatic dependent launch (PDL)."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from tempfile import TemporaryDirectory
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nvfp4kit.errors import InputError
from nvfp4kit.kernels.devices import check_toolchain

DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


@dataclass(frozen=True)
class Card:
    arch: int  # 90 for sm_90
    processors: int
    shared_bytes: int


@cache
def card(device: torch.device) -> Card:
    facts: Any = torch.cuda.get_device_properties(device)
    if facts.major < 8:
        raise InputError(
            f"{facts.name} is sm_{facts.major}{facts.minor}, and the GPU kernels need sm_80 or "
            "newer. Use the CPU instead."
        )
    return Card(
        facts.major * 10 + facts.minor,
        facts.multi_processor_count,
        facts.shared_memory_per_block_optin,
    )


_compiled: dict[tuple[Any, ...], tuple[Any, tuple[Any, ...]]] = {}


def _traits(value: Any) -> Any:
    """At least as much of an argument as Triton specializes a kernel on."""
    kind = type(value)
    if kind is int:
        return value if value == 1 else (value % 16 == 0, -(1 << 31) <= value < 1 << 31)
    if isinstance(value, Tensor):
        return value.dtype, value.data_ptr() % 16 == 0
    if kind is tuple:
        return tuple(map(_traits, value))
    if value is None or kind is float:
        return kind
    return value.base.dtype, *value.block_shape  # A tensor descriptor.


def _compile_and_run(kernel: Any, run: Callable[[], Any]) -> Any:
    """Triton raises if its cache is read-only, full or damaged. Then use an empty one."""
    try:
        return run()
    except triton.TritonError:
        raise
    except Exception:
        check_toolchain()
    kernel.device_caches.clear()
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder, triton.knobs.cache.scope():
        triton.knobs.cache.dir = folder
        compiled = run()
    _warn_uncached(triton.knobs.cache.dir)
    return compiled


@cache
def _warn_uncached(folder: str) -> None:
    logging.getLogger(__name__).warning(
        "Triton's cache in %s is read-only, full or damaged, so each process compiles the GPU "
        "kernels again. Empty it, or set TRITON_CACHE_DIR.", folder,
    )  # fmt: skip


_environment = threading.Lock()


@contextmanager
def _scalar_floats() -> Iterator[None]:
    """For Blackwell, LLVM pairs FP32 operations up. ptxas fuses a paired multiply with a paired
    add even when told not to, and which ones are paired differs between a kernel's variants."""
    with _environment:
        before = os.environ.get(name := "DISABLE_LLVM_OPT")
        os.environ[name] = "nvptx-no-f32x2"
        try:
            yield
        finally:
            del os.environ[name]
            os.environ.update({} if before is None else {name: before})


def launch(
    kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **constants: Any
) -> None:
    """Run `kernel`, which takes the constant ARCH and calls `await_inputs` before any access.

    Constants, and options such as `num_warps`, go by name. The compiler may not fuse a multiply
    with an add: it would do so differently in different variants of one kernel. Kernels call
    `tl.fma` where they want it.
    """
    if device.index is not None and device.index != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            return launch(kernel, grid, device, *args, **constants)
    # Triton's own look-up takes several times as long as most of these kernels run.
    key = (id(kernel), device.index, *constants.items(), *map(_traits, args))
    if known := _compiled.get(key):
        stream = torch._C._cuda_getCurrentRawStream(device.index)
        return known[0][(*grid, 1, 1)](*args, *known[1], stream=stream)
    constants["ARCH"] = arch = card(device).arch
    constants["launch_pdl"] = arch >= 90 and constants.get("launch_pdl", True)
    run = partial(kernel[grid], *args, **constants, enable_fp_fusion=False)
    with _scalar_floats() if arch >= 100 else nullcontext():
        compiled = _compile_and_run(kernel, run)
    if compiled is not None:
        _compiled[key] = compiled, tuple(constants[name] for name in kernel.arg_names[len(args) :])


def aligned(x: Tensor) -> Tensor:
    """`x`, contiguous and on a 16-byte boundary.

    Triton picks a tile's layout, and with it the order of a sum, from the alignment that it
    can prove. After this, alignment follows from the row length alone.
    """
    x = x.contiguous()
    return x.clone() if x.data_ptr() % 16 else x


@triton.jit
def execute(INSTRUCTION: tl.constexpr) -> None:
    tl.inline_asm_elementwise(
        INSTRUCTION + " mov.u32 $0, 0;", "=r", [], dtype=tl.int32, is_pure=False, pack=1
    )


@triton.jit
def await_inputs(ARCH: tl.constexpr) -> None:
    """Programmatic dependent launch: let the next kernel start, and wait for the earlier ones."""
    if ARCH >= 90:
        execute("griddepcontrol.launch_dependents; griddepcontrol.wait;")


@triton.jit
def prefetch(address: tl.tensor, nbytes: tl.tensor) -> None:
    """On sm_90, ask L2 for whole 16-byte units. Unlike a load, this may precede `await_inputs`."""
    tl.inline_asm_elementwise(
        "{.reg .pred p; setp.gt.s32 p, $2, 0; mov.u32 $0, 0;"
        " @p cp.async.bulk.prefetch.L2.global [$1], $2;}",
        "=r,l,r", [address, nbytes], dtype=tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def prefetch_paced(address: tl.tensor, nbytes: tl.tensor, piece: tl.tensor) -> None:
    """`prefetch` a piece at a time. A long burst would hold up other kernels' loads and stores.

    It waits for each piece by loading its last word. The test of that word only makes it wait.
    """
    tl.inline_asm_elementwise(
        "{.reg .pred p; .reg .b32 left, size, word; .reg .b64 at, wide; mov.u32 $0, 0;"
        " mov.b64 at, $1; mov.b32 left, $2; setp.le.s32 p, left, 0; @p bra DONE;"
        " AGAIN: min.s32 size, left, $3; cp.async.bulk.prefetch.L2.global [at], size;"
        " sub.s32 left, left, size; setp.le.s32 p, left, 0; @p bra DONE;"
        " cvt.u64.u32 wide, size; add.u64 at, at, wide; ld.relaxed.gpu.global.b32 word, [at+-4];"
        " setp.ne.b32 p, word, 0x7fc12345; @p bra AGAIN; DONE: }",
        "=r,l,r,r", [address, nbytes, piece], dtype=tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def touch(address: tl.tensor) -> None:
    """The same for one line, and on any card."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [address], tl.int32, False, 1
    )


@triton.jit
def drain_tensor_cores(ARCH: tl.constexpr) -> None:
    """Triton 3.6 lets a loop refill registers that a `wgmma` still reads. Call this after `dot`."""
    if ARCH == 90:
        execute("wgmma.wait_group.sync.aligned 0;")
