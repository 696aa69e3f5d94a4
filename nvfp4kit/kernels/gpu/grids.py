"""Rounding to the grids of nvfp4kit.formats.grids, for use inside kernels."""

import triton
import triton.language as tl

from nvfp4kit.formats import grids

_E2M1, _E4M3 = tl.constexpr(grids.E2M1), tl.constexpr(grids.E4M3)


@triton.jit
def snap(u: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    """To E4M3, or else to E2M1."""
    return snap_to(u, _E4M3 if FP8 else _E2M1)


@triton.jit
def snap_to(u: tl.tensor, GRID: tl.constexpr) -> tl.tensor:
    """NaN stays NaN."""
    u = tl.clamp(u, -GRID.top, GRID.top, tl.PropagateNan.ALL)
    power = (u.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    power = tl.maximum(power, GRID.least_normal)
    return tl.fma(power, -GRID.magic, tl.fma(power, GRID.magic, u))


@triton.jit
def scale_byte(largest: tl.tensor) -> tl.tensor:
    """The E4M3 byte nearest to largest / 6, ties to even, before it is held to a valid range."""
    bits = tl.div_rn(largest, 6.0).to(tl.int32, bitcast=True)
    return ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)


@triton.jit
def scale_value(byte: tl.tensor) -> tl.tensor:
    return (byte + (120 << 3) << 20).to(tl.float32, bitcast=True)


@triton.jit
def to_grid(x: tl.tensor, scale: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    return snap(tl.div_rn(x, tl.where(scale > 0, scale, float("inf"))), FP8)


@triton.jit
def block_scale(blocks: tl.tensor) -> tl.tensor:
    """The E4M3 number that maps the largest element along the last axis to 6."""
    return snap(tl.div_rn(tl.max(tl.abs(blocks), -1, keep_dims=True), 6.0), True)
