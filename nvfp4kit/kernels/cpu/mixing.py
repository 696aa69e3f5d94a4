"""LayerNorm of x + x transposed, a band of 16 rows at a time.

The band's 16 columns are gathered and turned into rows in scratch memory, where the sum stays.
Rows are short here, so four go through each step together, and none waits on its own additions.
"""

from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core import cgutils
from torch import Tensor

from nvfp4kit.kernels.cpu import lanes, simd
from nvfp4kit.kernels.cpu.dense import next_columns
from nvfp4kit.kernels.cpu.lanes import F32, FP32, I32, I64, LANES, Builder, Value
from nvfp4kit.kernels.cpu.memory import output
from nvfp4kit.kernels.cpu.threads import KINDS, Kernel, itemsize, release, scratch, share

TOGETHER = 4
# An output of this size will not stay in the caches anyway.
STREAMED_BYTES = 8 << 20
_F64 = ir.DoubleType()


@simd.primitive(types.void)
def _turn(b: Builder, target: Value, pitch: Value, tile: Value) -> None:
    """Write the columns of 16 x 16 floats as rows."""
    for half in range(2):
        rows = [lanes.offset(b, tile, 64 * row + 32 * half) for row in range(LANES)]
        for index, column in enumerate(next_columns(b, rows, FP32), 8 * half):
            lanes.write(b, b.add(target, b.mul(pitch, I64(index))), column)


