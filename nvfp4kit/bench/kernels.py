"""Times the row kernels beside eager torch, torch.compile and a copy, and attention beside SDPA."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nvfp4kit import kernels
from nvfp4kit.bench.results import Benchmark, Machine, Timing, measure_machine
from nvfp4kit.bench.timing import copies_for, microseconds
from nvfp4kit.kernels.devices import dtype_name
from nvfp4kit.reporting.progress import Progress, silent

FP32, BF16 = torch.float32, torch.bfloat16
# Ours and torch's, as functions of the input and of a vector as long as its rows.
OPS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "softmax": (lambda x, _: kernels.softmax(x), lambda x, _: x.softmax(-1)),
    "log_softmax": (lambda x, _: kernels.log_softmax(x), lambda x, _: x.log_softmax(-1)),
    "layer_norm": (
        lambda x, w: kernels.layer_norm(x, w, w),
        lambda x, w: F.layer_norm(x, w.shape, w, w),
    ),
    "rms_norm": (kernels.rms_norm, lambda x, w: F.rms_norm(x, w.shape, w, 1e-6)),
    "token_mixing": (
        lambda x, w: kernels.token_mixing(x, w, w),
        lambda x, w: F.layer_norm(x + x.mT, w.shape, w, w, 1e-7),
    ),
    "row_sum": (lambda x, _: kernels.row_sum(x), lambda x, _: x.sum(-1, dtype=x.dtype)),
    "row_prod": (lambda x, _: kernels.row_prod(x), lambda x, _: x.prod(-1, dtype=x.dtype)),
}


class Case(NamedTuple):
    op: str
    shape: tuple[int, ...]
    dtype: torch.dtype


ROW_CASES = [
    Case("softmax", (32, 32, 1, 256), FP32),
    Case("softmax", (1, 128256), FP32),
    Case("softmax", (2048, 4096), BF16),
    Case("softmax", (1024, 128256), BF16),
    Case("softmax", (1024, 50257), BF16),
    Case("log_softmax", (2048, 4096), FP32),
    Case("log_softmax", (2048, 4096), BF16),
    Case("log_softmax", (16384, 1024), BF16),
    Case("log_softmax", (1024, 32000), BF16),
    Case("log_softmax", (4096, 32768), BF16),
    Case("log_softmax", (512, 49152), BF16),
    Case("layer_norm", (8192, 4096), BF16),
    Case("layer_norm", (16384, 768), FP32),
    Case("rms_norm", (16, 4096), BF16),
    Case("rms_norm", (8192, 5120), BF16),
    Case("token_mixing", (1024, 128, 128), FP32),
    Case("token_mixing", (256, 338, 338), FP32),
    Case("token_mixing", (256, 507, 507), FP32),
    Case("token_mixing", (256, 1024, 1024), FP32),
    Case("row_sum", (8192, 4096), BF16),
    Case("row_sum", (1 << 20, 8), torch.int32),
    Case("row_sum", (4, 1 << 22), FP32),
    Case("row_prod", (65536, 256), FP32),
]
# batch, heads, key heads, queries, keys, head width
ATTENTION_CASES = {
    "cuda": [
        (1, 32, 8, 128, 128, 128), (32, 32, 8, 256, 256, 128), (16, 32, 8, 512, 512, 128),
        (8, 32, 8, 1024, 1024, 128), (1, 32, 8, 4096, 4096, 128), (4, 12, 12, 2048, 2048, 64),
        (1, 32, 8, 1, 256, 128), (1, 32, 8, 1, 8000, 128), (16, 32, 8, 1, 2048, 128),
        (64, 32, 8, 1, 512, 128),
    ],
    "cpu": [(1, 9, 3, 1024, 1024, 64), (1, 32, 8, 512, 512, 128), (1, 32, 8, 1, 2048, 128)],
}  # fmt: skip
_CPU_ELEMENTS = 1 << 24


def bench_kernels(
    device: torch.device, compiled: bool = True, progress: Progress = silent
) -> Benchmark:
    """torch.compile is a peer on the GPU only, and only with `compiled`."""
    machine, timings = measure_machine(device), list[Timing]()
    total = len(ROW_CASES) + len(ATTENTION_CASES[device.type])
    for case in ROW_CASES:
        progress("Timing", len(timings), total)
        timings.append(time_rows(case, device, compiled and device.type == "cuda", machine))
    for shape in ATTENTION_CASES[device.type]:
        progress("Timing", len(timings), total)
        timings += time_attention(shape, device, machine)
    return Benchmark(machine=machine, timings=timings)


def _label(shape: tuple[int, ...], dtype: torch.dtype) -> str:
    return f"{' x '.join(map(str, shape))}, {dtype_name(dtype)}"


def time_rows(case: Case, device: torch.device, compiled: bool, machine: Machine) -> Timing:
    shape, (ours, eager) = case.shape, OPS[case.op]
    if device.type == "cpu":
        shape = (max(min(shape[0], _CPU_ELEMENTS // torch.Size(shape[1:]).numel()), 1), *shape[1:])
    x = torch.randn(shape, device=device)
    # A product of ordinary random numbers sinks into subnormals, which no real one would.
    x = (1 + x / 100 if case.op == "row_prod" else x * 4).to(case.dtype)
    vector = torch.randn(shape[-1], device=device).to(case.dtype)
    inputs = [x.clone() for _ in range(copies_for(x.nbytes))]

    def time(function: Callable[..., Any]) -> float:
        return microseconds([partial(function, given, vector) for given in inputs], device)

    peers = {"eager": time(eager), "copy": time(lambda given, _: given.clone())}
    if compiled:
        torch.compiler.reset()
        peers["torch.compile"] = time(torch.compile(eager, dynamic=False))
    timing = Timing(name=case.op, case=_label(shape, case.dtype), ours=time(ours), peers=peers)
    return machine.bounded(timing, x.nbytes + ours(x, vector).nbytes)


def time_attention(
    shape: tuple[int, ...], device: torch.device, machine: Machine
) -> Iterator[Timing]:
    batch, heads, key_heads, queries, keys, width = shape
    sizes = [(heads, queries), (key_heads, keys), (key_heads, keys)]
    sdpa = partial(F.scaled_dot_product_attention, is_causal=queries > 1, enable_gqa=True)
    for dtype in (BF16,) if device.type == "cuda" else (FP32, BF16):

        def make(dtype: torch.dtype = dtype) -> list[Tensor]:
            return [torch.randn(batch, *size, width, device=device, dtype=dtype) for size in sizes]

        nbytes = batch * width * dtype.itemsize * 2 * (heads * queries + key_heads * keys)
        inputs = [make() for _ in range(min(copies_for(nbytes), 16))]
        ours, theirs = (
            microseconds([partial(function, *qkv) for qkv in inputs], device)
            for function in (partial(kernels.attention, causal=True), sdpa)
        )
        name = "attention, prefill" if queries > 1 else "attention, decode"
        timing = Timing(name=name, case=_label(shape, dtype), ours=ours, peers={"SDPA": theirs})
        yield machine.bounded(
            timing, nbytes, 2 * batch * heads * width * queries * (2 * keys - queries)
        )
