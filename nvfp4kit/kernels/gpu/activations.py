"""Activations, alone or times `up` as in a GLU. Each step rounds where torch's separate ops do."""

from dataclasses import dataclass
from functools import cache

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from nvfp4kit.kernels.dense import SplitSum
from nvfp4kit.kernels.gpu.launch import await_inputs, launch
from nvfp4kit.kernels.gpu.split_k import operand, read, touch_scale
from nvfp4kit.kernels.moe import Gate
from nvfp4kit.kernels.sizes import ceil_div


@dataclass(frozen=True, eq=False)
class _GateConstants:
    NAME: tl.constexpr
    GLU: tl.constexpr
    LIMIT: tl.constexpr
    ALPHA: tl.constexpr
    SHIFT: tl.constexpr


@cache
def gate_constants(gate: Gate) -> _GateConstants:
    return _GateConstants(*map(tl.constexpr, gate))


@triton.jit
def activate(gate: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    x = gate.to(tl.float32)
    if NAME == "gelu":
        y = x * 0.5 * (1.0 + tl.erf(x * 0.7071067811865476))
    elif NAME == "gelu_tanh":
        y = x * 0.5 * (1.0 + libdevice.tanh(tl.fma(x * x * x, 0.044715, x) * 0.7978845608028654))
    elif NAME == "relu2":
        y = tl.where(x < 0, 0.0, x * x)
    elif NAME == "softplus" or NAME == "sqrt_softplus":
        y = tl.maximum(x, 0.0) + libdevice.log1p(tl.exp(-tl.abs(x)))
        y = y if NAME == "softplus" else tl.sqrt_rn(y)
    else:
        y = (x if NAME == "silu" else 1.0) / (1.0 + tl.exp(-x))
    return y.to(gate.dtype)


@triton.jit
def _kernel(
    gate: tl.tuple, up: tl.tuple, Y: tl.tensor, width: tl.tensor, gate_stride: tl.tensor,
    up_stride: tl.tensor, NAME: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(width, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    columns = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    touch_scale(gate[2])
    await_inputs(ARCH)
    live = columns < width
    y = activate(
        read(gate, row * gate_stride + columns, columns, live, PARTS, Y.dtype.element_ty), NAME
    )
    if up_stride is not None:
        y *= read(up, row * up_stride + columns, columns, live, PARTS, Y.dtype.element_ty)
    tl.store(Y + row * width + columns, y, live)


def activation(x: Tensor | SplitSum, up: Tensor | SplitSum | None, name: str) -> Tensor:
    (gates, parts), (ups, _) = operand(x), operand(x if up is None else up)
    (rows, width), y = x.shape, gates[0].new_empty(x.shape, dtype=x.dtype)
    block = 512 if parts else 1024
    launch(
        _kernel, (rows * ceil_div(width, block),), y.device,
        gates, ups, y, width, gates[0].stride(-2), None if up is None else ups[0].stride(-2),
        NAME=name, PARTS=parts, BLOCK=block,
    )  # fmt: skip
    return y
