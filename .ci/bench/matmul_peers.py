"""Time the packed matmul beside cuBLAS and both modes of Humming, in one run.

It also times our INT8 path, and a kernel that only reads the weight, which no matmul can beat.

usage: matmul_peers.py OUTPUT.json [SHAPE ...]

Each SHAPE is a named model; the default is llama-3.1-8b. Needs a GPU and
`pip install humming-kernels`, which compiles its kernels on first use.
"""

import json
import sys
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import geometric_mean

import torch
import triton
import triton.language as tl
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config

from nvfp4kit import NVFP4Tensor
from nvfp4kit.bench.layers import Layer, bench_layers, int8_layer, packed_layer
from nvfp4kit.bench.results import Benchmark
from nvfp4kit.bench.shapes import layer_shapes
from nvfp4kit.kernels.gpu.launch import execute, launch

ROWS = (1, 2, 4, 8, 16, 32, 64, 96, 128, 160, 192, 256, 384, 512, 1024, 2048, 4096)
SCHEME = {
    "quant_method": "compressed-tensors",
    "format": "nvfp4-pack-quantized",
    "type": "float",
    "num_bits": 4,
    "strategy": "tensor_group",
    "group_size": 16,
}


def humming(invariant: bool, weight: NVFP4Tensor, dtype: torch.dtype) -> Layer:
    """The layer as vLLM sets it up."""
    layer = HummingLayer(*weight.shape, dict(SCHEME), torch_dtype=dtype).cuda()
    layer.load_from_tensors(
        {
            "weight_packed": weight.packed,
            "weight_scale": weight.scales,
            "weight_global_scale": weight.global_scale,
        }
    )
    layer.transform()
    mode = json.dumps({"use_batch_invariant": invariant, "gemm_type": "dense"})
    # Its own choice for each row count. The whole table would take minutes to compile.
    choose = partial(get_heuristics_config, layer.humming_config, use_batch_invariant=invariant)
    tuning = json.dumps([[low, m, choose(m)] for low, m in pairwise((0, *ROWS))])
    return lambda x: layer(x, compute_config=mode, tuning_config=tuning)


@triton.jit
def _read(
    Words: tl.tensor, Sums: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr, ARCH: tl.constexpr
) -> None:
    """Its loads do not even wait for the kernel before."""
    execute("griddepcontrol.launch_dependents;")
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Sums + tl.program_id(0), tl.sum(tl.load(Words + at, at < count, 0)))


def reading(weight: NVFP4Tensor, dtype: torch.dtype) -> Layer:
    words = torch.cat([weight.code_tiles.flatten(), weight.scale_tiles.flatten()])
    sums = words.new_empty(triton.cdiv(len(words), 8192))
    options = {"BLOCK": 8192, "num_warps": 8}
    return lambda x: launch(_read, sums.shape, x.device, words, sums, len(words), **options)


PEERS = {
    "Humming": (partial(humming, False), torch.bfloat16),
    "Humming invariant": (partial(humming, True), torch.bfloat16),
    "ours in FP16": (packed_layer, torch.float16),
    "ours in INT8": (int8_layer, torch.bfloat16),
    "reading the weight": (reading, torch.bfloat16),
}


def summarize(name: str, result: Benchmark) -> None:
    print(f"{name}: geometric means of each peer's time over ours")
    for rows in ROWS:
        timings = [timing for timing in result.timings if timing.case == f"M = {rows}"]
        ratios = {
            peer: geometric_mean(timing.peers[peer] / timing.ours for timing in timings)
            for peer in timings[0].peers
        }
        ours = geometric_mean(timing.ours for timing in timings)
        print(
            f"{rows:5} rows {ours:7.1f} us", *(f"{p} {r:.2f}" for p, r in ratios.items()), sep="  "
        )


if __name__ == "__main__":
    output, *names = sys.argv[1:]
    results = {}
    for name in names or ["llama-3.1-8b"]:
        result = bench_layers(layer_shapes(name), ROWS, torch.device("cuda"), others=PEERS)
        summarize(name, result)
        results[name] = result.model_dump()
        Path(output).write_text(json.dumps(results) + "\n", encoding="utf-8")
