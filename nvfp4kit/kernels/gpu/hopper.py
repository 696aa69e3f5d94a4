"""What the Gluon kernels share: TMA descriptors, and shared-memory rings with mbarriers."""

from functools import cache

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

# Triton 3.9 has only the first name, and 3.6 only the second.
load_tile = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
load_rows = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
sync = getattr(gl, "barrier", None) or gl.thread_barrier


@cache
def _layout(itemsize: int, rank: int, swizzled: bool) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(
        swizzle_byte_width=128 * swizzled, element_bitwidth=8 * itemsize, rank=rank
    )


class _Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """The launchers have made these checks already, and they are slow beside a small kernel."""


def describe(x: Tensor, box: list[int], swizzled: bool = False) -> TensorDescriptor:
    """For TMA loads of `box` from x, whose rows start on 16-byte boundaries. 16-bit and FP8 tiles
    are always swizzled against bank conflicts."""
    shape, strides = list(x.shape), list(x.stride())
    if 1 in shape:  # torch keeps any stride for such an axis, but TMA checks them all.
        strides[:-1] = [
            16 if size == 1 else s for s, size in zip(strides[:-1], shape, strict=False)
        ]
    return _Descriptor(
        x, shape, strides, box, _layout(x.itemsize, len(box), swizzled or x.itemsize <= 2)
    )


@gluon.jit
def threads() -> gl.tensor:
    W: gl.constexpr = gl.num_warps()
    return gl.arange(0, 32 * W, gl.BlockedLayout([1], [32], [W], [0]))


@gluon.jit
def barriers(SLOTS: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    made = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(made.index(slot), count=ARRIVALS)
    hopper.fence_async_shared()
    return made


@gluon.jit
def advance(slot: gl.tensor, phase: gl.tensor, ring: gl.shared_memory_descriptor) -> tuple:
    """The next slot of a ring. A barrier's phase flips with each lap."""
    last = slot == ring.shape[0] - 1
    return gl.where(last, 0, slot + 1), phase ^ last


@gluon.jit
def previous(slot: gl.tensor, ring: gl.shared_memory_descriptor) -> gl.tensor:
    return gl.where(slot == 0, ring.shape[0], slot) - 1


@gluon.jit
def seen_as(
    tile: gl.shared_memory_descriptor, WIDTH: gl.constexpr, RUN: gl.constexpr, PHASES: gl.constexpr
) -> gl.shared_memory_descriptor:
    """As rows of WIDTH words. In row r, run i of RUN words reads as run i ^ (r mod PHASES)."""
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(RUN, 1, PHASES, [1, 0])
    return tile._reinterpret(gl.int32, [tile.numel // WIDTH, WIDTH], LAYOUT)


@gluon.jit
def tile_of(ring: gl.shared_memory_descriptor, stage: gl.tensor) -> gl.shared_memory_descriptor:
    tile = ring.index(stage)
    return (
        tile.reshape([tile.shape[0] * tile.shape[1], tile.shape[2]])
        if len(tile.shape) == 3
        else tile
    )
