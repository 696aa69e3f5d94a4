import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from nvfp4kit import NVFP4KitError
from nvfp4kit.kernels import attention, attention_torch, prepare_mask
from nvfp4kit.runtime.masks import Rows
from support import relative_error

OPTIONS = [{"causal": True}, {"causal": True, "window": 300, "softcap": 5.0}]


@pytest.fixture
def device(device_by_route):
    return device_by_route


def heads(batch, count, key_heads, queries, keys, width, device="cpu", dtype=torch.float32):
    shapes = [(count, queries), (key_heads, keys), (key_heads, keys)]
    return [
        torch.randn(batch, tokens, h, width, device=device).to(dtype).transpose(1, 2)
        for h, tokens in shapes
    ]


def assert_matches_twin(*args, **options):
    tolerance = {torch.float32: 2e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}[args[0].dtype]
    wanted = attention_torch(*args, **options)
    torch.testing.assert_close(attention(*args, **options), wanted, rtol=tolerance, atol=tolerance)


def test_the_twin_is_torchs_attention():
    q, k, v = heads(2, 6, 2, 9, 9, 16)
    wanted = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(attention_torch(q, k, v, causal=True), wanted)


@pytest.mark.parametrize(
    "shape", [(2, 4, 4, 70, 70, 24), (1, 6, 2, 1, 1500, 128), (1, 2, 1, 130, 600, 256)]
)
def test_it_matches_the_twin(shape, device, dtype):
    assert_matches_twin(*heads(*shape, device, dtype), causal=True)


@pytest.mark.parametrize("options", [{}, {"window": 9, "scale": 0.3}, *OPTIONS], ids=str)
def test_options_match_the_twin(options, device):
    assert_matches_twin(*heads(2, 6, 2, 333, 700, 64, device, torch.float16), **options)


@pytest.mark.parametrize("shape", [(2, 1, 1, 700), (2, 6, 40, 700), (40, 700)])
def test_masks_match_the_twin(shape, device):
    q, k, v = heads(2, 6, 2, 40, 700, 64, device, torch.float16)
    mask = torch.rand(shape, device=device) < 0.7
    mask[..., :70] = False
    mask[0] = False
    assert_matches_twin(q, k, v, mask)
    added = torch.randn(shape, device=device).half().masked_fill(~mask, -torch.inf)
    assert_matches_twin(q, k, v, added)


@pytest.mark.parametrize("options", OPTIONS, ids=["plain", "windowed"])
@pytest.mark.parametrize("width", [64, 128])
def test_prefill_chunks_and_decode_give_the_same_bits(options, width, device, dtype):
    q, k, v = heads(2, 6, 2, 1200, 1200, width, device, dtype)
    whole = attention(q, k, v, **options)
    for start, end in [
        (0, 1),
        (0, 77),
        (77, 700),
        (511, 512),
        (512, 513),
        (1100, 1103),
        (1199, 1200),
    ]:
        part = attention(q[1:, :, start:end], k[1:, :, :end], v[1:, :, :end], **options)
        assert torch.equal(part, whole[1:, :, start:end]), (start, end)


@pytest.mark.parametrize("additive", [False, True])
def test_padding_changes_no_bit(additive, device, dtype):
    q, k, v = heads(1, 6, 2, 700, 700, 64, device, dtype)
    alone = attention(q, k, v, causal=True)
    for left, right in [(5, 0), (0, 9), (530, 77)]:
        padded = [F.pad(x, (0, 0, left, right), value=3.0) for x in (q, k, v)]
        mask = F.pad(torch.ones(700, dtype=torch.bool, device=device), (left, right))
        mask = mask.to(dtype).log() if additive else mask
        assert torch.equal(attention(*padded, mask, causal=True)[:, :, left : left + 700], alone)
        assert torch.equal(attention(q[:, :, -1:], *padded[1:], mask), alone[:, :, -1:])


def test_a_cache_that_dropped_old_keys_gives_the_same_bits(device, dtype):
    q, k, v = heads(1, 6, 2, 900, 900, 64, device, dtype)
    whole = attention(q, k, v, causal=True, window=600)
    kept = torch.ones(600, dtype=torch.bool, device=device)
    mask = prepare_mask(kept, origin=torch.tensor([-300], device=device))
    assert torch.equal(
        attention(q[:, :, -1:], k[:, :, 300:], v[:, :, 300:], mask), whole[:, :, -1:]
    )


