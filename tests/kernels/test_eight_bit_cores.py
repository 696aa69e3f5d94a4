"""Which tensor cores the eight-bit routes take, and FP8 experts that round their inputs."""

import re

import pytest
import torch

from nvfp4kit.kernels import int8, moe, round_to_fp8_torch
from support import assert_rounded, random_fp8, random_weight


def fp8_experts(n, k, scales, device):
    weight = random_fp8(5 * n, k, device)
    scales = scales and torch.tensor(scales, device=device)
    return moe.Stack(
        weight.values.view(5, n, k), None, weight.scales.view(5, n), None, None, scales, True
    )


@pytest.mark.parametrize(
    "scales", [None, [0.02], [[2.0**-i] * 2 for i in range(3, 8)]], ids=["token", "one", "expert"]
)
def test_fp8_experts_that_round_their_inputs_are_right_in_any_batch(scales, device):
    n, k = (1536, 2064) if device == "cuda" else (96, 208)
    stack, x = fp8_experts(n, k, scales, device), torch.randn(330, k, device=device).bfloat16()
    choices, gate = torch.rand(330, 5, device=device).topk(2).indices, moe.Gate("silu", True)
    together = moe.grouped_matmul(x, stack, choices)
    for expert, pairs in moe.pairs_by_expert(choices):
        scale = scales and stack.input_scales.view(len(scales), -1)[expert % len(scales), :1]
        rows = round_to_fp8_torch(x[pairs // 2].float(), scale)
        assert_rounded(together[pairs], rows.double() @ stack.dense(expert).double().T, 1e-3)
    for rows in (1, 20, 100, 330):
        for _ in range(200 if device == "cuda" else 1):
            found = moe.grouped_matmul(x[-rows:], stack, choices[-rows:], gate)
            assert torch.equal(found, gate(together[-2 * rows :]))


@pytest.mark.parametrize("rows", [1, 512])
def test_layers_and_experts_compile_to_hoppers_eight_bit_instructions(rows):
    pytest.importorskip("triton", reason="Triton is only published for Linux")
    from nvfp4kit.kernels.gpu import gemm, inputs
    from nvfp4kit.kernels.gpu import int8 as gpu_int8
    from nvfp4kit.kernels.gpu import moe as gpu_moe
    from offline_gpu import compiling_for

    weight, x = random_weight(640, 256), torch.empty(rows, 256, dtype=torch.bfloat16)
    tiles, steps = (weight.code_tiles, weight.scale_tiles), int8.row_steps(weight)
    rounded = int8.Int8Weight(*tiles, steps, weight.global_scale, weight.shape)
    stacks = moe.Stack(*tiles, torch.ones(5, 1), None, steps), fp8_experts(128, 256, None, "cpu")
    with compiling_for(90) as compiled:
        gemm.quantized_matmul(gpu_int8.quantize(x), rounded, None, 640)
        gemm.quantized_matmul(inputs.fp8_inputs(x, None), random_fp8(640, 256, "cpu"), None, 640)
        for stack in stacks:
            gpu_moe.grouped_matmul(x, stack, torch.zeros(rows, 1, dtype=torch.long))
    types = [
        set(re.findall(r"mma\S*\.m\d+n\d+k\d+\S*?\.[sf]32\.(\w+)", k.asm["ptx"])) for k in compiled
    ]
    assert [found for found in types if found] == [{"s8"}, {"e4m3"}] * 2
