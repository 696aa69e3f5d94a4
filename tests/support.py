"""Helpers that several test files share."""

import os
from pathlib import Path

import pytest
import torch

import nvfp4kit
from nvfp4kit.checkpoint.folder import locate
from nvfp4kit.formats.fp8 import FP8Tensor

SHARED = Path(__file__).parents[2] / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the ../shared folder")
needs_gpu = pytest.mark.gpu


def real_model(name):
    """Its folder. CI sets NVFP4KIT_NEEDS_HUB, so that a failed download cannot pass as a skip."""
    try:
        return locate(name)
    except nvfp4kit.NVFP4KitError as error:
        stop = pytest.fail if os.environ.get("NVFP4KIT_NEEDS_HUB") else pytest.skip
        stop(f"needs {name}: {error}")


def relative_error(got, wanted):
    return ((got.double() - wanted.double()).norm() / wanted.double().norm()).item()


def assert_rounded(got, exact, slack=2e-6):
    """`got` is as near to `exact` as its type allows, give or take FP32 accumulation."""
    assert got.shape == exact.shape
    assert relative_error(got, exact) <= 1.05 * relative_error(exact.to(got.dtype), exact) + slack


def assert_rows_alone_match(function, x, picks=(0, 1, -1)):
    together = function(x)
    for row in picks:
        row %= len(x)
        assert torch.equal(function(x[row : row + 1]), together[row : row + 1]), f"row {row}"
        assert torch.equal(function(x[row:]), together[row:]), f"rows from {row}"


def random_weight(n, k, device="cpu"):
    """Every code and every scale byte, subnormals and zero included."""
    packed = torch.randint(256, (n, k // 2), dtype=torch.uint8, device=device)
    scales = torch.randint(0x7F, (n, k // 16), dtype=torch.uint8, device=device)
    return nvfp4kit.NVFP4Tensor.from_packed(
        packed, scales.view(torch.float8_e4m3fn), torch.tensor([3000.0])
    )


def random_fp8(n, k, device="cpu"):
    """Every byte but the NaNs."""
    raw = torch.randint(0x7F, (n, k), dtype=torch.uint8, device=device)
    raw |= torch.randint_like(raw, 2) << 7
    return FP8Tensor(raw.view(torch.float8_e4m3fn), torch.rand(n, 1, device=device) / 9999)
