"""What a tile of the grouped GEMM does before and after its sum over K, on any card.

Kernels take three tuples:

plan     Choices, Order, Tiles, repeats, experts
vectors  Scales, rows for each scale, Bias, rows in each of its parts, its three strides
output   Y, routing Weights, tokens, top_k

A tile is one pair. With `Tiles`, it is a run of one expert's pairs in `Order`.
"""

import triton
import triton.language as tl

from nvfp4kit.kernels.gpu.activations import activate


@triton.jit
def locate(plan: tl.tuple, tile: tl.tensor) -> tuple:
    """A tile's expert, the place of its first pair, and how many pairs it has."""
    if plan[2] is None:
        expert = tl.minimum(tl.maximum(tl.load(plan[0] + tile), 0), plan[4] - 1)
        return expert.to(tl.int32), tile, tile * 0 + 1
    else:
        entry = plan[2] + 3 * tile
        return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)


@triton.jit
def pairs_at(plan: tl.tuple, first: tl.tensor, count: tl.tensor, places: tl.tensor) -> tl.tensor:
    if plan[1] is None:
        return (first + places * 0).to(tl.int64)
    else:
        return tl.load(plan[1] + first + places, places < count, 0).to(tl.int64)


@triton.jit
def weight_rows(
    places: tl.tensor, tile: tl.tensor, n: tl.tensor, SIZE: tl.constexpr, GLU: tl.constexpr
) -> tl.tensor:  # fmt: skip
    """Which of a weight's n rows, or row groups, a tile has at `places`. For a GLU it has gate rows
    above the up rows of the same outputs."""
    HALF: tl.constexpr = SIZE // 2 if GLU else SIZE
    width = n // 2 if GLU else n
    return tl.minimum(tile * HALF + places % HALF, width - 1) + places // HALF * width


@triton.jit
def scale_and_bias(
    vectors: tl.tuple, expert: tl.tensor, rows: tl.tensor, N: tl.tensor, NVFP4: tl.constexpr
) -> tuple:  # fmt: skip
    scale, bias, expert = 1.0, -0.0, expert.to(tl.int64)
    if vectors[0] is not None:
        scale = tl.load(vectors[0] + expert * (N // vectors[1]) + rows // vectors[1])
        # Decoded NVFP4 tiles hold code * scale / 128.
        scale = tl.div_rn(128.0, scale) if NVFP4 else scale.to(tl.float32)
    if vectors[2] is not None:
        at = rows // vectors[3] * vectors[5] + rows % vectors[3] * vectors[6]
        bias = tl.load(vectors[2] + expert * vectors[4] + at).to(tl.float32)
    return scale, bias


@triton.jit
def gated(y: tl.tensor, up: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """A `Gate`, rounding wherever torch's separate ops would."""
    DTYPE: tl.constexpr = y.dtype
    if G.LIMIT != 0:
        y = tl.minimum(y.to(tl.float32), G.LIMIT, tl.PropagateNan.ALL).to(DTYPE)
        up = tl.minimum(up.to(tl.float32), G.LIMIT, tl.PropagateNan.ALL)
        up = tl.maximum(up, -G.LIMIT, tl.PropagateNan.ALL).to(DTYPE)
    if G.SHIFT != 0:
        up = (up.to(tl.float32) + G.SHIFT).to(DTYPE)
    if G.ALPHA != 0:
        y *= activate((y.to(tl.float32) * G.ALPHA).to(DTYPE), "sigmoid")
    elif G.NAME != "":
        y = activate(y, G.NAME)
    return y * up if G.GLU else y


@triton.jit
def store(
    output: tl.tuple, y: tl.tensor, pairs: tl.tensor, live: tl.tensor, columns: tl.tensor,
    width: tl.tensor,
) -> None:  # fmt: skip
    """With routing weights, Y takes the weighted FP32 outputs as [top_k, tokens, N]."""
    if output[1] is not None:
        y = y.to(tl.float32) * tl.load(output[1] + pairs, live, 0.0).to(tl.float32)
        pairs = pairs % output[3] * output[2] + pairs // output[3]
    tl.store(output[0] + pairs * width + columns, y, live & (columns < width))
