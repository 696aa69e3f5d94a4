"""Dense a @ b, batched. There is no split-K, so a row's sum has one order whatever the tile.

Like the packed matmul it computes the transposed product: the tile of b is always at least 64
wide, so one kind of tensor-core instruction serves every row count.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nvfp4kit.kernels.gpu.launch import await_inputs, card, ceil_div, drain_tensor_cores, launch
from nvfp4kit.kernels.gpu.tiles import dense_tile


@triton.jit
def _widen(raw: tl.tensor) -> tl.tensor:
    """E4M3 bytes to FP16 numbers, each 1 / 256 of its value. Triton's own E4M3 needs sm_89."""
    bits = raw.to(tl.uint16)
    return ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.uint16).to(tl.float16, bitcast=True)


@triton.jit(do_not_specialize=["M"])
def _kernel(
    A: tl.tensor, B: tl.tensor, Scales: tl.tensor, Bias: tl.tensor, Y: tl.tensor, M: tl.tensor,
    N: tl.tensor, K: tl.tensor, a_strides: tl.tuple, b_strides: tl.tuple, DRAIN: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    tiles_m, tiles_n = tl.cdiv(M, BM), tl.cdiv(N, BN)
    batch = (tl.program_id(0) // (tiles_m * tiles_n)).to(tl.int64)
    tile = tl.program_id(0) % (tiles_m * tiles_n)
    band, inside = tile // (16 * tiles_n) * 16, tile % (16 * tiles_n)
    height = tl.minimum(tiles_m - band, 16)
    rows = (band + inside % height).to(tl.int64) * BM + tl.arange(0, BM)[None, :]
    columns = (inside // height).to(tl.int64) * BN + tl.arange(0, BN)[:, None]
    inner = tl.arange(0, BK)
    a = A + batch * a_strides[0] + rows * a_strides[1] + inner.to(tl.int64)[:, None] * a_strides[2]
    b = B + batch * b_strides[0] + columns * b_strides[2]
    b += inner.to(tl.int64)[None, :] * b_strides[1]
    await_inputs(ARCH)
    total = tl.zeros((BN, BM), tl.float32)
    for start in range(0, K, BK):
        left = tl.load(a, mask=(rows < M) & (inner[:, None] < K - start), other=0.0)
        right = tl.load(b, mask=(columns < N) & (inner[None, :] < K - start), other=0)
        if Scales is not None:
            right = _widen(right).to(left.dtype)
        total = tl.dot(right, left, total, input_precision="ieee")
        if DRAIN:
            drain_tensor_cores(ARCH)
        a += tl.cast(a_strides[2], tl.int64) * BK
        b += tl.cast(b_strides[1], tl.int64) * BK
    if Scales is not None:
        total *= tl.load(Scales + columns, mask=columns < N) * 256
    if Bias is not None:
        total += tl.load(Bias + columns, mask=columns < N, other=0.0).to(tl.float32)
    tl.store(Y + (batch * M + rows) * N + columns, total, mask=(rows < M) & (columns < N))


def _streams(x: Tensor) -> bool:
    """Whether tiles of x go straight to shared memory, or pass through registers on the way."""
    return x.data_ptr() % 16 == 0 and [s for s in x.stride() if s % 16] == [1]


def matmul(a: Tensor, b: Tensor, bias: Tensor | None, scales: Tensor | None = None) -> Tensor:
    """With FP32 `scales` for its columns, b holds the bytes of E4M3 numbers."""
    (batch, m, k), n = a.shape, b.shape[2]
    tile, depth = dense_tile(m, n, a.dtype == torch.float32, card(a.device))
    y = a.new_empty(batch, m, n)
    launch(
        _kernel, (batch * ceil_div(m, tile.rows) * ceil_div(n, tile.columns),), a.device,
        a, b, scales, bias, y, m, n, k, a.stride(), b.stride(),
        DRAIN=scales is not None or not (_streams(a) and _streams(b) and k % 16 == 0),
        BM=tile.rows, BN=tile.columns, BK=depth, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return y
