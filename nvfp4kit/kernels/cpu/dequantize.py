"""Decodes a weight word by word, in the layout that formats/nvfp4.py describes."""

import numba
import numpy as np
import torch
from torch import Tensor

from nvfp4kit.formats.nvfp4 import VALUES
from nvfp4kit.kernels.cpu import simd
from nvfp4kit.kernels.cpu.threads import Kernel, share

_CODES = np.array(VALUES, np.float32)
_SCALES = torch.arange(256, device="cpu").byte().view(torch.float8_e4m3fn).float().numpy()


@Kernel
def _rows(
    task: int, tasks: int, codes: int, scales: int, out: int, n: int, k: int, scale: int
) -> int:
    groups, blocks = (n + 15) // 16, k // 16
    pairs = numba.carray(simd.as_pointer(codes), (groups, blocks, 4, 8, 2, 2), np.uint8)
    steps = numba.carray(simd.as_pointer(scales), (groups, (blocks + 1) // 2, 8, 2, 2), np.uint8)
    weights = numba.carray(simd.as_pointer(out), (n, blocks, 2, 4, 2), np.float32)
    global_scale = numba.carray(simd.as_pointer(scale), 1, np.float32)[0]
    first, end = share(task, tasks, n)
    for row in range(first, end):
        group, h, g = row // 16, row // 8 % 2, row % 8
        for block in range(blocks):
            step = _SCALES[steps[group, block // 2, g, h, block % 2]] / global_scale
            for t in range(4):
                for e in range(2):
                    pair = pairs[group, block, t, g, e, h]
                    weights[row, block, 0, t, e] = _CODES[pair & 15] * step
                    weights[row, block, 1, t, e] = _CODES[pair >> 4] * step
    return 1


def dequantize(codes: Tensor, scales: Tensor, global_scale: Tensor, out: Tensor) -> None:
    wide = out if out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
    addresses = (x.data_ptr() for x in (codes, scales, wide))
    _rows(out.numel(), *addresses, *out.shape, global_scale.data_ptr())
    out.copy_(wide)
