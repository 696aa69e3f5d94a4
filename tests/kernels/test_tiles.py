"""Every tile that the matmul can choose, at full size: right against FP64, and repeatable."""

import pytest
import torch

from nvfp4kit.kernels import fp8_matmul, nvfp4_matmul
from support import assert_rounded, needs_gpu, random_fp8, random_weight

pytest.importorskip("triton", reason="Triton is only published for Linux")

from nvfp4kit.bench.shapes import SHAPES, layer_shapes
from nvfp4kit.kernels.gpu import tiles

ROWS = [4096, 1024, 512, 384, 256, 192, 128, 96, 64, 33, 32, 16, 8]
# Beside the named models' layers: one part of K with few columns, and with very many.
LAYERS = [*layer_shapes("llama-3.1-8b"), *(s for name in SHAPES for s in layer_shapes(name))]
LAYERS += [(4096, 512), (12288, 4096), (131072, 1024)]


def variant(route, m, n, k):
    """What makes one compiled kernel differ from another."""
    steps = -(-k // tiles.STEP)
    parts = -(-steps // tiles.steps_per_part(n, k))
    if route == "hopper":
        return tiles.hopper_tile(m, n, steps, parts, 132), parts > 1
    return tiles.portable_tile(m, parts, route == "fp32"), parts > 1


def cases(route):
    """One problem for each variant, from the first layer above that chooses it."""
    return {variant(route, m, n, k): (m, n, k) for n, k in reversed(LAYERS) for m in reversed(ROWS)}


@pytest.mark.parametrize("route", ["hopper", "portable", "fp32"])
def test_the_cases_below_reach_every_variant(route):
    sizes = torch.randint(1, 1 << 20, (3000, 3)) >> torch.randint(3, 18, (3000, 3))
    chosen = {variant(route, m + 1, n + 1, 16 * (k + 1)) for m, n, k in sizes.tolist()}
    assert chosen <= cases(route).keys()


@needs_gpu
@pytest.mark.parametrize(
    ("route", "dtype", "problem"),
    [
        (route, dtype, problem)
        for route in ("hopper", "portable", "fp32")
        for dtype in ([torch.float32] if route == "fp32" else [torch.bfloat16, torch.float16])
        for problem in cases(route).values()
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("multiply", "make"),
    [(nvfp4_matmul, random_weight), (fp8_matmul, random_fp8)],
    ids=["nvfp4", "fp8"],
)
def test_a_variant_is_right_and_gives_the_same_bits_200_times(
    multiply, make, route, dtype, problem, monkeypatch
):
    if route == "hopper" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an sm_90 GPU")
    monkeypatch.setattr("nvfp4kit.kernels.gpu.gemm.uses_hopper_route", lambda _: route == "hopper")
    m, n, k = problem
    weight, x = make(n, k, "cuda"), torch.randn(m, k, device="cuda", dtype=dtype)
    first = multiply(x, weight)
    assert_rounded(first, x.double() @ weight.dequantize().double().T, 2e-5)
    assert not torch.stack([(multiply(x, weight) != first).any() for _ in range(200)]).any()
    assert torch.equal(multiply(x[-1:], weight), first[-1:])
