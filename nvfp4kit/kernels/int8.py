"""The arithmetic of NVFP4 weights on INT8 tensor cores (W4A8). These twins define it.

Weights: each product of code and block scale is rounded to INT8, with a step for each row.

Activations: each group of a token's columns is rounded to INT8 with a scale of its own, since one
scale for the token would spend its range on a few outliers. That scale is an odd multiple of the
token's unit, so a dot product is still one integer:

    y = (sum over groups of multiple * (x8 . w8)) * unit * step

The multiples are chosen so that it fits 32 bits. Integer sums are exact, so every device, tile and
split of K gives the same bits. Odd numbers have inverses modulo 2^32, which lets a tensor core's
one accumulator change its scale between groups with no loss (Horner's rule).
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nvfp4kit.formats.grids import unpack_e2m1
from nvfp4kit.formats.nvfp4 import NVFP4Tensor

STEP = 128  # columns. A group is a few steps, and each of them counts its multiple.
# The most that a token's multiples may add up to: 127 * 127 * STEP times this is under 2^31.
TOTAL = 1040
MAX_COLUMNS = 1 << 16  # Making them odd takes two from that total for each step.
# A group's share is its largest magnitude in units of 1 / SHARES of its token's.
SHARES, LEAST_TOP = 4096, 2.0**-100
# A row's largest block scale in 8.8 fixed point, such that the doubled code 12 gives 127.
TOP_SCALE = 2709


class Int8Weight(NamedTuple):
    """An NVFP4Tensor with its `row_steps`. The kernels decode it to INT8 a tile at a time."""

    code_tiles: Tensor
    scale_tiles: Tensor
    row_steps: Tensor
    global_scale: Tensor
    shape: tuple[int, int]


def group_steps(k: int) -> int:
    """Changing the accumulator's scale costs an H100 half as much as a step's products. Wide layers
    therefore take long groups, and narrow ones keep enough groups to set an outlier apart."""
    return 4 if k >= 3072 else 2 if k >= 1536 else 1


def row_steps(weight: NVFP4Tensor) -> Tensor:
    """FP32 [N, 1]. An INT8 weight of 1 stands for `128 * step / global_scale`."""
    raw = F.pad(weight.scales.view(torch.uint8), (0, 1), value=1)
    tops = raw.amax(1, keepdim=True).view(torch.float8_e4m3fn).float()
    return tops / tops.new_full((), TOP_SCALE)


def int8_weight_torch(weight: NVFP4Tensor) -> Tensor:
    # Without its last four bits, the product of this with an E4M3 number is exact.
    inverse = (row_steps(weight).reciprocal().view(torch.int32) & -16).view(torch.float32)
    fixed = (weight.scales.float() * inverse).round().repeat_interleave(16, 1)
    codes = unpack_e2m1(weight.packed)
    return (codes.abs() * fixed / 128 + 0.5).floor() * codes.sign()


def int8_inputs_torch(x: Tensor) -> tuple[Tensor, Tensor]:
    """For x [M, K]: each INT8 number times its multiple, and the units [M, 1]. A row that holds
    an infinity or NaN has the unit NaN."""
    steps = F.pad(x.float(), (0, -x.shape[1] % STEP)).unflatten(1, (-1, STEP))
    count, run = steps.shape[1], group_steps(x.shape[1])
    tops = F.pad(steps.abs().amax(2), (0, -count % run)).unflatten(1, (-1, run)).amax(2)
    tops, budget = tops.repeat_interleave(run, 1)[:, :count], TOTAL - 2 * count
    top = tops.amax(1, keepdim=True).clamp(min=LEAST_TOP)
    shares = (tops * (SHARES / top)).nan_to_num(0).long() + 1
    # With this floor no multiple passes 257, so that times an INT8 number it fits 16 bits.
    total = shares.sum(1, keepdim=True).clamp(min=16 * budget)
    multiples = ((shares * budget + total - 1) // total | 1)[..., None]
    units = top * (total / top.new_full((), SHARES * 127 * budget)) + (top - top)
    rounded = (steps.double() * (multiples * units[..., None]).reciprocal()).round().float()
    return (rounded * multiples).flatten(1)[:, : x.shape[1]], units


def int8_matmul_torch(x: Tensor, weight: NVFP4Tensor, bias: Tensor | None = None) -> Tensor:
    rows, units = int8_inputs_torch(x.reshape(-1, x.shape[-1]))
    y = (rows.double() @ int8_weight_torch(weight).double().T).float() * units
    y = y * (128 / weight.global_scale).flatten() * row_steps(weight).T
    return (y if bias is None else y + bias.float()).to(x.dtype).view(*x.shape[:-1], y.shape[1])