@given(
    st.integers(1, 3),
    st.integers(1, 3),
    st.integers(1, 130),
    st.integers(1, 130),
    st.integers(1, 40),
)
def test_any_small_shape_matches_the_twin(group, key_heads, queries, keys, width):
    q, k, v = heads(2, group * key_heads, key_heads, queries, keys, width)
    assert_matches_twin(q, k, v[..., : width // 2 + 1], causal=True)


def test_empty_batches_and_bad_shapes(device):
    q, k, v = heads(2, 4, 2, 3, 5, 16, device)
    assert attention(q[:0], k[:0], v[:0]).shape == (0, 4, 3, 16)
    assert not attention(q, k[:, :, :0], v[:, :, :0]).any()
    with pytest.raises(NVFP4KitError, match="that match"):
        attention(q[:, :3], k, v)
    with pytest.raises(NVFP4KitError, match=r"\[3, 4\] does not fit"):
        attention(q, k, v, torch.ones(3, 4, dtype=torch.bool, device=device))


def test_a_sink_is_a_key_with_a_fixed_score_and_no_value():
    q, k, v = heads(1, 1, 1, 1, 2, 4)
    found = attention_torch(q * 0, k, v, sinks=torch.tensor([2.0]).log())
    torch.testing.assert_close(found, v.sum(2, keepdim=True) / 4)


def test_a_chunk_sees_only_itself():
    q, k, v = heads(2, 4, 2, 21, 21, 16)
    chunks = zip(*(x.split(8, 2) for x in (q, k, v)), strict=True)
    wanted = torch.cat([attention_torch(*chunk, causal=True) for chunk in chunks], 2)
    torch.testing.assert_close(attention(q, k, v, causal=True, window=8, chunked=True), wanted)


@pytest.mark.parametrize("shape", [(6,), (2, 700, 6)], ids=["by head", "by token"])
def test_sinks_match_the_twin_and_decode_has_the_bits_of_prefill(shape, device_by_route):
    q, k, v = heads(2, 6, 2, 700, 700, 64, device_by_route, torch.bfloat16)
    sinks = 5 + 3 * torch.randn(shape, device=device_by_route).bfloat16()
    sinks[..., :2] = sinks.new_tensor([-torch.inf, 1e4])
    assert_matches_twin(q, k, v, causal=True, sinks=sinks)
    whole = attention(q, k, v, causal=True, sinks=sinks)
    assert torch.equal(whole[:, 0], attention(q, k, v, causal=True)[:, 0])
    last = attention(q[1:, :, -1:], k[1:], v[1:], sinks=sinks[1:, -1:] if shape[1:] else sinks)
    assert torch.equal(last, whole[1:, :, -1:])


def test_sinks_get_gradients_and_must_fit():
    (q, k, v), sinks = heads(1, 4, 2, 5, 5, 16), torch.randn(4, requires_grad=True)
    found, wanted = (
        torch.autograd.grad(attend(q, k, v, causal=True, sinks=sinks).square().sum(), sinks)
        for attend in (attention, attention_torch)
    )
    torch.testing.assert_close(found, wanted)
    with pytest.raises(NVFP4KitError, match=r"sinks of shape \[3\] do not fit"):
        attention(q, k, v, sinks=sinks[:3])


@pytest.mark.parametrize("width", [64, 512])
def test_keys_after_a_window_keep_their_bits_whatever_the_cache_has_dropped(width, device):
    q, k, v = heads(1, 4, 1, 1, 700 + 150, width, device, torch.bfloat16)
    seen = torch.rand(1, 1, 1, 850, device=device) < 0.8
    seen[..., :600] = False

    def attend(dropped):
        layout = Rows(None, None, 700, 700 - dropped).layout(850 - dropped, True, q.device)
        keys, values = (layout.keys(x[:, :, dropped:]) for x in (k, v))
        return attention(q, keys, values, layout.mask(seen[..., dropped:]))

    assert torch.equal(attend(0), attend(599))
    assert relative_error(attend(0), attention_torch(q, k, v, seen)) < 0.01
