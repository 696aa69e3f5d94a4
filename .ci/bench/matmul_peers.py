"""Time the packed matmul beside cuBLAS and both modes of Humming, in one run.

usage: matmul_peers.py

Needs a GPU and `pip install humming-kernels`.
"""

import json
from collections.abc import Callable

import torch
from humming.layer import HummingLayer

from nvfp4kit import NVFP4Tensor

SCHEME = {
    "quant_method": "compressed-tensors",
    "format": "nvfp4-pack-quantized",
    "type": "float",
    "num_bits": 4,
    "strategy": "tensor_group",
    "group_size": 16,
}


def humming(weight: NVFP4Tensor, invariant: bool) -> Callable[[torch.Tensor], torch.Tensor]:
    """The layer as vLLM sets it up."""
    layer = HummingLayer(*weight.shape, dict(SCHEME), torch_dtype=torch.bfloat16).cuda()
    layer.load_from_tensors(
        {
            "weight_packed": weight.packed,
            "weight_scale": weight.scales,
            "weight_global_scale": weight.global_scale,
        }
    )
    layer.transform()
    mode = json.dumps({"use_batch_invariant": invariant, "gemm_type": "dense"})
    return lambda x: layer(x, compute_config=mode)
