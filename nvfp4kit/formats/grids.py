"""The two small float formats that values are rounded to."""

from typing import NamedTuple

import torch
from torch import Tensor


class Grid(NamedTuple):
    """Adding `magic` times a number's power of two, and taking it off again, rounds the number."""

    top: float
    least_normal: float
    magic: float


E2M1, E4M3 = Grid(6.0, 1.0, 1.5 * 2**22), Grid(448.0, 2.0**-6, 1.5 * 2**20)


def snap(u: Tensor, grid: Grid) -> Tensor:
    """The nearest grid point to each FP32 number, ties to even. Larger ones saturate."""
    u = u.clamp(-grid.top, grid.top)
    power = (u.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=grid.least_normal)
    return u.add_(power, alpha=grid.magic).sub_(power, alpha=grid.magic)


def pack_e2m1(points: Tensor) -> Tensor:
    """Points [N, K] of the E2M1 grid as bytes [N, K / 2], the even element in the low nibble."""
    size = points.abs()
    codes = torch.minimum(torch.minimum(2 * size, size + 2), size / 2 + 4).to(torch.uint8)
    codes |= (points < 0).to(torch.uint8) << 3
    return codes[:, ::2] | codes[:, 1::2] << 4


def unpack_e2m1(packed: Tensor) -> Tensor:
    """The inverse of `pack_e2m1`."""
    # An E2M1 code moved to the sign and the low exponent bits of an FP16 is its value / 2^14.
    bits = torch.stack([packed & 0x0F, packed >> 4], -1).flatten(1).to(torch.int16)
    return ((bits & 8) << 12 | (bits & 7) << 9).view(torch.float16).float().mul_(2.0**14)
