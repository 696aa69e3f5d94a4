import os
import platform
import subprocess
import sys

import pytest

SCRIPT = """
import torch
from nvfp4kit import NVFP4Tensor, kernels
from nvfp4kit.kernels.cpu.lanes import FEATURES
assert not FEATURES & {"avx2", "fma", "f16c"}
torch.manual_seed(0)
scales = torch.randint(0x7F, (40, 5), dtype=torch.uint8).view(torch.float8_e4m3fn)
codes = torch.randint(256, (40, 40), dtype=torch.uint8)
weight = NVFP4Tensor.from_packed(codes, scales, torch.ones(1))
eye = torch.eye(80, dtype=torch.float16)
assert torch.equal(kernels.nvfp4_matmul(eye, weight), weight.dequantize().T.half())
x = torch.randn(9, 80).half()
assert torch.equal(kernels.nvfp4_matmul(x[0], weight), kernels.nvfp4_matmul(x, weight)[0])
halves = torch.arange(-32768, 32768).short().view(torch.float16)[:, None]
for factor in (1.0, 0.3, 3.3):
    by = torch.tensor([[factor]]).half()
    wanted = (halves.float() * by.float()).half()
    torch.testing.assert_close(kernels.matmul(halves, by), wanted, rtol=0, atol=0, equal_nan=True)
x = torch.randn(5, 80)
assert torch.equal(kernels.int8_matmul(x, weight), kernels.int8_matmul_torch(x, weight))
print("right")
"""


@pytest.mark.skipif(
    platform.machine() != "x86_64", reason="needs an x86-64 CPU to stand in for an old one"
)
def test_the_matmuls_are_right_on_a_cpu_with_no_vector_extensions():
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True
    )
    assert result.stdout == "right\n", result.stderr
