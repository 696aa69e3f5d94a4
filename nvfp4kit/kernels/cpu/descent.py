"""The inner loop of greedy coordinate descent. One pass over a row applies a move and finds the
next, with each lane keeping the best of its own columns."""

from torch import Tensor

from nvfp4kit.kernels.cpu import simd
from nvfp4kit.kernels.cpu.grids import E2M1, snap
from nvfp4kit.kernels.cpu.threads import Kernel, address, floats, release, scratch, share


@Kernel
def _panel(
    task: int, tasks: int, points: int, errors: int, scales: int, gradient: int, h: int, n: int,
    k: int, start: int, width: int, moves: int,
) -> int:  # fmt: skip
    owner, work = scratch(2 * width + 32)
    curvatures, inverses, found = work, work + 4 * width, work + 8 * width
    corner = h + (start * k + start) * 4
    for j in range(width):
        floats(curvatures, width)[j] = floats(corner + j * k * 4, width)[j]
    begin, stop = share(task, tasks, n)
    for row in range(begin, stop):
        at = row * k + start
        own, slopes = points + at * 4, gradient + row * width * 4
        steps = floats(scales + at // 4, width // 16)
        for j in range(0, width, 16):
            simd.put(inverses, j, 1.0 / (simd.get(curvatures, j) * steps[j // 16]))
        column, change = 0, 0.0
        for _ in range(moves):
            best, blocks, line = simd.vector(0.0), simd.vector(0.0), corner + column * k * 4
            for j in range(0, width, 16):
                slope, point = (
                    simd.fma(simd.get(line, j), -change, simd.get(slopes, j)),
                    simd.get(own, j),
                )
                simd.put(slopes, j, slope)
                wanted = snap(simd.fma(slope, simd.get(inverses, j), point), E2M1)
                changes = (wanted - point) * steps[j // 16]
                gain = changes * (slope + slope - changes * simd.get(curvatures, j))
                blocks = simd.where_less(best, gain, float(j), blocks)
                best = simd.maximum(best, gain)
            simd.put(found, 0, best)
            simd.put(found, 16, blocks)
            lane = floats(found, 16).argmax()
            if floats(found, 16)[lane] <= 0:
                break
            j = int(floats(found, 32)[16 + lane])
            aim = simd.fma(simd.get(slopes, j), simd.get(inverses, j), simd.get(own, j))
            simd.put(found, 0, snap(aim, E2M1))
            column, new = j + lane, floats(found, 16)[lane]
            change = (new - floats(own, width)[column]) * steps[j // 16]
            floats(own, width)[column] = new
            floats(errors + at * 4, width)[column] -= change
    release(owner)
    return 1


def descend_panel(
    points: Tensor, errors: Tensor, scales: Tensor, gradient: Tensor, h: Tensor, start: int,
    moves: int,
) -> None:  # fmt: skip
    tensors = map(address, (points, errors, scales, gradient, h))
    _panel(moves * gradient.numel(), *tensors, *points.shape, start, gradient.shape[1], moves)
