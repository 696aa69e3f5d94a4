"""What a benchmark returns. It goes to JSON as it is."""

import platform
from functools import cache, partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch
from pydantic import BaseModel

from nvfp4kit.bench.timing import microseconds


class Timing(BaseModel):
    name: str
    case: str
    unit: str = "us"
    ours: float
    peers: dict[str, float] = {}
    # The share of the machine's measured limit that we reach, and which limit is the nearer.
    share_of_limit: float | None = None
    limit: str | None = None


class Machine(BaseModel):
    device: str
    threads: int
    versions: dict[str, str]
    bytes_per_second: float  # of memory: the better of a copy and a plain read
    flops_per_second: float  # of a large matmul: BF16 on a GPU, FP32 on a CPU

    def bounded(self, timing: Timing, nbytes: int, flops: int = 0) -> Timing:
        """Add how near `timing`, in microseconds, comes to what the work needs at the least."""
        floors = {
            "memory": nbytes / self.bytes_per_second,
            "compute": flops / self.flops_per_second,
        }
        timing.limit = max(floors, key=floors.__getitem__)
        timing.share_of_limit = round(floors[timing.limit] * 1e6 / timing.ours, 3)
        return timing


class Benchmark(BaseModel):
    version: int = 1
    machine: Machine
    timings: list[Timing]


@cache
def measure_machine(device: torch.device) -> Machine:
    on_gpu = device.type == "cuda"
    source, target = torch.ones(2, (256 if on_gpu else 128) << 20, device=device)
    copying = 2 / microseconds([partial(torch.neg, source, out=target)], device)
    reading = 1 / microseconds([source.sum, target.sum], device)
    size = 8192 if on_gpu else 2048
    x = torch.randn(size, size, device=device, dtype=torch.bfloat16 if on_gpu else torch.float32)
    return Machine(
        device=torch.cuda.get_device_name(device) if on_gpu else _processor(),
        threads=torch.get_num_threads(),
        versions=_versions(),
        bytes_per_second=round(1e6 * source.nbytes * max(copying, reading)),
        flops_per_second=round(
            2e6 * size**3 / microseconds([partial(torch.mm, x, x.T)], device, 0.005)
        ),
    )


def _processor() -> str:
    facts = Path("/proc/cpuinfo")
    lines = facts.read_text().splitlines() if facts.exists() else []
    name = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), None)
    return f"{name or platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"


def _versions() -> dict[str, str]:
    found = {}
    for package in ("nvfp4kit", "torch", "triton", "numba", "transformers"):
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            continue
    return found
