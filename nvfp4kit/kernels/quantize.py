"""Rounds a dense weight to NVFP4 in one fused pass, on the weight's device.

The tensor scale is a power of two, so scaling by it is exact, each weight is rounded only once,
and the decoded weights are exact in BF16. The CPU and the GPU write the same bytes.
"""

import math
from typing import Literal

import torch
from torch import Tensor

from nvfp4kit.arguments import check_arguments
from nvfp4kit.errors import CheckpointError, InputError
from nvfp4kit.formats.base import Parts
from nvfp4kit.formats.nvfp4 import HIGHEST_SCALE_BYTE, NVFP4Tensor, global_scale_for
from nvfp4kit.formats.spec import BLOCK, CODES, GLOBAL_SCALE, SCALES
from nvfp4kit.kernels.ops import FLOATS, body, check

Method = Literal["rtn", "search"]
# The scales to try, in E4M3 steps from the one that maps a block's largest weight to 6. Eight
# steps up maps it to 3, and below that a smaller scale only repeats the same grid.
SHIFTS: dict[str, tuple[int, int]] = {"rtn": (0, 0), "search": (-3, 8)}


def largest_magnitude(w: Tensor) -> float:
    """max |w|, which is NaN or infinite if any element is."""
    if not w.numel():
        return 0.0
    if w.dtype == torch.float32 or not w.is_cpu:
        low, high = torch.aminmax(w)
        return torch.maximum(-low, high).item()
    # Without its sign a float orders like an integer, and CPUs compare those far faster.
    pieces = w.reshape(-1).view(torch.int16).split(1 << 20)  # that stay in the cache
    return torch.stack([(piece & 0x7FFF).amax() for piece in pieces]).amax().view(w.dtype).item()


def finite_largest(key: str, tensor: Tensor) -> float:
    """max |tensor|, for a tensor of a checkpoint that has to be finite."""
    largest = largest_magnitude(tensor)
    if not math.isfinite(largest):
        raise CheckpointError(f"{key} holds NaN or infinite values")
    return largest


def pack(w: Tensor, largest: float, method: str) -> Parts:
    """A finite weight as it is stored. Its tensor scale leaves room for weights up to `largest`."""
    (n, k), w, global_scale = w.shape, w.contiguous(), global_scale_for(largest)
    packed = w.new_empty((n, k // 2), dtype=torch.uint8)
    scales = w.new_empty((n, k // BLOCK), dtype=torch.uint8)
    # Near the top of FP32's range, rounding up must not decode to infinity.
    room = math.floor(math.log2(global_scale)) + 128
    highest = min(HIGHEST_SCALE_BYTE, (room + 4) * 8 + 2)
    if w.numel():
        body("quantize", w).quantize(w, packed, scales, global_scale, SHIFTS[method], highest)
    scale = torch.tensor([global_scale], dtype=torch.float32, device="cpu")
    return {CODES: packed, SCALES: scales.view(torch.float8_e4m3fn), GLOBAL_SCALE: scale}


@check_arguments
def quantize_tensor(w: Tensor, method: str = "search") -> NVFP4Tensor:
    """Round a weight [N, K] to NVFP4. K must be a multiple of 16.

    "rtn" maps each block's largest weight to 6. "search" tries twelve scales for each block and
    keeps the one with the least squared error.
    """
    check("quantize_tensor", w, types=(*FLOATS, torch.float64))
    if method not in SHIFTS:
        raise InputError(f"the method must be 'rtn' or 'search', not {method!r}")
    if w.ndim != 2 or w.shape[1] % BLOCK:
        raise InputError(f"a weight must be [N, K] with K a multiple of 16, not {list(w.shape)}")
    w = w.detach().float() if w.dtype == torch.float64 else w.detach()
    largest = largest_magnitude(w)
    if not math.isfinite(largest):
        raise InputError("the weight holds NaN or infinite values")
    return NVFP4Tensor.from_parts(pack(w, largest, method))
