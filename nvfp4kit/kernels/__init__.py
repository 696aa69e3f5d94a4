"""Batch-invariant kernels: a row's result has the same bits whatever else is in the batch.

Each runs in Triton on a CUDA tensor and in Numba on a CPU tensor. Its `*_torch` twin is the
specification.
"""

from nvfp4kit.kernels.attend import KeyMask, attention, attention_torch, prepare_mask
from nvfp4kit.kernels.dense import linear, matmul, matmul_torch
from nvfp4kit.kernels.gemm import int8_matmul, nvfp4_matmul, nvfp4_matmul_torch
from nvfp4kit.kernels.gemm_fp8 import fp8_matmul, fp8_matmul_torch
from nvfp4kit.kernels.inputs import (
    round_to_fp8,
    round_to_fp8_torch,
    round_to_nvfp4,
    round_to_nvfp4_torch,
)
from nvfp4kit.kernels.int8 import int8_matmul_torch
from nvfp4kit.kernels.norms import (
    TokenMixing,
    layer_norm,
    layer_norm_torch,
    rms_norm,
    rms_norm_torch,
    token_mixing,
    token_mixing_torch,
)
from nvfp4kit.kernels.probabilities import log_softmax, log_softmax_torch, softmax, softmax_torch
from nvfp4kit.kernels.reduce import (
    row_mean,
    row_mean_torch,
    row_prod,
    row_prod_torch,
    row_sum,
    row_sum_torch,
)

__all__ = [
    "KeyMask",
    "TokenMixing",
    "attention",
    "attention_torch",
    "fp8_matmul",
    "fp8_matmul_torch",
    "int8_matmul",
    "int8_matmul_torch",
    "layer_norm",
    "layer_norm_torch",
    "linear",
    "log_softmax",
    "log_softmax_torch",
    "matmul",
    "matmul_torch",
    "nvfp4_matmul",
    "nvfp4_matmul_torch",
    "prepare_mask",
    "rms_norm",
    "rms_norm_torch",
    "round_to_fp8",
    "round_to_fp8_torch",
    "round_to_nvfp4",
    "round_to_nvfp4_torch",
    "row_mean",
    "row_mean_torch",
    "row_prod",
    "row_prod_torch",
    "row_sum",
    "row_sum_torch",
    "softmax",
    "softmax_torch",
    "token_mixing",
    "token_mixing_torch",
]
