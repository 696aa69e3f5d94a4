"""Every tile that the matmul can choose, at full size: right against FP64, and repeatable."""

from functools import partial

import pytest
import torch

from nvfp4kit.kernels import fp8_matmul, nvfp4_matmul
from nvfp4kit.kernels.gemm import glu_matmul, joined_matmul
from support import assert_rounded, needs_gpu, random_fp8, random_weight

pytest.importorskip("triton", reason="Triton is only published for Linux")

from nvfp4kit.bench.shapes import SHAPES, layer_shapes
from nvfp4kit.kernels.gpu import tiles

ROWS = [4096, 1024, 512, 384, 256, 192, 128, 96, 64, 33, 32, 16, 8, 4, 1]
# Beside the named models' layers: one part of K with few columns and with very many, and the widest
# that is split.
LAYERS = [*layer_shapes("llama-3.1-8b"), *(s for name in SHAPES for s in layer_shapes(name))]
LAYERS += [(4096, 512), (12288, 4096), (131072, 1024), (11008, 4096)]


def variant(route, m, n, k, fp8=False):
    """What makes one compiled kernel differ from another."""
    steps = -(-k // tiles.STEP)
    parts = -(-steps // tiles.steps_per_part(n, k))
    if route == "hopper":
        stacked = not fp8 and tiles.stacked_tile(m, n, k, tiles.steps_per_part(n, k), 132)
        return stacked or tiles.hopper_tile(m, n, steps, parts, 132, fp8), parts > 1
    return tiles.portable_tile(m, parts, route == "fp32"), parts > 1


def cases(route, fp8=False):
    """One problem for each variant, from the first layer above that chooses it."""
    problems = ((m, n, k) for n, k in reversed(LAYERS) for m in reversed(ROWS))
    return {variant(route, *problem, fp8): problem for problem in problems}


@pytest.mark.parametrize("route", ["hopper", "portable", "fp32"])
@pytest.mark.parametrize("fp8", [False, True], ids=["nvfp4", "fp8"])
def test_the_cases_below_reach_every_variant(route, fp8):
    sizes = torch.randint(1, 1 << 20, (3000, 3)) >> torch.randint(3, 18, (3000, 3))
    chosen = {variant(route, m + 1, n + 1, 16 * (k + 1), fp8) for m, n, k in sizes.tolist()}
    assert chosen <= cases(route, fp8).keys()


def test_fp8_weights_get_one_chunk_of_rows_and_whole_steps():
    for tile, _ in cases("hopper", fp8=True):
        assert tile.depth == tiles.STEP
        assert tile.rows.bit_count() == 1
        assert not (tile.stream or tile.sync)


def test_few_rows_leave_no_room_for_more_than_an_even_share_of_programs():
    sizes = torch.randint(1, 1 << 20, (500, 3)) >> torch.tensor([16, 5, 9])
    chosen = [
        (n + 1, 16 * (k + 1), variant("hopper", m + 1, n + 1, 16 * (k + 1))[0])
        for m, n, k in sizes.tolist()
    ]
    for n, k, tile in (own for own in chosen if own[2].sync):
        parts = -(-k // (tiles.STEP * tiles.steps_per_part(n, k)))
        share = -(-(-(-n * tile.stack // tile.columns) * (parts if tile.partial else 1)) // 132)
        assert 65536 // (256 * tile.registers) == tile.resident == max(share, 2)


@pytest.fixture
def hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an sm_90 GPU")


def choose(monkeypatch, tile):
    def chosen(m, n, steps, parts, *_):
        return tile._replace(partial=tile.partial and parts > 1)

    monkeypatch.setattr(tiles, "hopper_tile", chosen)


def name(tile):
    return f"{tile.rows}x{tile.columns}x{tile.depth}" + "p" * tile.partial + "s" * tile.stream


@needs_gpu
@pytest.mark.parametrize("extra", [96, 8, 3])  # TMA cannot store rows of an odd length
@pytest.mark.parametrize("tile", tiles._STEP_TIMES, ids=name)
def test_a_hopper_tile_keeps_the_bits_at_ragged_edges(tile, extra, monkeypatch, hopper):
    n = extra + (12288 if tile == tiles._TALL_FP8 else 4096)
    weight, x = random_weight(n, 2896, "cuda"), torch.randn(333, 2896, device="cuda").bfloat16()
    bias = torch.randn(n, device="cuda").bfloat16()
    expected = torch.cat([nvfp4_matmul(rows, weight, bias) for rows in x.split(32)])
    choose(monkeypatch, tile)
    assert torch.equal(nvfp4_matmul(x, weight, bias), expected)


@needs_gpu
@pytest.mark.parametrize("glu", [False, True], ids=["plain", "glu"])
@pytest.mark.parametrize("width", [4096, 12288], ids=["parts", "one part"])
@pytest.mark.parametrize("tile", [tile for tile in tiles._STEP_TIMES if tile.stream], ids=name)
def test_stream_k_keeps_the_bits_however_tiles_are_shared(tile, width, glu, monkeypatch, hopper):
    """From one tile that passes through many programs, to several waves before the shared ones."""
    multiply = partial(glu_matmul, name="silu") if glu else joined_matmul
    for m, n, k in [(40, 64, 4096), (200, 5120, 2896), (333, 12384, 1104), (1500, 9024, 528)]:
        weight, x = random_weight(n, k, "cuda"), torch.randn(m, k, device="cuda").bfloat16()
        expected = torch.cat([multiply(rows, weight, None, width) for rows in x.split(32)])
        with monkeypatch.context() as patch:
            choose(patch, tile)
            for scale in (1, -1, 1):  # Sums left over from the call before would show.
                assert torch.equal(multiply(scale * x, weight, None, width), expected) == (
                    scale == 1
                )


@needs_gpu
@pytest.mark.parametrize(
    ("n", "k"), [(4096, 4096), (4096, 14336), (6147, 3584), (24, 2048), (10500, 2560)]
)
def test_stacked_parts_keep_the_bits_and_keep_rows_apart(n, k, hopper):
    weight, x = random_weight(n, k, "cuda"), torch.randn(40, k, device="cuda").bfloat16()
    x[1, k // 2] = torch.inf
    bias = torch.randn(n, device="cuda").bfloat16()
    expected = nvfp4_matmul(x, weight, bias)
    for m in range(1, 5):
        assert tiles.stacked_tile(m, n, k, tiles.steps_per_part(n, k), 132)
        found = nvfp4_matmul(x[:m], weight, bias)
        torch.testing.assert_close(found, expected[:m], rtol=0, atol=0, equal_nan=True)


@needs_gpu
@pytest.mark.parametrize(
    ("fp8", "route", "dtype", "problem"),
    [
        (fp8, route, dtype, problem)
        for fp8 in (False, True)
        for route in ("hopper", "portable", "fp32")
        for dtype in ([torch.float32] if route == "fp32" else [torch.bfloat16, torch.float16])
        for problem in cases(route, fp8).values()
    ],
    ids=str,
)
def test_a_variant_is_right_and_gives_the_same_bits_200_times(
    fp8, route, dtype, problem, monkeypatch
):
    if route == "hopper" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an sm_90 GPU")
    monkeypatch.setattr("nvfp4kit.kernels.gpu.gemm.uses_hopper_route", lambda _: route == "hopper")
    m, n, k = problem
    multiply, make = (fp8_matmul, random_fp8) if fp8 else (nvfp4_matmul, random_weight)
    weight, x = make(n, k, "cuda"), torch.randn(m, k, device="cuda", dtype=dtype)
    first = multiply(x, weight)
    assert_rounded(first, x.double() @ weight.dequantize().double().T, 2e-5)
    assert not torch.stack([(multiply(x, weight) != first).any() for _ in range(200)]).any()
    assert torch.equal(multiply(x[-1:], weight), first[-1:])
