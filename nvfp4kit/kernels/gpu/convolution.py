"""The short causal convolution, in tiles of tokens and channels."""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nvfp4kit.kernels.convolution import window_of
from nvfp4kit.kernels.dense import SplitSum
from nvfp4kit.kernels.gpu.activations import activate
from nvfp4kit.kernels.gpu.launch import await_inputs, launch
from nvfp4kit.kernels.gpu.rows import request
from nvfp4kit.kernels.gpu.scan import columns_of, rows_of, run_of
from nvfp4kit.kernels.gpu.split_k import touch_scale
from nvfp4kit.kernels.scan import Runs
from nvfp4kit.kernels.sizes import ceil_div, power_of_two


@gluon.jit
def _inputs(
    x: gl.tuple, States: gl.tensor, place: gl.tuple, tokens: gl.tensor, live: gl.tensor,
    PARTS: gl.constexpr, DTYPE: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Tokens before the run's first are in the state that ends at row `past`, or else zeros."""
    first, past, columns, channels = place
    own = columns_of(x, tokens, columns, live & (tokens >= first), PARTS, DTYPE)
    before = gl.zeros_like(own)
    if States is not None:
        at = (past + tokens - first) * channels + columns
        before = gl.load(States + at, live & (tokens < first) & (past > 0), 0.0)
    return gl.where(tokens >= first, own, before)


@gluon.jit(do_not_specialize=["length", "lanes"])
def _kernel(
    x: gl.tuple, Weight: gl.tensor, Bias: gl.tensor, Y: gl.tensor, States: gl.tensor,
    Table: gl.tensor, length: gl.tensor, lanes: gl.tensor, channels: gl.tensor, PARTS: gl.constexpr,
    NAME: gl.constexpr, TAPS: gl.constexpr, DILATION: gl.constexpr, TOKENS: gl.constexpr,
    BLOCK: gl.constexpr, ARCH: gl.constexpr,
) -> None:  # fmt: skip
    """`lanes` programs take a run's tiles in turn. Only the first tile reaches into the state."""
    DTYPE: gl.constexpr = Y.dtype.element_ty
    WINDOW: gl.constexpr = (TAPS - 1) * DILATION + 1
    LAYOUT: gl.constexpr = gl.BlockedLayout([TOKENS // 4, BLOCK // 32], [1, 32], [4, 1], [1, 0])
    index, lane, left = (
        gl.program_id(0) // lanes,
        gl.program_id(0) % lanes,
        gl.program_id(1) * BLOCK,
    )
    columns = left + gl.arange(0, BLOCK, gl.SliceLayout(0, LAYOUT))[None, :]
    offsets = gl.arange(0, TOKENS, gl.SliceLayout(1, LAYOUT))[:, None]
    if gl.program_id(0) == 0:
        touch_scale(x[0][2])
        width = gl.minimum(channels - left, BLOCK)
        for tap in gl.static_range(TAPS):
            request(Weight + tap * channels + left, width, ARCH)
        if States is not None:
            slot = gl.maximum(gl.load(Table + 3, volatile=True), 0)
            for row in gl.static_range(WINDOW):
                request(States + (slot * WINDOW + row) * channels + left, width, ARCH)
    await_inputs(ARCH)
    first, end, checkpoint, read, written = run_of(Table, index, length)
    place, inside = (first, (read + 1) * WINDOW, columns, channels), columns < channels
    start = first + lane * TOKENS
    while start < end:
        tokens = start + offsets
        live, total = inside & (tokens < end), gl.zeros((TOKENS, BLOCK), gl.float32, LAYOUT)
        if Bias is not None:
            total += gl.load(Bias + columns, inside, 0.0).to(gl.float32)
        for tap in gl.static_range(TAPS):
            value = _inputs(
                x, States, place, tokens - (TAPS - 1 - tap) * DILATION, live, PARTS, DTYPE
            )
            weight = gl.load(Weight + tap * channels + columns, inside, 0.0)
            total = gl.fma(value.to(gl.float32), weight.to(gl.float32), total)
        total = total if NAME is None else activate(total, NAME)
        gl.store(Y + tokens.to(gl.int64) * channels + columns, total, live)
        start += lanes * TOKENS
    if States is not None and (lane == 0) & (checkpoint > first):
        live = inside & (offsets < WINDOW)
        last = _inputs(x, States, place, checkpoint - WINDOW + offsets, live, PARTS, DTYPE)
        gl.thread_barrier()
        gl.store(States + (written * WINDOW + offsets) * channels + columns, last, live)


def convolve(
    x: Tensor | SplitSum, weight: Tensor, bias: Tensor | None, name: str | None, dilation: int,
    count: int, states: Tensor | None, runs: Runs | None,
) -> Tensor:  # fmt: skip
    (taps, channels), (source, parts) = weight.shape, rows_of(x)
    y = weight.new_empty((x.shape[0], channels), dtype=x.dtype)
    longest = runs.longest if runs else len(y) // count
    tokens = max(power_of_two(window_of(taps, dilation)), 4 if longest <= 8 else 8)
    lanes = min(ceil_div(longest, tokens), max(128 // count, 8))
    block = 64 if len(y) <= 16 else 256
    launch(
        _kernel, (count * lanes, ceil_div(channels, block)), y.device,
        source, weight, bias, y, states, runs and runs.table, longest, lanes, channels,
        PARTS=parts, NAME=name, TAPS=taps, DILATION=dilation, TOKENS=tokens, BLOCK=block,
    )  # fmt: skip
    return y
