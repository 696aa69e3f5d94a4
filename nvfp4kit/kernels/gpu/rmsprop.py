"""Distillation's optimizer step for E2M1 codes, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from nvfp4kit.formats.grids import E2M1
from nvfp4kit.kernels import rmsprop
from nvfp4kit.kernels.gpu.grids import snap_to
from nvfp4kit.kernels.gpu.launch import await_inputs, launch
from nvfp4kit.kernels.sizes import ceil_div

DECAY, EPSILON = tl.constexpr(rmsprop.DECAY), tl.constexpr(rmsprop.EPSILON)
STEPS, LIMIT = tl.constexpr(rmsprop.LATENT_STEPS), tl.constexpr(rmsprop.LATENT_LIMIT)
MOST_FACTOR, BLOCKS = tl.constexpr(rmsprop.MOST_FACTOR), tl.constexpr(128)


@triton.jit(do_not_specialize=["count"])
def _step(
    Latent: tl.tensor, Square: tl.tensor, Weight: tl.tensor, Gradient: tl.tensor, Scales: tl.tensor,
    Dither: tl.tensor, rate: tl.tensor, typical: tl.tensor, count: tl.tensor, GRID: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:  # fmt: skip
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    at, inside = block * 16 + tl.arange(0, 16)[None, :], block < count
    await_inputs(ARCH)
    gradient = tl.load(Gradient + at, inside, 0.0).to(tl.float32)
    square = tl.load(Square + block, inside, 0.0) * DECAY
    square += tl.sum(gradient * gradient, 1, keep_dims=True) * ((1 - DECAY) / 16)
    rms, scales = tl.sqrt(square) + EPSILON, tl.load(Scales + block, inside, 1.0).to(tl.float32)
    factor = tl.clamp(typical / (rms * scales + EPSILON), 1 / MOST_FACTOR, MOST_FACTOR)
    move = tl.floor(tl.load(Dither + at, inside, 0.0) - gradient * (factor / rms * (rate * STEPS)))
    latent = tl.clamp(move + tl.load(Latent + at, inside, 0).to(tl.float32), -LIMIT, LIMIT)
    weight = snap_to(latent * (1 / STEPS), GRID) * scales
    tl.debug_barrier()  # Threads that hold copies must have read them before they are replaced.
    tl.store(Square + block, square, inside)
    tl.store(Latent + at, latent.to(tl.int16), inside)
    tl.store(Weight + at, weight, inside)


def step_codes(
    latent: Tensor, square: Tensor, weight: Tensor, gradient: Tensor, scales: Tensor,
    dither: Tensor, rate: float, typical: float,
) -> None:  # fmt: skip
    launch(
        _step, (ceil_div(square.numel(), BLOCKS.value),), latent.device, latent, square, weight,
        gradient.contiguous(), scales, dither, float(rate), float(typical), square.numel(),
        GRID=tl.constexpr(E2M1),
    )  # fmt: skip
