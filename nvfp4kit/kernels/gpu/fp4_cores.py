"""Decides whether W4A4 layers use Blackwell's FP4 tensor cores.

That kernel has never run on such a card, so each process first compares it with the portable one.
The verdict then stands: a change of route would change the bits.
"""

import logging
import threading
from functools import cache, partial
from typing import Any

import torch

from nvfp4kit.errors import first_line
from nvfp4kit.formats.nvfp4 import NVFP4Tensor
from nvfp4kit.kernels.gemm import joined_matmul
from nvfp4kit.kernels.gpu.gemm_blackwell import pack
from nvfp4kit.kernels.gpu.launch import card
from nvfp4kit.kernels.inputs import round_to_nvfp4

# N and K: one in parts and aligned like a model's layers, and one that fills no tile or step.
SHAPES = (256, 1152), (136, 208)
ROWS = 130, 17, 1  # one count for each tile
_deciding = threading.Lock()


def usable(device: torch.device, dtype: torch.dtype) -> bool:
    if card(device).arch < 100:
        return False
    with _deciding:
        return _verdict(device, dtype)


@cache
def _verdict(device: torch.device, dtype: torch.dtype) -> bool:
    fault: str | None
    if torch.cuda.is_current_stream_capturing():
        fault = "it cannot be checked inside a CUDA graph capture. Run the model once before that"
    else:
        try:
            fault = next(filter(None, (_fault(n, k, device, dtype) for n, k in SHAPES)), None)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton may fail to compile or to load it in any way.
            fault = f"it fails: {first_line(error)}"
    if fault:
        logging.getLogger(__name__).warning(
            "W4A4 layers on %s take the portable path in place of the FP4 tensor cores' kernel, "
            "because %s.", device, fault,
        )  # fmt: skip
    return not fault


def _fault(n: int, k: int, device: torch.device, dtype: torch.dtype) -> str | None:
    own: Any = {"generator": torch.Generator().manual_seed(0), "device": "cpu"}
    random = partial(torch.randn, dtype=torch.float32, **own)
    codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, **own)
    scales = torch.randint(0x28, 0x48, (n, k // 16), dtype=torch.uint8, **own)
    x, scale = random(ROWS[0], k).to(device, dtype), random(1).fill_(37.3).to(device)
    x[-2, 5] = torch.nan
    weight = NVFP4Tensor.from_packed(codes, scales.view(torch.float8_e4m3fn), scale).to(device)
    bias = random(n).to(device, dtype)
    wanted = joined_matmul(round_to_nvfp4(x.float(), scale), weight, bias, n)
    found = [joined_matmul(pack(x[-m:], scale), weight, bias, n) for m in (ROWS[0], *ROWS)]
    if not found[0].float().allclose(wanted, torch.finfo(dtype).eps, 1e-3, equal_nan=True):
        return "its results are wrong"
    if not all(y.allclose(found[0][-len(y) :], 0, 0, equal_nan=True) for y in found):
        return "its bits differ between calls or row counts"
    return None
