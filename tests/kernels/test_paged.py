from itertools import accumulate

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nvfp4kit import NVFP4KitError
from nvfp4kit.formats.spec import FP8, NVFP4
from nvfp4kit.kernels import attention
from nvfp4kit.kernels.cpu_graph import CPUGraph
from nvfp4kit.kernels.paged import (
    PAGE,
    Sequences,
    new_cache,
    paged_attention,
    paged_attention_torch,
    round_kv,
    write_cache,
)
from support import needs_gpu, relative_error

SCALES = 0.013, 0.37
# Each is a step's sequences, as (tokens in the step, keys). Between them they take every schedule.
STEPS = {
    "short decode": [(1, 1), (1, 129), (0, 0), (1, 512)],
    "long decode": [(1, 1700), (1, 513), (0, 0)],
    "drafts": [(8, 1028), (3, 130), (1, 7)],
    "many decodes": [(1, 1 + n * 37 % 700) for n in range(140)],
    "mixed": [(1, 640), (0, 0), (8, 516), (300, 1100), (1, 2), (131, 131), *[(0, 0)] * 9],
    "prompts": [(300, 1100), (1, 2), (131, 131)],
}


class Step:
    """Random sequences, written to shuffled pages of a cache that holds stale keys."""

    def __init__(self, spans, shape, device, dtype, format=None, width=None):
        heads, key_heads, dk, dv = shape
        spans = spans[:20] if device == "cpu" else spans  # More are there to fill a GPU.
        counts, lengths = zip(*spans, strict=True)
        self.starts, self.format = [0, *accumulate(counts)], format
        used = [-(-length // PAGE) for length in lengths]
        table = torch.full((len(spans), width or max(used) + 1), 10**6, dtype=torch.int32)
        self.cache = new_cache(sum(used) + 1, key_heads, dk, dv, dtype, device, format, *SCALES)
        size = (sum(used) + 1) * PAGE
        k, v = (torch.randn(size, key_heads, d, device=device).to(dtype) for d in (dk, dv))
        write_cache(self.cache, k, v, torch.arange(size, device=device))
        self.alone = []
        for row, length, pages in zip(
            table, lengths, torch.randperm(sum(used)).split(used), strict=True
        ):
            row[: len(pages)] = pages
            slots = (pages[:, None] * PAGE + torch.arange(PAGE)).flatten()[:length]
            self.alone.append((k[slots], v[slots]))
        starts, lengths = (torch.tensor(x, device=device).int() for x in (self.starts, lengths))
        table = table.to(device)[:, : width or max(used)]
        self.sequences = Sequences(starts, lengths, table, max(counts))
        self.q = torch.randn(self.starts[-1] + 3, heads + 2, dk, device=device).to(dtype)[:, 2:]

    def assert_same_bits(self, found, **options):
        assert not found[self.starts[-1] :].any()
        for start, end, pair in zip(self.starts, self.starts[1:], self.alone, strict=False):
            if self.format:
                pair = [round_kv(x, self.format, s) for x, s in zip(pair, SCALES, strict=True)]
            q, k, v = (x.transpose(0, 1)[None] for x in (self.q[start:end], *pair))
            wanted = attention(q, k, v, causal=True, **options)[0].transpose(0, 1)
            assert torch.equal(found[start:end], wanted), (start, end)

    def check(self, **options):
        found = paged_attention(self.q, self.cache, self.sequences, **options)
        self.assert_same_bits(found, **options)
        twin = paged_attention_torch(self.q, self.cache, self.sequences, **options)
        assert relative_error(found, twin) < 0.01


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("format", [None, FP8, NVFP4], ids=["dense", "fp8", "nvfp4"])
def test_each_sequence_has_the_bits_of_attention_alone(name, format, device_by_route):
    step = Step(STEPS[name], (4, 1, 128, 128), device_by_route, torch.bfloat16, format)
    step.check()
    step.check(window=200, scale=0.2)


@pytest.mark.parametrize("name", ["drafts", "mixed", "prompts"])
@pytest.mark.parametrize(
    ("shape", "dtype", "format"),
    [
        ((9, 3, 64, 64), torch.float16, None), ((9, 3, 64, 64), torch.float16, NVFP4),
        ((6, 2, 96, 96), torch.float16, FP8), ((4, 2, 256, 256), torch.bfloat16, None),
        ((4, 2, 256, 256), torch.bfloat16, FP8), ((2, 2, 192, 128), torch.bfloat16, None),
        ((2, 2, 192, 128), torch.bfloat16, NVFP4), ((4, 2, 24, 24), torch.float32, None),
        ((4, 2, 32, 32), torch.float32, FP8), ((8, 1, 512, 512), torch.bfloat16, None),
        ((8, 1, 512, 512), torch.bfloat16, FP8), ((2, 1, 320, 272), torch.float16, NVFP4),
    ],
    ids=lambda value: getattr(value, "name", str(value)),
)  # fmt: skip
def test_other_heads_and_types_with_a_softcap(name, shape, dtype, format, device):
    Step(STEPS[name], shape, device, dtype, format).check(window=600, softcap=5.0)


@settings(max_examples=12)
@given(
    st.lists(st.tuples(st.integers(1, 140), st.integers(0, 300)), min_size=1, max_size=4),
    st.integers(1, 3),
    st.none() | st.integers(1, 300),
)
def test_any_small_step(spans, group, window):
    spans = [(count, count + earlier) for count, earlier in spans]
    Step(spans, (2 * group, 2, 20, 8), "cpu", torch.float32).check(window=window)


def test_pages_before_the_window_are_never_read(device_by_route):
    step = Step([(8, 1028), (3, 130)], (4, 1, 128, 128), device_by_route, torch.bfloat16)
    step.sequences.table[0, :6] = -(10**6)
    step.check(window=200)


def test_a_graph_follows_the_lengths_that_it_is_replayed_on(device):
    shape = 4, 1, 128, 128
    first, later = (
        Step(spans, shape, device, torch.bfloat16, width=64)
        for spans in ([(1, 5), (8, 2100)], [(8, 1100), (1, 1000)])
    )

    def work():
        return paged_attention(first.q, first.cache, first.sequences)

    work()
    if device == "cpu":
        found = (graph := CPUGraph()).record(work)
    else:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            found = work()
    for kept, fresh in zip(
        (first.q, *first.cache[:2], *first.sequences[:3]),
        (later.q, *later.cache[:2], *later.sequences[:3]),
        strict=True,
    ):
        kept[: len(fresh)] = fresh
    graph.replay()
    later.assert_same_bits(found)


@needs_gpu
@pytest.mark.parametrize("format", [None, FP8, NVFP4], ids=["dense", "fp8", "nvfp4"])
@pytest.mark.parametrize("name", ["long decode", "many decodes", "mixed"])
def test_a_full_size_step_gives_the_same_bits_100_times(name, format):
    step = Step(STEPS[name], (32, 8, 128, 128), "cuda", torch.bfloat16, format)
    first, *rest = (paged_attention(step.q, step.cache, step.sequences) for _ in range(100))
    step.assert_same_bits(first)
    assert all(torch.equal(first, other) for other in rest)


@pytest.mark.parametrize(("format", "size", "error"), [(FP8, 128, 0.03), (NVFP4, 72, 0.11)])
def test_a_quantized_cache_is_small_and_near(format, size, error):
    assert new_cache(1, 1, 128, 128, torch.bfloat16, "cpu", format).keys.nbytes == PAGE * size
    x = torch.randn(9, 128, requires_grad=True)
    rounded = round_kv(x, format, 0.02)
    assert error / 2 < relative_error(rounded, x) < error
    assert torch.equal(torch.autograd.grad(rounded.sum(), x)[0], torch.ones_like(x))
    with pytest.raises(NVFP4KitError, match="16 divides, not of 24"):
        new_cache(1, 1, 24, 24, torch.bfloat16, "cpu", format)


@pytest.mark.parametrize("name", ["long decode", "many decodes", "mixed"])
def test_paged_sinks_and_chunks_have_the_bits_of_attention_alone(name, device_by_route):
    step = Step(STEPS[name], (8, 1, 64, 64), device_by_route, torch.bfloat16)
    step.check(sinks=4 + torch.randn(8, device=device_by_route), window=128)
    step.check(window=600, chunked=True)
    given = step.q, step.cache, step.sequences
    sinks = 4 + torch.randn(step.q.shape[:2], device=device_by_route)
    twin = paged_attention_torch(*given, sinks=sinks)
    assert relative_error(paged_attention(*given, sinks=sinks), twin) < 0.01
