"""The kernel for FP4 tensor cores, as far as it can be tested without them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from nvfp4kit import NVFP4KitError, kernels
from support import assert_rounded, assert_rows_alone_match, needs_gpu, random_weight

pytest.importorskip("triton", reason="Triton is only published for Linux")

from nvfp4kit.kernels.gpu import fp4_cores, gemm, gemm_blackwell
from offline_gpu import SHARED_KB, compiling_for

INSTRUCTIONS = {
    100: "tcgen05.mma.cta_group::1.kind::mxf4nvf4.block_scale",
    120: "mma.sync.aligned.m16n8k64.row.col.kind::mxf4nvf4.block_scale",
}


@pytest.mark.parametrize("arch", INSTRUCTIONS)
def test_every_tile_compiles_to_the_native_instruction(arch):
    weight = random_weight(128, 1024)
    with compiling_for(arch) as compiled:
        for rows in fp4_cores.ROWS:
            x = gemm_blackwell.pack(torch.empty(rows, 1024).bfloat16(), torch.ones(1))
            gemm.quantized_matmul(x, weight, None, 128, defer=True)
    matmuls = {kernel for kernel in compiled if kernel.name == "_kernel"}
    assert len(matmuls) == len({gemm.tiles.blackwell_tile(m, 2) for m in range(1, 5000)})
    for kernel in matmuls:
        assert INSTRUCTIONS[arch] in kernel.asm["ptx"]
        assert kernel.metadata.shared <= SHARED_KB[arch] * 1024


def test_it_is_right_in_the_interpreter():
    """Triton chooses the interpreter as it is imported, so those tests need a process."""
    tests = Path(__file__).with_name("interpreted_blackwell.py")
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", tests],
        env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True,
    )  # fmt: skip
    assert result.returncode == 0, result.stdout


def test_w4a4_is_its_twin_in_any_batch(device):
    weight, scale = random_weight(200, 1168, device), torch.tensor([37.3], device=device)
    x, bias = torch.randn(140, 1168, device=device), torch.randn(200, device=device)
    wanted = kernels.nvfp4_matmul_torch(x, weight, bias, scale)
    assert_rounded(kernels.nvfp4_matmul(x, weight, bias, scale), wanted, 2e-5)
    assert_rows_alone_match(lambda rows: kernels.nvfp4_matmul(rows, weight, bias, scale), x)
    straight, plain = (
        torch.autograd.grad(kernels.nvfp4_matmul(x.requires_grad_(), weight, bias, s).sum(), x)[0]
        for s in (scale, None)
    )
    assert torch.equal(straight, plain)
    with pytest.raises(NVFP4KitError, match="one float32 scale"):
        kernels.nvfp4_matmul(x, weight, bias, scale.expand(2))


@needs_gpu
def test_a_card_with_fp4_cores_passes_the_check(dtype):
    has_them = torch.cuda.get_device_capability() >= (10, 0)
    assert fp4_cores.usable(torch.device("cuda", 0), dtype) == has_them
