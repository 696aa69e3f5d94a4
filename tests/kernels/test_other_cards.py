"""Every GPU kernel compiles for every supported card, and fits its shared memory. Needs no GPU."""

import pytest
import torch

from support import random_weight

pytest.importorskip("triton", reason="Triton is only published for Linux")

from nvfp4kit.kernels.gpu import (
    attention,
    gemm,
    largest,
    masks,
    matmul,
    mixing,
    norms,
    quantize,
    reduce,
    softmax,
)
from offline_gpu import SHARED_KB, compiling_for


@pytest.fixture(params=SHARED_KB)
def arch(request):
    return request.param


def assert_all_fit(compiled, arch):
    assert compiled
    for kernel in compiled:
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_KB[arch] * 1024


def test_the_packed_matmul_compiles_to_tensor_core_code(arch, dtype):
    weight = random_weight(4096, 1024)
    for rows in (1, 4096):
        with compiling_for(arch) as compiled:
            gemm.nvfp4_matmul(torch.empty(rows, 1024, dtype=dtype), weight, None, 4096)
        assert_all_fit(compiled, arch)
        assert "mma" in compiled[0].asm["ptx"]


def test_the_row_kernels_compile(arch):
    short, long = torch.empty(2, 64, 64), torch.empty(2, 50_000, dtype=torch.bfloat16)
    with compiling_for(arch) as compiled:
        for x in (short[0], long):
            softmax.softmax(x, log=False)
            norms.normalize(x, x, x[0], x[0], 1e-5, 0.0, center=True)
            largest.first_largest(x)
            reduce.reduce_rows(x, product=True, divisor=1.0)
        for dtype in (torch.bfloat16, torch.float16):
            softmax.softmax(torch.empty(2, 32_000, dtype=dtype), log=True)
        mixing.token_mixing(short, short[0, 0], short[0, 0], 1e-7)
        packed = torch.empty(64, 32, dtype=torch.uint8)
        quantize.quantize(short[0], packed, packed[:, :4], 1.0, (-3, 8), 0x7E)
    assert_all_fit(compiled, arch)


@pytest.mark.parametrize(("dtype", "width"), [(torch.bfloat16, 128), (torch.float32, 128)], ids=str)
def test_attention_and_the_dense_matmul_compile(arch, dtype, width):
    x = torch.empty(1, 2, 4096, width, dtype=dtype)
    mask = torch.empty(1, 2, 1, 4096, dtype=torch.bool)
    with compiling_for(arch) as compiled:
        spans = masks.mask_spans(mask)
        attention.attention(x[:, :, :1], x, x, mask, spans, spans[:, 0, 0], False, 0, 1.0, 30.0)
        attention.attention(x, x, x, None, None, None, True, 0, 1.0, 0.0)
        for rows in (1, 4096):
            matmul.matmul(x[0, :, :rows], x[0].mT, None)
    assert_all_fit(compiled, arch)
