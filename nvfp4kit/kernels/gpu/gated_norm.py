"""The gated RMSNorm. Each row of a tile is one group."""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nvfp4kit.kernels.dense import SplitSum
from nvfp4kit.kernels.gpu.activations import activate
from nvfp4kit.kernels.gpu.launch import await_inputs, launch
from nvfp4kit.kernels.gpu.norms import inverse_rms, tile_indices
from nvfp4kit.kernels.gpu.rows import request
from nvfp4kit.kernels.gpu.scan import columns_of, rows_of
from nvfp4kit.kernels.gpu.split_k import touch_scale
from nvfp4kit.kernels.sizes import ceil_div, power_of_two


@gluon.jit(do_not_specialize=["count"])
def _kernel(
    X: gl.tensor, gate: gl.tuple, Weight: gl.tensor, Y: gl.tensor, count: gl.tensor,
    groups: gl.tensor, period: gl.tensor, eps: gl.tensor, PARTS: gl.constexpr, NAME: gl.constexpr,
    GATE_FIRST: gl.constexpr, LENGTH: gl.constexpr, ROWS: gl.constexpr, BLOCK: gl.constexpr,
    ARCH: gl.constexpr,
) -> None:  # fmt: skip
    rows, columns = tile_indices(ROWS, BLOCK, gl.float32)
    rows, columns = gl.program_id(0) * ROWS + rows, columns[None, :]
    at, live = rows.to(gl.int64) * LENGTH + columns, (rows < count) & (columns < LENGTH)
    touch_scale(gate[0][2])
    if gl.program_id(0) == 0:
        request(Weight, period * LENGTH, ARCH)
    await_inputs(ARCH)
    x = gl.load(X + at, live, 0.0).to(gl.float32)
    weight = gl.load(Weight + rows % period * LENGTH + columns, live, 0.0).to(gl.float32)
    factor = columns_of(
        gate, rows // groups, rows % groups * LENGTH + columns, live, PARTS, Y.dtype.element_ty
    )
    factor = activate(factor.to(gl.float32), NAME)
    x = x * factor if GATE_FIRST else x
    y = x * inverse_rms(x, gl.to_tensor(LENGTH), (None, eps)) * weight
    gl.store(Y + at, (y if GATE_FIRST else y * factor).to(Y.dtype.element_ty), live)


def normalize(
    x: Tensor, gate: Tensor | SplitSum, weight: Tensor, eps: float, group: int, name: str,
    gate_first: bool,
) -> Tensor:  # fmt: skip
    y, count, block = torch.empty_like(x), x.numel() // group, power_of_two(group)
    rows, (gates, parts) = max(512 // block, 1), rows_of(gate)
    launch(
        _kernel, (ceil_div(count, rows),), x.device,
        x, gates, weight, y, count, x.shape[1] // group, len(weight) // group, eps,
        PARTS=parts, NAME=name, GATE_FIRST=gate_first, LENGTH=group, ROWS=rows, BLOCK=block,
        num_warps=min(max(block // 256, 4), 16),
    )  # fmt: skip
    return y
