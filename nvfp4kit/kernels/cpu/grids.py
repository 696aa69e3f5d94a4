"""Rounding to the grids of nvfp4kit.formats.grids, for use inside kernels."""

import math

from nvfp4kit.formats import grids
from nvfp4kit.kernels.cpu import simd
from nvfp4kit.kernels.cpu.threads import helper

E2M1, E4M3 = tuple(grids.E2M1), tuple(grids.E4M3)


@helper
def nearest(u: simd.Vector, least_normal: float, magic: float) -> simd.Vector:
    power = simd.maximum(simd.vector(least_normal), simd.keep_bits(u, 0x7F800000))
    return simd.fma(power, -magic, simd.fma(power, magic, u))


@helper
def snap_size(u: simd.Vector, grid: tuple) -> simd.Vector:
    """`snap` for u >= 0."""
    return nearest(simd.minimum(u, grid[0]), grid[1], grid[2])


@helper
def snap(u: simd.Vector, grid: tuple) -> simd.Vector:
    return snap_size(simd.maximum(u, -grid[0]), grid)


@helper
def to_grid(x: simd.Vector, scale: simd.Vector, grid: tuple) -> simd.Vector:
    return snap(x / simd.where_less(0.0, scale, scale, math.inf), grid)


@helper
def block_scale(block: simd.Vector) -> simd.Vector:
    """In every lane, the E4M3 number that maps the block's largest element to 6."""
    return snap_size(simd.vector(simd.lane_max(simd.absolute(block))) / E2M1[0], E4M3)
