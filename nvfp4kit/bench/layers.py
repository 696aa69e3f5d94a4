"""Times the packed matmul beside dense ones."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nvfp4kit.bench.results import Benchmark, Timing, measure_machine
from nvfp4kit.bench.timing import copies_for, microseconds
from nvfp4kit.errors import InputError
from nvfp4kit.formats.nvfp4 import NVFP4Tensor
from nvfp4kit.kernels import int8_matmul, nvfp4_matmul, round_to_nvfp4
from nvfp4kit.kernels.inputs import fp4_inputs
from nvfp4kit.kernels.int8 import row_steps
from nvfp4kit.kernels.quantize import quantize_tensor
from nvfp4kit.reporting.progress import Progress, silent

Layer = Callable[[Tensor], Tensor]
# Makes a layer with its own copy of a weight, for inputs of a type.
Maker = Callable[[NVFP4Tensor, torch.dtype], Layer]
ROWS = {"cuda": (1, 16, 64, 256, 4096), "cpu": (1, 16, 512)}


def packed_layer(
    weight: NVFP4Tensor, dtype: torch.dtype, matmul: Any = nvfp4_matmul, **options: Any
) -> Layer:
    own = replace(
        weight, code_tiles=weight.code_tiles.clone(), scale_tiles=weight.scale_tiles.clone()
    )
    return partial(matmul, weight=own, **options)


def int8_layer(weight: NVFP4Tensor, dtype: torch.dtype) -> Layer:
    return packed_layer(weight, dtype, int8_matmul, steps=row_steps(weight))


def _w4a4(weight: NVFP4Tensor, dtype: torch.dtype) -> Layer:
    return packed_layer(weight, dtype, input_scale=torch.ones_like(weight.global_scale))


def _portable_w4a4(weight: NVFP4Tensor, dtype: torch.dtype) -> Layer:
    layer, scale = packed_layer(weight, dtype), torch.ones_like(weight.global_scale)
    return lambda x: layer(round_to_nvfp4(x, scale))


def _dense(weight: NVFP4Tensor, dtype: torch.dtype) -> Layer:
    return partial(F.linear, weight=weight.dequantize(dtype))


def _int4(weight: NVFP4Tensor, dtype: torch.dtype) -> Layer:
    """torch's own 4-bit CPU kernel, with groups of 32 and arbitrary values."""
    n, k = weight.shape
    codes = torch._convert_weight_to_int4pack_for_cpu(
        torch.randint(16, (n, k), dtype=torch.int32), 1
    )
    scales = torch.rand(k // 32, n, 2).to(dtype)
    return lambda x: torch._weight_int4pack_mm_for_cpu(x, codes, 32, scales)


def bench_layers(
    shapes: Sequence[tuple[int, int]],
    rows: Sequence[int],
    device: torch.device,
    dtype: torch.dtype = torch.bfloat16,
    others: Mapping[str, tuple[Maker, torch.dtype]] | None = None,
    progress: Progress = silent,
    activations: str | None = None,
) -> Benchmark:
    """Time each N x K at each row count. `others` adds peers, each with the type of its inputs."""
    rows = rows or ROWS[device.type]
    if any(n < 1 or k < 16 or k % 16 for n, k in shapes) or min(rows) < 1:
        raise InputError("sizes must be above 0, and K a multiple of 16")
    machine, timings = measure_machine(device), list[Timing]()
    ours: dict[str, tuple[Maker, torch.dtype]] = {"": (packed_layer, dtype)}
    route = ""
    if activations == "int8":
        route, ours = ", INT8", {"": (int8_layer, dtype), "weight-only": (packed_layer, dtype)}
    elif activations == "nvfp4":
        x = torch.ones(1, 16, dtype=dtype, device=device)
        native = not isinstance(fp4_inputs(x, x[0, :1].float()), Tensor)
        route = ", FP4 tensor cores" if native else ", portable W4A4"
        ours = {"": (_w4a4, dtype), "weight-only": (packed_layer, dtype)}
        ours |= {"portable W4A4": (_portable_w4a4, dtype)} if native else {}
    for n, k in shapes:
        progress("Timing", len(timings), len(shapes) * len(rows))
        makers = {**ours, "torch BF16": (_dense, torch.bfloat16), **(others or {})}
        if device.type == "cpu":
            makers["torch FP32"] = _dense, torch.float32
            if n % 16 == k % 32 == 0:
                makers["torch int4"] = _int4, torch.bfloat16
        weight = quantize_tensor(torch.randn(n, k, device=device, dtype=torch.bfloat16), "rtn")
        layers = {name: _copies(make, weight, kind) for name, (make, kind) in makers.items()}
        # All take one row count in turn. Else few rows would meet a card that many had heated.
        for m in rows:
            x = torch.randn(m, k, device=device)
            peers = {name: _time(layers[name], x.to(makers[name][1]), n) for name in makers}
            own = peers.pop("")
            timing = Timing(name=f"{n} x {k}", case=f"M = {m}{route}", ours=own, peers=peers)
            nbytes = weight.nbytes + m * (n + k) * dtype.itemsize
            timings.append(machine.bounded(timing, nbytes, 2 * m * n * k))
        del layers
    return Benchmark(machine=machine, timings=timings)


def _copies(make: Maker, weight: NVFP4Tensor, dtype: torch.dtype) -> list[Layer]:
    held = weight.shape[0] * weight.shape[1] * dtype.itemsize if make is _dense else weight.nbytes
    count = max(copies_for(held), 4 * (weight.device.type == "cuda"))
    return [make(weight, dtype) for _ in range(count)]


def _time(layers: list[Layer], x: Tensor, n: int) -> float:
    # Long runs of large products would heat the card until it slows, and favour who ran first.
    taken = layers[: max(int(2e11 / (x.numel() * n)), 2)]
    return microseconds([partial(layer, x) for layer in taken], x.device)
