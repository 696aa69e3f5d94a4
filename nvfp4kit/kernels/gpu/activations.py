"""Activations, alone or times `up` as in a GLU. Each step rounds where torch's separate ops do."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from nvfp4kit.kernels.gpu.launch import await_inputs, ceil_div, launch


@triton.jit
def _kernel(
    Gate: tl.tensor, Up: tl.tensor, Y: tl.tensor, width: tl.tensor, gate_stride: tl.tensor,
    up_stride: tl.tensor, NAME: tl.constexpr, BLOCK: tl.constexpr, ARCH: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(width, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    columns = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(ARCH)
    x = tl.load(Gate + row * gate_stride + columns, columns < width).to(tl.float32)
    up = None if Up is None else tl.load(Up + row * up_stride + columns, columns < width)
    if NAME == "gelu":
        y = x * 0.5 * (1.0 + tl.erf(x * 0.7071067811865476))
    elif NAME == "gelu_tanh":
        y = x * 0.5 * (1.0 + libdevice.tanh(tl.fma(x * x * x, 0.044715, x) * 0.7978845608028654))
    else:
        y = (x if NAME == "silu" else 1.0) / (1.0 + tl.exp(-x))
    y = y.to(Y.dtype.element_ty)
    tl.store(Y + row * width + columns, y if Up is None else y * up, columns < width)


def activation(x: Tensor, up: Tensor | None, name: str) -> Tensor:
    (rows, width), y = x.shape, x.new_empty(x.shape)
    launch(
        _kernel, (rows * ceil_div(width, 1024),), x.device,
        x, up, y, width, x.stride(0), 0 if up is None else up.stride(0), NAME=name, BLOCK=1024,
    )  # fmt: skip
    return y