class _Rows:
    """Emits the steps for up to TOGETHER turned rows. The last one stands in for any missing.

    A row's last vector runs on into the next row, as far as the `count` rows that remain.
    """

    def __init__(
        self, b: Builder, band: Value, pitch: Value, count: Value, length: Value, kind: int
    ) -> None:
        self.b, self.length, self.kind, self.size = b, length, I64(kind), itemsize(kind)
        self.rows = [lanes.smaller(b, I64(row), b.sub(count, I64(1))) for row in range(TOGETHER)]
        self.lines = [b.add(band, b.mul(row, pitch)) for row in self.rows]
        self.stride, self.end = b.mul(length, I64(self.size)), b.mul(count, length)
        self.last = b.and_(b.sub(length, I64(1)), I64(-LANES))

    def _places(
        self, base: Value, at: Value, last: bool
    ) -> list[tuple[Value, Value, Value, Value]]:
        """For each row, the arguments of a load or a store."""
        b = self.b
        starts = [b.add(b.mul(row, self.length), at) for row in self.rows]
        return [(base, s, self.end if last else b.add(s, I64(LANES)), self.kind) for s in starts]

    def _held(self, at: Value) -> list[Value]:
        return [simd.get(self.b, line, at) for line in self.lines]

    def _means(self, step: Callable[[Value, bool, list[Value]], list[Value]]) -> list[Value]:
        """Each row's FP64 mean of what `step(at, last, totals)` adds to its total."""
        b = self.b
        cells = [cgutils.alloca_once_value(b, lanes.floats(0.0)) for _ in self.rows]
        with cgutils.for_range_slice(b, I64(0), self.last, I64(LANES)) as (at, _):
            for cell, total in zip(cells, step(at, False, [*map(b.load, cells)]), strict=True):
                b.store(total, cell)
        totals, means = [*map(b.load, cells)], []
        left = lanes.splat(b, b.sitofp(b.sub(self.length, self.last), F32))
        for before, after in zip(totals, step(self.last, True, totals), strict=True):
            total = simd.lane_sum(b, simd.where_less(b, simd.counting(b), left, after, before))
            means.append(b.fdiv(b.fpext(total, _F64), b.sitofp(self.length, _F64)))
        return means

    def add(self, x: Value) -> list[Value]:
        """Add the rows of x, ask for those of the next band, and give the means."""
        b = self.b

        def step(at: Value, last: bool, totals: list[Value]) -> list[Value]:
            ahead = b.add(b.mul(self.stride, I64(LANES)), b.mul(at, I64(TOGETHER * self.size)))
            for line in range(self.size):
                lanes.prefetch(b, b.add(x, ahead), 64 * line)
            given = [lanes.load(b, *p, lanes.floats(0.0)) for p in self._places(x, at, last)]
            sums = [lanes.rounded_to(b, s, self.kind) for s in map(b.fadd, given, self._held(at))]
            for line, value in zip(self.lines, sums, strict=True):
                simd.put(b, line, at, value)
            return [*map(b.fadd, totals, sums)]

        return [lanes.splat(b, b.fptrunc(mean, F32)) for mean in self._means(step)]

    def factors(self, means: list[Value], eps: Value, columns: Value) -> list[Value]:
        """1 / deviation. Meanwhile ask for a part of the next band's `columns`."""
        b, factors = self.b, []

        def step(at: Value, _: bool, totals: list[Value]) -> list[Value]:
            for row in range(LANES // TOGETHER):
                ahead = b.add(b.udiv(at, I64(TOGETHER)), I64(row))
                lanes.prefetch(b, b.add(columns, b.mul(ahead, self.stride)), 0)
            centered = map(b.fsub, self._held(at), means)
            return [lanes.fma(b, c, c, total) for c, total in zip(centered, totals, strict=True)]

        for variance in self._means(step):
            raised = b.fadd(variance, b.fpext(b.extract_element(eps, I32(0)), _F64))
            factor = b.fdiv(_F64(1.0), lanes.call(b, "llvm.sqrt.f64", _F64, raised))
            factors.append(lanes.splat(b, b.fptrunc(factor, F32)))
        return factors

    def write(
        self, y: Value, means: list[Value], factors: list[Value], weight: Value, bias: Value
    ) -> None:
        b = self.b

        def step(at: Value, last: bool) -> None:
            affine = simd.get(b, weight, at), simd.get(b, bias, at)
            normed = [*map(b.fmul, map(b.fsub, self._held(at), means), factors)]
            for place, value in zip(self._places(y, at, last), normed, strict=True):
                lanes.store(b, *place, lanes.fma(b, value, *affine))

        step(self.last, True)  # First, so that what runs on into the next row is overwritten.
        with cgutils.for_range_slice(b, I64(0), self.last, I64(LANES)) as (at, _):
            step(at, False)


@simd.primitive(types.void)
def _normalize(
    b: Builder, band: Value, pitch: Value, x: Value, y: Value, columns: Value, count: Value,
    length: Value, kind: Value, weight: Value, bias: Value, eps: Value,
) -> None:  # fmt: skip
    def emit(known: int) -> None:
        rows = _Rows(b, band, pitch, count, length, known)
        means = rows.add(x)
        rows.write(y, means, rows.factors(means, eps, columns), weight, bias)

    lanes.for_each_kind(b, kind, emit)


@Kernel
def _mixed_rows(
    task: int, tasks: int, x: int, y: int, batch: int, length: int, kind: int, gamma: int,
    gamma_kind: int, beta: int, beta_kind: int, eps: float,
) -> int:  # fmt: skip
    size, bands = itemsize(kind), -(-length // LANES)
    stride, pitch = length * size, (bands + 1 | 1) * LANES * 4
    owner, band = scratch((2 * LANES + TOGETHER + 3) * pitch // 4)
    strip, weight = band + LANES * pitch, band + 2 * LANES * pitch
    bias, staged = weight + pitch, weight + 2 * pitch
    for at in range(0, length, LANES):
        simd.put(weight, at, simd.load(gamma, at, length, gamma_kind, 0.0))
        simd.put(bias, at, simd.load(beta, at, length, beta_kind, 0.0))
    for row in range(length, bands * LANES):
        simd.put(strip, row * LANES, 0.0)
    streamed = batch * length * stride >= STREAMED_BYTES
    first, last = share(task, tasks, batch * bands)
    for job in range(first, last):
        square, top = job // bands * length * stride, job % bands * LANES
        for row in range(length):
            value = simd.load(x + square, row * length + top, length * length, kind, 0.0)
            simd.put(strip, row * LANES, value)
        for at in range(0, length, LANES):
            _turn(band + at * 4, pitch, strip + at * LANES * 4)
        height, columns = min(LANES, length - top), x + square + (top + 2 * LANES) * size - 1
        for row in range(0, height, TOGETHER):
            skip, count = square + (top + row) * stride, height - row
            _normalize(
                band + row * pitch, pitch, x + skip, staged if streamed else y + skip,
                columns + row * bands * stride, count, length, kind, weight, bias, eps,
            )  # fmt: skip
            if streamed:
                simd.stream(y + skip, staged, min(count, TOGETHER) * stride)
    simd.fence()
    release(owner)
    return 1


def token_mixing(x: Tensor, gamma: Tensor, beta: Tensor, eps: float) -> Tensor:
    x, gamma, beta = x.contiguous(), gamma.contiguous(), beta.contiguous()
    y = output(x, x.shape)
    _mixed_rows(
        x.numel(), x.data_ptr(), y.data_ptr(), len(x), x.shape[1], KINDS[x.dtype],
        gamma.data_ptr(), KINDS[gamma.dtype], beta.data_ptr(), KINDS[beta.dtype], eps,
    )  # fmt: skip
    return y
