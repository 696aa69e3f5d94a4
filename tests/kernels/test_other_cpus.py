import os
import platform
import subprocess
import sys

import pytest

from nvfp4kit.kernels.cpu.lanes import FEATURES

SCRIPT = """
import torch
from nvfp4kit import NVFP4Tensor, kernels
from nvfp4kit.kernels.cpu.lanes import FEATURES
print(sorted(FEATURES & {"avx2", "avx512bw", "avx512f", "fma", "f16c"}))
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
# Every code at every block scale, under every largest scale of a row.
scales = torch.arange(127).minimum(torch.arange(127)[:, None]).byte().view(torch.float8_e4m3fn)
codes = (torch.arange(8) * 0x22 + 0x10).byte().repeat(127, 127)
weight = NVFP4Tensor.from_packed(codes, scales, torch.ones(1))
for x in (torch.eye(2032), *(torch.randn(rows, 2032) for rows in (1, 2, 7))):
    assert torch.equal(kernels.int8_matmul(x, weight), kernels.int8_matmul_torch(x, weight))
"""


@pytest.mark.skipif(
    platform.machine() != "x86_64", reason="needs an x86-64 CPU to stand in for an old one"
)
@pytest.mark.parametrize("extensions", ["", "avx2 f16c fma", "avx2 avx512bw avx512f f16c fma"])
def test_the_matmuls_are_right_with_each_set_of_vector_extensions(extensions):
    if not FEATURES.issuperset(features := extensions.split()):
        pytest.skip(f"needs a CPU with {extensions}")
    flags = ",".join(f"+{name}" for name in features)
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": flags}
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True
    )
    assert (result.returncode, result.stdout) == (0, f"{features}\n"), result.stderr
