import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from nvfp4kit import NVFP4KitError
from nvfp4kit.kernels import attention, attention_torch, prepare_mask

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
